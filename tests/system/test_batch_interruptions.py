"""Runs that are stopped part of the way, in processes of their own."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import torch

import graphmill
from graphmill.bulk.feeds import Feed
from tests.cluster import GRAPHMILL, wait_until
from tests.exported import Function
from tests.services import Service, spare_port
from tests.system.batches import BATCH, command, save_export, spawn

ROWS = 1000


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def alive(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))


def first_result(run):
    """Row 0's answer, asked of the run's temporary server."""
    assert run.poll() is None, run.stderr.read()
    with suppress(psutil.Error, graphmill.NotFound, graphmill.Unavailable, KeyError):
        for keeper in psutil.Process(run.pid).children():
            with graphmill.connect(keeper.environ()["GRAPHMILL_URL"]) as client:
                for session in client.sessions():
                    return next(client.session(session.name).group("rows").results())
    return None


def interrupt(number):
    """Stops a run once a row is done. It cannot complete first, as nobody reads its output."""
    with spawn("run", "model.pt2", "in.npy", stdout=subprocess.PIPE) as run:
        try:
            result = wait_until(lambda: first_result(run))
            family = psutil.Process(run.pid).children(recursive=True)
            os.killpg(run.pid, number)
            errors = run.communicate()[1]
        finally:
            run.kill()
    assert run.returncode != 0
    assert len(family) >= 3
    return result["output"][0], family, errors


@pytest.mark.slow
def test_interrupted_run_leaves_no_process_and_redoes_no_row(tmp_path):
    # Random answers show whether a row was computed again.
    model = Function(lambda _, x: x + torch.rand(1, 64) / 2)
    save_export("model.pt2", model, torch.ones(1, 1))
    np.save("in.npy", np.zeros((ROWS, 1), np.float32))
    _, family, errors = interrupt(signal.SIGINT)
    assert alive(family) == []
    assert "carries on" in errors
    assert "Traceback" not in errors

    np.save("in.npy", np.arange(ROWS, dtype=np.float32)[:, None] + 1)
    first, family, errors = interrupt(signal.SIGKILL)
    assert "has changed since the interrupted run" in errors
    wait_until(lambda: not alive(family))

    run = spawn("run", "model.pt2", "in.npy", "-o", "out.npz")
    errors = run.communicate()[1]
    assert (run.returncode, "Carrying on" in errors) == (0, True), errors
    output = np.load("out.npz")["output"]
    np.testing.assert_array_equal(output[0], first)
    np.testing.assert_array_equal(output[:, 0].astype(int), np.arange(ROWS) + 1)
    assert list((tmp_path / "cache" / "runs").iterdir()) == []


@contextmanager
def up(folder, devices):
    """`graphmill up` on the same home and port each time, until it is stopped as by Ctrl-C."""
    log = folder / f"{devices}.log"
    arguments = [*GRAPHMILL, "up", "--home", folder / "home", "--devices", devices]
    service = Service(arguments, log, lambda: "is ready" in service.output())
    try:
        yield service.start()
        processes = psutil.Process(service.pid).children(recursive=True)
        service.process.send_signal(signal.SIGINT)
        assert (service.wait(), alive(processes)) == (0, [])
    finally:
        service.kill()


def printed(*arguments):
    return subprocess.run([*GRAPHMILL, *arguments], stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.slow
def test_detached_work_survives_a_restart_and_cancelled_work_never_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_PORT", port := str(spare_port()))
    monkeypatch.setenv("GRAPHMILL_URL", f"http://127.0.0.1:{port}")
    (tmp_path / "in.csv").write_text("x\n4\n")
    save_export("model.pt2", Function(lambda _, x: x * 2), torch.ones(2), dynamic=[{0: BATCH}])
    np.save("in.npy", np.arange(3, dtype=np.float32))
    with up(tmp_path, "none"):
        kept, table = (printed("submit", "model.pt2", f).strip() for f in ("in.npy", "in.csv"))
        dropped = command("submit", "model.pt2", "in.npy").out.strip()
        for name in ("kept", "dropped"):
            command("run", "model.pt2", "in.npy", "--detach", "--name", name)
        for unfinished in (kept.decode(), "kept"):
            early = command("result", unfinished)
            assert (early.status, "Add --wait" in early.err) == (1, True)
        assert [command("cancel", name).status for name in (dropped, "dropped")] == [0, 0]
    with up(tmp_path, "cpu"):
        assert json.loads(printed("result", kept, "--wait")) == {"output": [0, 2, 4]}
        assert printed("result", table, "--wait").split() == [b"x,output", b"4,8.0"]
        assert command("result", "kept", "-o", "out.npz", "--wait").status == 0
        assert np.load("out.npz")["output"].tolist() == [0, 2, 4]
        job, run = (command("result", name, "--wait") for name in (dropped, "dropped"))
    assert (job.status, "cancelled" in job.err) == (1, True)
    assert (run.status, run.out.count('{"error":')) == (1, 3)


def test_upload_that_stopped_carries_on_in_order(cluster, monkeypatch):
    save_export("model.pt2", Function(lambda _, x: x * 2), torch.ones(2), dynamic=[{0: BATCH}])
    np.save("in.npy", np.arange(50, dtype=np.float32))
    arguments = ("run", "model.pt2", "in.npy", "-o", "out.npz", "--url", cluster.url)
    items = Feed.items

    def failing(feed, skipped):
        yield from list(items(feed, skipped))[:20]
        raise OSError("the disk went away")

    with monkeypatch.context() as patch:
        patch.setattr(Feed, "items", failing)
        assert command(*arguments).status == 1
    assert not os.path.exists("out.npz")
    assert "Carrying on" in command(*arguments).err
    assert np.load("out.npz")["output"].tolist() == list(range(0, 100, 2))


def test_input_rewritten_during_the_upload_ends_the_run_and_frees_its_name(cluster, monkeypatch):
    save_export("model.pt2", Function(lambda _, x: x * 2), torch.ones(2), dynamic=[{0: BATCH}])
    np.save("in.npy", np.zeros(50, np.float32))
    arguments = ("run", "model.pt2", "in.npy", "-o", "out.npz", "--url", cluster.url)
    items = Feed.items

    def overtaken(feed, submitted):
        yield from list(items(feed, submitted))[:20]
        np.save("in.npy", np.ones(50, np.float32))
        yield from items(feed, 20)

    with monkeypatch.context() as patch:
        patch.setattr(Feed, "items", overtaken)
        outcome = command(*arguments, "--name", "overtaken")
    assert (outcome.status, "in.npy changed while it was being read" in outcome.err) == (1, True)
    assert not os.path.exists("out.npz")
    assert command(*arguments, "--name", "overtaken").status == 0
    assert np.load("out.npz")["output"].tolist() == [2] * 50


def test_temporary_servers_log_outlives_a_run_with_failed_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_DEVICES", "none")
    save_export("model.pt2", Function(lambda _, x: x * 2), torch.ones(2), dynamic=[{0: BATCH}])
    (tmp_path / "in.csv").write_text("id,x\n1,\n")
    outcome, log = command("run", "model.pt2", "in.csv"), tmp_path / "cache/logs/failed-run.log"
    assert (outcome.status, str(log) in outcome.err, log.exists()) == (1, True, True)
    assert list((tmp_path / "cache" / "runs").iterdir()) == []
