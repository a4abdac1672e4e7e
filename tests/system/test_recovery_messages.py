"""The scheduler publishes to one Redis and the worker reads another. The test carries the post."""

import uuid

import numpy as np
import pytest

from graphmill_models.api.protocol import NUDGE_TASK
from graphmill_models.broker.addresses import queue_name
from graphmill_models.settings import DEFAULT_PREFIX
from tests.cluster import Fleet, wait_until
from tests.services import Redis
from tests.system import toys


class Post:
    def __init__(self, fleet, source, target):
        self._fleet, self._source, self._target = fleet, source, target

    def take(self):
        """The next task's message."""
        return wait_until(self._next, "a message")

    def deliver(self, message):
        self._target.lpush(self._queue(), message)

    def finish(self, job, copies=1):
        """Carries every message until the job has ended, and gives its result."""

        def carried():
            for message in iter(self._next, None):
                for _ in range(copies):
                    self.deliver(message)
            return job.status().ended

        wait_until(carried, "the job to end")
        return job.result()

    def _next(self):
        while (message := self._source.rpop(self._queue())) and NUDGE_TASK.encode() in message:
            self.deliver(message)
        return message

    def _queue(self):
        [worker] = wait_until(self._fleet.workers, "a worker")
        return DEFAULT_PREFIX + queue_name(worker.id)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), lease_seconds=10) as fleet:
        far = fleet.adopt(Redis(tmp_path_factory.mktemp("far"))).start()
        fleet.start_scheduler(wait=False, worker_broker=far.url)
        fleet.start_worker("cpu")
        with fleet.redis.connect() as source, far.connect() as target:
            fleet.post = Post(fleet, source, target)
            yield fleet


@pytest.fixture
def session(fleet):
    return fleet.client.session(uuid.uuid4().hex)


@pytest.fixture
def counter(fleet, session):
    """Each job doubles its total, which starts at 1, and adds its input."""
    graph = session.add_graph("count", toys.counter())
    fleet.post.finish(graph.submit(np.float32([1])))
    return graph


def add(fleet, counter, number, copies=1):
    return fleet.post.finish(counter.submit(np.float32([number])), copies)["output"].item()


def test_lost_message_is_sent_again(fleet, counter):
    job = counter.submit(np.float32([5]))
    fleet.post.take()
    assert fleet.post.finish(job)["output"] == 7
    assert job.info().attempts >= 2


def test_repeated_message_writes_once(fleet, counter):
    assert [add(fleet, counter, number, copies=3) for number in (5, 1, 0)] == [7, 15, 30]


@pytest.mark.parametrize("overtaken", [False, True])
def test_late_message_writes_nothing(fleet, counter, overtaken):
    """It arrives once its lease is gone: before the new lease's message, or after."""
    job = counter.submit(np.float32([5]))
    late = fleet.post.take()
    wait_until(lambda: job.info().attempts >= 2, "another lease")
    if overtaken:
        fleet.post.finish(job)
    fleet.post.deliver(late)
    assert (add(fleet, counter, 1), add(fleet, counter, 0)) == (15, 30)
    assert job.result()["output"] == 7


def test_late_message_for_a_cancelled_write_leaves_no_trace(fleet, session, counter):
    job = counter.submit(np.float32([5]))
    late = fleet.post.take()
    assert job.cancel()
    fleet.post.deliver(late)
    assert (add(fleet, counter, 1), add(fleet, counter, 0)) == (3, 6)
