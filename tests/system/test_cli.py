import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import graphmill
from graphmill.cli import main
from tests.cluster import wait_until
from tests.commands import run_command
from tests.system import toys
from tests.system.toys import row

HOSTILE = "[bold red]\x1b[2J\x9b"


@pytest.fixture
def cli(cluster, monkeypatch, capsys):
    monkeypatch.setenv("GRAPHMILL_URL", cluster.url)

    def cli(*arguments, status=0):
        return run_command(capsys, arguments, status)

    return cli


@pytest.fixture
def graph(session):
    return session.add_graph("g", toys.scale())


def line_with(text, word):
    return next(line.split() for line in text.splitlines() if word in line)


def test_sessions_are_listed_paused_resumed_closed_and_deleted(cli, client, session):
    def state():
        return line_with(cli("sessions").out, session.name)[1]

    for command, expected in [("pause", "paused"), ("resume", "open"), ("close", "closed")]:
        assert cli("sessions", command, session.name).out == ""
        assert state() == expected
    assert cli("sessions", "show", session.name, "--json").json()["state"] == "closed"
    assert line_with(cli("sessions", "show", session.name).out, "state") == ["state", "closed"]
    cli("sessions", "delete", session.name, "--yes")
    assert session.name not in [info["name"] for info in cli("sessions", "--json").json()]


def test_graphs_and_variables_are_listed(cli, session, graph):
    assert "x: float32[" in cli("graphs", session.name).out
    [record] = cli("graphs", session.name, "--json").json()
    assert (record["name"], record["needs_rebuild"]) == ("g", True)
    assert line_with(cli("variables").out, session.name)[1:3] == ["factor", "float32[1]"]
    [record] = cli("variables", session.name, "--json").json()
    assert (record["name"], record["shape"], record["changes"]) == ("factor", [1], 0)


def test_jobs_are_filtered_shown_cancelled_and_retried(cli, client, session, graph):
    session.pause()
    tagged, other = graph.submit(row(1), tags="x"), graph.submit(row(2))
    mine = ("--session", session.name)
    assert [job["id"] for job in cli("jobs", *mine, "--json").json()] == [other.id, tagged.id]
    assert "newest 1" in cli("jobs", *mine, "--limit", 1).err
    assert "resumed" in line_with(cli("jobs", "show", other.id).out, "waiting for")

    assert "Cancelled 1 job." in cli("jobs", *mine, "cancel", "--tag", "x").err
    assert (tagged.status(), other.status()) == ("cancelled", "queued")
    assert "Cancelled 1 job." in cli("jobs", "cancel", other.id).err
    session.resume()
    new = cli("jobs", "retry", *mine, "--status", "cancelled").out.split()
    assert toys.values(client.job(id).result() for id in new) == [2, 4]


def test_a_job_that_cannot_be_retried_holds_up_no_other(cli, client, session, graph):
    session.pause()
    first, command, last = (
        graph.submit(row(1)),
        session.checkpoint(wait=False),
        graph.submit(row(2)),
    )
    client.cancel_jobs(session)
    session.resume()
    retried = cli("jobs", "retry", first.id, command.id, last.id, status=1)
    assert f"Skipped {command.id}" in retried.err
    assert toys.values(client.job(id).result() for id in retried.out.split()) == [2, 4]


def test_a_dump_and_a_profile_are_saved(cli, session, tmp_path):
    graph = session.add_graph("mlp", toys.mlp_program())
    session.set_dump(layers="2")
    job = graph.submit(torch.ones(1, 4), profile=True)
    assert "float32[1, 2]" in cli("jobs", "dump", job.id).out
    cli("jobs", "dump", job.id, "-o", tmp_path / "dump.npz")
    with np.load(tmp_path / "dump.npz") as saved:
        [array] = saved.values()
    np.testing.assert_array_equal(array, job.result()["output"])
    table = cli("jobs", "profile", job.id, "-o", tmp_path / "trace.json").out
    assert line_with(table, "total")[1::2] == ["3", "100.0%"]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize("verb", ["dump", "profile"])
def test_a_missing_output_folder_is_found_before_the_job_is_waited_for(cli, session, graph, verb):
    session.pause()
    refusal = cli("jobs", verb, graph.submit(row(1)).id, "-o", "absent/out.npz", status=1).err
    assert "cannot write absent/out.npz: the folder" in refusal


