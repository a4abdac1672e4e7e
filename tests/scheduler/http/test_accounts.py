"""Who did what, as the routes, the Python client and the commands show it."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

import graphmill
from graphmill_scheduler.http.access import REMEMBER_SECONDS
from tests.commands import run_command
from tests.scheduler.http.scripted import OWNER, open_fleet, session_of
from tests.services import wait_until


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A scheduler of this file's own, since these listings show what any other test has left."""
    with open_fleet(tmp_path_factory.mktemp("accounts"), token=OWNER) as fleet:
        fleet.start_scheduler()
        yield fleet


@pytest.fixture
def maker(owner, tenant):
    return owner.invite("client", tenant, label="maker")


@pytest.fixture
def peer(owner, tenant):
    return owner.invite("client", tenant, label="peer")


@pytest.fixture
def cli(served, monkeypatch, capsys):
    monkeypatch.setenv("GRAPHMILL_URL", served.url)

    def cli(*arguments, token=OWNER, status=0):
        monkeypatch.setenv("GRAPHMILL_TOKEN", token)
        return run_command(capsys, arguments, status)

    return cli


@pytest.fixture
def backlog(maker, tenant):
    """A paused session with a checkpoint and 50 jobs. It is named after its tenant."""
    graph = maker.add_echo(session=tenant)
    maker.ok(
        "POST", session_of(graph) + "/commands", {"command": {"type": "checkpoint", "name": "c"}}
    )
    maker.ok("POST", session_of(graph) + "/pause")
    maker.ok("POST", graph + "/jobs", {"items": [{"inputs": {"x": [1]}}] * 50})
    yield graph
    maker.send("DELETE", session_of(graph))


def test_like_submits_of_two_tokens_in_one_commit_keep_their_submitters(served, maker, peer):
    def submit(user):
        return user.ok("POST", graph + "/jobs", {"items": [{"inputs": {"x": [1]}}]})["ids"][0]

    graph, users = maker.add_echo(), [maker, peer] * 12
    path = served.home / "graphmill.db"
    with closing(sqlite3.connect(path, timeout=30)) as database, ThreadPoolExecutor(24) as pool:
        database.execute("BEGIN IMMEDIATE")  # So that they gather for one commit.
        futures = [pool.submit(submit, user) for user in users]
        for _ in range(30):
            maker.ok("GET", graph)
        database.rollback()
    submitters = [maker.ok("GET", f"/v1/jobs/{f.result()}")["submitted_by"] for f in futures]
    maker.ok("DELETE", session_of(graph))
    assert [by["id"] for by in submitters] == [user.token_id for user in users]


def test_one_tokens_deletion_of_anothers_session_is_traced(cli, maker, peer, tenant, backlog):
    [session] = cli("sessions", "--json", token=peer.token).json()
    assert (session["created_by"]["label"], session["bytes"] > 0) == ("maker", True)
    assert "Cancelled 0" in cli("jobs", "cancel", "--by", "peer", token=peer.token).err
    cli("sessions", "delete", tenant, "--yes", token=peer.token)
    heading, deletion = cli("audit", "--action", "delete", token=maker.token).out.splitlines()
    assert heading.split() == ["TIME", "BY", "ACTION", "SESSION", "TARGET", "JOBS", "DETAIL"]
    assert deletion.split()[2:] == f"peer session.delete {tenant} - 50 created by maker".split()


def test_a_client_sees_its_own_tenants_accounts_and_no_more(owner, maker, tenant, backlog):
    stranger = owner.invite("client", f"not-{tenant}", label="maker")
    owner.invite("worker", tenant, label="the fleet's")
    for path in ("/v1/audit", "/v1/usage"):
        assert f'"{tenant}"'.encode() in maker.send("GET", path).body
        assert b"fleet" not in maker.send("GET", path).body
        for query in ("", "?by=maker", f"?by={maker.token_id}"):
            assert f'"{tenant}"'.encode() not in stranger.send("GET", path + query).body
        assert stranger.send("GET", f"{path}?all_tenants=true").status == 401
        assert stranger.send("GET", path, None, {"Graphmill-Tenant": tenant}).status == 401
        assert f'"{tenant}"'.encode() in owner.send("GET", f"{path}?all_tenants=true").body
    assert b"the fleet's" in owner.send("GET", "/v1/audit").body


