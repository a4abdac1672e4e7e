"""Describing and listing jobs, and the feed of those that have ended."""

from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select, union_all

from graphmill_models.api.jobs import JobInfo, Jobs, ListJobs, ReadFeed
from graphmill_models.api.protocol import Outcome
from graphmill_models.ids import job_id, job_number, no_such_job
from graphmill_models.jobs import Status, Timings
from graphmill_models.sql.tables import JOBS, SESSIONS, TASKS
from graphmill_scheduler.db.packing import unpack, unpack_tags
from graphmill_scheduler.db.rows import Revision, Session, Tenant
from graphmill_scheduler.db.statements import Query, Statement, among, given, param, reaching
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results, selections, stretches
from graphmill_scheduler.jobs.bodies import OUTCOMES
from graphmill_scheduler.jobs.queues import BLOCKED, NEVER, READY
from graphmill_scheduler.jobs.selections import Filters
from graphmill_scheduler.queries import reasons
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import actors


class _Listed(Struct):
    id: int
    count: int
    session: int
    revision: int | None
    kind: str
    status: str
    priority: int
    tags: str | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    worker: str | None
    attempts: int
    version: int | None
    cursor: int | None
    tenant: str
    actor: str | None
    cancelling: bool


_SHORT_QUEUE = 10_000

_listed = select(JOBS)
_NAMED = Query(_Listed, _listed.where(stretches.NAMED))

_feed = (
    _listed.where(results.VISIBLE, reaching(JOBS.c.cursor, "start", given(JOBS.c.tenant)))
    .order_by(JOBS.c.cursor)
    .limit(param("limit"))
)
_FEED = Query(_Listed, _feed)
# The `+ 0` keeps the planner on the feed's index.
_FEED_OF_SESSION = Query(_Listed, _feed.where(JOBS.c.session + 0 == param("session")))
_LAST_CURSOR = Statement(
    select(JOBS.c.cursor + JOBS.c["count"] - 1)
    .where(given(JOBS.c.tenant), JOBS.c.cursor.is_not(None))
    .order_by(JOBS.c.cursor.desc())
    .limit(1)
)

_own_sessions = select(SESSIONS.c.id).where(given(SESSIONS.c.tenant))
_queued = select(JOBS.c.id).where(JOBS.c.session.in_(_own_sessions.where(SESSIONS.c.queued > 0)))
_QUEUED = Statement(union_all(_queued.where(READY), _queued.where(BLOCKED)))
_LEASED = Statement(select(TASKS.c.jobs).where(TASKS.c.session.in_(_own_sessions)))


@lru_cache(maxsize=256)
def _page(filters: Filters, narrowed: bool) -> Query[_Listed]:
    page = _listed.where(filters.condition(), JOBS.c.id < param("before"))
    if narrowed:
        page = page.where(among(JOBS.c.id, "candidates"))
    return Query(_Listed, page.order_by(JOBS.c.id.desc()).limit(param("limit")))


def describe(tx: Transaction, tenant: str, public_id: str) -> JobInfo:
    job = results.find(tx, tenant, public_id)
    [info] = _infos(tx, stretches.named(tx, _NAMED, [job.id]))
    if job.status == "queued":
        info.waiting_for = reasons.waiting_for(tx, job)
    return info


def tenant_of(tx: Transaction, public_id: str) -> str:
    for job in results.jobs(tx, [job_number(public_id)]):
        tenant = tx.need(Session, job.session).tenant
        results.find(tx, tenant, public_id)
        return tenant
    raise no_such_job(public_id)


def listing(tx: Transaction, tenant: str, request: ListJobs) -> Jobs:
    return listing_among(tx, tenant, request, _few_unended(tx, tenant, request.status))


def start_of(request: ListJobs) -> int:
    """The page's jobs come before this position."""
    after = selections.position("after", request.after) if request.after else NEVER
    return min(after, selections.end_of(request))


def listing_among(
    tx: Transaction, tenant: str, request: ListJobs, candidates: list[int] | None
) -> Jobs:
    """With `candidates`, it reads only the rows that have those ids."""
    filters, values = selections.parse(tx, tenant, request)
    query, before = _page(filters, candidates is not None), start_of(request)
    rows = stretches.newest(tx, query, request.limit, before, candidates=candidates, **values)
    page = _infos(tx, rows)
    return Jobs(page, page[-1].id if len(page) == request.limit else None)


def feed(tx: Transaction, tenant: str, request: ReadFeed) -> Jobs:
    """Cursors commit in order, so a reader that resumes from one misses nothing."""
    after = selections.position("after", request.after) if request.after else 0
    session = sessions.find(tx, tenant, request.session).id if request.session else None
    query = _FEED_OF_SESSION if session else _FEED

    def unseen(row: _Listed) -> range:
        return range(row.id, row.id + row.count)[max(0, after + 1 - (row.cursor or 0)) :]

    where = {"tenant": tenant, "session": session, "start": after + 1}
    rows = stretches.page(tx, query, request.limit, unseen, **where)
    last = rows[-1].cursor if len(rows) == request.limit else tx.value(_LAST_CURSOR, tenant=tenant)
    return Jobs(_infos(tx, rows), job_id(max(last or 0, after)))


def leased(tx: Transaction, tenant: str) -> list[int]:
    """The jobs in the tenant's tasks. Some may have ended."""
    tasks = tx.column(_LEASED, tenant=tenant)
    return [number for jobs in tasks for number in unpack(list[int], jobs)]


def _few_unended(tx: Transaction, tenant: str, status: Status | None) -> list[int] | None:
    """The jobs that may be running or queued, where a search would pass every ended one.

    An index would do as well, but every job would pay for it three times.
    """
    if status is Status.RUNNING:
        return leased(tx, tenant)
    if status is not Status.QUEUED:
        return None
    if (row := tx.get(Tenant, tenant)) and row.waiting > _SHORT_QUEUE:
        return None
    return tx.column(_QUEUED, tenant=tenant)


def _infos(tx: Transaction, rows: list[_Listed]) -> list[JobInfo]:
    outcomes = OUTCOMES.read(tx, [row.id for row in rows if row.cursor])
    return [_info(tx, row, outcomes.get(row.id)) for row in rows]


def _info(tx: Transaction, row: _Listed, outcome: Outcome | None) -> JobInfo:
    ran = outcome is not None and row.started_at is not None
    timings = None
    if row.started_at is not None:
        measured = outcome.timings if outcome and outcome.timings else Timings()
        timings = replace(measured, queued=max(0.0, row.started_at - row.submitted_at))
    return JobInfo(
        id=job_id(row.id),
        session=tx.need(Session, row.session).name or "",
        graph=tx.need(Revision, row.revision).name if row.revision else None,
        kind=row.kind,
        status=Status(row.status),
        priority=row.priority,
        tags=unpack_tags(row.tags),
        submitted_at=row.submitted_at,
        started_at=row.started_at,
        ended_at=row.ended_at,
        worker=row.worker if row.started_at is not None else None,
        attempts=row.attempts,
        version=row.version,
        batch_size=outcome.batch_size if outcome and ran else None,
        timings=timings,
        waiting_for=None,
        error=outcome.error if outcome else None,
        cursor=job_id(row.cursor) if row.cursor else None,
        tokens=outcome.tokens if outcome else 0,
        truncated=bool(outcome and outcome.truncated),
        tenant=row.tenant,
        submitted_by=actors.describe(tx, row.actor),
        cancelling=bool(row.cancelling),
    )