def test_workers_are_listed_and_evicted(cli, client, session, graph):
    graph.run(row(1))
    [worker] = cli("workers", "--json").json()
    wait_until(lambda: session.name in cli("workers").out, "the session to be listed")
    cli("workers", "evict", worker["id"], "--session", session.name)
    wait_until(lambda: session.name not in cli("workers").out, "the eviction")
    assert graph.run(row(1))["output"] == 2


def test_a_worker_is_drained_and_resumed_by_an_operator_alone(cli, fleet):
    fleet.token = fleet.settings["token"] = "an-operators-long-secret-token"
    fleet.start_scheduler()
    fleet.start_worker()
    operator = ("--url", fleet.url, "--token", fleet.token)
    [worker] = fleet.workers()

    secret = cli("tokens", *operator, "create", "--tenant", "lab", "--label", HOSTILE).out.strip()
    listing = cli("tokens", *operator).out
    assert secret not in listing
    assert "[bold red]\\x1b[2J\\x9b" in listing
    member = ("--url", fleet.url, "--token", secret)
    assert "operator" in cli("workers", "drain", worker.id, *member, status=1).err

    cli("workers", "drain", worker.id, "--wait", *operator)
    assert "drained" in line_with(cli("workers", *member).out, worker.id)
    cli("workers", "resume", worker.id, *operator)
    assert fleet.workers()[0].state == "active"

    cli("tenants", "set", "lab", "--weight", 2, "--max-bytes", "1GiB", *operator)
    tenants = {tenant["name"]: tenant for tenant in cli("tenants", "--json", *operator).json()}
    assert (tenants["lab"]["weight"], tenants["lab"]["max_bytes"]) == (2, 1 << 30)
    cli("tokens", "revoke", line_with(listing, "lab")[0], *operator)
    cli("workers", *member, status=1)


def test_top_says_why_a_session_waits(cli, client, session, graph):
    graph.run(row(0))
    session.pause()
    graph.submit(row(1))
    screen = cli("top", "--once").out
    assert client.workers()[0].id in screen
    [cells] = [line.split() for line in screen.splitlines() if line.startswith(session.name)]
    assert (cells[1], cells[2], cells[-1]) == ("paused", "1", "resumed")


def test_users_text_is_neither_markup_nor_an_escape(cli, session, graph):
    group = graph.submit_all([graphmill.Item(error=HOSTILE)], tags=HOSTILE)
    [entry] = group.entries()
    for arguments in (("jobs", "-s", session.name), ("jobs", "show", entry.id), ("top",)):
        assert "[bold red]\\x1b[2J\\x9b" in cli(*arguments).out
    shown = cli("jobs", "show", entry.id, "--json")
    assert shown.out.isascii()
    assert shown.json()["tags"] == [HOSTILE]


def test_a_failure_is_one_line_and_status_1(cli):
    failure = cli("sessions", "pause", "no-such-session", status=1)
    assert (failure.out, failure.err.count("\n")) == ("", 1)
    assert "no-such-session" in failure.err


@pytest.mark.parametrize(
    "arguments",
    [
        "nonsense",
        "jobs --status done",
        "jobs cancel",
        "jobs cancel 1 --all",
        "jobs retry --status queued",
        "jobs dump 1 -o dump.txt",
        "tenants set lab --max-bytes lots",
    ],
)
def test_wrong_use_is_status_2(cli, arguments):
    assert "Usage:" in cli(*arguments.split(), status=2).err


@pytest.mark.parametrize("command", ["", "run", "up", "jobs", "jobs cancel", "tenants set"])
def test_help_is_shown(command, capsys):
    with pytest.raises(SystemExit) as exit:
        main([*command.split(), "--help"])
    assert (exit.value.code, "Usage: graphmill" in capsys.readouterr().out) == (0, True)


def test_the_module_is_the_command_and_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "graphmill", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage: graphmill" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "aiohttp", "sqlalchemy", "celery"}


def test_the_version_is_shown_and_commands_are_completed(cli, monkeypatch):
    assert cli("--version").out == f"graphmill {graphmill.__version__}\n"
    monkeypatch.setenv("_GRAPHMILL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "graphmill jobs ret")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert cli().out.split() == ["retry"]
