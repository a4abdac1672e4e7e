"""`graphmill scheduler` and `graphmill worker` as separate commands, with a Redis between them."""

import signal
import subprocess
import sys
import uuid

import pytest

import graphmill
from graphmill_models.broker.publisher import Publisher, task_message
from tests.cluster import GRAPHMILL, Fleet, wait_until
from tests.services import Service, alive, clean_environment, family
from tests.system import slow

TOKEN = "a-secret-for-these-tests"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), token=TOKEN) as fleet:
        flags = ["--home", fleet.home, "--port", fleet.port, "--broker", fleet.redis.url]
        fleet.scheduler = command(fleet, "scheduler", *flags, heartbeat_seconds=0.25).start()
        wait_until(fleet.is_serving, "the scheduler to start")
        flags = ["--url", fleet.url, "--devices", "cpu", "--cache", fleet.folder / "cache"]
        fleet.worker = command(fleet, "worker", *flags)
        yield fleet


@pytest.fixture
def fleet(shared):
    """Each test takes over whatever the last one left, since a worker is slow to start."""
    if not shared.worker.running:
        shared.worker.start()
    the_worker(shared)
    return shared


@pytest.fixture
def graph(shared):
    return shared.client.session(uuid.uuid4().hex).add_graph("g", slow.program(), compile="never")


def command(fleet, name, *flags, token=TOKEN, **settings):
    log = fleet.folder / f"{name}-{len(fleet.services)}.log"
    environment = clean_environment(token=token, **settings)
    return fleet.adopt(Service([*GRAPHMILL, name, *flags], log, env=environment))


def the_worker(fleet):
    (worker,) = wait_until(lambda: fleet.workers(fleet.worker), "a worker")
    return worker


@pytest.mark.slow
def test_job_cancelled_while_no_worker_is_up_never_runs(shared, graph):
    shared.worker.kill()
    wait_until(lambda: not shared.workers())
    cancelled, wanted = graph.submit(slow.MINUTES), graph.submit(slow.QUICK)
    assert cancelled.cancel()
    shared.worker.start()
    slow.check(wanted.result(), slow.QUICK)
    assert (cancelled.status(), cancelled.info().attempts) == ("cancelled", 0)


def test_celery_can_ping_a_worker(fleet):
    celery = [sys.executable, "-m", "celery", "-A", "graphmill_worker.monitor"]
    name = f"graphmill@{the_worker(fleet).id}"
    ping = [*celery, "inspect", "ping", "--timeout", "30", "--destination", name]
    answer = subprocess.check_output(ping, env=clean_environment(broker=fleet.redis.url), text=True)
    assert f"{name}: OK" in answer


def test_message_for_no_lease_is_dropped(fleet, graph):
    worker = the_worker(fleet)
    Publisher(fleet.redis.url, "graphmill:").send(task_message(worker.id, "run", 10**9, None))
    wait_until(lambda: "dropping a task" in fleet.worker.output())
    slow.check(graph.run(slow.QUICK), slow.QUICK)
    assert the_worker(fleet).id == worker.id


@pytest.mark.parametrize("mend", ["thaw", "restart"])
def test_jobs_accepted_while_redis_is_frozen_finish_on_the_same_worker(fleet, graph, mend):
    worker = the_worker(fleet)
    fleet.redis.freeze()
    jobs = graph.submit_many([slow.QUICK] * 3)
    getattr(fleet.redis, mend)()
    for job in jobs:
        slow.check(job.result(), slow.QUICK)
        assert job.info().worker == worker.id


@pytest.mark.slow
def test_report_waits_for_a_scheduler_that_was_killed(fleet, graph):
    job = slow.submit_and_see_it_compute(graph, slow.A_SECOND, the_worker(fleet))
    fleet.scheduler.restart()
    slow.check(job.result(), slow.A_SECOND)
    assert job.info().attempts == 1


def test_worker_killed_mid_batch_loses_no_job(fleet, graph):
    job = slow.submit_and_see_it_compute(graph, slow.A_SECOND, the_worker(fleet))
    others = graph.submit_many([slow.QUICK] * 5)
    killed = fleet.kill_worker_process()
    slow.check(job.result(), slow.A_SECOND)
    for other in others:
        slow.check(other.result(), slow.QUICK)
    assert job.info().attempts == 2
    assert job.info().worker != killed.id


@pytest.mark.slow
def test_job_past_its_time_limit_fails_alone(fleet, graph):
    before, endless, after = (
        graph.submit(x, time_limit=1) for x in (slow.QUICK, slow.MINUTES, slow.QUICK)
    )
    with pytest.raises(graphmill.JobFailed, match="time_limit of 1 s"):
        endless.result()
    slow.check(before.result(), slow.QUICK)
    slow.check(after.result(), slow.QUICK)


def test_worker_with_a_wrong_token_exits_with_the_reason(fleet):
    flags = ["--url", fleet.url, "--devices", "cpu", "--cache", fleet.folder / "cache"]
    stranger = command(fleet, "worker", *flags, token="not-the-token").start()
    assert stranger.wait() == 1
    assert "the scheduler refused this worker" in stranger.output()


def test_sigterm_lets_the_batch_finish_and_leaves_nothing(fleet, graph):
    job = slow.submit_and_see_it_compute(graph, slow.A_SECOND, the_worker(fleet))
    processes = family(fleet.worker.pid)
    fleet.worker.process.send_signal(signal.SIGTERM)
    assert fleet.worker.wait() == 0
    assert (job.status(), job.info().attempts) == ("succeeded", 1)
    assert fleet.workers() == []
    assert not any(map(alive, processes))
    assert TOKEN not in fleet.worker.output() + fleet.scheduler.output()
