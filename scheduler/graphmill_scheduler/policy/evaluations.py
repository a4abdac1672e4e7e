"""An evaluation's metrics, and whether they beat the best so far."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from graphmill_models import arrays, limits
from graphmill_models.api.variables import KeepBest, Metrics
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import Tensors


def average(outputs: Iterable[Tensors]) -> Metrics:
    """Of each output that is a number, or a number for each row: the mean of all its values."""
    sums, counts = defaultdict[str, float](float), Counter[str]()
    for name, tensor in (pair for one in outputs for pair in one.items()):
        if len(tensor.shape) > 1 or "complex" in tensor.dtype or name.startswith("$"):
            continue
        if tensor.data is None:
            most = limits.size_text(limits.INLINE_BYTES)
            raise InvalidInput(f"a job's {name!r} takes over {most}. Evaluate in smaller batches")
        values = arrays.view(tensor.data, tensor.dtype, tensor.shape).astype(np.float64)
        with np.errstate(all="ignore"):
            sums[name] += float(values.sum())
        counts[name] += values.size
    return finite({name: sums[name] / count for name, count in counts.items() if count})


def finite(metrics: Metrics) -> Metrics:
    return {n: v if v is not None and math.isfinite(v) else None for n, v in metrics.items()}


def goals(command: KeepBest) -> list[tuple[str, int]]:
    """The metrics that decide, in order, each with the sign that makes higher better."""
    named = ((command.highest, 1), (command.lowest, -1))
    return [(name, sign) for name, sign in named if name]


def score(command: KeepBest, metrics: Metrics) -> list[float] | None:
    """The better of two is the greater. None if a metric is missing or not finite."""
    signed = [sign * v for name, sign in goals(command) if (v := metrics.get(name)) is not None]
    return signed if len(signed) == len(goals(command)) else None
