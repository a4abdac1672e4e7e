"""Watches one task from outside, for cancelled jobs and for batches that run too long."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphmill_models import ids
from graphmill_models.api.protocol import Outcome, Report, Task, Work
from graphmill_models.errors import JobFailed

ABANDON_SECONDS = 5.0
"""How long a batch that nobody wants may run on. A restart costs about as much."""


class _RunningJobs(NamedTuple):
    jobs: Sequence[Work]
    started: float


class Interruption(NamedTuple):
    """Why a batch must be stopped, which only the end of the process can do."""

    reason: str
    report: Report


class Watch:
    def __init__(self, task: Task, note_holder: Callable[[int | None], None]) -> None:
        self._task, self._writes, self._note_holder = task.id, task.writes, note_holder
        self._jobs = {job.id for job in task.jobs}
        self._cancelled_at: dict[int, float] = {}
        self._spent: dict[int, float] = {}
        self._batch: _RunningJobs | None = None

    def cancel(self, jobs: Collection[int]) -> None:
        for job in self._jobs.intersection(jobs):
            self._cancelled_at.setdefault(job, time.monotonic())

    def cancelled(self, job_id: int) -> bool:
        return job_id in self._cancelled_at

    @contextmanager
    def holding_device(self) -> Iterator[None]:
        self._note_holder(self._task)
        try:
            yield
        finally:
            self._note_holder(None)

    @contextmanager
    def running(self, jobs: Sequence[Work]) -> Iterator[None]:
        # The parts of a job that was split share its one time limit.
        alone = len(jobs) == 1
        started = time.monotonic() - (self._spent.get(jobs[0].id, 0.0) if alone else 0.0)
        self._batch = _RunningJobs(jobs, started)
        try:
            yield
        finally:
            self._batch = None
            if alone:
                self._spent[jobs[0].id] = time.monotonic() - started

    def interruption(self, now: float) -> Interruption | None:
        batch = self._batch
        # A write that is replayed has ended already, and is none of this task's jobs.
        jobs = [job for job in batch.jobs if job.id in self._jobs] if batch else []
        if not batch or not jobs:
            return None
        seconds = now - batch.started
        limit = min((job.time_limit for job in jobs if job.time_limit), default=None)
        if limit and seconds > limit:
            failure = JobFailed(f"the job ran for longer than its time_limit of {limit:g} s")
            reason = f"{_name(jobs)} passed a time limit of {limit:g} s"
            return Interruption(reason, Report(blame(jobs, failure), seconds))
        last_wanted = max(self._cancelled_at.get(job.id, now) for job in jobs)
        if not self._writes and now - last_wanted > ABANDON_SECONDS:
            outcomes = [Outcome(job.id, "cancelled") for job in jobs]
            return Interruption(f"{_name(jobs)} ran on after a cancel", Report(outcomes, seconds))
        return None


def blame(jobs: Sequence[Work], error: JobFailed) -> list[Outcome]:
    """A job that ran alone fails. Several become suspects, and each runs again alone."""
    if len(jobs) == 1:
        return [Outcome(jobs[0].id, "failed", error=error.failure())]
    return [Outcome(job.id, "suspect") for job in jobs]


def _name(jobs: Sequence[Work]) -> str:
    first = f"job {ids.job_id(jobs[0].id)}"
    return first if len(jobs) == 1 else f"the batch of {first} and {len(jobs) - 1} more"
