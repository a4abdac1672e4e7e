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
from graphmill_scheduler.db.statements import Statement, among
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.sessions.events import ARE_SUMMARIES, of_graph

MAX_POINTS = 512

# Apart, since an index gives either at once, and SQLite would scan for both.
_FIRST_STEP = Statement(select(func.min(EVENTS.c.step)).where(ARE_SUMMARIES))
_LAST_STEP = Statement(select(func.max(EVENTS.c.step)).where(ARE_SUMMARIES))
_AT_STEPS = Statement(
    select(*EVENTS.c["step", "body"])
    .where(ARE_SUMMARIES, among(EVENTS.c.step, "steps"))
    .order_by(EVENTS.c.step)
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

    curves: dict[str, Curve] = {}
    for step, body in tx.tuples(_AT_STEPS, **chosen, steps=steps):
        for output, tensor in unpack(Tensors, body).items():
            if (value := _number(tensor)) is not None:
                curve = curves.setdefault(output, Curve(output, [], []))
                curve.steps.append(step)
                curve.values.append(value if math.isfinite(value) else None)
    return Curves(list(curves.values()), stride)


def _number(tensor: Tensor) -> float | None:
    if tensor.data is None or math.prod(tensor.shape) != 1 or "complex" in tensor.dtype:
        return None
    return float(arrays.view(tensor.data, tensor.dtype, tensor.shape).item())
