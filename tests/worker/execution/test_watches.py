from types import SimpleNamespace

import pytest

from graphmill_models.api.protocol import Task, Work
from graphmill_worker.execution import watches


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watches, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def watching(*jobs, writes=False):
    task = Task(1, "run", "acme", 1, "s", 0, 0, 0, 1, writes, list(jobs))
    return watches.Watch(task, lambda _: None)


def statuses(watch, now):
    interruption = watch.interruption(now)
    return interruption and {each.id: each.status for each in interruption.report.outcomes}


def test_overrun_fails_a_lone_job_and_only_suspects_a_batch():
    limited, free = Work(1, time_limit=2), Work(2)
    watch = watching(limited, free)
    with watch.running([limited, free]):
        assert statuses(watch, 1.9) is None
        assert statuses(watch, 2.1) == {1: "suspect", 2: "suspect"}
    with watch.running([limited]):
        assert statuses(watch, 2.1) == {1: "failed"}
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
        assert statuses(watch, 100.6) == {1: "failed"}


def test_replayed_write_has_no_limit():
    watch = watching(Work(5))
    with watch.running([Work(1, time_limit=1)]):
        assert statuses(watch, 100) is None


@pytest.mark.parametrize(
    ("cancelled", "writes", "expected"),
    [([1, 2], False, {1: "cancelled", 2: "cancelled"}), ([1], False, None), ([1, 2], True, None)],
)
def test_batch_is_abandoned_only_if_it_reads_and_nobody_wants_it(cancelled, writes, expected):
    jobs = [Work(1), Work(2)]
    watch = watching(*jobs, writes=writes)
    with watch.running(jobs):
        watch.cancel(cancelled)
        assert watch.cancelled(1)
        assert statuses(watch, watches.ABANDON_SECONDS - 1) is None
        assert statuses(watch, watches.ABANDON_SECONDS + 1) == expected