def test_usage_is_current_in_python_and_in_the_command(served, cli, maker, tenant, backlog):
    began = datetime.now(UTC).date()
    with graphmill.connect(served.url, OWNER, tenant=tenant) as client:
        size = client.find_session(tenant).size()
        *_, row = client.usage(since=began)
        assert [session.snapshot.bytes for session in client.sessions(sizes=True)] == [size]
        assert client.usage(until="2001-01-01") == []
    assert (row.token.label, row.session, row.stored_bytes) == ("maker", tenant, size)
    heading, line = cli("usage", "--per", "token", token=maker.token).out.splitlines()
    assert heading.split() == ["TOKEN", "DEVICE", "TIME", "STORED"]
    assert line.startswith(f"maker ({maker.token_id})")


@pytest.mark.parametrize("listing", ["sessions", "jobs", "graphs", "checkpoints", "audit", "usage"])
def test_a_listing_names_its_tenant_and_hints_at_the_others(cli, maker, tenant, backlog, listing):
    own = cli(listing)
    assert "in tenant default" in own.err
    assert f"{tenant} (50)" in own.err
    assert f"in tenant {tenant}" in cli(listing, "--tenant", tenant).err
    assert tenant in {record["tenant"] for record in cli(listing, "-A", "--json").json()}
    assert "TENANT" in cli(listing, "--all-tenants").out
    assert "Other tenants" not in cli(listing, token=maker.token).err
    assert "operator" in cli(listing, "--all-tenants", token=maker.token, status=1).err


@pytest.mark.parametrize("listing", ["variables", "workers", "tokens", "tenants"])
def test_the_other_listings_take_the_same_flags(cli, listing):
    assert isinstance(cli(listing, "--all-tenants", "--json").json(), list)


def test_an_operator_alone_is_told_which_tenant_has_a_job_or_session(cli, owner, tenant, backlog):
    [job] = cli("jobs", "--tenant", tenant, "--limit", 1, "--json").json()
    for words in (("jobs", "show", job["id"]), ("sessions", "show", tenant)):
        assert f"Add --tenant {tenant}" in cli(*words, status=1).err
        assert "maker" in cli(*words, "--tenant", tenant).out
        assert "--tenant" not in cli(*words, token=owner.invite("client").token, status=1).err


def test_top_shows_a_tenants_backlog_to_operators_alone(cli, owner, tenant, backlog):
    totals, hint, *_ = cli("top").out.splitlines()
    assert ("tenant default:" in totals, f"{tenant} (50)" in hint) == (True, True)
    assert "the session to be resumed" in cli("top", "--all-tenants").out
    assert cli("top", "--tenant", tenant, "--json").json()["queued"] == 50
    assert tenant not in cli("top", token=owner.invite("client").token).out


@pytest.mark.parametrize(
    "arguments",
    [
        "jobs --all-tenants cancel --all",
        "jobs --all-tenants --tenant lab",
        "usage --per week",
        "audit --since yesterday",
        "tokens create --expires-in 90",
        "tenants set lab --max-devices 0",
    ],
)
def test_wrong_use_is_status_2(cli, arguments):
    assert "Usage:" in cli(*arguments.split(), status=2).err


def test_a_tokens_use_is_stored_once_and_it_stops_when_it_expires(cli, owner, tenant):
    def listed():
        return next(t for t in cli("tokens", "--json").json() if t["id"] == guest.token_id)

    guest = owner.invite("client", tenant, expires_in=3 * REMEMBER_SECONDS)
    assert listed()["last_used_at"] is None
    uses = set()

    def is_refused():
        uses.add(listed()["last_used_at"])
        return guest.send("GET", "/v1/sessions").status == 401

    wait_until(is_refused, "the token to expire", pause=0.2)
    assert len(uses - {None}) <= 1
    assert "expired at" in guest.send("GET", "/v1/sessions").json["error"]
    assert "(expired)" in cli("tokens").out

    made = cli("tokens", "create", "--tenant", tenant, "--expires-in", "90d", "--json").json()
    assert made["expires_at"] - made["created_at"] == pytest.approx(90 * 86400)
    cli("sessions", token=made["secret"])
    guest.token_id = made["id"]
    assert wait_until(lambda: listed()["last_used_at"]) >= made["created_at"]


def test_a_tenant_is_capped_and_deleted_by_command(cli, maker, tenant, backlog):
    assert "0 of 2" in cli("tenants", "set", tenant, "--max-devices", 2).out
    cli("tenants", "delete", tenant, "--yes", "--wait")
    assert maker.send("GET", "/v1/sessions").status == 401
    assert tenant not in cli("tenants").out
    [entry] = cli("audit", "--action", "tenant.delete", "--limit", 1, "--json").json()
    assert (entry["by"]["id"], entry["target"]) == ("GRAPHMILL_TOKEN", tenant)
    assert f"{tenant}@" in cli("usage", "--all-tenants", "--per", "tenant").out
