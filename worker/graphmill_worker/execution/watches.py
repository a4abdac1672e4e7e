"""Ends a task that is no longer wanted, or that is past a limit.

The task's own thread calls `check` wherever it could otherwise stay for long: in a graph's loops,
between replayed writes, and while it waits for the device or the store. One operator cannot be
interrupted, so another thread asks `overdue` whether only a restart will free the device.
"""

import math
import time
from _thread import LockType
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from threading import Event, Lock, get_ident
from typing import NamedTuple

from graphmill_models import ids
from graphmill_models.api.protocol import Outcome, Report, Task, Work
from graphmill_models.errors import JobFailed, StorageFull
from graphmill_worker.data.upstream import HandedBack, LeaseLost

PATIENCE_SECONDS = 10.0
"""How long a task keeps its slot while the store fails. One that computed longer waits as long."""

_FULL_SECONDS = 2.0
"""Another job's upload can fill the store for a moment, until it fails and is removed."""

_CHECK_SECONDS = 0.1

BATCH_MATES_SECONDS = 5.0
"""How long a batch may run on after some of its jobs were cancelled. Those may be endless."""

_LIMIT_GRACE_SECONDS = 0.25
"""Past a time limit, enough for a loop to come round and stop by itself."""

_LOADING_GRACE_FACTOR = 5
"""A download or a build is sure to end, so it is given longer than a batch."""

_current: ContextVar["Watch | None"] = ContextVar("watch", default=None)


class _RunningJobs(NamedTuple):
    jobs: Sequence[Work]
    started: float
    thread: int


class Interruption(Exception):
    """Why a task must leave the device, and what it then has to report."""

    def __init__(self, reason: str, report: Report) -> None:
        super().__init__(reason)
        self.report = report


