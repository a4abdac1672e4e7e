"""A session's summaries and saves, kept in order for callbacks and loss curves."""

from typing import Any

from graphmill_models import limits
from graphmill_models.api.variables import Event, Events, ReadSummaries
from graphmill_models.tensors import Tensors
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.transactions import Transaction, pack, unpack
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs

_EVENTS = "SELECT id, kind, name, step, body FROM events WHERE session = ?"


def record(
    tx: Transaction, session: Session, kind: str, name: str, step: int, values: Tensors
) -> None:
    number = tx.next_serial()
    body = pack(values)
    tx.put("events", id=number, session=session.id, kind=kind, name=name, step=step, body=body)
    blobs.keep(tx, session.tenant, number, values.values())
    tx.effects.announced.add(session.tenant)


def drop_summaries(tx: Transaction, session: Session, graph: str) -> None:
    sql = "DELETE FROM events WHERE session = ? AND kind = 'summary' AND name = ? RETURNING id"
    blobs.release(tx, tx.column(sql, session.id, graph))


def since(tx: Transaction, tenant: str, name: str, after: int | None) -> Events:
    session = sessions.find(tx, tenant, name)
    if after is None:
        latest = tx.value("SELECT max(id) FROM events WHERE session = ?", session.id)
        return Events([], latest or 0)
    sql = f"{_EVENTS} AND id > ? ORDER BY id LIMIT ?"
    return _page(tx.tuples(sql, session.id, after, limits.PAGE_SIZE), after)


def summaries(
    tx: Transaction, tenant: str, name: str, graph: str, request: ReadSummaries
) -> Events:
    session = sessions.find(tx, tenant, name)
    sessions.find_graph(tx, session, graph)
    sql = f"{_EVENTS} AND kind = 'summary' AND name = ? AND step > ? ORDER BY step LIMIT ?"
    after = -1 if request.after is None else request.after
    return _page(tx.tuples(sql, session.id, graph, after, request.limit), 0)


def _page(rows: list[Any], cursor: int) -> Events:
    events = [
        Event(n, kind, name, step, unpack(Tensors, body)) for n, kind, name, step, body in rows
    ]
    return Events(events, events[-1].cursor if events else cursor)
