"""Brings a session to the state that a task names, and a graph to the point where it can run."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from graphmill_models.api.protocol import LoggedWrite, Outcome, Report, Revision, State, Task, Work
from graphmill_models.errors import Failure, JobFailed, Unavailable
from graphmill_models.graph import validation
from graphmill_models.graph.graphs import Graph
from graphmill_models.ids import job_id
from graphmill_models.limits import size_text
from graphmill_models.tensors import Digest
from graphmill_worker.builds.build import Build, writes_of
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.data.tensors import Job
from graphmill_worker.data.upstream import DamagedBlob, LeaseLost, Upstream
from graphmill_worker.devices.interface import DevicePoisoned
from graphmill_worker.execution import watches
from graphmill_worker.execution.outcomes import (
    TaskStopped,
    cause_of,
    combined,
    describe,
    device_loss,
    report_of_loss,
)
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.execution.steps import step
from graphmill_worker.execution.transfers import Fetcher
from graphmill_worker.ops import plugins
from graphmill_worker.state.memory import OverBudget
from graphmill_worker.state.sessions import Session

_NOT_THE_JOBS_FAULT = (LeaseLost, Unavailable, OSError)
"""These say nothing about a job or a session, and are left to the executor's caller."""


class Built(NamedTuple):
    build: Build | None
    """Without one, no job of a graph runs."""
    report: Report


