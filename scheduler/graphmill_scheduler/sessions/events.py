"""A session's summaries and saves, kept in order for callbacks and loss curves."""

from typing import Any

from msgspec.structs import asdict
from sqlalchemy import and_, exists, func, or_, select

from graphmill_models import limits
from graphmill_models.api.variables import Event, Events, ReadSummaries
from graphmill_models.sql.tables import EVENTS, GRAPHS
from graphmill_models.tensors import Tensors
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs, chores, inline
from graphmill_scheduler.tenants.chores import Chore

_is_summary = EVENTS.c.kind == "summary"
_under_name = and_(given(EVENTS.c.session), _is_summary, given(EVENTS.c.name))
# A removed graph's summaries take a while to go. They are older than any graph of that name.
# The `+ 0` keeps the planner on the index of steps.
ARE_SUMMARIES = and_(_under_name, EVENTS.c.id + 0 > param("graph"))
"""Those of one graph. It takes the `session`, the graph's `name`, and its id as `graph`."""

_has_graph = exists().where(
    GRAPHS.c.session == EVENTS.c.session, GRAPHS.c.name == EVENTS.c.name, GRAPHS.c.id < EVENTS.c.id
)
_page_of = select(*EVENTS.c["id", "kind", "name", "step", "body"]).limit(param("limit"))
_SINCE = Statement(
    _page_of.where(given(EVENTS.c.session), EVENTS.c.id > param("after"))
    .where(or_(~_is_summary, _has_graph))
    .order_by(EVENTS.c.id)
)
_SUMMARIES = Statement(
    _page_of.where(ARE_SUMMARIES, EVENTS.c.step > param("after")).order_by(EVENTS.c.step)
)
_LATEST = Statement(select(func.max(EVENTS.c.id)).where(given(EVENTS.c.session)))
_OLD_SUMMARIES = Statement(
    select(EVENTS.c.id)
    .where(_under_name, EVENTS.c.id + 0 <= param("last"))
    .order_by(EVENTS.c.step)
    .limit(param("limit"))
)
_DROP = inline.dropping(EVENTS, among(EVENTS.c.id, "ids"))


class DropSummaries(Chore):
    session: int
    name: str
    last: int
    """Later ones are those of another graph that has taken the name."""


def record(
    tx: Transaction, session: Session, kind: str, name: str, step: int, values: Tensors
) -> None:
    number = tx.next_serial()
    body = pack(values)
    tx.put(EVENTS, id=number, session=session.id, kind=kind, name=name, step=step, body=body)
    inline.charge(tx, session.tenant, len(body))
    blobs.keep(tx, session.tenant, number, values.values())
    tx.effects.announced.add((session.tenant, session.name or ""))


def drop_summaries(tx: Transaction, tenant: str, chore: DropSummaries) -> None:
    limit = chores.allowance(tx, tenant)
    page = tx.column(_OLD_SUMMARIES, **asdict(chore), limit=limit)
    inline.drop(tx, _DROP, ids=page)
    blobs.release(tx, page)
    chores.spend(tx, tenant, len(page))
    if len(page) == limit:
        chores.leave(tx, tenant, chore)


def of_graph(tx: Transaction, tenant: str, name: str, graph: str) -> dict[str, Any]:
    """The parameters of `ARE_SUMMARIES`."""
    found = sessions.find_graph(tx, sessions.find(tx, tenant, name), graph)
    return {"session": found.session, "name": graph, "graph": found.id}


def since(tx: Transaction, tenant: str, name: str, after: int | None) -> Events:
    session = sessions.find(tx, tenant, name)
    if after is None:
        latest = tx.value(_LATEST, session=session.id)
        return Events([], latest or 0)
    return _page(tx.tuples(_SINCE, session=session.id, after=after, limit=limits.PAGE_SIZE), after)


def summaries(
    tx: Transaction, tenant: str, name: str, graph: str, request: ReadSummaries
) -> Events:
    chosen = of_graph(tx, tenant, name, graph)
    after = -1 if request.after is None else request.after
    rows = tx.tuples(_SUMMARIES, **chosen, after=after, limit=request.limit)
    return _page(rows, 0)


def _page(rows: list[Any], cursor: int) -> Events:
    events = [
        Event(n, kind, name, step, unpack(Tensors, body)) for n, kind, name, step, body in rows
    ]
    return Events(events, events[-1].cursor if events else cursor)
