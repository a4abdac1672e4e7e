"""A graph's summaries as curves, at a cost that does not grow with its steps."""

import math

from graphmill_models import arrays
from graphmill_models.api.monitoring import Curve, Curves
from graphmill_models.tensors import Tensor, Tensors
from graphmill_scheduler.db.transactions import Transaction, unpack
from graphmill_scheduler.sessions import sessions

MAX_POINTS = 512

_SUMMARIES = "FROM events WHERE session = ? AND kind = 'summary' AND name = ?"


def read(tx: Transaction, tenant: str, name: str, graph: str) -> Curves:
    session = sessions.find(tx, tenant, name)
    sessions.find_graph(tx, session, graph)
    first = tx.value(f"SELECT min(step) {_SUMMARIES}", session.id, graph)
    if first is None:
        return Curves([], 1)
    last = tx.value(f"SELECT max(step) {_SUMMARIES}", session.id, graph)
    # A power of two, so that a growing curve keeps the points that it has shown.
    stride = 1 << ((last - first) // MAX_POINTS).bit_length()
    steps = [*range(first, last, stride), last]

    curves: dict[str, Curve] = {}
    sql = f"SELECT step, body {_SUMMARIES} AND step IN (?*) ORDER BY step"
    for step, body in tx.tuples(sql, session.id, graph, steps):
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
