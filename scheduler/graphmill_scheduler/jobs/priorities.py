"""All that an urgent job waits for, in a chain or a stream, becomes as urgent as it is.

A priority spreads outwards from that job. Its *frontier* is the jobs that have been raised, while
those that they wait for may not have been. So it can stop at any step, and go on from there.
"""

from typing import Any

from sqlalchemy import and_, select, update

from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.statements import Statement, among, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import chains
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.tenants import chores
from graphmill_scheduler.tenants.chores import Chore

_STRIDE = 256
"""How far up a stream one step goes."""

_earlier = JOBS.alias("earlier")


def _ahead(column: str, session: Any, stream: Any, number: Any) -> Any:
    """Of the jobs that a place in a stream waits for, nearest first."""
    in_stream = and_(_earlier.c.session == session, _earlier.c.stream == stream)
    waited_for = and_(_earlier.c.stream.is_not(None), _earlier.c.ended_at.is_(None))
    ahead = select(_earlier.c[column]).where(in_stream, waited_for, _earlier.c.id < number)
    return ahead.order_by(_earlier.c.id.desc())


_place = JOBS.c["session", "stream", "id"]
# Beyond a frontier, priority never rises along a stream: the job just ahead speaks for all.
_HELD_UP = Statement(
    select(*_place)
    .where(among(JOBS.c.id, "ids"), JOBS.c.stream.is_not(None))
    .where(_ahead("priority", *_place).limit(1).scalar_subquery() < param("priority"))
)
_AHEAD = Statement(
    _ahead("id", param("session"), param("stream"), param("id")).limit(param("limit"))
)
_RAISE = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"), UNENDED, JOBS.c.priority < param("priority"))
    .values(params("priority"))
    .returning(JOBS.c.id, JOBS.c.session)
)


class Hasten(Chore):
    priority: int
    frontier: list[int]


def pass_on(tx: Transaction, tenant: str, priority: int, frontier: list[int]) -> None:
    """The first step is always taken, since it follows the size of the request."""
    while frontier and (frontier := _step(tx, tenant, priority, frontier)):
        chores.spend(tx, tenant, chores.ROUND_COST)
        if not chores.allowance(tx, tenant):
            for start in range(0, len(frontier), _STRIDE):
                chores.leave(tx, tenant, Hasten(priority, frontier[start : start + _STRIDE]))
            return


def _step(tx: Transaction, tenant: str, priority: int, frontier: list[int]) -> list[int]:
    """Gives the next frontier."""
    following = []
    for session, stream, number in tx.tuples(_HELD_UP, ids=frontier, priority=priority):
        if chores.allowance(tx, tenant):
            ahead = tx.column(_AHEAD, session=session, stream=stream, id=number, limit=_STRIDE)
            following += _raise(tx, priority, ahead)
            chores.spend(tx, tenant, chores.JOB_COST + 2 * len(ahead))
        else:
            following.append(number)
    needed = _raise(tx, priority, chains.needed_by(tx, frontier))
    chores.spend(tx, tenant, 2 * len(needed))
    return following + needed


def _raise(tx: Transaction, priority: int, numbers: list[int]) -> list[int]:
    raised = tx.tuples(_RAISE, priority=priority, ids=numbers) if numbers else []
    tx.changed_sessions.update(session for _, session in raised)
    return [number for number, _ in raised]
