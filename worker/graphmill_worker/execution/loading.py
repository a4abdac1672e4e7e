"""Brings a session to the state that a task names, and a graph to the point where it can run."""

import time

from graphmill_models.api.protocol import LoggedWrite, State
from graphmill_models.errors import Error, Unavailable
from graphmill_models.graph import validation
from graphmill_models.ids import job_id
from graphmill_models.limits import size_text
from graphmill_worker.builds.build import Build
from graphmill_worker.data.upstream import DamagedBlob, LeaseLost
from graphmill_worker.devices.interface import DevicePoisoned
from graphmill_worker.execution.steps import cause_of, step
from graphmill_worker.execution.transfers import Fetcher, note_damage
from graphmill_worker.execution.turns import Turn, describe
from graphmill_worker.ops import plugins
from graphmill_worker.state.memory import OverBudget

NOT_THE_JOBS_FAULT = (LeaseLost, Unavailable, DevicePoisoned, OSError)
"""These say nothing about a job, and are left to the executor's caller."""


class ReplayFailed(Error):
    """The session's state could not be rebuilt, for the reason that the report has."""


def catch_up(turn: Turn) -> None:
    """Makes the session's values those after the write that the task follows."""
    session, task = turn.session, turn.task
    if session.last_write_id != task.last_write_id:
        reload(turn)
    elif (
        session.manifest_version != task.manifest_version
        or session.format_changes < task.format_changes
    ):
        session.learn(turn.runtime.source.state(task, log=False))


def reload(turn: Turn, since: list[LoggedWrite] | None = None) -> None:
    """Loads the checkpoint, and replays the log and then `since`, the task's own steps so far."""
    session, task, started = turn.session, turn.task, time.perf_counter()
    state = turn.runtime.source.state(task, log=True)
    # A checkpoint may be of any committed write, and later ones may have been made since its lease.
    if state.last_write_id != task.last_write_id and task.kind != "checkpoint":
        turn.report.replay_error = (
            f"expected the values after write {job_id(task.last_write_id)}; "
            f"got those after {job_id(state.last_write_id)}"
        )
        raise ReplayFailed(turn.report.replay_error)
    loading, seconds = turn.report.loading, turn.report.seconds
    session.drop_state()
    session.learn(state)
    try:
        _replay(turn, state, since or [])
    except BaseException:
        session.drop_state()
        raise
    turn.report.loading = loading + time.perf_counter() - started
    turn.report.seconds = seconds


def ready(turn: Turn, revision: int) -> Build:
    """The revision's build, with its variables and its optimiser on the device."""
    session = turn.session
    build = session.builds.get(revision)
    if build and session.variables.bound(revision) is not None and _has_trainer(turn, build):
        return build
    started = time.perf_counter()
    try:
        build = build or _build(turn, revision)
        while not _load(turn, build):
            pass
    except BaseException:
        session.destroy_build(revision)
        raise
    turn.report.loading += time.perf_counter() - started
    return build


def _has_trainer(turn: Turn, build: Build) -> bool:
    return build.training is None or turn.session.trainers.find(build) is not None


def _build(turn: Turn, number: int) -> Build:
    runtime, session = turn.runtime, turn.session
    revision = runtime.source.revision(number)
    data = runtime.source.read(session.tenant, revision.graph)
    graph = validation.parse(bytes(data), plugins.operators())
    build = Build(
        session.tenant, revision, graph, session.resident, runtime.device, runtime.compiler
    )
    session.add_build(build)
    runtime.counters["builds"] += 1
    return build


def _load(turn: Turn, build: Build) -> bool:
    """Says False if the device ran out of memory, and something has been evicted since."""
    session, memory, variables = turn.session, turn.runtime.memory, turn.session.variables
    build.check_variables(variables.stored)
    size = variables.size(build.needs, build.written) + build.training_bytes() + build.nbytes

    def shortfall() -> int:
        optimizer = 0 if _has_trainer(turn, build) else build.training_bytes()
        return variables.shortfall(build.needs, build.written) + optimizer

    too_large = OverBudget(
        f"graph {build.revision.name!r} of session {session.name!r} needs {size_text(size)} on the "
        f"device, which does not fit this worker's memory budget of {size_text(memory.budget)}"
    )
    if size > memory.budget:
        raise too_large
    if shortfall() > memory.room:
        variables.unshare(build.written)
    if not memory.make_room(session, build.revision.id, shortfall):
        raise too_large
    try:
        session.arguments(build)
        session.trainers.load(build)
    except (RuntimeError, MemoryError) as error:
        if not turn.runtime.device.is_out_of_memory(error):
            raise
    else:
        return True
    if not memory.relieve(session, build.revision.id):
        raise OverBudget(
            f"out of memory: graph {build.revision.name!r} needs {size_text(size)}, and "
            f"{memory.sizes(session)}"
        )
    return False


def _replay(turn: Turn, state: State, since: list[LoggedWrite]) -> None:
    turn.session.last_write_id = state.saved_write_id
    for logged in [*state.log, *since]:
        try:
            while not _repeat(turn, logged):
                pass
        except NOT_THE_JOBS_FAULT as error:
            if isinstance(error, DevicePoisoned):
                turn.report.replay_error = _cannot_replay(logged, error)
            raise
        except Exception as error:
            cause = cause_of(error)
            if isinstance(cause, DamagedBlob):
                note_damage(turn.report, cause.digest)
            turn.report.replay_error = _cannot_replay(logged, cause)
            turn.runtime.device.check(cause)
            raise ReplayFailed(turn.report.replay_error) from None
    turn.session.last_write_id = since[-1].work.id if since else state.last_write_id


def _repeat(turn: Turn, logged: LoggedWrite) -> bool:
    """Says False if the device ran out of memory, and something has been evicted since."""
    runtime, session = turn.runtime, turn.session
    build = ready(turn, logged.revision)
    if not build.written:
        # It counted as a writer only because it had not been built.
        return True
    job = Fetcher(runtime.source, runtime.device, session.tenant).job(logged.work)
    try:
        outcome = step(turn, build, job)
    except (RuntimeError, MemoryError) as error:
        if runtime.device.is_out_of_memory(error) and runtime.memory.relieve(
            session, logged.revision
        ):
            return False
        raise
    runtime.counters["replayed_writes"] += 1
    if outcome.fingerprint != logged.fingerprint and turn.report.drift is None:
        turn.report.drift = (
            f"replaying job {job_id(job.work.id)} of graph {build.revision.name!r} gave other "
            "outputs than were committed. Replay is bit-equal only with the same architecture, "
            "torch version and thread count, and deterministic kernels"
        )
    return True


def _cannot_replay(logged: LoggedWrite, error: BaseException) -> str:
    return f"job {job_id(logged.work.id)} could not be replayed: {describe(error)}"
