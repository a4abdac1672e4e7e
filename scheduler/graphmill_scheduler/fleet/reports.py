"""Committing what a worker says of a task."""

from collections.abc import Iterable
from itertools import chain, groupby
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select, update

from graphmill_models.api import stacks
from graphmill_models.api.protocol import LoggedWrite, Outcome, Report
from graphmill_models.errors import InvalidInput
from graphmill_models.items.forms import ANSWER
from graphmill_models.sql.tables import JOBS
from graphmill_models.tensors import blob_sizes
from graphmill_scheduler.db.packing import pack, storable, unpack
from graphmill_scheduler.db.rows import Ending, Graph, Job, Revision, Session, Task, Worker
from graphmill_scheduler.db.statements import Statement, given, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import deaths, leases, rosters, workers
from graphmill_scheduler.jobs import bodies, endings, stretches, writers
from graphmill_scheduler.jobs.bodies import INPUTS
from graphmill_scheduler.policy import slices, speeds
from graphmill_scheduler.policy.speeds import Speed
from graphmill_scheduler.sessions import checkpoints, definitions, events, variables
from graphmill_scheduler.tenants import blobs, usage

_FATE = attrgetter("count", "barrier", "size", "group_id", "submitted_at", "started_at")

_LAST_LEASES = Statement(select(*JOBS.c["task", "worker", "status"]).where(stretches.NAMED))
_NOTE_VERSION_SEEN = Statement(update(JOBS).where(given(JOBS.c.id)).values(params("version")))


class Delivery(Struct, eq=False):
    worker: str
    dedicated_to: str | None
    """That of the caller's token."""
    task: int
    report: Report


def accept(tx: Transaction, deliveries: list[Delivery]) -> list[bool]:
    """Fenced: a worker that lost its lease changes nothing, and neither does a repeated report.

    The reports of one commit are taken together, so that their jobs are read and ended at once.
    """
    trusted = [one for one in deliveries if workers.speaks_for(tx, one.worker, one.dedicated_to)]
    first: dict[int, Delivery] = {}
    for one in trusted:
        if (task := tx.get(Task, one.task)) and task.worker == one.worker:
            first.setdefault(task.id, one)
    if tasks := [tx.need(Task, number) for number in first]:
        tx.check_disk(0, new_work=False)
        tx.past_refusing()
        each = zip(tasks, leases.jobs_of(tx, tasks), first.values(), strict=True)
        ended = [_close(tx, task, jobs, one.report) for task, jobs, one in each]
        endings.end(tx, list(chain(*ended)))
    return [
        first.get(one.task) is one or (one in trusted and _was_accepted(tx, one))
        for one in deliveries
    ]


def _close(tx: Transaction, task: Task, jobs: list[Job], report: Report) -> list[Ending]:
    """Ends the lease. Gives the jobs that are to end, and queues the others again."""
    session, report = tx.need(Session, task.session), end_turn(tx, task, report)
    running = leases.close_with(tx, task, jobs, report.seconds + report.loading, report.transfers)
    if report.replay_error:
        checkpoints.replay_failed(tx, session, report.replay_error)

    if running and not (report.outcomes or report.replay_error or report.handed_back):
        # Its device was lost before any job began. Unblamed, they could go round for ever.
        deaths.blame(tx, task, running, "it lost its device before the job began")
        return []

    ended, suspects, unrun = _sort(tx, session, running, report)
    succeeded = [ending for ending in ended if ending.outcome.status == "succeeded"]
    if task.revision is not None:
        _learn(tx, session, task, report, succeeded)
        _stamp(tx, task.revision, succeeded)
    if task.barrier and task.kind == "run":
        _commit_writes(tx, session, task, ended)
    # Requeued first, so that every job that an ending reaches is in a settled state.
    leases.requeue(tx, unrun)
    if report.lost:
        deaths.blame(tx, task, suspects, storable(report.lost))
    else:
        deaths.suspect(tx, task, suspects)
    return ended


def end_turn(tx: Transaction, task: Task, report: Report) -> Report:
    """Notes that the worker has served the task, and gives the report with times to believe."""
    session, holder = tx.need(Session, task.session), tx.need(Worker, task.worker)
    if holder.tenant:
        report = _with_possible_times(report, leases.seconds_held(tx, task))
    holder.misses = 0
    rosters.changed(tx, holder.id)
    if held := rosters.slices_of(holder.slices):
        holder.slices = pack(slices.after_task(held, task.session, report.loading, tx.now))
    if holder.state != "active":
        tx.effects.nudged.add(holder.id)
    if task.kind != "op" and not report.replay_error:
        session.replay_failures = 0
    session.drift = storable(report.drift or "") or session.drift
    return report


def accept_part(tx: Transaction, task: Task, report: Report) -> list[Job]:
    """Ends some of a generating task's jobs, and gives those that are still running."""
    session = tx.need(Session, task.session)
    [held] = leases.jobs_of(tx, [task])
    usage.note_payers(task, held)
    running = [job for job in held if job.status == "running"]
    ended, suspects, unended = _sort(tx, session, running, report)
    _learn(tx, session, task, report, [e for e in ended if e.outcome.status == "succeeded"])
    endings.end(tx, ended)
    return suspects + unended


