"""Performs the scheduler's tasks on one device: fetch, compute, upload, report.

Only the computing holds the lock, so one task's fetching and reporting overlap another's compute.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter

import torch

from graphmill_models.api.protocol import Context, ContextKey, Outcome, Report, Task
from graphmill_models.errors import Failure, InvalidInput, JobFailed
from graphmill_models.tensors import Output
from graphmill_worker.builds.build import Build
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.data.tensors import Job
from graphmill_worker.data.upstream import DamagedBlob, Source
from graphmill_worker.devices.events import EventManager
from graphmill_worker.devices.interface import Device, DevicePoisoned
from graphmill_worker.execution import loading
from graphmill_worker.execution.calls import run_calls
from graphmill_worker.execution.reads import Reader
from graphmill_worker.execution.transfers import Fetcher, note_damage, upload
from graphmill_worker.execution.turns import Runtime, Turn, Watch, describe
from graphmill_worker.execution.writes import Writer
from graphmill_worker.ops import plugins
from graphmill_worker.ops.manager import SingleOps
from graphmill_worker.state import checkpoints
from graphmill_worker.state.memory import Memory
from graphmill_worker.state.sessions import Session

__all__ = ["Executor", "Watch"]

Deliver = Callable[[Report], bool]

_REPORTED = (DevicePoisoned, loading.ReplayFailed)
"""These end a task's compute, and its report says what became of the jobs."""

_PREFETCH_SHARE = 32
"""A task that waits for its turn may put one part in so many of the budget on the device."""


