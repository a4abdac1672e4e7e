"""`graphmill.local()` and `graphmill up`: both embedded brokers, and nothing left behind."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

import graphmill
from graphmill.launcher import private
from graphmill.launcher.cluster import launch
from tests.cluster import GRAPHMILL, wait_until
from tests.services import Service, alive, clean_environment, family, require, spare_port
from tests.system import drains, slow

SCRIPT = """
import threading, time
from graphmill.launcher.cluster import launch

clusters = []
thread = threading.Thread(target=lambda: clusters.append(launch(devices=["cpu"])))
thread.start()
thread.join()
print("started", clusters[0].url, clusters[0].home, flush=True)
time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a command in a folder full of a user's own modules, and waits for it to say a word."""
    services = []
    for name in ("models", "worker", "celery", "redis", "torch"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a module of the user was run')")

    def start(command, word, **environment):
        log, environment = tmp_path / f"{len(services)}.log", clean_environment() | environment
        service = Service(command, log, lambda: word in service.output(), env=environment)
        service.options["cwd"] = tmp_path
        services.append(service)
        return service.start()

    yield start
    for service in services:
        service.kill()


def names(processes):
    return [process.name() for process in processes]


@pytest.mark.slow
def test_nothing_is_left_of_a_temporary_cluster_whose_parent_is_killed(start):
    program = require(private.redis_program(), "redis-server")
    parent = start([sys.executable, "-P", "-c", SCRIPT], "started")
    _, url, home = parent.output().split()
    with graphmill.connect(url) as client:
        graph = client.session("s").add_graph("g", slow.program())
        slow.submit_and_see_it_compute(graph, slow.MINUTES, client.workers()[0])
    processes = family(parent.pid)
    assert Path(program).name in names(processes)
    parent.process.kill()
    wait_until(lambda: not any(map(alive, processes)), "every process to end")
    assert not Path(home).exists()


@pytest.mark.slow
def test_up_without_redis_ends_on_ctrl_c_and_keeps_its_results(start, tmp_path):
    home, port = tmp_path / "a home", spare_port()
    flags = ["--home", home, "--port", port, "--devices", "cpu", "--token", "operator"]
    up = start([*GRAPHMILL, "up", *flags], "is ready", PATH=str(tmp_path))
    with graphmill.connect(f"http://127.0.0.1:{port}", "operator") as client:
        drains.check_is_no_operator(client.workers()[0], f"http://127.0.0.1:{port}", "operator")
        graph = client.session("s").add_graph("g", slow.program())
        job = slow.submit_and_see_it_compute(graph, slow.A_SECOND, client.workers()[0])
    processes = family(up.pid)
    assert not {"redis-server", "valkey-server"} & set(names(processes))
    up.process.send_signal(signal.SIGINT)
    assert up.wait() == 0
    assert not any(map(alive, processes))
    assert "Traceback" not in up.output()
    with graphmill.local(home, devices=[]) as client:
        slow.check(client.job(job.id).result(timeout=0), slow.A_SECOND)


def test_broker_is_revived_and_nothing_outlives_the_keeper(tmp_path):
    program = Path(require(private.redis_program(), "redis-server")).name
    with launch(tmp_path / ("long" * 30), devices=[]) as cluster:
        first = next(each for each in family(cluster.pid) if each.name() == program)
        first.kill()
        wait_until(lambda: not psutil.pid_exists(first.pid))
        wait_until(lambda: program in names(family(cluster.pid)), "another Redis")
        processes = family(cluster.pid)
        os.kill(cluster.pid, signal.SIGKILL if sys.platform == "linux" else signal.SIGTERM)
        wait_until(lambda: not any(map(alive, processes)), "every process to end")


def test_home_in_use_is_refused_and_left_running(cluster, client):
    with pytest.raises(graphmill.Unavailable, match="in use by another Graphmill"):
        launch(cluster.home, devices=[])
    assert client.workers()


def test_port_in_use_is_named(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(AssertionError, match=f"cannot listen on 127.0.0.1:{port}"):
            start([*GRAPHMILL, "scheduler", "--home", tmp_path, "--port", port], "is ready")


@pytest.mark.parametrize("devices", ["cpu", ["gpu"], [0]])
def test_unknown_devices_are_refused_before_anything_starts(devices, tmp_path):
    with pytest.raises(graphmill.InvalidInput, match="cpu"):
        launch(tmp_path / "home", devices)
    assert not (tmp_path / "home").exists()