def speeds_of(revision: Revision) -> dict[str, Speed]:
    return unpack(dict[str, Speed], revision.speeds) if revision.speeds else {}


def _with_possible_times(report: Report, held: float) -> Report:
    """A tenant's own worker may say anything, and a graph's speed also places it on shared ones."""
    seconds, loading = (max(0.0, min(held, time)) for time in (report.seconds, report.loading))
    return replace(report, seconds=seconds, loading=loading)


def _was_accepted(tx: Transaction, repeat: Delivery) -> bool:
    """A job that succeeded keeps the number of the task in which it did."""
    claimed = {outcome.id for outcome in repeat.report.outcomes if outcome.status == "succeeded"}
    return (repeat.task, repeat.worker, "succeeded") in tx.tuples(_LAST_LEASES, ids=sorted(claimed))


def _sort(
    tx: Transaction, session: Session, running: list[Job], report: Report
) -> tuple[list[Ending], list[Job], list[Job]]:
    """The jobs that ended, in the worker's order; the suspects; and those that were not reached."""
    left = {job.id: job for job in running}
    ended, suspects = [], []
    for outcome in (part for whole in report.outcomes for part in _parts(whole, left)):
        if (job := left.pop(outcome.id, None)) is None:
            continue
        for number in range(job.id + 1, job.id + outcome.count):
            del left[number]
        if outcome.status == "suspect":
            suspects.append(job)
        elif outcome.status == "cancelled":
            ended.append(Ending.cancelled(job))
        else:
            ended.append(_verified(tx, session, job, outcome))
    return ended, suspects, list(left.values())


def _parts(outcome: Outcome, running: dict[int, Job]) -> Iterable[Outcome]:
    """A stack stays one as far as its jobs are alike, and none needs anything of its own."""
    if outcome.count == 1:
        return [outcome]
    if not all(tensor.data for tensor in outcome.outputs.values()):
        raise InvalidInput("a stack's outputs are inline")
    jobs = list(map(running.get, range(outcome.id, outcome.id + outcome.count)))
    if outcome.status != "succeeded" or outcome.dump or not all(jobs):
        return stacks.spread([outcome])
    parts, start = list[Outcome](), 0
    for _, alike in groupby(jobs, _FATE):
        first = running[outcome.id + start]
        part = stacks.part(outcome, start, start := start + len(list(alike)))
        # A job that is chained, or has a note, is alone in its row.
        is_plain = first.count > 1 and not first.barrier
        parts += stacks.split(part, bodies.SHARED_BYTES) if is_plain else stacks.spread([part])
    return parts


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
    # A flush is no step, and its time says nothing of one.
    succeeded = [ending for ending in succeeded if not ending.outcome.flush]
    if task.kind != "run" or not succeeded:
        return
    revision.deaths = 0
    size = sum((ending.job.size or 1) * ending.outcome.count for ending in succeeded)
    tensors = (tensor for ending in succeeded for tensor in ending.outcome.outputs.values())
    revision.growth = sum(tensor.nbytes for tensor in tensors if tensor.blob) / size
    revision.cost = speeds.averaged(revision.cost, report.seconds / size)
    if not task.generates:  # A prompt's size says nothing of its answer's.
        kind = rosters.hardware_of(tx.need(Worker, task.worker)).kind
        revision.speeds = pack(speeds.after_task(speeds_of(revision), kind, report.seconds / size))
    # A removed graph's last jobs are not the steps of another that has taken its name.
    if graph and graph.id < revision.id:
        if names := definitions.of(tx, revision.id).options.summary:
            outcomes = stacks.spread(ending.outcome for ending in succeeded)
            events.record_summaries(tx, session, graph, names, outcomes)
        graph.steps += sum(ending.outcome.count for ending in succeeded)


def _classify(tx: Transaction, session: Session, revision: Revision, written: list[str]) -> None:
    """The first build has said whether the graph writes. If so, its queued jobs are barriers."""
    written = written + definitions.of(tx, revision.id).trainable
    revision.writes, revision.written = bool(written), pack(written)
    if written:
        variables.mark_written(tx, session, written)
        writers.mark(tx, writers.Mark(session.id, revision.id, after=revision.id, last=tx.serial))


def _commit_writes(tx: Transaction, session: Session, task: Task, ended: list[Ending]) -> None:
    revision, works = tx.need(Revision, task.revision), INPUTS.read(tx, task.numbers)
    seen = []
    for ending in ended:
        seen.append({"id": ending.job.id, "version": session.version})
        if ending.outcome.status == "succeeded":
            work = replace(works[ending.job.id], dump=None, profile=False, time_limit=None)
            checkpoints.append(
                tx, session, LoggedWrite(revision.id, work, ending.outcome.fingerprint)
            )
    stretches.set_apart(tx, [ending.job for ending in ended])
    tx.run_many(_NOTE_VERSION_SEEN, seen)
    if session.version != task.version and revision.written:
        variables.stamp(tx, session, unpack(list[str], revision.written))
