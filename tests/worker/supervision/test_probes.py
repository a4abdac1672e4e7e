"""A supervisor's probes and its warning signal, with stand-ins for its worker processes."""

import signal
import socket
import sys

import pytest

from graphmill_models.errors import InvalidInput
from graphmill_worker.supervision import probes
from tests.services import Service, clean_environment, spare_port, status_of, wait_until

SUPERVISOR = """
import sys
from graphmill_worker.__main__ import main
from graphmill_worker.supervision import templates

templates.COMMAND = [sys.executable, "-c", sys.argv[1]]
sys.exit(main())
"""
TEMPLATE = """
import os, signal, sys, time
from graphmill_worker.supervision import templates
from graphmill_worker.supervision.holder import DeviceHolder

def wait_for(name):
    while True:
        try:
            return os.unlink(name)
        except FileNotFoundError:
            time.sleep(0.01)

def work(_):
    signal.signal(signal.SIGUSR1, lambda *_: open(f"told-{os.getpid()}", "w").close())
    wait_for("join")
    DeviceHolder(int(sys.argv[3])).joined = True
    print("joined", flush=True)
    wait_for("leave")
    print("left", flush=True)
    os._exit(0)

templates.serve(int(sys.argv[1]), int(sys.argv[2]), work)
"""


@pytest.fixture
def nobody():
    """The URL of a port that the test holds, and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_it_is_ready_while_every_device_has_a_worker_and_a_warning_is_not_counted(tmp_path, nobody):
    def let_one(word):
        (tmp_path / word).touch()
        wait_until(lambda: not (tmp_path / word).exists(), f"a worker to {word}")

    def wait_for(status, path="readyz"):
        wait_until(lambda: status_of(f"http://{address}/{path}") == status, f"a {status}")

    address = f"127.0.0.1:{spare_port()}"
    environment = clean_environment(devices="cpu,cpu", probes=address, url=nobody)
    command = [sys.executable, "-c", SUPERVISOR, TEMPLATE]
    supervisor = Service(command, tmp_path / "log", env=environment, cwd=tmp_path).start()
    try:
        wait_for(200, "healthz")
        wait_for(404, "metrics")
        let_one("join")
        wait_until(lambda: "joined" in supervisor.output())
        wait_for(503)
        let_one("join")
        wait_for(200)
        let_one("leave")
        wait_for(503)
        let_one("join")
        wait_for(200)

        supervisor.process.send_signal(signal.SIGUSR1)
        wait_for(503)
        wait_until(lambda: len(list(tmp_path.glob("told-*"))) == 2, "both to be told to drain")
        supervisor.process.send_signal(signal.SIGTERM)
        supervisor.process.send_signal(signal.SIGUSR1)
        let_one("leave")
        wait_until(lambda: supervisor.output().count("left") == 2)
        let_one("leave")
        assert (supervisor.wait(), supervisor.output().count("left")) == (0, 3)
    finally:
        supervisor.kill()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InvalidInput, match=f"cannot answer probes on 127.0.0.1, port {port}"):
            probes.serve("127.0.0.1", port, lambda: None)
