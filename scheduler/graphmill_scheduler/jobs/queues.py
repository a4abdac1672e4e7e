"""Reading the front of a session's queue. The number of queries never grows with its length."""

from sqlalchemy import and_, func, select

from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Query, Statement, given, param, reaching
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import stretches
from graphmill_scheduler.policy.batching import Waiting

NEVER = 2**62
"""A position after every job's, and a priority above every job's."""

UNENDED = JOBS.c.ended_at.is_(None)
READY = and_(JOBS.c.status == "queued", JOBS.c.blocked == 0)
BLOCKED = JOBS.c.blocked > 0
PARKED = 2**30
"""The `blocked` of a job that waits for no other job, but has stepped aside."""

_LEVELS = 16
"""So many priorities get a query each. Past them, one pass over the index is cheaper."""

_between = and_(JOBS.c.id > param("after"), JOBS.c.id < param("before"))
_first = select(func.min(JOBS.c.id)).where(given(JOBS.c.session))
_FIRST_BARRIER = Statement(_first.where(JOBS.c.barrier, UNENDED))
_FIRST_BLOCKED = Statement(_first.where(BLOCKED))
_FIRST_BLOCKED_BETWEEN = Statement(_first.where(BLOCKED, _between))

_top_priority = select(func.max(JOBS.c.priority)).where(
    given(JOBS.c.session), READY, JOBS.c.priority < param("below")
)
_TOP_PRIORITY = Statement(_top_priority)
_TOP_PRIORITY_BETWEEN = Statement(_top_priority.where(_between))

_waiting = (
    select(JOBS).where(given(JOBS.c.session), JOBS.c.id < param("before")).limit(param("limit"))
)
_AT_PRIORITY = Query(
    Waiting,
    _waiting.where(READY, given(JOBS.c.priority), JOBS.c.id > param("after")).order_by(
        JOBS.c.priority, JOBS.c.id
    ),
)
_READY = Query(Waiting, select(JOBS).where(given(JOBS.c.session), READY))
_AT = Query(Waiting, select(JOBS).where(stretches.NAMED))
_IN_ORDER = Query(
    Waiting, _waiting.where(UNENDED, reaching(JOBS.c.id, "start")).order_by(JOBS.c.id)
)


def barrier(tx: Transaction, session: Session) -> int:
    """The position of the first barrier that has not ended."""
    return tx.value(_FIRST_BARRIER, session=session.id) or NEVER


def at(tx: Transaction, position: int) -> Waiting:
    return stretches.named(tx, _AT, [position])[0]


def only(tx: Transaction, session: Session) -> Waiting | None:
    """The job of a session that has one queued, unless it is blocked."""
    return next(iter(tx.select(_READY, session=session.id)), None)


def first_blocked(tx: Transaction, session: Session) -> int:
    return tx.value(_FIRST_BLOCKED, session=session.id) or NEVER


def any_blocked(tx: Transaction, session: Session, after: int, before: int) -> bool:
    """SQLite searches a range through its ended jobs too, so that is the last resort."""
    if (first := first_blocked(tx, session)) > after:
        return first < before
    return bool(tx.value(_FIRST_BLOCKED_BETWEEN, session=session.id, after=after, before=before))


def urgency(tx: Transaction, session: Session, below: int = NEVER) -> int | None:
    """The highest priority in the queue. What stands before that job inherits it."""
    found: int | None = tx.value(_TOP_PRIORITY, session=session.id, below=below)
    return found


def readers(
    tx: Transaction, session: Session, before: int, limit: int, after: int = 0
) -> list[Waiting]:
    """The jobs ahead of a barrier that could start now: most urgent first, then oldest."""
    found: list[Waiting] = []
    ahead = {"session": session.id, "after": after, "before": before}
    level, levels = urgency(tx, session), 1
    while level is not None:
        found += stretches.first(tx, _AT_PRIORITY, limit - len(found), **ahead, priority=level)
        if len(found) == limit or (found and levels >= _LEVELS):
            break
        if (levels := levels + 1) < _LEVELS:
            level = urgency(tx, session, level)
        else:
            level = tx.value(_TOP_PRIORITY_BETWEEN, **ahead, below=level)
    return found


def in_order(tx: Transaction, session: Session, first: int, limit: int) -> list[Waiting]:
    """The queued jobs from a position on, up to the first that is blocked."""
    before = first_blocked(tx, session)
    return stretches.first(tx, _IN_ORDER, limit, first, session=session.id, before=before)
