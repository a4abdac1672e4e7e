"""From a caller's tensors, lists and numbers to NumPy arrays of the dtype that is wanted."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from graphmill_models.arrays import Array, numpy_dtype
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import ITEM_BYTES

Arrays = dict[str, Array]

_NAMES = {numpy_dtype(name): name for name in ITEM_BYTES}
"""Asking a dtype for its name costs more than all the rest of a row's conversion."""
_FOREIGN = {f"torch.{name}": name for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")}
"""torch gives NumPy none of these, so their bits cross over as integers."""
_FEW = 16
_FILE_BYTES = 2**22
"""A guess, for an image that has not been read."""


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or _is_torch(value)


def count_numbers(value: Any) -> int:
    """About how many numbers the tensors and lists in `value` hold, without reading them."""
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, bytes | os.PathLike):
        return len(value) if isinstance(value, bytes) else _FILE_BYTES
    if isinstance(value, list | tuple):
        if len(value) > _FEW:
            return len(value) * count_numbers(value[0])
        return sum(map(count_numbers, value))
    if isinstance(value, Mapping):
        return sum(map(count_numbers, value.values()))
    return int(value.numel()) if _is_torch(value) else 1


def dtype_name(dtype: Any) -> str:
    """The name of a torch dtype, a NumPy dtype or anything that NumPy takes for one."""
    name = str(dtype).removeprefix("torch.")
    try:
        return name if name in ITEM_BYTES else np.dtype(dtype).name
    except TypeError:
        return name


def to_array(what: str, value: Any, dtype: str | None = None) -> Array:
    """`what` names the value in errors. Without `dtype` it keeps its own."""
    try:
        array = _from_torch(value) if _is_torch(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidInput(f"{what} must be a dense tensor of numbers: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if (given := _NAMES.get(array.dtype)) is None:
        held = f" that holds {array.dtype.name}" if array.ndim else ""
        raise InvalidInput(
            f"{what} must be a tensor, a number or a list of numbers; "
            f"got a {type(value).__name__}{held}"
        )
    if dtype is None or given == dtype:
        return array
    literal = type(value) in (bool, int, float, complex, list, tuple)
    if not (_converts(given, dtype, literal) or (literal and array.size == 0)):
        raise InvalidInput(f"{what} must have dtype {dtype}; got {given}")
    return _cast(what, array, dtype)


def _is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _from_torch(tensor: Any) -> Array:
    if name := _FOREIGN.get(str(tensor.dtype)):
        torch = sys.modules["torch"]
        bits = tensor.detach().view(torch.int16 if name == "bfloat16" else torch.int8)
        return np.asarray(bits.numpy(force=True)).view(numpy_dtype(name))
    return np.asarray(tensor.numpy(force=True))


@cache
def _kind(dtype: str) -> str:
    return next(kind for kind in ("bool", "int", "float", "complex") if kind in dtype)


@cache
def _converts(given: str, wanted: str, literal: bool) -> bool:
    """Only what a caller did not choose is converted: a literal's type, or NumPy's default."""
    kinds = _kind(given), _kind(wanted)
    if kinds[0] == kinds[1]:
        return literal or kinds[0] == "int" or given == "float64"
    return literal and kinds in (("int", "float"), ("int", "complex"), ("float", "complex"))


def _cast(what: str, array: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        cast = array.astype(numpy_dtype(dtype))
    # An integer that does not fit wraps around, and a float becomes infinite or NaN.
    if _kind(dtype) == "int":
        misfits = array[(cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))]
    elif (finite := np.isfinite(cast)).all():
        return cast
    else:
        misfits = array[np.isfinite(array) & ~finite]
    if misfits.size:
        raise InvalidInput(f"{what} must fit in {dtype}; got the value {misfits[0]}")
    return cast
