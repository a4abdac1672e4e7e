"""A graph's summaries as curves, at a cost that does not grow with its steps."""

import math

from sqlalchemy import func, select

from graphmill_models import arrays
from graphmill_models.api.monitoring import Curve, Curves
from graphmill_models.sql.tables import (
    EVENTS,
)
from graphmill_models.tensors import Tensor, Tensors
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import Graph
from graphmill_scheduler.db.statements import Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.sessions.events import ARE_SUMMARIES, of_graph, read_details

MAX_POINTS = 512

# Apart, since an index gives either at once, and SQLite would scan for both.
_FIRST_STEP = Statement(select(func.min(EVENTS.c.step)).where(ARE_SUMMARIES))
_LAST_STEP = Statement(select(func.max(EVENTS.c.step)).where(ARE_SUMMARIES))
_AT_STEPS = Statement(
    select(*EVENTS.c["step", "body", "details"])
    .where(ARE_SUMMARIES, among(EVENTS.c.step, "steps"))
    .order_by(EVENTS.c.step)
)
_RESTORES = Statement(
    select(*EVENTS.c["step", "details"])
    .where(given(EVENTS.c.session, EVENTS.c.name), EVENTS.c.kind == "restore")
    .where(EVENTS.c.id + 0 > param("graph"))
    .order_by(EVENTS.c.step.desc())
    .limit(MAX_POINTS)
)


def read(tx: Transaction, tenant: str, name: str, graph: str) -> Curves:
    chosen = of_graph(tx, tenant, name, graph)
    first = tx.value(_FIRST_STEP, **chosen)
    if first is None:
        return Curves([], 1)
    last = tx.value(_LAST_STEP, **chosen)
    # A power of two, so that a growing curve keeps the points that it has shown.
    stride = 1 << ((last - first) // MAX_POINTS).bit_length()
    steps = [*range(first, last, stride), last]

    # Under `accumulate` only some steps update, and a stride could miss them all.
    training = definitions.of(tx, tx.need(Graph, chosen["graph"]).revision).training
    each = training.accumulate if training else 1
    near = {step - step % each + each - 1 for step in steps}.union(shown := set(steps))

    curves: dict[str, Curve] = {}
    updates: dict[str, Curve] = {}
    for step, body, stored in tx.tuples(_AT_STEPS, **chosen, steps=list(near)):
        for output, tensor in unpack(Tensors, body).items() if step in shown else ():
            _add_point(curves, output, step, _number(tensor))
        details = read_details(stored)
        _add_point(updates, "lr", step, details.lr)
        _add_point(updates, "gradient_norm", step, details.gradient_norm)
    restores = {at: read_details(d).restored or "" for at, d in tx.tuples(_RESTORES, **chosen)}
    return Curves(list(curves.values()), stride, list(updates.values()), restores)


def _add_point(curves: dict[str, Curve], name: str, step: int, value: float | None) -> None:
    if value is not None:
        curve = curves.setdefault(name, Curve(name, [], []))
        curve.steps.append(step)
        curve.values.append(value if math.isfinite(value) else None)


def _number(tensor: Tensor) -> float | None:
    if tensor.data is None or math.prod(tensor.shape) != 1 or "complex" in tensor.dtype:
        return None
    return float(arrays.view(tensor.data, tensor.dtype, tensor.shape).item())
