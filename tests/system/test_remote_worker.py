"""A worker on another box: two network namespaces of the test's own, joined by one cable."""

import os
import re
import secrets
import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import graphmill
from tests.cluster import DEVICE, GRAPHMILL, SHORT_LEASES, wait_until
from tests.services import Service, clean_environment, require
from tests.system import toys
from tests.system.namespaces import inside, ip

SERVER, REMOTE = "10.0.0.1", "10.0.0.2"
URL = f"http://{SERVER}:8470"


class Boxes:
    """Neither has any route but to the other."""

    def __init__(self, folder, endings):
        self._folder, self._endings = folder, endings
        self.server, self.remote = (f"graphmill-{secrets.token_hex(6)}" for _ in range(2))
        for box in (self.server, self.remote):
            ip(f"netns add {box}")
            endings.callback(ip, f"netns delete {box}")
        ip(f"-n {self.server} link add cable type veth peer name cable netns {self.remote}")
        for box, address in ((self.server, SERVER), (self.remote, REMOTE)):
            ip(f"-n {box} address add {address}/30 dev cable")
            ip(f"-n {box} link set cable up")
            ip(f"-n {box} link set lo up")

    def start(self, box, command, word, environment):
        command, log = ["ip", "netns", "exec", box, *command], self._folder / f"{box}.log"
        service = Service(command, log, lambda: word in service.output(), env=environment)
        self._endings.callback(lambda: print(service.output()))
        self._endings.callback(service.kill)
        return service.start()

    @contextmanager
    def partitioned(self):
        """Packets vanish, and neither end's connections are told."""
        ip(f"-n {self.server} address delete {SERVER}/30 dev cable")
        ip(f"-n {self.server} address add {SERVER}/32 dev lo")
        yield
        ip(f"-n {self.server} address add {SERVER}/30 dev cable")


@pytest.fixture
def boxes(tmp_path):
    require(shutil.which("ip") and os.geteuid() == 0, "iproute2, with root's rights,")
    require(shutil.which("redis-server"), "redis-server")
    with ExitStack() as endings:
        yield Boxes(tmp_path, endings)


@pytest.mark.slow
def test_a_worker_joins_with_a_url_and_a_token_and_survives_a_partition(boxes, tmp_path):
    home = tmp_path / "home"
    up = [*GRAPHMILL, "up", "--host", "0.0.0.0", "--home", home, "--devices", "none"]
    server = boxes.start(boxes.server, up, "worker --url", clean_environment(**SHORT_LEASES))
    token = (home / "token").read_text().strip()
    [invited] = re.findall(r"GRAPHMILL_TOKEN=(\w+) graphmill worker", server.output())
    assert invited != token

    # `ip netns exec` gives it mounts of its own, in which an empty folder hides the home.
    hidden = ["sh", "-c", 'mount -t tmpfs empty "$0" && exec "$@"', home]
    join = [*hidden, *GRAPHMILL, "worker", "--url", URL, "--devices", DEVICE]
    environment = clean_environment(token=invited) | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    supervisor = boxes.start(boxes.remote, join, "ready on", environment)
    assert os.listdir(f"/proc/{supervisor.pid}/root{home}") == []

    with inside(boxes.server), graphmill.connect(URL, token) as client:
        [first] = client.workers()
        scale = client.session("reads").add_graph("g", toys.scale(), compile="never")
        counter = client.session("writes").add_graph("g", toys.counter())
        large, one = np.arange(500_000, dtype=np.float32)[:, None], np.ones(1, np.float32)
        np.testing.assert_array_equal(scale.run(large)["output"], 2 * large)
        assert toys.values(counter.run(one) for _ in range(3)) == [1, 3, 7]

        with boxes.partitioned():
            read, writes = scale.submit(large + 1), [counter.submit(one) for _ in range(3)]
            wait_until(lambda: not client.workers(), "the worker to expire")
            assert {job.status() for job in (read, *writes)} == {"queued"}

        assert toys.values(job.result() for job in writes) == [15, 31, 63]
        np.testing.assert_array_equal(read.result()["output"], 2 * large + 2)
        [second] = client.workers()
    assert (supervisor.running, second.id != first.id) == (True, True)
