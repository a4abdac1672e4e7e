"""The one owner of a job's state.

No other code changes a job's status, or the counts that follow from it: a session's `queued` and
`running`, a tenant's `waiting`, a revision's `pending`, and a group's `succeeded`, `failed` and
`cancelled`. Every change passes through `_move`, so the counts cannot fall out of step.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import func, update

from graphmill_models.errors import Overloaded
from graphmill_models.options import JobOptions
from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.packing import pack_tags
from graphmill_scheduler.db.rows import Ending, Group, Job, Revision, Session, Task, Tenant
from graphmill_scheduler.db.statements import Statement, among, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import stretches
from graphmill_scheduler.jobs.bodies import INPUTS
from graphmill_scheduler.jobs.stretches import Member
from graphmill_scheduler.policy.batching import Waiting
from graphmill_scheduler.policy.inputs import JobSize
from graphmill_scheduler.tenants import inline

T = TypeVar("T")

LEGAL: dict[str, set[str]] = {
    "new": {"queued"},
    # A command needs no worker, so it succeeds without running.
    "queued": {"running", "succeeded", "failed", "cancelled"},
    "running": {"queued", "succeeded", "failed", "cancelled"},
    "succeeded": set(),
    "failed": set(),
    "cancelled": set(),
}
"""The statuses that a job may go to, from each that it may have."""

# Each is fenced by the status that the job should have, and `_expect` checks that all had it.
_START = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"), JOBS.c.status == "queued")
    .values(params("task", "worker", "version"))
    .values(started_at=func.coalesce(JOBS.c.started_at, param("started_at")))
    .values(status="running", attempts=JOBS.c.attempts + 1)
)
_requeue = (
    update(JOBS)
    .where(among(JOBS.c.id, "ids"), JOBS.c.status == "running")
    .values(status="queued", task=None, worker=None, started_at=None, version=None)
)
_REQUEUE = Statement(_requeue)
# A suspect has started, so it has met its deadline.
_REQUEUE_SUSPECTS = Statement(_requeue.values(suspect=True, piece=param("piece"), deadline_at=None))
# A turn's end is no failed attempt. The job remembers its worker, which still has its cache.
_SET_ASIDE = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"), JOBS.c.status == "running")
    .values(status="queued", task=None, attempts=JOBS.c.attempts - 1)
)
_ACQUIT = Statement(update(JOBS).where(among(JOBS.c.id, "ids")).values(suspect=False, piece=1))
_end = (
    update(JOBS)
    .where(JOBS.c.id.between(param("first"), param("last")))
    .values(status=param("status"), cursor=JOBS.c.id + param("shift"), blocked=0, behind=False)
    .values(ended_at=param("now"), expires_at=param("now") + JOBS.c.keep_for)
)
# A status in a condition must be a constant, or SQLite plans the statement anew at each run.
_END_FROM = {
    status: Statement(_end.where(JOBS.c.status == status)) for status in ("queued", "running")
}


class IllegalTransition(Exception):
    """Always a fault in the scheduler."""


class JobTemplate(Struct, frozen=True):
    """What the jobs of one request have in common."""

    kind: str
    options: JobOptions
    revision: int | None = None
    barrier: bool = False
    internal: bool = False
    """The scheduler's own job, which no client sees or cancels."""
    group: int | None = None
    reserved: bool = False
    """Room was kept for them, so they cannot be refused."""


class NewJob(Struct, gc=False):
    number: int
    body: bytes | None
    size: JobSize = JobSize()
    note: bytes | None = None
    place: int | None = None
    """In its group."""
    needs: int = 0
    """How many of its inputs are other jobs' outputs."""
    behind: bool = False
    """An earlier job of its stream has not ended."""
    count: int = 1
    """Over one, its body is a stack."""


def check_room(tx: Transaction, tenant_name: str, count: int, size: int = 0) -> None:
    """For so many more jobs, which put `size` bytes in SQL."""
    tenant = tx.need(Tenant, tenant_name)
    if tenant.waiting + count > tenant.max_waiting:
        raise Overloaded(
            f"the tenant {tenant.name!r} may have {tenant.max_waiting} jobs waiting and has "
            f"{tenant.waiting}; {count} more do not fit"
        )
    if size:
        inline.check_quota(tenant, size)
        tx.check_disk(size, new_work=True)


def check_room_for(tx: Transaction, tenant: str, jobs: list[NewJob]) -> None:
    size = sum(len(job.body or b"") + len(job.note or b"") for job in jobs)
    check_room(tx, tenant, sum(job.count for job in jobs), size)


def reserve(tx: Transaction, session: Session, count: int) -> None:
    """Keeps room for jobs to come, or with a negative count gives it back."""
    session.reserved += count
    tx.need(Tenant, session.tenant).waiting += count


def admit(tx: Transaction, session: Session, template: JobTemplate, jobs: list[NewJob]) -> None:
    """New jobs join their session's queue."""
    options, numbers = (
        template.options,
        [n for j in jobs for n in range(j.number, j.number + j.count)],
    )
    if not (template.internal or template.reserved):
        check_room(tx, session.tenant, len(numbers))
    inline.charge(tx, session.tenant, sum(len(job.note) for job in jobs if job.note))
    _move(tx, len(numbers), "new", "queued", session.id, template.revision)
    shared = {
        "session": session.id,
        "tenant": session.tenant,
        "actor": tx.actor,
        "kind": template.kind,
        "revision": template.revision,
        "group_id": template.group,
        "barrier": template.barrier,
        "internal": template.internal,
        "priority": options.priority,
        "tags": pack_tags(options.tags),
        "stream": options.stream,
        "submitted_at": tx.now,
        "deadline_at": options.deadline and tx.now + options.deadline,
        "keep_for": options.keep_for,
        "status": "queued",
    }
    rows = [
        {"id": job.number, "count": count, "place": job.place, "note": job.note}
        | {"blocked": job.needs + job.behind, "behind": job.behind, **asdict(job.size), **shared}
        for job, count in _stretches(jobs, may_share=options.stream is None)
    ]
    tx.put_many(JOBS, rows)
    if not template.internal:
        tx.effects.admitted.append((session.tenant, numbers))
    INPUTS.put(
        tx, session.tenant, [(j.number, j.count, j.body) for j in jobs if j.body and not j.needs]
    )
    for job in jobs:
        if job.needs and job.body:  # Its row is rewritten as each of those outputs comes.
            INPUTS.put(tx, session.tenant, [(job.number, 1, job.body)])


