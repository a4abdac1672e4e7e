"""Describing and listing jobs, and the feed of those that have ended."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from graphmill_models.api.jobs import Feed, JobInfo, Jobs, ListJobs, Selection
from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.ids import job_id, job_number
from graphmill_models.jobs import Status, Timings
from graphmill_scheduler.db.rows import Revision, Session, Tenant
from graphmill_scheduler.db.transactions import Transaction, unpack
from graphmill_scheduler.jobs import admissions, results
from graphmill_scheduler.jobs.queues import NEVER
from graphmill_scheduler.queries import reasons
from graphmill_scheduler.sessions import sessions


class _Listed(Struct):
    id: int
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
    body: bytes | None


_SHORT_QUEUE = 10_000


def describe(tx: Transaction, tenant: str, public_id: str) -> JobInfo:
    job = results.find(tx, tenant, public_id)
    info = _info(tx, *tx.records(_Listed, results.TABLES, "id = ?", job.id))
    if job.status == "queued":
        info.waiting_for = reasons.waiting_for(tx, job)
    return info


def listing(tx: Transaction, tenant: str, request: ListJobs) -> Jobs:
    where, params = condition(tx, tenant, request)
    if (candidates := _few_unended(tx, tenant, request.status)) is not None:
        where, params = where + " AND id IN (?*)", [*params, candidates]
    before = _position(request.after) if request.after else NEVER
    where += " AND id < ? ORDER BY id DESC LIMIT ?"
    page = [
        _info(tx, row)
        for row in tx.records(_Listed, results.TABLES, where, *params, before, request.limit)
    ]
    return Jobs(page, page[-1].id if len(page) == request.limit else None)


def feed(tx: Transaction, tenant: str, request: Feed) -> Jobs:
    """Cursors commit in order, so a reader that resumes from one misses nothing."""
    after = _position(request.after) if request.after else 0
    where, params = f"{results.VISIBLE} AND cursor > ?", [tenant, after]
    if request.session:
        # The `+ 0` keeps the planner on the feed's index.
        where += " AND session + 0 = ?"
        params.append(sessions.find(tx, tenant, request.session).id)
    rows = tx.records(
        _Listed, results.TABLES, f"{where} ORDER BY cursor LIMIT ?", *params, request.limit
    )
    sql = "SELECT max(cursor) FROM jobs WHERE tenant = ? AND cursor IS NOT NULL"
    last = rows[-1].cursor if len(rows) == request.limit else tx.value(sql, tenant)
    return Jobs([_info(tx, row) for row in rows], job_id(max(last or 0, after)))


def condition(tx: Transaction, tenant: str, chosen: Selection) -> tuple[str, list[Any]]:
    terms: list[tuple[str, Any]] = [(results.VISIBLE, tenant)]
    if chosen.ids:
        terms.append(("id IN (?*)", [job_number(public_id) for public_id in chosen.ids]))
    if chosen.session:
        terms.append(("session = ?", sessions.find(tx, tenant, chosen.session).id))
    if chosen.graph:
        graph = "(SELECT name FROM revisions WHERE revisions.id = jobs.revision) = ?"
        terms.append((graph, chosen.graph))
    terms += [("replace(tags, ?, '') <> tags", admissions.tags_text([t])) for t in chosen.tags]
    where = " AND ".join(term for term, _ in terms)
    if chosen.status:
        # As a literal, or the planner could not match it to a partial index.
        where += f" AND status = '{chosen.status.value}'"
    return where, [param for _, param in terms]


def _few_unended(tx: Transaction, tenant: str, status: Status | None) -> list[int] | None:
    """The jobs that may be running or queued, where a search would pass every ended one.

    An index would do as well, but every job would pay for it three times.
    """
    own = "SELECT id FROM sessions WHERE tenant = ?"
    if status is Status.RUNNING:
        leased = tx.column(f"SELECT jobs FROM tasks WHERE session IN ({own})", tenant)
        return [number for jobs in leased for number in unpack(list[int], jobs)]
    if status is not Status.QUEUED:
        return None
    if (row := tx.get(Tenant, tenant)) and row.waiting > _SHORT_QUEUE:
        return None
    queued = f"SELECT id FROM jobs WHERE session IN ({own} AND queued > 0)"
    sql = f"{queued} AND status = 'queued' AND blocked = 0 UNION ALL {queued} AND blocked > 0"
    return tx.column(sql, tenant, tenant)


def _position(text: str) -> int:
    try:
        return job_number(text)
    except NotFound:
        raise InvalidInput(
            f"after takes a cursor that an earlier reply gave; got {text!r}"
        ) from None


def _info(tx: Transaction, row: _Listed) -> JobInfo:
    outcome = unpack(Outcome, row.body) if row.body else None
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
        tags=admissions.tags_of(row.tags),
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
    )