class Executor:
    """Thread-safe."""

    def __init__(self, device: Device, source: Source, budget: int) -> None:
        self._device, self._source = device, source
        self._lock = threading.Lock()
        self._lost: DevicePoisoned | None = None
        """Its traceback keeps the run's tensors. Freeing one on a lost GPU aborts the process."""
        counters = Counter[str]()
        self._memory = Memory(budget, device, source, counters)
        self._runtime = Runtime(
            device,
            source,
            EventManager(device),
            self._memory,
            Compiler(device, source),
            SingleOps(device),
            counters,
        )
        self._runtime.events.init()

    def perform(self, task: Task, deliver: Deliver, watch: Watch) -> None:
        """Calls `deliver` once, unless the lease is lost or the scheduler is out of reach."""
        if task.kind == "checkpoint":
            self._checkpoint(task, deliver, watch)
            return
        report = Report()
        jobs = self._fetch(task, report)
        unsettled: Session | None = None
        stands = False
        try:
            with suppress(*_REPORTED), self._turn(task, watch, report) as turn:
                # The other slot's jobs are not to blame for a device that was lost before them.
                self._raise_if_lost()
                build = self._prepare(turn, jobs)
                if task.writes and build:
                    unsettled = turn.session
                    unsettled.settled.clear()
                self._compute(turn, build, jobs)
            if report.replay_error:
                report.outcomes.clear()
            if task.writes:
                report.outcomes.sort(key=attrgetter("id"))
            stored = upload(self._source, task.tenant, report, writes=task.writes)
            stands = deliver(report) and stored and not report.replay_error
        finally:
            if unsettled:
                self._settle(unsettled, stands)
        self._raise_if_lost()

    def contexts(self) -> list[Context]:
        """Never waits for a job."""
        return self._memory.registry.contexts()

    def counters(self) -> dict[str, int]:
        """Never waits for a job."""
        runtime = self._runtime
        return {**runtime.counters, **runtime.ops.counters, **runtime.compiler.counters}

    def operators(self) -> list[str]:
        """The custom operators that this worker's plug-ins allow."""
        return plugins.operators()

    def release(self, key: ContextKey) -> None:
        """Destroys a context without saving. One that is not here is ignored."""
        with self._settled(key.session):
            self._memory.release(key)
            self._memory.return_freed()

    def evict(self, session: int) -> None:
        """Saves the session's writes, if it is here and has any, and destroys its contexts."""
        with self._settled(session):
            if resident := self._memory.sessions.get(session):
                self._memory.evict(resident)
                self._memory.return_freed()

    def shutdown(self) -> None:
        self._runtime.compiler.close()
        with self._lock:
            self._memory.close()
            self._runtime.ops.close()
            self._runtime.events.release()

    def _fetch(self, task: Task, report: Report) -> list[Job]:
        if task.kind == "build":
            return [Job(work, {}) for work in task.jobs]
        # A single op places its own inputs, which may have to go in tiles.
        allowance = 0 if task.kind == "op" else self._memory.budget // _PREFETCH_SHARE
        kept = partial(self._find_kept, task.session)
        fetcher = Fetcher(self._source, self._device, task.tenant, allowance, kept)
        return fetcher.jobs(task.jobs, report)

    def _find_kept(self, session: int, origin: Output) -> torch.Tensor | None:
        resident = self._memory.sessions.get(session)
        kept = resident.kept.find(origin) if resident else None
        self._runtime.counters["chain_misses" if kept is None else "chain_hits"] += 1
        return kept

    def _prepare(self, turn: Turn, jobs: list[Job]) -> Build | None:
        """The task's build, on the values that it follows. Without one, no job of a graph runs."""
        task, report = turn.task, turn.report
        if task.revision is None or not jobs:
            return None
        try:
            loading.catch_up(turn)
            build = loading.ready(turn, task.revision)
            if build.written and task.kind == "run" and not task.writes:
                raise JobFailed(f"graph {build.revision.name!r} writes, but was sent as a reader")
        except (*loading.NOT_THE_JOBS_FAULT, loading.ReplayFailed):
            raise
        except Exception as error:
            self._device.check(error)
            if isinstance(error, DamagedBlob):
                note_damage(report, error.digest)
            failure = Failure(describe(error))
            report.outcomes += [Outcome(job.work.id, "failed", error=failure) for job in jobs]
            return None
        # Every time, since the report of the task that built it may never have been accepted.
        report.written = sorted(build.written)
        return build

    def _compute(self, turn: Turn, build: Build | None, jobs: list[Job]) -> None:
        if turn.task.kind == "op":
            run_calls(turn, jobs)
        elif build is None:
            return
        elif turn.task.kind == "build":
            _confirm(turn, build, jobs)
        elif turn.task.writes:
            Writer(turn, build).run(jobs)
        else:
            Reader(turn, build).run(jobs)
        if build:
            turn.report.notice = build.take_notice()

    def _settle(self, session: Session, stands: bool) -> None:
        """Lets others at a session again. Writes that were not committed must never be seen."""
        if not stands:
            session.last_write_id = None
        session.settled.set()
        if not stands and self._lost is None:
            with self._settled(session.id):
                if session.last_write_id is None:
                    session.drop_state()

    def _checkpoint(self, task: Task, deliver: Deliver, watch: Watch) -> None:
        report, snapshot = Report(), None
        with suppress(*_REPORTED), self._turn(task, watch, report) as turn:
            self._raise_if_lost()
            # Job ids rise, so a state that is ahead of the task has a higher one.
            if (
                turn.session.last_write_id is None
                or turn.session.last_write_id < task.last_write_id
            ):
                loading.reload(turn)
            snapshot = checkpoints.snapshot(turn.session, self._device)
        save = snapshot.commit(self._source) if snapshot else None
        deliver(report)
        self._raise_if_lost()
        if snapshot and save:
            with self._lock:
                self._runtime.counters["checkpoints"] += 1
                snapshot.session.saved(save.variables, save.trainers, save.saved_write_id)

    @contextmanager
    def _turn(self, task: Task, watch: Watch, report: Report) -> Iterator[Turn]:
        with self._settled(task.session):
            turn = Turn(self._runtime, task, self._memory.use(task), watch, report)
            try:
                yield turn
            except DevicePoisoned as error:
                self._lost = error
                raise

    @contextmanager
    def _settled(self, session: int) -> Iterator[None]:
        """Holds the compute lock, at a time when the session is waiting for no verdict."""
        while True:
            with self._lock:
                resident = self._memory.sessions.get(session)
                if resident is None or resident.settled.is_set():
                    yield
                    return
            resident.settled.wait()

    def _raise_if_lost(self) -> None:
        if self._lost is not None:
            raise DevicePoisoned(str(self._lost))


def _confirm(turn: Turn, build: Build, jobs: list[Job]) -> None:
    """Ends a build's job. Nothing is run: a trial would cost as much as the first real job."""
    for job in turn.wanted(jobs):
        specs = build.signature.example() if job.work.specs is None else job.work.specs
        try:
            if job.work.specs is not None:
                build.signature.check(specs)
        except InvalidInput as error:
            turn.end(Outcome(job.work.id, "failed", error=error.failure()))
        else:
            ordered = [specs[port.name] for port in build.signature.inputs]
            build.tiers.anticipate(turn.session.arguments(build), ordered)
            turn.end(Outcome(job.work.id, "succeeded"))