class Loader:
    """Its methods need the compute lock. They raise `TaskStopped` if a log cannot be replayed."""

    def __init__(self, runtime: Runtime, upstream: Upstream, compiler: Compiler) -> None:
        self._runtime, self._upstream, self._compiler = runtime, upstream, compiler
        self._device, self._memory = runtime.device, runtime.memory

    def prepare(self, task: Task, session: Session, revision: int, jobs: list[Job]) -> Built:
        """A graph that cannot be built or loaded fails all of the task's jobs."""
        report = Report()
        try:
            report = self._catch_up(task, session)
            build, seconds = self.ready(session, revision)
            if build.written and task.kind == "run" and not task.writes:
                raise JobFailed(f"graph {build.revision.name!r} writes, but was sent as a reader")
        except (*_NOT_THE_JOBS_FAULT, TaskStopped, DevicePoisoned):
            raise
        except Exception as error:
            self._device.check(error)
            return Built(None, combined([report, _all_failed([job.work for job in jobs], error)]))
        report.loading += seconds
        # Every time, since the report of the task that built it may never have been accepted.
        report.written = sorted(build.written)
        return Built(build, report)

    def reload(self, task: Task, session: Session, since: Sequence[LoggedWrite] = ()) -> Report:
        """Loads the checkpoint, and replays the log and then `since`, the task's own writes."""
        started = time.perf_counter()
        state = self._upstream.state(task, log=True)
        # A checkpoint may be of any committed write, and more may have come since its lease.
        if state.last_write_id != task.last_write_id and task.kind != "checkpoint":
            reason = (
                f"expected the values after write {job_id(task.last_write_id)}; "
                f"got those after {job_id(state.last_write_id)}"
            )
            raise TaskStopped(Report(replay_error=reason))
        session.drop_state()
        session.apply_state(state)
        try:
            drift = self._replay(session, state, since)
        except BaseException:
            session.drop_state()
            raise
        return Report(loading=time.perf_counter() - started, drift=drift)

    def ready(self, session: Session, revision: int) -> tuple[Build, float]:
        """The build, with its variables and optimiser on the device, and the seconds that took."""
        build = session.builds.get(revision)
        if build and session.variables.bound(revision) is not None and _has_trainer(session, build):
            return build, 0.0
        started = time.perf_counter()
        try:
            build = build or self._build(session, revision)
            self._load(session, build)
        except BaseException:
            session.destroy_build(revision)
            raise
        return build, time.perf_counter() - started

    def _catch_up(self, task: Task, session: Session) -> Report:
        """Makes the session's values those that the task's jobs must see."""
        if session.last_write_id != task.last_write_id:
            return self.reload(task, session)
        new_formats = session.format_changes < task.format_changes
        if new_formats or session.manifest_version != task.manifest_version:
            session.apply_state(self._upstream.state(task, log=False))
        return Report()

    def _build(self, session: Session, revision_id: int) -> Build:
        revision, graph = _fetch_graph(self._upstream, session.tenant, revision_id)
        room = self._memory.spare_room
        build = Build(
            session.tenant, revision, graph, session.resident, self._device, self._compiler, room
        )
        # The blocks of control flow are modules, and an eager loop calls one each time round.
        for block in {*build.module.modules(), *build.for_dumps.modules()} - {*build.modules}:
            block.register_forward_pre_hook(watches.check)
        session.add_build(build)
        self._runtime.counters["builds"] += 1
        return build

    def _load(self, session: Session, build: Build) -> None:
        """Puts the build's variables and optimiser on the device, evicting others if it must."""
        variables = session.variables
        build.check_variables(variables.stored)
        size = variables.size(build.needs, build.written) + build.training_bytes() + build.nbytes
        while True:
            self._make_room(session, build, size)
            try:
                session.arguments(build)
                session.trainers.load(build)
                return
            except (RuntimeError, MemoryError) as error:
                if not self._device.is_out_of_memory(error):
                    raise
            if not self._memory.evict_after_oom(session, build.revision.id):
                raise OverBudget(
                    f"out of memory: graph {build.revision.name!r} needs {size_text(size)}, and "
                    f"{self._memory.sizes(session)}"
                )

    def _make_room(self, session: Session, build: Build, size: int) -> None:
        def shortfall() -> int:
            optimizer = 0 if _has_trainer(session, build) else build.training_bytes()
            return session.variables.shortfall(build.needs, build.written) + optimizer

        if size <= self._memory.budget:
            if shortfall() > self._memory.room:
                session.variables.unshare(build.written)
            if self._memory.make_room(session, build.revision.id, shortfall):
                return
        raise OverBudget(
            f"graph {build.revision.name!r} of session {session.name!r} needs {size_text(size)} "
            "on the device, which does not fit this worker's memory budget of "
            f"{size_text(self._memory.budget)}"
        )

    def _replay(self, session: Session, state: State, since: Sequence[LoggedWrite]) -> str | None:
        """Returns a warning about the first write whose outputs came out differently."""
        session.last_write_id, drift = state.saved_write_id, None
        for write in [*state.log, *since]:
            watches.check()
            try:
                warning = self._repeat(session, write)
            except _NOT_THE_JOBS_FAULT:
                raise
            except Exception as error:
                cause = cause_of(error)
                lost = device_loss(self._device, cause)
                if lost and lost.culprit == "hardware":  # It says nothing against the log.
                    raise TaskStopped(report_of_loss(lost), lost) from None
                reason = f"job {job_id(write.work.id)} could not be replayed: {describe(cause)}"
                report = Report(drift=drift, replay_error=reason, damaged=_damaged(cause))
                raise TaskStopped(report, lost) from None
            drift = drift or warning
        session.last_write_id = since[-1].work.id if since else state.last_write_id
        return drift

    def _repeat(self, session: Session, write: LoggedWrite) -> str | None:
        """Returns a warning if the outputs are not those that were committed."""
        while True:
            build, _ = self.ready(session, write.revision)
            if not build.written:
                # It counted as a writer only because it had not been built.
                return None
            job = Fetcher(self._upstream, self._device, session.tenant).job(write.work)
            try:
                outcome = step(self._runtime, session, build, job)
                break
            except (RuntimeError, MemoryError) as error:
                out_of_memory = self._device.is_out_of_memory(error)
                if not (out_of_memory and self._memory.evict_after_oom(session, write.revision)):
                    raise
        self._runtime.counters["replayed_writes"] += 1
        if outcome.fingerprint == write.fingerprint:
            return None
        return (
            f"replaying job {job_id(job.work.id)} of graph {build.revision.name!r} gave other "
            "outputs than were committed. Replay is sure to be bit-equal only in a session with "
            "deterministic=True, on the same kind of device, torch version and thread count"
        )


def inspect(upstream: Upstream, task: Task) -> Report:
    """What a task's graph writes. That is read off its nodes, so it needs no device or variable."""
    assert task.revision is not None
    try:
        mutated, trained = writes_of(*_fetch_graph(upstream, task.tenant, task.revision))
    except _NOT_THE_JOBS_FAULT:
        raise
    except Exception as error:
        return _all_failed(task.jobs, error)
    outcomes = [Outcome(work.id, "succeeded") for work in task.jobs]
    return Report(outcomes, written=sorted(mutated | trained))


def _fetch_graph(upstream: Upstream, tenant: str, revision_id: int) -> tuple[Revision, Graph]:
    revision = upstream.revision(revision_id)
    data = upstream.read(tenant, revision.graph)
    return revision, validation.parse(bytes(data), plugins.operators())


def _all_failed(works: Sequence[Work], error: Exception) -> Report:
    failure = Failure(describe(error))
    outcomes = [Outcome(work.id, "failed", error=failure) for work in works]
    return Report(outcomes, damaged=_damaged(error))


def _has_trainer(session: Session, build: Build) -> bool:
    return build.training is None or session.trainers.find(build) is not None


def _damaged(error: Exception) -> list[Digest]:
    return [error.digest] if isinstance(error, DamagedBlob) else []
