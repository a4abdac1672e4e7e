"""A session's summaries and saves, kept in order for callbacks and loss curves."""

from typing import Any

from sqlalchemy import and_, delete, func, select

from graphmill_models import limits
from graphmill_models.api.variables import Event, Events, ReadSummaries
from graphmill_models.sql.tables import (
    EVENTS,
)
from graphmill_models.tensors import Tensors
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs

ARE_SUMMARIES = and_(given(EVENTS.c.session), EVENTS.c.kind == "summary", given(EVENTS.c.name))
"""Those of one graph. It takes the `session`, and the graph's `name`."""

_page_of = select(*EVENTS.c["id", "kind", "name", "step", "body"]).limit(param("limit"))
_SINCE = Statement(
    _page_of.where(given(EVENTS.c.session), EVENTS.c.id > param("after")).order_by(EVENTS.c.id)
)
_SUMMARIES = Statement(
    _page_of.where(ARE_SUMMARIES, EVENTS.c.step > param("after")).order_by(EVENTS.c.step)
)
_LATEST = Statement(select(func.max(EVENTS.c.id)).where(given(EVENTS.c.session)))
_DROP_SUMMARIES = Statement(delete(EVENTS).where(ARE_SUMMARIES).returning(EVENTS.c.id))


def record(
    tx: Transaction, session: Session, kind: str, name: str, step: int, values: Tensors
) -> None:
    number = tx.next_serial()
    body = pack(values)
    tx.put(EVENTS, id=number, session=session.id, kind=kind, name=name, step=step, body=body)
    blobs.keep(tx, session.tenant, number, values.values())
    tx.effects.announced.add((session.tenant, session.name or ""))


def drop_summaries(tx: Transaction, session: Session, graph: str) -> None:
    blobs.release(tx, tx.column(_DROP_SUMMARIES, session=session.id, name=graph))


def since(tx: Transaction, tenant: str, name: str, after: int | None) -> Events:
    session = sessions.find(tx, tenant, name)
    if after is None:
        latest = tx.value(_LATEST, session=session.id)
        return Events([], latest or 0)
    return _page(tx.tuples(_SINCE, session=session.id, after=after, limit=limits.PAGE_SIZE), after)


def summaries(
    tx: Transaction, tenant: str, name: str, graph: str, request: ReadSummaries
) -> Events:
    session = sessions.find(tx, tenant, name)
    sessions.find_graph(tx, session, graph)
    after = -1 if request.after is None else request.after
    rows = tx.tuples(_SUMMARIES, session=session.id, name=graph, after=after, limit=request.limit)
    return _page(rows, 0)


def _page(rows: list[Any], cursor: int) -> Events:
    events = [
        Event(n, kind, name, step, unpack(Tensors, body)) for n, kind, name, step, body in rows
    ]
    return Events(events, events[-1].cursor if events else cursor)
