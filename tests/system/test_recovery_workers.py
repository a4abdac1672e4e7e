"""Workers that vanish, hang or die of their jobs. Each test takes over what the last one left."""

import uuid
from contextlib import ExitStack, closing, contextmanager

import pytest

import graphmill
from tests.cluster import Fleet, wait_until
from tests.relays import Relay
from tests.services import family
from tests.system import gated, toys
from tests.system.gated import Gate
from tests.system.lessons import Lesson

LEASE_SECONDS = 4


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        gated.install(
            tmp_path_factory.mktemp("gates"), stack.enter_context(pytest.MonkeyPatch.context())
        )
        settings = {"heartbeat_seconds": 0.5, "lease_seconds": LEASE_SECONDS}
        fleet = stack.enter_context(Fleet(tmp_path_factory.mktemp("fleet"), **settings))
        fleet.start_scheduler(wait=False)
        fleet.relay = stack.enter_context(closing(Relay(fleet.port)))
        fleet.box = fleet.start_worker("cpu", url=fleet.relay.url)
        yield fleet


@pytest.fixture
def session(fleet):
    fleet.box.wait_ready()
    return fleet.client.session(uuid.uuid4().hex, compile="never")


@pytest.fixture
def reader(session):
    return session.add_graph("read", gated.reader())


@pytest.fixture
def writer(session):
    return session.add_graph("write", gated.writer())


@contextmanager
def frozen(fleet):
    fleet.box.freeze()
    try:
        processes = family(fleet.box.pid)
        wait_until(lambda: all(process.status() == "stopped" for process in processes))
        yield
    finally:
        fleet.box.thaw()


def cut_off(fleet):
    return fleet.relay.partition()


@pytest.mark.parametrize("silence", [pytest.param(frozen, marks=pytest.mark.slow), cut_off])
def test_silent_worker_is_replaced_and_its_late_write_counts_once(fleet, session, writer, silence):
    writer.run(toys.row(1))
    gate = Gate()
    job, after = writer.submit_many([gate.row, toys.row(2)])
    silent = gate.holder(job, fleet.client)
    with silence(fleet):
        gate.open()
        wait_until(lambda: not fleet.client.workers(), "the lease to expire")
        assert job.status() == "queued"
    assert (job.wait(), after.wait()) == ("succeeded", "succeeded")
    assert job.info().worker != silent.id
    assert session.get_variable("total").item() == 1 + gate.number + 2


@pytest.mark.slow
def test_job_that_outlasts_its_lease_and_its_deadline_runs_once(fleet, reader):
    reader.run(toys.row(1))
    gate = Gate()
    job = reader.submit(gate.row, deadline=LEASE_SECONDS)
    worker = gate.holder(job, fleet.client)
    attempts, until = job.info().attempts, worker.seen_at + 1.5 * LEASE_SECONDS
    wait_until(lambda: all(live.seen_at > until for live in fleet.client.workers()), "heartbeats")
    assert gate.entries() == [worker.pid]
    gate.open()
    assert job.result()["output"] == 2 * gate.number
    assert (job.info().worker, job.info().attempts) == (worker.id, attempts)


def test_step_that_misses_its_deadline_behind_a_long_one_changes_nothing(fleet, session, writer):
    gate = Gate()
    gate.holder(writer.submit(gate.row), fleet.client)
    late, patient = writer.submit(toys.row(1), deadline=0.1), writer.submit(toys.row(2))
    with pytest.raises(graphmill.JobFailed, match="deadline"):
        late.result()
    gate.open()
    patient.result()
    assert session.get_variable("total").item() == gate.number + 2


def test_step_past_its_time_limit_is_undone_and_its_neighbours_stand(session, writer):
    writer.run(toys.row(1))
    session.pause()
    before = writer.submit(toys.row(2))
    endless = writer.submit(Gate().row, time_limit=0.5)
    after = writer.submit(toys.row(4))
    session.resume()
    with pytest.raises(graphmill.JobFailed, match=r"time_limit of 0\.5 s"):
        endless.result()
    assert (before.wait(), after.wait()) == ("succeeded", "succeeded")
    assert session.get_variable("total").item() == 1 + 2 + 4


def test_cancelled_reader_ends_at_once_and_cannot_keep_its_worker(fleet, reader):
    gate = Gate()
    stuck = reader.submit(gate.row)
    gate.holder(stuck, fleet.client)
    behind = reader.submit(toys.row(3))
    assert stuck.cancel()
    assert behind.result()["output"] == 6
    assert stuck.status() == "cancelled"


def test_cancelling_running_steps_leaves_exactly_those_that_succeeded(fleet, session, writer):
    writer.run(toys.row(1))
    gate = Gate()
    numbers = [gate.number, 2, 4, 8]
    jobs = writer.submit_many(map(toys.row, numbers))
    gate.holder(jobs[0], fleet.client)
    assert fleet.client.cancel_jobs(session, writer) == len(jobs)
    assert jobs[0].status() == "running"
    gate.open()
    taken = [number for number, job in zip(numbers, jobs, strict=True) if job.wait() == "succeeded"]
    assert session.get_variable("total").item() == 1 + sum(taken)


@pytest.mark.slow
def test_job_that_kills_its_worker_fails_after_three_lone_runs_and_harms_no_other(fleet, session):
    lesson = Lesson(fleet.client)
    lesson.learn(3)
    graph = session.add_graph("read", gated.reader(), max_batch=8)
    gate = Gate("deadly")
    first, deadly, last = graph.submit_many([toys.row(1), gate.row, toys.row(2)])
    lesson.submit(3)
    with pytest.raises(graphmill.JobFailed, match=r"alone 3 times.*signal 9"):
        deadly.result()
    assert len(gate.entries()) >= 1 + 3
    assert toys.values([first.result(), last.result()]) == [2, 4]
    lesson.check()