class Watch:
    def __init__(self, task: Task, note_holder: Callable[[int | None], None]) -> None:
        self.task, self._note_holder = task, note_holder
        self.device_seconds = 0.0
        self._jobs = {job.id: job for job in task.jobs}
        self._cancelled_at: dict[int, float] = {}
        self._lost_at = self._unwanted_at = self._holding_since = math.inf
        self._spent: dict[int, float] = {}
        self._batch: _RunningJobs | None = None
        self._storing: Work | None = None
        self._refused_seconds = 0.0
        self.nudged = False
        """The scheduler may have news for it."""

    def hold(self, jobs: Iterable[Work]) -> None:
        """For a task that generates, whose jobs come and go."""
        self.task.jobs = list(jobs)
        self._jobs = {job.id: job for job in self.task.jobs}
        cancelled = self._cancelled_at.copy()
        self._cancelled_at = {job: at for job, at in cancelled.items() if job in self._jobs}
        self._refused_seconds, self._unwanted_at = 0.0, self._lost_at
        self.cancel(())

    def cancel(self, jobs: Collection[int]) -> None:
        now = time.monotonic()
        for job in self._jobs.keys() & jobs:
            self._cancelled_at.setdefault(job, now)
        if self._jobs and len(self._cancelled_at) == len(self._jobs):
            self._unwanted_at = min(self._unwanted_at, now)

    def lose_lease(self) -> None:
        self._lost_at = min(self._lost_at, time.monotonic())
        self._unwanted_at = min(self._unwanted_at, self._lost_at)
        self.cancel(self._jobs)

    def cancelled(self, job_id: int) -> bool:
        return job_id in self._cancelled_at

    @property
    def lost(self) -> bool:
        return self._lost_at < math.inf

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Makes it this thread's, for code that is too deep to be handed it."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def holding_device(self) -> Iterator[None]:
        self._note_holder(self.task.id)
        self._holding_since = time.monotonic()
        try:
            yield
        finally:
            self.device_seconds += time.monotonic() - self._holding_since
            self._holding_since = math.inf
            self._note_holder(None)

    @contextmanager
    def running(self, jobs: Sequence[Work]) -> Iterator[None]:
        # The parts of a job that was split share its one time limit.
        alone = len(jobs) == 1
        started = time.monotonic() - (self._spent.get(jobs[0].id, 0.0) if alone else 0.0)
        self._batch = _RunningJobs(jobs, started, get_ident())
        try:
            yield
        finally:
            self._batch = None
            if alone:
                self._spent[jobs[0].id] = time.monotonic() - started

    @contextmanager
    def storing(self, job_id: int) -> Iterator[None]:
        self._storing = self._jobs[job_id]
        try:
            yield
        finally:
            self._storing = None

    def check(self) -> None:
        """Raises `Interruption` inside a batch, and else `LeaseLost`, if the task must stop."""
        if self.lost:
            raise LeaseLost("the scheduler has taken its lease back")
        if (batch := self._batch) and batch.thread == get_ident():
            now = time.monotonic()
            if interruption := self._past_limit(batch, now) or self._abandoned(batch, now):
                raise interruption
        elif self._unwanted_at < math.inf:
            raise HandedBack("all of its jobs were cancelled")

    def check_refusal(self, seconds: float, problem: Exception) -> None:
        """Counts more time in which a scheduler that is up would not serve the task's request."""
        self.check()
        self._refused_seconds += seconds
        if isinstance(problem, StorageFull) and self._refused_seconds > _FULL_SECONDS:
            if self._storing:
                raise JobFailed(f"the store is full: {problem}")
            if self._holding_since < math.inf:
                # It is saving a session in order to evict it, and a replay will do as well.
                raise problem
        if (job := self._storing) and job.time_limit:
            left = max(0.0, job.time_limit - self._spent.get(job.id, 0.0))
            if self._refused_seconds > left:
                raise JobFailed(f"its time_limit of {job.time_limit:g} s passed while {problem}")
        if self._refused_seconds > max(PATIENCE_SECONDS, self.device_seconds):
            raise HandedBack(str(problem))

    def overdue(self, now: float, grace: Callable[[], float]) -> Interruption | None:
        """Why the process must end. Unwanted work may first run on for `grace()` seconds."""
        if (batch := self._batch) is not None:
            late = self._past_limit(batch, now, _LIMIT_GRACE_SECONDS)
            return late or (self._abandoned(batch, now, grace()) if self._cancelled_at else None)
        seconds = now - max(self._unwanted_at, self._holding_since)
        if seconds > 0 and seconds > _LOADING_GRACE_FACTOR * grace():
            report = Report(loading=now - self._holding_since, handed_back=True)
            return Interruption("a task that nobody wants kept the device while loading", report)
        return None

    def _past_limit(self, batch: _RunningJobs, now: float, grace: float = 0) -> Interruption | None:
        seconds = now - batch.started
        limit = min((job.time_limit for job in batch.jobs if job.time_limit), default=math.inf)
        if seconds <= limit + grace:
            return None
        failure = JobFailed(f"the job ran for longer than its time_limit of {limit:g} s")
        reason = f"{_name(batch.jobs)} passed a time limit of {limit:g} s"
        return Interruption(reason, Report(blame(batch.jobs, failure), seconds))

    def _abandoned(self, batch: _RunningJobs, now: float, grace: float = 0) -> Interruption | None:
        """The jobs that are still wanted get no outcome, so they are queued again unblamed."""
        if not self._cancelled_at:
            return None
        cancelled = [job for job in batch.jobs if job.id in self._cancelled_at]
        times = [self._cancelled_at[job.id] for job in cancelled]
        due = min(times, default=math.inf) + BATCH_MATES_SECONDS
        if len(cancelled) == len(batch.jobs):
            due = min(due, max(times))
        if now < due + grace:
            return None
        outcomes = [Outcome(job.id, "cancelled") for job in cancelled]
        reason = f"{_name(batch.jobs)} ran on when it was no longer wanted"
        return Interruption(reason, Report(outcomes, now - batch.started))


def current() -> Watch | None:
    return _current.get()


def check(*_: object) -> None:
    """`Watch.check`, if this thread is performing a task. It can serve as a module's hook."""
    if watch := _current.get():
        watch.check()


class FairLock:
    """A plain lock goes back to a thread that has only just let go, however long others wait."""

    def __init__(self) -> None:
        self._next_in_line, self._lock = Lock(), Lock()

    @contextmanager
    def held(self, watch: Watch | None = None) -> Iterator[None]:
        with ExitStack() as until_done:
            with locked(self._next_in_line, watch):
                until_done.enter_context(locked(self._lock, watch))
            yield


@contextmanager
def locked(lock: LockType, watch: Watch | None) -> Iterator[None]:
    """Holds the lock. A task stops waiting for it once nobody wants the task."""
    while not lock.acquire(timeout=_CHECK_SECONDS):
        if watch:
            watch.check()
    try:
        yield
    finally:
        lock.release()


def wait(event: Event, watch: Watch | None) -> None:
    while not event.wait(_CHECK_SECONDS):
        if watch:
            watch.check()


def blame(jobs: Sequence[Work], error: JobFailed) -> list[Outcome]:
    """A job that ran alone fails. Several become suspects, and each runs again alone."""
    if len(jobs) == 1:
        return [Outcome(jobs[0].id, "failed", error=error.failure())]
    return [Outcome(job.id, "suspect") for job in jobs]


def _name(jobs: Sequence[Work]) -> str:
    first = f"job {ids.job_id(jobs[0].id)}"
    return first if len(jobs) == 1 else f"the batch of {first} and {len(jobs) - 1} more"
