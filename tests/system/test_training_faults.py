"""200 steps end as a plain loop's do, whatever dies or is lost on the way."""

import random
import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

import graphmill
from graphmill_models.api.jobs import SUBMIT
from tests.cluster import Fleet
from tests.system.learners import (
    Loop,
    add_training,
    assert_curve_is,
    assert_trained_as,
    submit_steps,
)

STEPS = 200
AHEAD = 15


class LossyProxy(socketserver.ThreadingTCPServer):
    """Hangs up in place of every other reply to requests for one path, starting with the first."""

    daemon_threads = True

    def __init__(self, url, path):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.path = urlsplit(url), path.encode()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = self.dropped = 0


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client, doomed = self.server, self.request, False
        address = proxy.upstream.hostname, proxy.upstream.port
        with socket.create_connection(address) as scheduler, suppress(ConnectionError):
            while True:
                source = select.select([client, scheduler], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is client and data.startswith(b"POST " + proxy.path):
                    proxy.requests += 1
                    doomed = proxy.requests % 2 == 1
                elif source is scheduler and doomed and data.startswith(b"HTTP/1.1 2"):
                    proxy.dropped += 1
                    return
                (scheduler if source is client else client).sendall(data)


@pytest.fixture(scope="module")
def loop():
    return Loop().train(range(STEPS))


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("box")) as fleet:
        fleet.start_scheduler()
        fleet.start_worker()
        yield fleet


def test_a_submit_whose_reply_is_dropped_is_sent_again_and_steps_once(cluster, session, loop):
    train = add_training(session)
    with LossyProxy(cluster.url, SUBMIT.path.format(session=session.name, graph="train")) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            with graphmill.connect(proxy.url) as client:
                lossy = client.session(session.name).graph("train")
                for start in range(0, STEPS, 40):
                    submit_steps(lossy, range(start, start + 40))
        finally:
            proxy.shutdown()
    assert (proxy.dropped, proxy.requests) == (5, 10)
    assert_trained_as(session, loop)
    assert_curve_is(train, loop)


@pytest.mark.slow
def test_the_worker_is_killed_at_several_points(box, loop):
    session = box.client.session("killed", checkpoint_every=30)
    train, jobs = add_training(session), []
    points = [start + random.Random(start).randrange(40) for start in (0, 60, 120)]
    for point in points:
        jobs += submit_steps(train, range(len(jobs), point + AHEAD))
        jobs[point].result()
        box.kill_worker_process()
    jobs += submit_steps(train, range(len(jobs), STEPS))
    assert_trained_as(session, loop)
    assert_curve_is(train, loop)
    assert len({jobs[at].info().worker for at in [*points, -1]}) == len(points) + 1


@pytest.mark.slow
def test_every_process_is_killed(box, loop):
    session = box.client.session("blackout", checkpoint_every=70)
    train = add_training(session)
    submit_steps(train, range(100))[-1].result()
    submit_steps(train, range(100, 100 + AHEAD))
    session.pause()
    submit_steps(train, range(100 + AHEAD, STEPS))
    for service in box.services:
        service.freeze()
    for service in box.services:
        service.kill()
    for service in box.services:
        service.start()
    assert session.info().version >= 100
    session.resume()
    assert_trained_as(session, loop)
    assert_curve_is(train, loop)
