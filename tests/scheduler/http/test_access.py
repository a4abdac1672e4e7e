import re

import pytest

import graphmill
from graphmill_scheduler.http.endpoints import ENDPOINTS
from tests.scheduler.http.scripted import OWNER, User, open_fleet, session_of

PUBLIC = {"/healthz", "/readyz", "/openapi.json", "/v2/health/live", "/v2/health/ready"}
ROUTES = [endpoint.route for endpoint in ENDPOINTS if endpoint.route]


def statuses(user, routes):
    return {user.send(route.method, re.sub(r"{\w+}", "1", route.path)).status for route in routes}


@pytest.fixture(scope="module")
def tokenless(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("tokenless")) as fleet:
        yield fleet.start_scheduler()


@pytest.mark.parametrize("token", [None, "wrong", OWNER[:-1], "é"])
def test_without_a_good_token_only_probes_answer(served, token):
    stranger = User(served.url, token)
    guarded = [e for e in ENDPOINTS if e.path.startswith("/v") and e.path not in PUBLIC]
    assert statuses(stranger, guarded) == {401}
    assert {stranger.send("GET", path).status for path in PUBLIC} == {200}


@pytest.mark.parametrize("role", ["client", "worker"])
def test_a_role_reaches_its_own_routes_and_no_others(owner, tenant, role):
    user = owner.invite(role, tenant)
    own = [route for route in ROUTES if route.role == role or "/v1/blobs" in route.path]
    assert statuses(user, [route for route in ROUTES if route not in own]) == {401}
    assert statuses(user, own) <= {200, 400, 404, 409}


def test_a_revoked_token_stops_working_at_once(owner, user):
    user.ok("GET", "/v1/sessions")
    owner.ok("DELETE", f"/v1/tokens/{user.token_id}")
    reply = user.send("GET", "/v1/sessions")
    assert (reply.status, reply.json["type"]) == (401, "Unauthorized")


def test_no_secret_is_stored_listed_or_logged(served, owner, user):
    user.result(user.submit(user.add_echo()))
    written = [path.read_bytes() for path in served.folder.glob("home/graphmill.db*")]
    written += [served.services[0].log.read_bytes(), owner.send("GET", "/v1/tokens").body]
    assert any(user.token_id.encode() in data for data in written)
    assert not any(secret.encode() in data for data in written for secret in (user.token, OWNER))


def test_the_schedulers_files_are_its_owners_alone(served, user):
    user.upload(b"private")
    home = served.folder / "home"
    files = [home / "graphmill.db", *(home / "blobs").rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in files} == {0}


def test_an_operators_commands_act_in_the_tenant_that_the_environment_names(
    served, user, tenant, monkeypatch
):
    user.add_echo(session="theirs")
    monkeypatch.setenv("GRAPHMILL_TENANT", tenant)
    with graphmill.connect(served.url, OWNER) as operator:
        operator.find_session("theirs").pause()
    assert user.ok("GET", "/v1/sessions/theirs")["paused"]


