"""Jobs that would keep a worker for ever, and a bystander's job that needs the same worker."""

import uuid
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import graphmill
from graphmill_models.limits import MIB
from graphmill_scheduler.policy import deaths
from tests.chaos import hogs
from tests.cluster import Fleet, wait_until
from tests.system import gated
from tests.system.gated import Gate


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        gated.install(tmp_path_factory.mktemp("gates"), patch)
        fleet = stack.enter_context(Fleet(tmp_path_factory.mktemp("fleet"), lease_seconds=10))
        fleet.scheduler = fleet.start_scheduler(wait=False)
        fleet.box = fleet.start_worker("cpu")
        fleet.bystander = fleet.client.session("bystander").add_graph("g", gated.reader())
        yield fleet


@pytest.fixture
def session(fleet):
    return fleet.client.session(uuid.uuid4().hex, compile="never")


@contextmanager
def freeing_the_worker(fleet, *, gently=True):
    """Gives a function that submits the bystander's job, which must then succeed."""
    fleet.bystander.run(hogs.number(1))
    [before], jobs = fleet.workers(), []
    yield lambda: jobs.append(fleet.bystander.submit(hogs.number(3))) or jobs[0]
    assert jobs[0].result(60)["output"] == 6
    assert (jobs[0].info().worker == before.id) == gently


def endless(fleet, session, program):
    """A graph, and a job of it that is going round its loop."""
    graph = session.add_graph("g", program)
    graph.run(hogs.number(2))
    [worker] = fleet.workers()
    process = psutil.Process(worker.pid)
    idle = process.cpu_times().user
    job = graph.submit(hogs.FOR_EVER)
    wait_until(lambda: process.cpu_times().user > idle + 0.1, "the loop to run")
    return graph, job


def test_deleting_a_session_stops_its_endless_loop(fleet, session):
    with freeing_the_worker(fleet) as bystander:
        endless(fleet, session, hogs.counter())
        bystander()
        session.delete()


def test_cancel_stops_an_endless_step_and_undoes_it(fleet, session):
    with freeing_the_worker(fleet) as bystander:
        graph, job = endless(fleet, session, hogs.tally())
        bystander()
        assert job.cancel()
    assert graph.run(hogs.number(3))["output"] == 3
    assert session.get_variable("total").item() == 2 + 3


def test_time_limit_finds_the_endless_row_of_a_batch(fleet, session):
    graph = session.add_graph("g", hogs.counter(), max_batch=4)
    graph.run(hogs.number(1))
    first, guilty = graph.submit_many([hogs.number(2), hogs.FOR_EVER], time_limit=0.5)
    with pytest.raises(graphmill.JobFailed, match=r"time_limit of 0\.5 s"):
        guilty.result(60)
    assert first.result()["output"] == 2
    assert graph.info().notice is None


def charged(fleet):
    return sum(tenant.device_seconds for tenant in fleet.client.tenants())


@pytest.mark.slow
@pytest.mark.parametrize("end", ["delete", "cancel"])
def test_step_stuck_in_one_operator_costs_a_restart_and_no_other_job(fleet, session, end):
    with freeing_the_worker(fleet, gently=False) as bystander:
        gate = Gate()
        job = session.add_graph("g", gated.writer()).submit(gate.row)
        gate.holder(job, fleet.client)
        waiting = bystander()
        wait_until(lambda: waiting.status() == "running", "the other slot to be taken")
        before = charged(fleet)
        session.delete() if end == "delete" else job.cancel()
    assert waiting.info().attempts == 2
    assert len(gate.entries()) == 1
    assert charged(fleet) >= before + deaths.RESTART_SECONDS
    if end == "cancel":
        assert (job.status(), session.get_variable("total").item()) == ("cancelled", 0)


def test_outputs_that_the_store_has_no_room_for_fail_their_jobs(fleet, session):
    graph = session.add_graph("g", hogs.fountain(32 * MIB))
    with fleet.scheduler.files_limited(16 * MIB), freeing_the_worker(fleet) as bystander:
        jobs = graph.submit_many([hogs.number(1), hogs.number(2)])
        bystander()
        for job in jobs:
            with pytest.raises(graphmill.JobFailed, match=r"store is full.*File too large"):
                job.result(60)


@pytest.mark.slow
def test_checkpoint_that_the_store_has_no_room_for_waits_and_loses_no_step(fleet, session):
    session.add_graph("g", hogs.tally(32 * MIB)).run(hogs.number(2))
    handed_back = fleet.box.output().count("handing a task back")
    with fleet.scheduler.files_limited(16 * MIB), freeing_the_worker(fleet) as bystander:
        read = session.get_variable("total", wait=False)
        wait_until(lambda: fleet.box.output().count("handing a task back") > handed_back)
        bystander()
    assert (read.result(60) == 2).all()


@contextmanager
def store_down(fleet):
    blobs, away = fleet.home / "blobs", fleet.home / "away"
    blobs.rename(away)
    blobs.touch()
    try:
        yield
    finally:
        blobs.unlink()
        away.rename(blobs)


def test_uploads_to_a_failing_store_end_with_their_jobs_or_outlast_the_outage(fleet, session):
    graph = session.add_graph("g", hogs.fountain(MIB))
    graph.run(hogs.number(0))
    with freeing_the_worker(fleet) as bystander, store_down(fleet):
        patient = graph.submit(hogs.number(1))
        wait_until(lambda: patient.status() == "running")
        with pytest.raises(graphmill.JobFailed, match=r"time_limit of 1 s passed while .* store"):
            graph.submit(hogs.number(2), time_limit=1).result(60)
        unwanted = graph.submit(hogs.number(3))
        wait_until(lambda: unwanted.status() == "running")
        unwanted.cancel()
        bystander().wait(60)
    assert (patient.result(60)["output"] == 1).all()
