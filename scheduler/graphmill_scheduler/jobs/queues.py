"""Reading the front of a session's queue. The number of queries never grows with its length."""

from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy.batching import Waiting

NEVER = 2**62
"""A position after every job's."""

_READY = "session = ? AND status = 'queued' AND blocked = 0"

_LEVELS = 16
"""So many priorities get a query each. Past them, one pass over the index is cheaper."""


def barrier(tx: Transaction, session: Session) -> int:
    """The position of the first barrier that has not ended."""
    sql = "SELECT min(id) FROM jobs WHERE session = ? AND barrier AND ended_at IS NULL"
    return tx.value(sql, session.id) or NEVER


def urgency(tx: Transaction, session: Session, below: int = 2**62) -> int | None:
    """The highest priority in the queue. What stands before that job inherits it."""
    sql = f"SELECT max(priority) FROM jobs WHERE {_READY} AND priority < ?"
    found: int | None = tx.value(sql, session.id, below)
    return found


def readers(tx: Transaction, session: Session, before: int, limit: int) -> list[Waiting]:
    """The jobs ahead of a barrier that could start now: most urgent first, then oldest."""
    found: list[Waiting] = []
    level, levels = urgency(tx, session), 1
    while level is not None:
        where = f"{_READY} AND priority = ? AND id < ? ORDER BY priority, id LIMIT ?"
        found += tx.records(Waiting, "jobs", where, session.id, level, before, limit - len(found))
        if len(found) == limit or (found and levels >= _LEVELS):
            break
        if (levels := levels + 1) < _LEVELS:
            level = urgency(tx, session, level)
        else:
            sql = f"SELECT max(priority) FROM jobs WHERE {_READY} AND priority < ? AND id < ?"
            level = tx.value(sql, session.id, level, before)
    return found


def first_blocked(tx: Transaction, session: Session) -> int:
    sql = "SELECT min(id) FROM jobs WHERE session = ? AND blocked > 0"
    return tx.value(sql, session.id) or NEVER


def in_order(tx: Transaction, session: Session, first: int, limit: int) -> list[Waiting]:
    """The queued jobs from a position on, up to the first that is blocked."""
    stop = first_blocked(tx, session)
    where = "session = ? AND id >= ? AND id < ? AND ended_at IS NULL ORDER BY id LIMIT ?"
    return tx.records(Waiting, "jobs", where, session.id, first, stop, limit)