def test_a_tenant_is_told_of_anothers_things_what_it_is_told_of_none(owner, user, tenant):
    stranger = owner.invite("client", f"not-{tenant}")
    mine = stranger.add_echo("uint8")
    graph, digest = user.add_echo("uint8", session="secret"), user.upload(b"private")
    user.result(job := user.submit(graph))
    probes = [
        ("GET", "/v1/sessions/{session}", None),
        ("GET", "/v1/sessions/{session}/graphs/echo", None),
        ("GET", "/v1/sessions/{session}/size", None),
        ("GET", "/v1/audit?session={session}", None),
        ("GET", "/v1/usage?session={session}", None),
        ("DELETE", "/v1/sessions/{session}", None),
        ("GET", "/v2/models/{session}.echo", None),
        ("GET", "/v1/jobs?session={session}", None),
        ("GET", "/v1/jobs/{job}", None),
        ("GET", "/v1/jobs/{job}/result?wait=30", None),
        ("GET", "/v1/jobs/{job}/insights", None),
        ("GET", "/v1/jobs/{job}/inputs", None),
        ("POST", "/v1/jobs/{job}/cancel", None),
        ("POST", "/v1/results", '{"ids": ["{job}"], "wait": 30}'),
        ("POST", "/v1/retries", '{"ids": ["{job}"]}'),
        ("POST", mine + "/run", '{"inputs": {"x": {"job": "{job}", "name": "y"}}}'),
        ("POST", mine + "/run", '{"inputs": {"x": {"shape": [7], "blob": "{digest}"}}}'),
        ("PUT", mine + "2", '{"graph": "{digest}", "weights": {}}'),
        ("GET", "/v1/blobs/{digest}", None),
        ("POST", "/v1/blobs", '{"digests": ["{digest}"]}'),
    ]

    def answer(method, path, body, **names):
        def filled(text):
            return text and re.sub(r"{(\w+)}", lambda found: names[found[1]], text)

        reply = stranger.send(method, filled(path), filled(body))
        return reply.status, re.sub("|".join(names.values()), "_", reply.body.decode())

    for probe in probes:
        absent = answer(*probe, session="absent", job="abcdef", digest="0" * 64)
        assert answer(*probe, session="secret", job=job, digest=digest) == absent, probe
    for path in ("/v1/sessions", "/v1/jobs", "/v1/finished", "/v1/workers", "/v2/models/stats"):
        assert b"secret" not in stranger.send("GET", path).body
    assert user.result(job)["status"] == "succeeded"


def test_only_operators_and_workers_may_name_another_tenant(served, owner, user, tenant):
    graph, digest = user.add_echo(), user.upload(b"theirs")
    assert owner.send("GET", session_of(graph)).status == 404
    assert User(served.url, OWNER, Graphmill_Tenant=tenant).ok("GET", graph)["name"] == "echo"
    assert (
        owner.invite("worker").send("GET", f"/v1/blobs/{digest}?tenant={tenant}").body == b"theirs"
    )
    client = owner.invite("client")
    assert client.send("GET", graph, None, {"Graphmill-Tenant": tenant}).status == 401
    assert client.send("GET", f"/v1/blobs/{digest}?tenant={tenant}").status == 401
    assert client.send("POST", "/v1/blobs", {"digests": [digest], "tenant": tenant}).status == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "LocalHost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "rebound.example"}, 401),
        ({"Host": "127.0.0.1.rebound.example"}, 401),
        ({"Host": "localhost@rebound.example"}, 401),
        ({"Host": ""}, 401),
        ({"Origin": "https://page.example"}, 401),
        ({"Origin": "http://127.0.0.1:1"}, 401),
        ({"Origin": "null"}, 401),
    ],
    ids=str,
)
def test_with_no_token_foreign_hosts_and_origins_are_refused(tokenless, headers, status):
    for path in ("/v1/sessions", "/healthz"):
        assert User(tokenless.url).send("GET", path, None, headers).status == status


def test_with_a_token_any_host_is_served(owner):
    assert owner.send("GET", "/v1/sessions", None, {"Host": "gpubox.example"}).status == 200


def test_with_no_token_only_loopback_is_bound(idle):
    # The address is reserved for documentation, so no box has it to listen on.
    scheduler = idle.start_scheduler(wait=False, host="192.0.2.1")
    assert scheduler.wait() == 1
    [line] = scheduler.output().splitlines()
    assert "serves only loopback" in line


def test_the_first_token_closes_an_open_scheduler_for_good(idle):
    scheduler, anyone = idle.start_scheduler(), User(idle.url)
    assert anyone.send("POST", "/v1/tokens", {"role": "client"}).status == 409
    operator = anyone.invite("operator")
    assert anyone.send("GET", "/v1/sessions").status == 401
    scheduler.restart()
    assert anyone.send("GET", "/v1/sessions").status == 401
    operator.ok("DELETE", f"/v1/tokens/{operator.token_id}")
    assert anyone.send("GET", "/v1/sessions").status == 401
