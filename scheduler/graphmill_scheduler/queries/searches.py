"""Finding and counting jobs for a page that asks again and again.

No index knows a job's tags or graph, so a search could pass every row of the table. Each of these
reads a bounded number of rows, all of them the tenant's own, and says if it stopped short.
"""

from functools import lru_cache
from heapq import heappush, heappushpop
from itertools import chain
from typing import Any

from sqlalchemy import ColumnElement, Select, func, literal, select

from graphmill_models.api.jobs import Jobs, ListJobs, Selection
from graphmill_models.api.monitoring import Unended
from graphmill_models.ids import job_id
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS, SESSIONS
from graphmill_scheduler.db.statements import Query, Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import selections, stretches
from graphmill_scheduler.jobs.queues import BLOCKED, READY, UNENDED
from graphmill_scheduler.jobs.selections import Filters
from graphmill_scheduler.jobs.stretches import Extent
from graphmill_scheduler.queries import jobs

MOST_ROWS = 20_000
_FEW_ROWS = 256
"""Enough for most pages, so it is tried first."""

_earlier = JOBS.c.id < param("before")
_chosen_sessions = select(SESSIONS.c.id).where(
    given(SESSIONS.c.tenant),
    SESSIONS.c.state != "deleted",
    SESSIONS.c.id == func.coalesce(param("session"), SESSIONS.c.id),
)


def _newest_first(session: ColumnElement[Any], floor: ColumnElement[Any]) -> Select[Any]:
    """Given `session = ?`, PostgreSQL may walk the primary key, past every other session's rows.

    So the session is named twice: as a range that PostgreSQL seeks by, and by the `IS` that SQLite
    seeks by. Only the session's own index then gives the order.
    """
    own = (JOBS.c.session.between(session, session), JOBS.c.session.is_not_distinct_from(session))
    rows = select(JOBS.c.id).where(*own, JOBS.c.id > floor, _earlier)
    return rows.order_by(JOBS.c.session.desc(), JOBS.c.id.desc())


_newest = _newest_first(SESSIONS.c.id, literal(0)).limit(1).correlate(SESSIONS)
_NEWEST_OF_EACH = Statement(_chosen_sessions.add_columns(_newest.scalar_subquery()))
_OF_SESSION = Statement(_newest_first(param("session"), param("floor")).limit(param("limit")))

_rows = select(JOBS.c.id).where(_earlier).order_by(JOBS.c.id.desc()).limit(param("limit"))
_UNSUCCESSFUL = {
    status: Statement(_rows.where(given(JOBS.c.tenant), JOBS.c.status == status.value))
    for status in (Status.FAILED, Status.CANCELLED)
}

_waiting = JOBS.c.session.in_(_chosen_sessions.where(SESSIONS.c.queued > 0))
_QUEUES = [
    Statement(select(JOBS.c.id).where(_waiting, state).limit(param("limit")))
    for state in (READY, BLOCKED)
]


def page(tx: Transaction, tenant: str, request: ListJobs) -> Jobs:
    """As a listing, but a short page has a `next` if older jobs remain to be searched."""
    session = selections.parse(tx, tenant, request)[1]["session"]
    where = {"tenant": tenant, "session": session, "before": jobs.start_of(request)}
    if request.status and not request.status.ended:
        rows, are_all = _unended_rows(tx, tenant, session, request.status)
        if are_all:
            return jobs.listing_among(tx, tenant, request, rows)
    for most in (min(_FEW_ROWS, MOST_ROWS), MOST_ROWS):
        if request.status in _UNSUCCESSFUL:
            rows = tx.column(_UNSUCCESSFUL[request.status], limit=most, **where)
        else:
            rows = _newest_rows(tx, most, where)
        found = jobs.listing_among(tx, tenant, request, rows)
        if found.next or len(rows) < most:
            return found
    return Jobs(found.jobs, job_id(min(rows)))


def unended(tx: Transaction, tenant: str, chosen: Selection) -> Unended:
    filters, values = selections.parse(tx, tenant, chosen)
    before = min(selections.end_of(chosen), tx.serial + 1)
    candidates, are_all = _unended_rows(tx, tenant, values["session"], chosen.status)
    count = 0
    for row in tx.select(_selected(filters), candidates=candidates, before=before, **values):
        length = min(row.count, before - row.id)
        count += len(stretches.within(values["ids"], row.id, length)) if chosen.ids else length
    return Unended(count, are_all, job_id(before))


@lru_cache(maxsize=256)
def _selected(filters: Filters) -> Query[Extent]:
    candidate = among(JOBS.c.id, "candidates")
    return Query(Extent, select(JOBS).where(candidate, filters.condition(), UNENDED, _earlier))


def _unended_rows(
    tx: Transaction, tenant: str, session: int | None, status: Status | None
) -> tuple[list[int], bool]:
    """Ids among which are those of the rows with that status, and whether none is left out."""
    rows = jobs.leased(tx, tenant) if status in (None, Status.RUNNING) else []
    statements = _QUEUES if status in (None, Status.QUEUED) else []
    queues = [
        tx.column(each, tenant=tenant, session=session, limit=MOST_ROWS) for each in statements
    ]
    return [*rows, *chain(*queues)], all(len(queue) < MOST_ROWS for queue in queues)


def _newest_rows(tx: Transaction, most: int, where: dict[str, object]) -> list[int]:
    """Merged from each session's, since no index holds a tenant's rows in order."""
    ends = [(newest, session) for session, newest in tx.tuples(_NEWEST_OF_EACH, **where) if newest]
    kept: list[int] = []
    for newest, session in sorted(ends, reverse=True):
        if newest < (floor := kept[0] if len(kept) == most else 0):
            break
        values = {**where, "session": session, "floor": floor, "limit": most}
        for row in tx.column(_OF_SESSION, **values):
            (heappush if len(kept) < most else heappushpop)(kept, row)
    return kept
