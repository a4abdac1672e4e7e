"""Callers that stall or crowd, and a disk that fills, hold up nobody else."""

import base64
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

import graphmill
from graphmill_models import limits, tensors
from graphmill_models.api.jobs import AWAIT, Await
from graphmill_models.errors import Busy, StorageFull
from graphmill_models.http.transport import Transport
from tests.scheduler.http.scripted import OWNER, EchoWorker, User, open_fleet, session_of
from tests.scheduler.http.test_blobs import stored_bytes
from tests.services import Service, clean_environment, wait_until

TIGHT = """
from graphmill_scheduler import __main__
from graphmill_scheduler.http import admission, exchanges
admission.TURNS.update(messages=2, blobs=1)
admission.QUEUE_SECONDS, exchanges.STALL_SECONDS = 0.1, 3
__main__.main()
"""
ON_A_SMALL_DISK = [
    "unshare",
    "-Urm",
    "sh",
    "-c",
    'mount -t tmpfs -o size=96m none "$0" && exec "$@"',
]


def start(fleet, *command):
    environment = clean_environment(port=fleet.port, **fleet.settings)
    log, ready = fleet.folder / "scheduler.log", lambda: fleet._listing(fleet.url) is not None
    return fleet.adopt(Service(list(command), log, ready, env=environment)).start()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("tight"), token=OWNER) as fleet:
        start(fleet, sys.executable, "-c", TIGHT)
        yield fleet


@contextmanager
def stalled(user, path):
    with user.connect() as connection:
        connection.request("PUT", path, b"{", user.headers | {"Content-Length": 1000})
        yield connection


@pytest.mark.slow
def test_a_body_that_trickles_is_ended_and_frees_its_quota(owner, user, tenant):
    with stalled(user, f"/v1/blobs/{'0' * 64}") as connection:
        wait_until(lambda: stored_bytes(owner, tenant), "the reservation")
        with pytest.raises(ConnectionError):
            wait_until(lambda: connection.send(b"x"), "the scheduler to hang up")
    assert stored_bytes(owner, tenant) == 0


def test_stalled_requests_hold_up_only_their_tenant_whose_client_then_gets_through(
    served, owner, user, tenant
):
    with ExitStack() as stack:
        first, _ = [stack.enter_context(stalled(user, "/v1/sessions/s")) for _ in range(2)]
        wait_until(lambda: user.send("GET", "/v1/sessions").status == 429, "its turns to be taken")
        with pytest.raises(Busy, match="2 requests"):
            Transport(served.url, user.token, 0).call(AWAIT, Await(["1"]))
        owner.invite("client", "another").ok("GET", "/v1/sessions")
        EchoWorker(served).heartbeat()
        with graphmill.connect(served.url, user.token) as client:
            assert client.sessions() == []
        assert first.getresponse().status == 408


def test_long_polls_take_no_turn_while_they_sleep(served, user):
    graph = user.add_echo()
    user.ok("POST", session_of(graph) + "/pause")

    def run(number):
        while (
            reply := user.send("POST", graph + "/run", {"inputs": {"x": [number]}})
        ).status == 429:
            pass
        return reply.json["status"]

    with ThreadPoolExecutor(8) as pool:
        runs = pool.map(run, range(8))
        wait_until(lambda: user.send("GET", session_of(graph)).json.get("queued") == 8, "all")
        user.ok("POST", "/v1/cancellations", {})
        assert list(runs) == ["cancelled"] * 8


@pytest.mark.slow
def test_a_full_disk_refuses_new_work_and_deleting_frees_it(idle):
    idle.home.mkdir()
    mount = [*ON_A_SMALL_DISK, str(idle.home)]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("cannot mount a small file system")
    scheduler, user = (
        start(idle, *mount, sys.executable, "-m", "graphmill_scheduler"),
        User(idle.url),
    )
    kept, doomed = user.add_echo(), user.add_echo()
    with closing(Transport(idle.url, patience=0)) as transport, pytest.raises(StorageFull):
        transport.upload(data := bytes(100 * limits.MIB), tensors.digest(data))

    item = {"inputs": {"x": [1]}, "note": base64.b64encode(os.urandom(60_000)).decode()}
    while (reply := user.send("POST", doomed + "/jobs", {"items": [item] * 16})).status == 200:
        pass
    assert (reply.status, reply.json["type"]) == (503, "StorageFull")
    assert user.send("GET", "/readyz").status == 503

    filler = Path(f"/proc/{scheduler.pid}/root{idle.home}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(data)
    user.ok("DELETE", session_of(doomed))
    wait_until(lambda: user.send("GET", "/readyz").status == 200, "room")
    user.ok("POST", kept + "/jobs", {"items": [item] * 16})
