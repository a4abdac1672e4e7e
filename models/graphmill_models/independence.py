"""Whether a row's outputs are the same in a batch as alone, apart from rounding.

Shapes cannot show that a model mixes its rows, so the worker's guard and `graphmill run` both find
out by trial. Each runs the rows its own way, and this module judges what came out.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from graphmill_models.arrays import Array
from graphmill_models.tensors import Shape

_TOLERANCES = {"bfloat16": 1e-1, "float16": 2e-2, "float32": 1e-4, "complex64": 1e-4}
_FINEST_TOLERANCE = 1e-9
_SAMPLED_VALUES = 1 << 16


def tolerance_for(dtypes: Iterable[str]) -> float:
    """For a graph that computes in these dtypes. The coarsest decides."""
    return max([_FINEST_TOLERANCE, *(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)])


def changed_output(
    together: Mapping[str, Array],
    start: int,
    alone: Mapping[str, Array],
    tolerance: float,
    unpadded: Mapping[str, Shape] | None = None,
) -> str | None:
    """The first output of a batch whose rows from `start` are not what they were `alone`.

    If the rows were padded, `unpadded` has the shapes to trim them to.
    """
    for name, output in together.items():
        if alone[name].ndim != output.ndim:
            return name
        rows, *rest = unpadded[name] if unpadded else (len(alone[name]),)
        got = output[(slice(start, start + rows), *map(slice, rest))]
        if not close(got, alone[name], tolerance, _scale(output)):
            return name
    return None


def close(got: Array, expected: Array, tolerance: float, least_scale: float = 0.0) -> bool:
    """Floats need `abs(got - expected) <= tolerance * (abs(expected) + scale)`. Others are equal.

    A value near zero is often what is left when large terms cancel, and carries their rounding.
    So `scale` is the median size of the expected values, or `least_scale` if that is more.
    """
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if _is_exact(expected):
        return np.array_equal(got, expected)
    slack = tolerance * max(_scale(expected), least_scale)
    # All values that are not finite count as one, since the order of a sum decides between them.
    got, expected = (np.where(np.isfinite(x), x, np.nan) for x in map(_widened, (got, expected)))
    with np.errstate(over="ignore"):
        return np.allclose(got, expected, tolerance, slack, equal_nan=True)


def _scale(array: Array) -> float:
    """The median size, without zeros and without the lowest value, which may be a mask's fill."""
    if _is_exact(array):
        return 0.0
    values = _widened(array.reshape(-1)[:: array.size // _SAMPLED_VALUES + 1])
    values = values[np.isfinite(values) & (values != 0)]
    if len(values) and values.dtype.kind != "c":
        values = values[values > values.min()]
    middle = (len(values) - 1) // 2
    return float(np.partition(np.abs(values), middle)[middle]) if len(values) else 0.0


def _is_exact(array: Array) -> bool:
    return array.dtype.kind in "biu"


def _widened(array: Array) -> Array:
    """16 bits would round the tolerance itself."""
    return array.astype(np.float32) if array.itemsize < 4 else array