def start(tx: Transaction, task: Task, jobs: Sequence[Waiting]) -> None:
    """Queued jobs are leased in a task, which may be under way."""
    _move(tx, len(jobs), "queued", "running", task.session, task.revision)
    lease = {"task": task.id, "worker": task.worker, "started_at": tx.now, "version": task.version}
    _change(tx, _START, jobs, **lease)


def requeue(tx: Transaction, jobs: Sequence[Job], piece: int | None = None) -> None:
    """The running jobs of one task go back to their places.

    With `piece` they are suspects, which next have a worker to themselves, so many at a time.
    """
    if jobs:
        _move(tx, len(jobs), "running", "queued", jobs[0].session, jobs[0].revision)
        _change(tx, _REQUEUE_SUSPECTS if piece else _REQUEUE, jobs, piece=piece)


def set_aside(tx: Transaction, task: Task, jobs: list[Job], acquitted: list[int]) -> None:
    """A generating task's jobs go back to their places at the end of its turn."""
    _move(tx, len(jobs), "running", "queued", task.session, task.revision)
    _change(tx, _SET_ASIDE, jobs)
    stretches.change(tx, _ACQUIT, acquitted)


def end(tx: Transaction, endings: Sequence[Ending]) -> list[int]:
    """In the order of their ids. Gives each one's cursor: its place in the feed of ended jobs."""
    counts = [ending.outcome.count for ending in endings]
    moves = Counter[tuple[str, str, int, int | None, int | None]]()
    for ending, count in zip(endings, counts, strict=True):
        job = ending.job
        moves[job.status, ending.outcome.status, job.session, job.revision, job.group_id] += count
    for move, count in moves.items():
        _move(tx, count, *move)

    # Jobs mostly end as they came, so one statement covers a whole stretch of ids.
    cursors = list(accumulate(counts[:-1], initial=tx.serials(sum(counts)).start))
    changes = [
        (e.job.status, e.outcome.status, cursor - e.job.id, e.job.count > 1)
        for e, cursor in zip(endings, cursors, strict=True)
    ]
    updates, shared, rows = defaultdict(list), [], 0
    for (before, after, shift, shares_a_row), at in _series(changes):
        ids = range(first := endings[at.start].job.id, first + sum(counts[at]))
        values = {"first": ids[0], "last": ids[-1], "status": after, "shift": shift, "now": tx.now}
        updates[before].append(values)
        if shares_a_row:
            shared.append(ids)
        else:
            rows += len(ids)
    rows += len(stretches.cut(tx, shared))
    _expect(rows, sum(tx.run_many(_END_FROM[status], each) for status, each in updates.items()))
    return cursors


def abandon(tx: Transaction, session: Session) -> None:
    """A deleted session's jobs stop counting at once. They never end: a sweep removes them."""
    tx.need(Tenant, session.tenant).waiting -= session.queued
    session.queued = session.running = 0
    reserve(tx, session, -session.reserved)


def _move(
    tx: Transaction,
    count: int,
    before: str,
    after: str,
    session_id: int,
    revision_id: int | None,
    group_id: int | None = None,
) -> None:
    """Takes so many jobs out of the counts of one status, and adds them to those of another."""
    if after not in LEGAL[before]:
        raise IllegalTransition(f"a job that is {before} cannot become {after}")
    session = tx.need(Session, session_id)
    # Each is 1 if the jobs enter that status, -1 if they leave it, and otherwise 0.
    queued = (after == "queued") - (before == "queued")
    running = (after == "running") - (before == "running")
    session.queued += queued * count
    session.running += running * count
    if queued:
        tx.need(Tenant, session.tenant).waiting += queued * count
    if revision_id:
        tx.need(Revision, revision_id).pending += (queued + running) * count
    if group_id and not LEGAL[after] and (group := tx.get(Group, group_id)):
        setattr(group, after, getattr(group, after) + count)
    tx.changed_sessions.add(session_id)


def _change(tx: Transaction, fenced: Statement, jobs: Sequence[Member], **values: object) -> None:
    rows = stretches.own_rows(tx, jobs)
    _expect(len(rows), tx.run(fenced, ids=rows, **values))


def _expect(count: int, changed: int) -> None:
    if changed != count:
        raise IllegalTransition(f"only {changed} of {count} rows had the status that was expected")


def _stretches(jobs: list[NewJob], may_share: bool) -> Iterator[tuple[NewJob, int]]:
    """The first and the length of each series of jobs that differ only in their position."""
    places = list(accumulate((job.count for job in jobs), initial=0))
    traits = [
        (job.number - place, job.size) if may_share and not (job.note or job.needs) else object()
        for place, job in zip(places, jobs, strict=False)
    ]
    return ((jobs[at.start], places[at.stop] - places[at.start]) for _, at in _series(traits))


def _series(values: Sequence[T]) -> Iterator[tuple[T, slice]]:
    """Each value that differs from the one before, and where it and its repeats are."""
    start = 0
    for value, repeats in groupby(values):
        yield value, slice(start, start := start + len(list(repeats)))
