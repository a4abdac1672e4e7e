"""Committing what a worker says of a task."""

from msgspec.structs import replace
from sqlalchemy import select, update

from graphmill_models.api.protocol import LoggedWrite, Outcome, Report
from graphmill_models.errors import InvalidInput
from graphmill_models.items.forms import ANSWER
from graphmill_models.sql.tables import (
    JOBS,
)
from graphmill_models.tensors import blob_sizes
from graphmill_scheduler.db.packing import pack, storable, unpack
from graphmill_scheduler.db.rows import Ending, Graph, Job, Revision, Session, Task, Worker
from graphmill_scheduler.db.statements import Statement, among, given, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import deaths, leases
from graphmill_scheduler.jobs import endings, results, writers
from graphmill_scheduler.policy import slices
from graphmill_scheduler.sessions import checkpoints, definitions, events, variables
from graphmill_scheduler.tenants import blobs

_COST_MEMORY = 0.7
"""The weight of a graph's earlier timings against its latest."""

_LAST_LEASES = Statement(select(*JOBS.c["task", "worker", "status"]).where(among(JOBS.c.id, "ids")))
_NOTE_VERSION_SEEN = Statement(update(JOBS).where(given(JOBS.c.id)).values(params("version")))


def accept(tx: Transaction, worker: str, number: int, report: Report) -> bool:
    """Fenced: a worker that lost its lease changes nothing, and neither does a repeated report."""
    task = tx.get(Task, number)
    if task is None or task.worker != worker:
        return _was_accepted(tx, worker, number, report)
    tx.check_disk(0, new_work=False)
    tx.past_refusing()
    session, holder = tx.need(Session, task.session), tx.need(Worker, worker)
    if holder.tenant:
        report = _with_possible_times(report, leases.seconds_held(tx, task))
    running = leases.close(tx, task, report.seconds + report.loading, report.transfers)
    holder.misses = 0
    if held := leases.slices_of(holder.slices):
        holder.slices = pack(slices.after_task(held, session.id, report.loading, tx.now))
    if holder.state != "active":
        tx.effects.nudged.add(worker)
    if report.replay_error:
        checkpoints.replay_failed(tx, session, report.replay_error)
    elif task.kind != "op":
        session.replay_failures = 0
    session.drift = storable(report.drift or "") or session.drift

    if running and not (report.outcomes or report.replay_error or report.handed_back):
        # Its device was lost before any job began. Unblamed, they could go round for ever.
        deaths.blame(tx, task, running, "it lost its device before the job began")
        return True

    ended, suspects, unrun = _sort(tx, session, running, report)
    succeeded = [ending for ending in ended if ending.outcome.status == "succeeded"]
    if task.revision is not None:
        _learn(tx, session, task, report, succeeded)
        _stamp(tx, task.revision, succeeded)
    if task.barrier and task.kind == "run":
        _commit_writes(tx, session, task, ended)
    # Requeued first, so that every job that an ending reaches is in a settled state.
    deaths.suspect(tx, suspects)
    leases.requeue(tx, unrun)
    endings.end(tx, ended)
    return True


def _with_possible_times(report: Report, held: float) -> Report:
    """A tenant's own worker may say anything, and a graph's speed also places it on shared ones."""
    seconds, loading = (max(0.0, min(held, time)) for time in (report.seconds, report.loading))
    return replace(report, seconds=seconds, loading=loading)


def _was_accepted(tx: Transaction, worker: str, number: int, report: Report) -> bool:
    """A job that succeeded keeps the number of the task in which it did."""
    claimed = [outcome.id for outcome in report.outcomes if outcome.status == "succeeded"]
    return (number, worker, "succeeded") in tx.tuples(_LAST_LEASES, ids=claimed)


