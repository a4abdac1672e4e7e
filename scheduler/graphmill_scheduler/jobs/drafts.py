"""Items that wait for the rest of their submit, so that a long list is all or nothing.

A draft holds no jobs, so it takes no place in any queue. If its client dies, it only expires.
"""

from collections.abc import Iterator

from sqlalchemy import delete, func, select

from graphmill_models.api.jobs import ExtendDraft, Item
from graphmill_models.errors import Conflict
from graphmill_models.sql.tables import DRAFTS
from graphmill_models.tensors import Tensor
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import transitions
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs

KEEP_SECONDS = 3600.0
"""How long a draft is kept after it last grew."""

_draft = given(DRAFTS.c.session, DRAFTS.c.name)
_SIZE = Statement(
    select(DRAFTS.c.start + DRAFTS.c.size).where(_draft).order_by(DRAFTS.c.start.desc()).limit(1)
)
_BODY = Statement(select(DRAFTS.c.body).where(_draft, given(DRAFTS.c.start)))
_DROP = Statement(delete(DRAFTS).where(_draft).returning(DRAFTS.c.id))
_ABANDONED = Statement(
    select(*DRAFTS.c["session", "name"])
    .group_by(DRAFTS.c.session, DRAFTS.c.name)
    .having(func.max(DRAFTS.c.sent_at) < param("before"))
)


def extend(
    tx: Transaction, tenant: str, session_name: str, graph: str, name: str, request: ExtendDraft
) -> None:
    session, items = sessions.find_open(tx, tenant, session_name), request.items
    sessions.find_graph(tx, session, graph)
    part = {"session": session.id, "name": name, "start": request.start}
    if tx.value(_BODY, **part) == (body := pack(items)):
        return  # The same request again, after a lost reply.
    _check(tx, session, name, request.start, items)
    number = tx.next_serial()
    tx.put(DRAFTS, id=number, **part, size=len(items), sent_at=tx.now, body=body)
    inputs = (value for item in items for value in item.inputs.values())
    blobs.keep(tx, tenant, number, (value for value in inputs if type(value) is Tensor))


def take(
    tx: Transaction, session: Session, name: str, size: int, last: list[Item]
) -> Iterator[list[Item]]:
    """Its `size` items and then `last`, in parts, since all at once may not fit in memory."""
    _check(tx, session, name, size, last)
    start = 0
    while start < size:
        items = unpack(list[Item], tx.value(_BODY, session=session.id, name=name, start=start))
        yield items
        start += len(items)
    yield last
    _drop(tx, session.id, name)


def discard(tx: Transaction, tenant: str, session: str, name: str) -> None:
    _drop(tx, sessions.find(tx, tenant, session).id, name)


def expire(tx: Transaction) -> None:
    for session, name in tx.tuples(_ABANDONED, before=tx.now - KEEP_SECONDS):
        _drop(tx, session, name)


def _check(tx: Transaction, session: Session, name: str, start: int, items: list[Item]) -> None:
    """That these items come next, and that the list so far is within the quota."""
    if start != (size := tx.value(_SIZE, session=session.id, name=name) or 0):
        raise Conflict(
            f"the draft {name!r} has {size} items; got start={start}. A draft is dropped once it "
            "is submitted or refused, or has not grown for an hour"
        )
    # An item with a key may already be a job, and would then need no room.
    if not any(item.key for item in items):
        transitions.check_room(tx, session.tenant, start + len(items))


def _drop(tx: Transaction, session: int, name: str) -> None:
    blobs.release(tx, tx.column(_DROP, session=session, name=name))
