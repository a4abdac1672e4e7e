"""The one owner of a job's state.

No other code changes a job's status, or the counts that follow from it: a session's `queued` and
`running`, a tenant's `waiting`, a revision's `pending`, and a group's `succeeded`, `failed` and
`cancelled`. Every change passes through `_move`, so the counts cannot fall out of step.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import update

from graphmill_models.errors import Overloaded
from graphmill_models.options import JobOptions
from graphmill_models.sql.tables import INPUTS, JOBS
from graphmill_scheduler.db.packing import pack_tags
from graphmill_scheduler.db.rows import Ending, Group, Job, Revision, Session, Task, Tenant
from graphmill_scheduler.db.statements import Statement, among, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy.inputs import JobSize
from graphmill_scheduler.tenants import inline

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
    .values(params("task", "worker", "started_at", "version"))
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


def inline_size(jobs: list[NewJob]) -> int:
    return sum(len(job.body or b"") + len(job.note or b"") for job in jobs)


def reserve(tx: Transaction, session: Session, count: int) -> None:
    """Keeps room for jobs to come, or with a negative count gives it back."""
    session.reserved += count
    tx.need(Tenant, session.tenant).waiting += count


def admit(tx: Transaction, session: Session, template: JobTemplate, jobs: list[NewJob]) -> None:
    """New jobs join their session's queue."""
    options = template.options
    if not (template.internal or template.reserved):
        check_room(tx, session.tenant, len(jobs))
    inline.charge(tx, session.tenant, inline_size(jobs))
    _move(tx, len(jobs), "new", "queued", session.id, template.revision)
    shared = {
        "session": session.id,
        "tenant": session.tenant,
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
    for first, count in _stretches(jobs):
        own = {"note": first.note, "blocked": first.needs + first.behind, "behind": first.behind}
        rising = {"id": first.number, "place": first.place}
        tx.put_series(JOBS, count, rising, shared | asdict(first.size) | own)
    tx.put_many(INPUTS, [{"job": job.number, "body": job.body} for job in jobs if job.body])


def start(tx: Transaction, task: Task, ids: list[int]) -> None:
    """Queued jobs are leased in a task."""
    _move(tx, len(ids), "queued", "running", task.session, task.revision)
    started = tx.run(
        _START, ids=ids, task=task.id, worker=task.worker, started_at=tx.now, version=task.version
    )
    _expect(len(ids), started)


def requeue(tx: Transaction, jobs: Sequence[Job], piece: int | None = None) -> None:
    """The running jobs of one task go back to their places.

    With `piece` they are suspects, which next have a worker to themselves, so many at a time.
    """
    if jobs:
        _move(tx, len(jobs), "running", "queued", jobs[0].session, jobs[0].revision)
        statement = _REQUEUE_SUSPECTS if piece else _REQUEUE
        _expect(len(jobs), tx.run(statement, ids=[job.id for job in jobs], piece=piece))


def end(tx: Transaction, endings: Sequence[Ending]) -> range:
    """Gives each job's cursor, which is its place in the feed of ended jobs."""
    moves = Counter(
        (e.job.status, e.outcome.status, e.job.session, e.job.revision, e.job.group_id)
        for e in endings
    )
    for move, count in moves.items():
        _move(tx, count, *move)

    # Jobs mostly end as they came, so one statement covers a whole stretch of ids.
    cursors = tx.serials(len(endings))
    changes = [
        (e.job.status, e.outcome.status, cursor - e.job.id, e.job.id)
        for e, cursor in zip(endings, cursors, strict=True)
    ]
    stretches = defaultdict(list)
    for (before, after, shift), stretch in groupby(changes, itemgetter(0, 1, 2)):
        ids = [change[-1] for change in stretch]
        stretches[before].append(
            {"first": ids[0], "last": ids[-1], "status": after, "shift": shift, "now": tx.now}
        )
    _expect(len(endings), sum(tx.run_many(_END_FROM[s], rows) for s, rows in stretches.items()))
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


def _expect(count: int, changed: int) -> None:
    if changed != count:
        raise IllegalTransition(f"only {changed} of {count} jobs had the status that was expected")


def _stretches(jobs: list[NewJob]) -> Iterator[tuple[NewJob, int]]:
    """The first and the length of each run of jobs that differ only in their position."""
    traits = [(j.number - at, j.size, j.note, j.needs, j.behind) for at, j in enumerate(jobs)]
    at = 0
    for _, stretch in groupby(traits):
        count = len(list(stretch))
        yield jobs[at], count
        at += count
