"""Tensors as JSON holds them: nested lists, with three words for what JSON has no number for."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from graphmill_models import arrays
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import Shape, Tensor, byte_size

NAN, INFINITY, NEGATIVE_INFINITY = WORDS = ("NaN", "Infinity", "-Infinity")

_JSON_NAMES = {
    bool: "a boolean",
    int: "a number",
    float: "a number with a fraction",
    str: "a string",
    dict: "an object",
    list: "lists of uneven length",
    type(None): "null",
}
_PARTS = {"complex64": "float32", "complex128": "float64"}
_CELLS_AT_ONCE = 16_384
"""As Python's objects, values take up to hundreds of times their bytes, and more for each axis."""


def to_tensor(name: str, values: object, dtype: str, shape: Shape | None = None) -> Tensor:
    """Given a shape, `values` may be flat. A complex number is `[real, imaginary]`."""
    byte_size(dtype, shape or ())
    try:
        cells = np.array(values, dtype=object)
    except ValueError:
        raise InvalidInput(f"input {name!r} holds lists of uneven length") from None
    data = _cast(name, cells.reshape(-1), _PARTS.get(dtype, dtype)).tobytes()
    return Tensor(dtype, checked_shape(name, cells.shape, dtype, shape), data)


def to_bytes(name: str, flat: list[Any], dtype: str) -> bytes:
    return _cast(name, np.fromiter(flat, object, len(flat)), _PARTS.get(dtype, dtype)).tobytes()


def checked_shape(name: str, nesting: Shape, dtype: str, shape: Shape | None) -> Shape:
    """The shape of a tensor whose lists are nested so, which must be `shape` if that is given."""
    pair = (2,) if dtype in _PARTS else ()
    if shape is None:
        shape = nesting[: len(nesting) - len(pair)]
    due = math.prod(shape + pair)
    if math.prod(nesting) != due or (due and len(nesting) > 1 and nesting != shape + pair):
        raise InvalidInput(
            f"input {name!r} is {dtype}{list(shape)}, so its data must be {due} numbers, "
            f"flat or nested as {list(shape + pair)}; got {list(nesting)}"
        )
    return shape


def from_bytes(data: bytes, dtype: str, shape: Shape) -> Iterator[bytes]:
    """Nested lists in pieces, or one value for a scalar. An empty tensor of any shape is `[]`."""
    if dtype in _PARTS:
        return from_bytes(data, _PARTS[dtype], (*shape, 2))
    array = arrays.view(data, dtype, shape)
    return _pieces(array, dtype) if array.size else iter([b"[]"])


def _pieces(array: Array, dtype: str) -> Iterator[bytes]:
    if array.size * array.ndim <= _CELLS_AT_ONCE:
        yield msgspec.json.encode(_values(array, dtype))
        return
    rows = _CELLS_AT_ONCE // (array[0].size * array.ndim)
    for start in range(0, len(array), rows or 1):
        before = b"," if start else b"["
        if rows:
            yield before + msgspec.json.encode(_values(array[start : start + rows], dtype))[1:-1]
        else:
            yield before
            yield from _pieces(array[start], dtype)
    yield b"]"


def _values(array: Array, dtype: str) -> Any:
    if "float" not in dtype:
        return array.tolist()
    with np.errstate(invalid="ignore"):
        array = array.astype(np.float64)
    if np.isfinite(array).all():
        return array.tolist()
    cells = array.astype(object)
    cells[np.isnan(array)] = NAN
    cells[array == np.inf] = INFINITY
    cells[array == -np.inf] = NEGATIVE_INFINITY
    return cells.tolist()


def _cast(name: str, cells: Array, dtype: str) -> Array:
    if dtype == "bool":
        _check_kinds(name, cells, dtype, {bool}, "true or false")
        return cells.astype(bool)
    if "int" in dtype:
        _check_kinds(name, cells, dtype, {int}, "whole numbers")
        bounds = np.iinfo(dtype)
        for extreme in (cells.min(initial=0), cells.max(initial=0)):
            if not bounds.min <= extreme <= bounds.max:
                raise InvalidInput(f"input {name!r} is {dtype}, which cannot hold {extreme}")
        return cells.astype(dtype)
    return _cast_floats(name, cells, dtype)


def _cast_floats(name: str, cells: Array, dtype: str) -> Array:
    expected = f"numbers or the strings {', '.join(WORDS)}"
    if str in _check_kinds(name, cells, dtype, {int, float, str}, expected):
        for cell in cells:
            if isinstance(cell, str) and cell not in WORDS:
                raise InvalidInput(f"input {name!r} takes {expected}; got {cell[:40]!r}")
    try:
        exact = cells.astype(np.float64)
    except OverflowError:
        raise InvalidInput(f"input {name!r} holds a number too large for {dtype}") from None
    with np.errstate(all="ignore"):
        array = exact.astype(arrays.numpy_dtype(dtype))
    if (lost := np.isfinite(exact) & ~np.isfinite(array)).any():
        raise InvalidInput(f"input {name!r} is {dtype}, which cannot hold {exact[lost][0]}")
    return array


def _check_kinds(name: str, cells: Array, dtype: str, allowed: set[type], what: str) -> set[type]:
    kinds = set(map(type, cells))
    for kind in kinds - allowed:
        raise InvalidInput(
            f"input {name!r} is {dtype}, so it takes {what}; got {_JSON_NAMES[kind]}"
        )
    return kinds
