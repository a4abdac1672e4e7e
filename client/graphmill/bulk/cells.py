"""Reads numbers out of cells, and refuses one that the input's dtype would turn into another."""

import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from graphmill.bulk.columns import row_width
from graphmill.files.tables import Table, Values
from graphmill.files.text.numerals import Notation, find_notations
from graphmill.transport.values import to_array
from graphmill_models.arrays import Array, numpy_dtype
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Port

Number = int | float | Decimal

_HUGE_EXPONENT = re.compile(r"[eE]\+?\d{3}")


def notations_of(table: Table, columns: list[str], mark: str | None) -> dict[str, Notation]:
    """`mark` is the decimal mark that the user named, if any."""
    if mark:
        return dict.fromkeys(columns, Notation(mark, stated=True))
    if table.all_text:
        cells = (row.values[column] for row in table.rows() for column in columns)
        if any("," in cell and "[" not in cell for cell in cells):
            return find_notations(table.rows(), columns)
    return dict.fromkeys(columns, Notation())


def row_array(
    values: Values, columns: list[str], port: Port, notations: Mapping[str, Notation]
) -> Array:
    """One row of an input, in the input's dtype."""
    dtype = numpy_dtype(port.dtype)
    whole = dtype.kind in "biu"
    cells = [_parsed(values[column], column, notations[column], whole) for column in columns]
    given = cells[0] if len(cells) == 1 else cells
    try:
        array = np.asarray(given)
    except ValueError:
        raise _not_numbers(columns, given) from None
    if array.dtype.kind not in ("biu" if whole else "biuf"):
        # NumPy has given all the numbers one type, which may have rounded some of them.
        array = _one_by_one(np.array(given, object), columns, port)
    if array.size == row_width(port) and len(port.shape) > 1:
        array = array.reshape([int(size) for size in port.shape[1:]])
    if not whole:
        wide = array.astype(np.complex128 if dtype.kind == "c" else np.float64)
        return to_array(f"input {port.name!r}", wide, port.dtype)
    for extreme in (array.min(initial=0), array.max(initial=0)):
        _fitted(int(extreme), port)
    return array.astype(dtype)


def _one_by_one(cells: Array, columns: list[str], port: Port) -> Array:
    numbers = [_parsed(cell, columns[0], Notation(), True) for cell in cells.flat]
    if not all(isinstance(number, Number) for number in numbers):
        raise _not_numbers(columns, cells.tolist())
    dtype = numpy_dtype(port.dtype)
    fitted = [_fitted(number, port) for number in numbers]
    return np.array(fitted, dtype if dtype.kind in "biu" else np.float64).reshape(cells.shape)


def _fitted(number: Number, port: Port) -> int | float:
    dtype, exact = numpy_dtype(port.dtype), Decimal(number)
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if exact.is_finite() and least <= exact <= most and exact == exact.to_integral_value():
            return int(exact)
        expected = f"a whole number from {least} to {most}"
    elif not exact.is_finite() or math.isfinite(exact):
        return math.nan if exact.is_nan() else float(exact)
    else:
        expected = "a number within its range"
    raise InvalidInput(
        f"input {port.name!r} is {port.dtype}; got {exact!s:.60}, and not {expected}"
    )


def _not_numbers(columns: list[str], given: Any) -> InvalidInput:
    names = repr(columns[0]) + f" to {columns[-1]!r}" * (len(columns) > 1)
    return InvalidInput(
        f"{names} must hold a number or equally long lists of numbers; got {given!r:.60}"
    )


def _parsed(cell: Any, column: str, notation: Notation, exact: bool) -> Any:
    """A number or lists of them. If `exact`, what has a point is a `Decimal`, and not a float."""
    if not isinstance(cell, str):
        return cell
    text = notation.plain(cell.strip(), column)
    real = Decimal if exact or _HUGE_EXPONENT.search(text) else float
    for parse in (_DECODERS[real], real, lambda text: _DECODERS[real](text.lower())):
        try:
            if not isinstance(value := parse(text), str | dict | None):
                return value
        except (ValueError, ArithmeticError, RecursionError):
            continue
    raise InvalidInput(
        f"{column!r} must hold a number such as -1234.5, or a list such as [1, 2]; got {cell!r:.60}"
    )


_DECODERS = {real: json.JSONDecoder(parse_float=real).decode for real in (float, Decimal)}
