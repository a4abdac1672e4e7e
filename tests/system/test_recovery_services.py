"""Redis, PostgreSQL and the scheduler go away under load, and then the workers are replaced."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cluster import Fleet, wait_until
from tests.services import Postgres
from tests.system import toys
from tests.system.lessons import Lesson

pytestmark = pytest.mark.slow

LEASE_SECONDS = 4


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    postgres = Postgres()
    try:
        settings = {"database": postgres.start().create_database(), "lease_seconds": LEASE_SECONDS}
        with Fleet(tmp_path_factory.mktemp("fleet"), heartbeat_seconds=0.5, **settings) as fleet:
            fleet.postgres, fleet.scheduler = postgres, fleet.start_scheduler(wait=False)
            fleet.box = fleet.start_worker("cpu")
            yield fleet
    finally:
        postgres.remove()


@contextmanager
def load(client):
    """Trains and maps until the block ends, and checks both. Gives a way to see them go on."""
    lesson, done = Lesson(client), threading.Event()
    graph = client.session(uuid.uuid4().hex).add_graph("g", toys.scale(), compile="never")

    def work():
        while not done.wait(0.02):
            lesson.submit(4)
            assert toys.values(graph.map(toys.rows(20))) == toys.doubled(20)
            lesson.jobs[-1].wait()

    def see_progress():
        beyond = len(lesson.jobs) + 4
        wait_until(lambda: len(lesson.jobs) > beyond or working.done(), "more steps")

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            see_progress()
            yield see_progress
            see_progress()
        finally:
            done.set()
        working.result()
    lesson.check()


def test_wiping_redis_again_and_again_loses_no_job(fleet):
    with load(fleet.client) as see_progress:
        for _ in range(3):
            fleet.redis.wipe()
            see_progress()


def test_jobs_are_accepted_while_redis_is_down_and_run_once_it_is_back(fleet):
    lesson = Lesson(fleet.client)
    lesson.learn(2)
    fleet.redis.kill()
    lesson.submit(5)
    wait_until(lambda: lesson.jobs[2].info().attempts > 1, "the lost lease to be noticed")
    fleet.redis.start()
    lesson.check()


@pytest.mark.parametrize("part", ["postgres", "scheduler"])
def test_outage_longer_than_a_lease_fails_no_call_and_expires_no_worker(fleet, part):
    with load(fleet.client):
        [worker] = fleet.client.workers()
        getattr(fleet, part).kill()
        time.sleep(LEASE_SECONDS + 0.5)
        getattr(fleet, part).start()
    assert [live.id for live in fleet.client.workers()] == [worker.id]


def test_replacing_every_worker_in_turn_fails_no_job_and_changes_no_weight(fleet):
    """The first is sent SIGTERM. Its successor is drained through the client, and then killed."""
    second = fleet.start_worker("cpu")
    with load(fleet.client) as see_progress:
        assert fleet.box.stop() == 0
        see_progress()
        [worker] = fleet.client.workers()
        fleet.client.drain(worker.id)
        wait_until(
            lambda: [live.state for live in fleet.client.workers()] == ["drained"], "the drain"
        )
        for session in fleet.client.sessions():
            saved = [checkpoint.version for checkpoint in session.checkpoints()]
            assert max(saved, default=0) == session.info().version
        second.kill()
        fleet.box.start()
    assert fleet.client.jobs(status="failed") == []
