"""Performs the scheduler's tasks on one device: fetch, build, compute, store, report.

Only building and computing hold the compute lock, so one task's transfers overlap another's work.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from graphmill_models.api.protocol import Context, ContextKey, Outcome, Report, Task
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import job_id
from graphmill_worker.builds.build import Build
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.data.tensors import Job
from graphmill_worker.data.upstream import Upstream
from graphmill_worker.devices.determinism import deterministic_kernels
from graphmill_worker.devices.events import EventManager
from graphmill_worker.devices.interface import Device, DevicePoisoned
from graphmill_worker.execution import watches
from graphmill_worker.execution.calls import OpRunner
from graphmill_worker.execution.generations import GenerationRunner
from graphmill_worker.execution.items import Codecs, RawItems
from graphmill_worker.execution.loading import Built, Loader, inspect
from graphmill_worker.execution.outcomes import (
    TaskStopped,
    combined,
    device_loss,
    output_bytes,
    report_of_loss,
    split_cancelled,
)
from graphmill_worker.execution.progress import TaskJobs
from graphmill_worker.execution.reads import ReadRunner
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.execution.transfers import Fetched, Fetcher, Outbox, Stored, in_rounds
from graphmill_worker.execution.watches import Watch
from graphmill_worker.execution.writes import WriteRunner
from graphmill_worker.ops import plugins
from graphmill_worker.ops.manager import SingleOps
from graphmill_worker.state import checkpoints
from graphmill_worker.state.checkpoints import HostCheckpoint
from graphmill_worker.state.memory import Memory
from graphmill_worker.state.sessions import Session
from graphmill_worker.torch_internals import load_compiler

log = logging.getLogger(__name__)

T = TypeVar("T")

_ROUNDS_SECONDS = 1.0
"""After this a task begins no further round. Its other jobs are queued again, to free its slot."""

_PREFETCH_SHARE = 1 / 32
"""A task that is waiting for the device may prefetch this much of the budget."""


class Executor:
    """Thread-safe."""

    def __init__(self, device: Device, upstream: Upstream, budget: int) -> None:
        counters, events = Counter[str](), EventManager(device)
        events.init()
        self._upstream = upstream
        self._ops, self._compiler = SingleOps(device), Compiler(device, upstream)
        self._memory = Memory(budget, device, upstream, counters, self._ops.release)
        self._runtime = Runtime(device, events, self._memory, counters)
        self._loader = Loader(self._runtime, upstream, self._compiler)
        self._codecs = Codecs(upstream)
        self._lock = watches.FairLock()
        self._computing = ThreadPoolExecutor(1, "compute")
        """OpenMP gives each thread that computes a team of its own. With two teams there are more
        threads than cores, so they sleep between operators, and a small batch takes twice as long.
        """
        self._oversized = threading.Lock()
        """Held for a job whose inputs alone exceed a round, so that two are never here at once."""
        self._uncommitted: dict[int, Session] = {}
        """By task: the sessions that hold writes which the scheduler has yet to accept."""
        self._lost: DevicePoisoned | None = None
        """Its traceback keeps the run's tensors. Freeing one on a lost GPU aborts the process."""
        self.lost_in: int | None = None
        """The task that held the device when it was lost."""

    def perform(self, task: Task, watch: Watch) -> list[Outcome]:
        """Takes a task to its report, and returns the outcomes that were reported."""
        if task.kind == "checkpoint":
            self._checkpoint(task, watch)
            return []
        if task.inspect_only:
            report = inspect(self._upstream, task)
            self._report(task, Stored(report, complete=True))
            return report.outcomes
        if task.generates:
            self._generate(task, watch)
            return []
        committed = False
        try:
            stored = self._work_through(task, watch)
            committed = self._report(task, stored)
        finally:
            self._end_writes(task, committed)
        self.raise_if_lost()
        return stored.report.outcomes

    def _generate(self, task: Task, watch: Watch) -> None:
        """Takes the device anew for each step, and finds the session as it then is."""
        resident = self._memory.sessions.get(task.session)
        engine = resident.engines.get(task.revision or 0) if resident else None
        items, stop = RawItems(self._codecs, self._upstream, task), None
        with closing(TaskJobs(self._upstream, items, watch, engine)) as jobs:
            runner = GenerationRunner(self._runtime, jobs, watch)
            while stop is None and jobs.wait_for_work():
                steps = partial(self._steps, task, runner, jobs, time.monotonic())
                stop = self._on_device(task.session, watch, steps)
            if stop is not None:
                stop.handed_back |= self.lost_in != task.id
                self._report(task, Stored(jobs.last_report(stop), complete=True))
        self.raise_if_lost()

    def _steps(
        self, task: Task, runner: GenerationRunner, jobs: TaskJobs, asked_at: float
    ) -> Report | None:
        """Gives a report only if the task cannot go on."""
        waited, session = time.monotonic() - asked_at, self._memory.use(task)
        built = self._build(task, session, [Job(work, {}) for work in task.jobs])
        if built.build is None:
            return built.report
        # The task outlives the manifest of its lease, and must not ask for the state at each step.
        task.manifest_version = session.manifest_version
        jobs.note(built.report)
        try:
            runner.run(session, built.build, waited)
        except (TaskStopped, DevicePoisoned) as stop:
            return self._stopped(stop)
        return None

    def _work_through(self, task: Task, watch: Watch) -> Stored:
        """Fetches, computes and stores, in as many rounds as the tensors' sizes call for."""
        outbox, most = Outbox(self._upstream, watch), self._memory.round_bytes
        until = time.monotonic() + _ROUNDS_SECONDS
        for works, nbytes in in_rounds(task.jobs, most):
            with watches.locked(self._oversized, watch) if nbytes > most else nullcontext():
                items = RawItems(self._codecs, self._upstream, task)
                jobs, failures = self._fetch(replace(task, jobs=works), items)
                outbox.add(failures)
                if task.writes and failures.outcomes:  # A failure may stop the later steps.
                    first = min(outcome.id for outcome in failures.outcomes)
                    jobs = [job for job in jobs if job.work.id < first]
                    if not jobs:
                        break
                while jobs:
                    may_go_on = self._round(task, jobs, items, watch, outbox)
                    # Nobody else may have a writer's session between rounds, so it has only one.
                    if not may_go_on or task.writes or time.monotonic() > until:
                        return outbox.stored
        return outbox.stored

    def _round(
        self, task: Task, jobs: list[Job], items: RawItems, watch: Watch, outbox: Outbox
    ) -> bool:
        """Takes the jobs that it ends out of `jobs`, and says False if the task was stopped."""

        def compute() -> tuple[Built, Report, int]:
            session = self._memory.use(task)
            built = self._build(task, session, jobs)
            computed = self._compute(task, session, built.build, jobs, watch)
            until_stored.enter_context(self._memory.sending(nbytes := output_bytes(computed)))
            return built, computed, nbytes

        with ExitStack() as until_stored:
            built, computed, nbytes = self._on_device(task.session, watch, compute)
            report = combined([built.report, items.decode(computed)])
            report.handed_back |= self.lost_in not in (None, task.id)
            # Their inputs are freed before their outputs are sent.
            ended = {outcome.id for outcome in report.outcomes}
            jobs[:] = [job for job in jobs if job.work.id not in ended]
            outbox.add(report)
        return not jobs or nbytes > self._memory.round_bytes

    def _fetch(self, task: Task, items: RawItems) -> Fetched:
        """The jobs with their inputs at hand."""
        if task.kind == "build":
            return Fetched([Job(work, {}) for work in task.jobs], Report())
        # A single op places its own inputs, which may have to go in tiles.
        prefetch = 0 if task.kind == "op" else int(self._memory.budget * _PREFETCH_SHARE)
        find_kept = partial(self._memory.find_kept, task.session)
        fetcher = Fetcher(self._upstream, self._runtime.device, task.tenant, prefetch, find_kept)
        plain = fetcher.fetch([work for work in task.jobs if work.params is None])
        raw = items.encode([work for work in task.jobs if work.params is not None])
        return Fetched(plain.jobs + raw.jobs, combined([plain.report, raw.report]))

    def _build(self, task: Task, session: Session, jobs: list[Job]) -> Built:
        """The task's graph, ready to run on the values that its jobs must see."""
        if task.generates or any(job.work.time_limit for job in jobs):
            load_compiler()  # Before any job's clock starts.
        if task.revision is None or not jobs or self._lost:
            return Built(None, Report())
        try:
            return self._loader.prepare(task, session, task.revision, jobs)
        except (TaskStopped, DevicePoisoned) as stop:
            return Built(None, self._stopped(stop))

    def _compute(
        self, task: Task, session: Session, build: Build | None, jobs: list[Job], watch: Watch
    ) -> Report:
        """The outcomes of a round. If the task is stopped, those that ended before still count."""
        parts, room = [], self._memory.round_bytes
        try:
            for part in self._run(task, session, build, jobs, watch):
                parts.append(part)
                if (room := room - output_bytes(part)) < 0:
                    break
        except (TaskStopped, DevicePoisoned) as stop:
            return combined([*parts, self._stopped(stop)])
        return combined([*parts, Report(notice=build.take_notice())] if build else parts)

    def _run(
        self, task: Task, session: Session, build: Build | None, jobs: list[Job], watch: Watch
    ) -> Iterator[Report]:
        # Jobs that meet a lost device are not to blame. With no outcome, they are queued again.
        if task.kind == "op" and not self._lost:
            return OpRunner(self._runtime, session, self._ops, watch).run(jobs)
        if build is None:
            return iter(())
        if task.kind == "build":
            return _confirm_build(session, build, jobs, watch)
        if not task.writes:
            return ReadRunner(self._runtime, session, build, watch).run(jobs)
        self._await_commit(task, session)
        return WriteRunner(self._runtime, session, build, watch, self._loader, task).run(jobs)

    def _report(self, task: Task, stored: Stored) -> bool:
        """Says whether the scheduler has taken all that the task did."""
        if not self._upstream.report(task.id, stored.report):
            return False
        for outcome in stored.report.outcomes:
            if outcome.error:
                fields = {"job": job_id(outcome.id), "session": task.session_name}
                log.info("a job failed: %s", outcome.error.error, extra=fields)
        return stored.complete

    def _await_commit(self, task: Task, session: Session) -> None:
        """Keeps others away from a session, because the scheduler may yet refuse its writes."""
        self._uncommitted[task.id] = session
        session.committed.clear()

    def _end_writes(self, task: Task, committed: bool) -> None:
        """Lets others use the session again. Writes that were not committed are dropped."""
        if (session := self._uncommitted.pop(task.id, None)) is None:
            return
        if not committed:
            session.last_write_id = None
        session.committed.set()
        if not committed and not self._lost:
            with self._holding_device(session.id):
                # Another task may have loaded the session afresh in the meantime.
                if session.last_write_id is None:
                    session.drop_state()

    def _checkpoint(self, task: Task, watch: Watch) -> None:
        """Copies the unsaved writes to the host, and uploads them while the device goes on."""
        snapshot, report = self._on_device(task.session, watch, partial(self._snapshot, task))
        holding = partial(self._holding_device, task.session, watch)
        save = snapshot.commit(self._upstream, holding) if snapshot else None
        try:
            self._upstream.report(task.id, report)
        finally:
            if snapshot and save and not self._lost:
                with self._lock.held():
                    self._runtime.counters["checkpoints"] += 1
                    snapshot.session.saved(save.variables, save.trainers, save.saved_write_id)
        self.raise_if_lost()

    def _snapshot(self, task: Task) -> tuple[HostCheckpoint | None, Report]:
        session = self._memory.use(task)
        if self._lost:
            return None, Report()
        # Ids rise, so a session that has gone on past the task has a higher one, and will do.
        behind = session.last_write_id is None or session.last_write_id < task.last_write_id
        try:
            report = self._loader.reload(task, session) if behind else Report()
            return checkpoints.snapshot(session, self._runtime.device), report
        except (TaskStopped, DevicePoisoned) as stop:
            return None, self._stopped(stop)
        except RuntimeError as error:
            if lost := device_loss(self._runtime.device, error):
                return None, self._stopped(lost)
            raise

    def _on_device(self, session: int, watch: Watch, compute: Callable[[], T]) -> T:
        kernels = deterministic_kernels() if watch.task.deterministic else nullcontext()
        with self._holding_device(session, watch), kernels:
            return self._computing.submit(copy_context().run, compute).result()

    @contextmanager
    def _holding_device(self, session: int, watch: Watch | None = None) -> Iterator[None]:
        """Holds the compute lock, at a time when the session has no uncommitted writes."""
        while True:
            with self._lock.held(watch):
                resident = self._memory.sessions.get(session)
                if resident is None or resident.committed.is_set():
                    with self._as_holder(watch) if watch else nullcontext():
                        yield
                    return
            watches.wait(resident.committed, watch)

    @contextmanager
    def _as_holder(self, watch: Watch) -> Iterator[None]:
        with watch.holding_device():
            try:
                yield
            finally:
                if self._lost and self.lost_in is None:
                    self.lost_in = watch.task.id

    def _stopped(self, stop: TaskStopped | DevicePoisoned) -> Report:
        """What a task that cannot go on has to report. Remembers if the device is lost."""
        if isinstance(stop, DevicePoisoned):
            self._lost = stop
            return report_of_loss(stop)
        self._lost = self._lost or stop.lost
        return stop.report

    def raise_if_lost(self) -> None:
        if self._lost:
            raise DevicePoisoned(str(self._lost))

    def contexts(self) -> list[Context]:
        """Never waits for a job."""
        return self._memory.registry.contexts()

    def counters(self) -> dict[str, int]:
        """Never waits for a job."""
        return {**self._runtime.counters, **self._ops.counters, **self._compiler.counters}

    def operators(self) -> list[str]:
        """The custom operators that this worker's plug-ins allow."""
        return plugins.operators()

    def release(self, key: ContextKey) -> None:
        """Destroys a context without saving. One that is not here is ignored."""
        with self._holding_device(key.session):
            self._memory.release(key)
            self._memory.return_freed()

    def evict(self, session: int) -> None:
        """Saves the session's writes, if it is here and has any, and destroys its contexts."""
        with self._holding_device(session):
            if resident := self._memory.sessions.get(session):
                self._memory.evict(resident)
                self._memory.return_freed()

    def shutdown(self) -> None:
        self._compiler.close()
        self._computing.shutdown(wait=False)
        with self._lock.held():
            self._memory.close()
            self._ops.close()
            self._runtime.events.release()


def _confirm_build(
    session: Session, build: Build, jobs: list[Job], watch: Watch
) -> Iterator[Report]:
    """Ends a build's jobs. Nothing is run: a trial would cost as much as the first real job."""
    wanted, cancelled = split_cancelled(jobs, watch)
    yield Report(cancelled)
    for job in wanted:
        specs = build.signature.example() if job.work.specs is None else job.work.specs
        try:
            if job.work.specs is not None:
                build.signature.check(specs)
        except InvalidInput as error:
            yield Report([Outcome(job.work.id, "failed", error=error.failure())])
        else:
            ordered = [specs[port.name] for port in build.signature.inputs]
            build.tiers.precompile(session.arguments(build), ordered)
            yield Report([Outcome(job.work.id, "succeeded")])
