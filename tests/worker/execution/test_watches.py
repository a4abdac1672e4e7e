from types import SimpleNamespace

import pytest

from graphmill_models.api.protocol import Task, Work
from graphmill_models.errors import JobFailed, Overloaded, StorageFull, Unavailable
from graphmill_worker.data.upstream import HandedBack, LeaseLost
from graphmill_worker.execution import watches
from graphmill_worker.process import retries

GRACE = 2


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (watches, retries):
        fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda _: None)
        monkeypatch.setattr(module, "time", fake)
    return clock


def watching(*jobs, writes=False):
    task = Task(1, "run", "acme", 1, "s", 0, 0, 0, 1, writes, list(jobs))
    return watches.Watch(task, lambda _: None)


def statuses(watch, now):
    interruption = watch.overdue(now, lambda: GRACE)
    return interruption and {each.id: each.status for each in interruption.report.outcomes}


def test_overrun_fails_a_lone_job_and_only_suspects_a_batch():
    limited, free = Work(1, time_limit=2), Work(2)
    watch = watching(limited, free)
    with watch.running([limited, free]):
        assert statuses(watch, 1.9) is None
        assert statuses(watch, 2.5) == {1: "suspect", 2: "suspect"}
    with watch.running([limited]):
        assert statuses(watch, 2.5) == {1: "failed"}
    with watch.running([free]):
        assert statuses(watch, 1e6) is None


def test_parts_of_a_split_job_share_its_limit_but_waiting_does_not_count(clock):
    job = Work(1, time_limit=2)
    watch = watching(job)
    with watch.running([job]):
        clock.now = 1.5
    clock.now = 100
    assert statuses(watch, 100) is None
    with watch.running([job]):
        assert statuses(watch, 100.4) is None
        assert statuses(watch, 101) == {1: "failed"}


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize(("cancelled", "due"), [([1, 2], 0), ([1], watches.BATCH_MATES_SECONDS)])
def test_cancelled_jobs_stop_their_batch_and_its_other_jobs_are_not_blamed(
    clock, cancelled, due, writes
):
    jobs = [Work(1), Work(2)]
    watch = watching(*jobs, writes=writes)
    with watch.running(jobs):
        watch.check()
        watch.cancel(cancelled)
        if due:
            watch.check()
        clock.now = due
        with pytest.raises(watches.Interruption):
            watch.check()
        assert statuses(watch, due + GRACE - 1) is None
        assert statuses(watch, due + GRACE + 1) == dict.fromkeys(cancelled, "cancelled")


@pytest.mark.parametrize("jobs", [[], [Work(1)]], ids=["checkpoint", "build"])
def test_lost_lease_costs_a_restart_only_if_its_task_stays_on_the_device(clock, jobs):
    watch = watching(*jobs)
    with watch.holding_device():
        assert statuses(watch, 1e6) is None
    watch.lose_lease()
    with pytest.raises(LeaseLost):
        watch.check()
    assert statuses(watch, 1e6) is None
    clock.now = 1000
    with watch.holding_device():
        assert statuses(watch, 1000 + GRACE) is None
        assert statuses(watch, 1100) == {}


def upload(clock, watch, seconds, *, scheduler_up, kind=Unavailable):
    """Each try takes a second, in which there is a heartbeat. They fail for so many seconds."""
    repeating, until = retries.Retries(), clock.now + seconds
    repeating.note_heartbeat(answered=True)

    def request():
        clock.now += 1
        repeating.note_heartbeat(answered=scheduler_up)
        if clock.now <= until:
            raise kind("it is down")
        return "stored"

    with watch.as_current(), watch.storing(1):
        return repeating.run(request)


def test_absent_scheduler_is_awaited_past_every_limit(clock):
    assert upload(clock, watching(Work(1, time_limit=2)), 1000, scheduler_up=False) == "stored"


def test_failing_store_is_awaited_for_a_while_and_then_the_task_is_handed_back(clock):
    assert upload(clock, watching(Work(1)), 5, scheduler_up=True) == "stored"
    with pytest.raises(HandedBack):
        upload(clock, watching(Work(1)), 100, scheduler_up=True)


def test_task_that_computed_for_long_waits_as_long_for_the_store(clock):
    watch = watching(Work(1))
    with watch.holding_device():
        clock.now += 200
    assert upload(clock, watch, 100, scheduler_up=True) == "stored"


def test_failing_store_counts_towards_the_time_limit(clock):
    with pytest.raises(JobFailed, match="time_limit of 2 s passed while it is down"):
        upload(clock, watching(Work(1, time_limit=2)), 5, scheduler_up=True)


@pytest.mark.parametrize("kind", [StorageFull, Overloaded], ids=["disk", "tenant's limit"])
def test_store_that_is_full_for_more_than_a_moment_fails_the_job(clock, kind):
    assert upload(clock, watching(Work(1)), 2, scheduler_up=True, kind=kind) == "stored"
    with pytest.raises(JobFailed, match="the store is full"):
        upload(clock, watching(Work(1)), 5, scheduler_up=True, kind=kind)


def test_task_does_not_keep_the_device_to_save_another_session_to_a_full_store(clock):
    watch = watching(Work(1))
    with watch.holding_device(), pytest.raises(StorageFull):
        watch.check_refusal(3, StorageFull("no room"))
