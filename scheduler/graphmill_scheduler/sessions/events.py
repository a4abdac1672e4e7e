"""A session's summaries, saves and evaluations, kept in order for callbacks and curves."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import and_, exists, func, or_, select

from graphmill_models import limits
from graphmill_models.api.protocol import Outcome
from graphmill_models.api.variables import (
    Details,
    Evaluation,
    Evaluations,
    Event,
    Events,
    ReadSummaries,
)
from graphmill_models.items.forms import ANSWER
from graphmill_models.sql.tables import EVENTS, GRAPHS
from graphmill_models.tensors import Tensors
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Graph, Session
from graphmill_scheduler.db.statements import Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs, chores, inline
from graphmill_scheduler.tenants.chores import Chore

_is_summary = EVENTS.c.kind == "summary"
_is_save = EVENTS.c.kind == "save"
_under_name = and_(given(EVENTS.c.session), _is_summary, given(EVENTS.c.name))
# A removed graph's summaries take a while to go. They are older than any graph of that name.
# The `+ 0` keeps the planner on the index of steps.
ARE_SUMMARIES = and_(_under_name, EVENTS.c.id + 0 > param("graph"))
"""Those of one graph. It takes the `session`, the graph's `name`, and its id as `graph`."""

_has_graph = exists().where(
    GRAPHS.c.session == EVENTS.c.session, GRAPHS.c.name == EVENTS.c.name, GRAPHS.c.id < EVENTS.c.id
)
_page_of = select(*EVENTS.c["id", "kind", "name", "step", "body", "details"]).limit(param("limit"))
_SINCE = Statement(
    _page_of.where(given(EVENTS.c.session), EVENTS.c.id > param("after"))
    .where(or_(_is_save, and_(_is_summary, _has_graph)))
    .order_by(EVENTS.c.id)
)
_SUMMARIES = Statement(
    _page_of.where(ARE_SUMMARIES, EVENTS.c.step > param("after")).order_by(EVENTS.c.step)
)
_LATEST = Statement(
    select(EVENTS.c.id)
    .where(given(EVENTS.c.session), or_(_is_save, _is_summary))
    .order_by(EVENTS.c.id.desc())
    .limit(1)
)
_evaluations = and_(
    given(EVENTS.c.session), EVENTS.c.kind == "evaluation", EVENTS.c.id + 0 > param("after")
)
_EVALUATIONS = Statement(
    select(*EVENTS.c["id", "body"])
    .where(_evaluations)
    .order_by(EVENTS.c.id + 0)
    .limit(param("limit"))
)
_COUNT_EVALUATIONS = Statement(
    select(func.count(EVENTS.c.id)).where(_evaluations, given(EVENTS.c.name))
)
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
    tx: Transaction,
    session: Session,
    kind: str,
    name: str,
    step: int,
    content: Tensors | Evaluation,
    details: Details | None = None,
) -> None:
    number, body = tx.next_serial(), pack(content)
    row = {"kind": kind, "name": name, "step": step, "details": details and pack(details)}
    tx.put(EVENTS, id=number, session=session.id, body=body, **row)
    inline.charge(tx, session.tenant, len(body))
    if isinstance(content, dict):
        blobs.keep(tx, session.tenant, number, content.values())
    tx.effects.announced.add((session.tenant, session.name or ""))


def record_summaries(
    tx: Transaction, session: Session, graph: Graph, names: Sequence[str], outcomes: list[Outcome]
) -> None:
    """Of the graph's next steps. A task reports many, so each is dated back from its end."""
    spans = [(t.copy_in + t.compute + t.copy_out if (t := o.timings) else 0.0) for o in outcomes]
    time = tx.now - sum(spans)
    for step, (outcome, span) in enumerate(zip(outcomes, spans, strict=True), graph.steps):
        time += span
        if ANSWER in outcome.outputs:
            continue
        update = asdict(outcome.update) if outcome.update else {}
        details, graph.restored = Details(time, **update, restored=graph.restored), None
        values = {name: outcome.outputs[name] for name in names}
        record(tx, session, "summary", graph.name, step, values, details)
        if details.restored:  # Apart too, since a thinned curve may pass over this step.
            record(tx, session, "restore", graph.name, step, {}, details)


def evaluations(tx: Transaction, tenant: str, name: str, after: int) -> Evaluations:
    session = sessions.find(tx, tenant, name)
    rows = tx.tuples(_EVALUATIONS, session=session.id, after=after, limit=limits.PAGE_SIZE)
    page = [unpack(Evaluation, body) for _, body in rows]
    return Evaluations(page, rows[-1][0] if len(rows) == limits.PAGE_SIZE else None)


def count_evaluations(tx: Transaction, session: Session, name: str, after: int) -> int:
    count: int = tx.value(_COUNT_EVALUATIONS, session=session.id, name=name, after=after)
    return count


def read_details(stored: bytes | None) -> Details:
    return unpack(Details, stored) if stored else Details()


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
        Event(number, kind, name, step, unpack(Tensors, body), read_details(details))
        for number, kind, name, step, body, details in rows
    ]
    return Events(events, events[-1].cursor if events else cursor)