def _sort(
    tx: Transaction, session: Session, running: list[Job], report: Report
) -> tuple[list[Ending], list[Job], list[Job]]:
    """The jobs that ended, in the worker's order; the suspects; and those that were not reached."""
    left = {job.id: job for job in running}
    ended, suspects = [], []
    for outcome in report.outcomes:
        if (job := left.pop(outcome.id, None)) is None:
            continue
        if outcome.status == "suspect":
            suspects.append(job)
        elif outcome.status == "cancelled":
            ended.append(Ending.cancelled(job))
        else:
            ended.append(_verified(tx, session, job, outcome))
    return ended, suspects, list(left.values())


def _verified(tx: Transaction, session: Session, job: Job, outcome: Outcome) -> Ending:
    """A job succeeds only once its outputs are durable."""
    if not job.barrier and any(tensor.blob for tensor in outcome.outputs.values()):
        try:
            blobs.require(tx, session.tenant, blob_sizes(outcome.outputs.values()))
        except InvalidInput as error:
            return Ending.failed(job, f"its outputs were not stored: {error}")
    return Ending(job, outcome)


def _stamp(tx: Transaction, revision: int, succeeded: list[Ending]) -> None:
    """Outputs outlive their revision, and a client must not decode them by a later one's labels."""
    if succeeded and (recipe := definitions.of(tx, revision).upload.recipe):
        for ending in succeeded:
            if ANSWER not in ending.outcome.outputs:
                ending.outcome.codec = recipe.decoding_stamp


def _learn(
    tx: Transaction, session: Session, task: Task, report: Report, succeeded: list[Ending]
) -> None:
    """What the task shows about its graph."""
    revision = tx.need(Revision, task.revision)
    revision.notice = storable(report.notice or "") or revision.notice
    if not succeeded:
        return
    if revision.writes is None:
        _classify(tx, session, revision, report.written or [])
    graph = tx.named(Graph, "session", session.id, revision.name)
    if graph and graph.revision == revision.id:
        # Another build may have marked it since this task was leased; that mark stays.
        graph.built = max(graph.built or 0, task.formats)
    if task.kind != "run":
        return
    revision.deaths = 0
    size = sum(max(ending.job.size, 1) for ending in succeeded)
    tensors = (tensor for ending in succeeded for tensor in ending.outcome.outputs.values())
    revision.growth = sum(tensor.nbytes for tensor in tensors if tensor.blob) / size
    cost = report.seconds / size
    revision.cost = cost + _COST_MEMORY * ((revision.cost or cost) - cost)
    # A removed graph's last jobs are not the steps of another that has taken its name.
    if graph and graph.id < revision.id:
        names = definitions.of(tx, revision.id).options.summary
        for step, ending in enumerate(succeeded if names else (), graph.steps):
            if ANSWER not in (outputs := ending.outcome.outputs):
                values = {name: outputs[name] for name in names or ()}
                events.record(tx, session, "summary", graph.name, step, values)
        graph.steps += len(succeeded)


def _classify(tx: Transaction, session: Session, revision: Revision, written: list[str]) -> None:
    """The first build has said whether the graph writes. If so, its queued jobs are barriers."""
    written = written + definitions.of(tx, revision.id).trainable
    revision.writes, revision.written = bool(written), pack(written)
    if written:
        variables.mark_written(tx, session, written)
        writers.mark(tx, writers.Mark(session.id, revision.id, after=revision.id, last=tx.serial))


def _commit_writes(tx: Transaction, session: Session, task: Task, ended: list[Ending]) -> None:
    revision, works = tx.need(Revision, task.revision), results.works(tx, task.numbers)
    seen = []
    for ending in ended:
        seen.append({"id": ending.job.id, "version": session.version})
        if ending.outcome.status == "succeeded":
            work = replace(works[ending.job.id], dump=None, profile=False, time_limit=None)
            checkpoints.append(
                tx, session, LoggedWrite(revision.id, work, ending.outcome.fingerprint)
            )
    tx.run_many(_NOTE_VERSION_SEEN, seen)
    if session.version != task.version and revision.written:
        variables.stamp(tx, session, unpack(list[str], revision.written))
