"""A file seen as rows with named columns, and those rows' values as bytes or as text."""

import base64
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill_models import arrays
from graphmill_models.errors import InvalidInput

EXACT_IN_FLOAT = 2**53
"""Past this, float64 skips integers."""

Values = dict[str, Any]
"""Cells by column: what JSON holds, bytes, or arrays."""


class Row(msgspec.Struct, array_like=True):
    """A row that could not be read keeps its place, with the reason."""

    values: Values
    error: str | None = None
    line: int = 0
    """Where it starts, in a file that has lines."""
    file: str = ""
    """Where it comes from, if there are several."""


@dataclass(frozen=True)
class Table:
    """A file that has been checked from end to end. Each call of `rows` reads it afresh."""

    name: str
    columns: list[str]
    count: int
    rows: Callable[[], Iterator[Row]]
    folder: Path | None = Path()
    """What the paths in its cells are relative to. None if its files lie in several."""
    schema: str = ""
    """A Parquet file's column types, for the output to keep."""
    of_media: bool = False
    all_text: bool = False
    """Its cells have no types, so numbers are spelled as their author's country spells them."""
    notices: list[str] = field(default_factory=list)

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its case, unless that is ambiguous."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if folded(column) == folded(name)]
        return matches[0] if len(matches) == 1 else None

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise InvalidInput(f"{self.name} has no column {name!r}; {self.listing()}")
        return found

    def listing(self) -> str:
        shown = ", ".join(repr(column[:40]) for column in self.columns[:12])
        more = f" and {len(self.columns) - 12} more" if len(self.columns) > 12 else ""
        return f"its columns are {shown}{more}"


def folded(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return "_".join(name.casefold().replace("-", " ").split())


def unused_name(name: str, taken: list[str]) -> str:
    """For a column that a run adds beside the user's."""
    while name in taken:
        name = f"model_{name}"
    return name


def pack(value: Any) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_pack_array)


def unpack(data: bytes, kind: Any = Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, ext_hook=_unpack_array)


def _pack_array(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind in "USMm":
        return array.astype(str).tolist()
    return msgspec.msgpack.Ext(0, pack((array.dtype.name, array.shape, arrays.raw(array))))


def _unpack_array(code: int, data: memoryview) -> Any:
    dtype, shape, values = msgspec.msgpack.decode(data)
    return arrays.view(values, dtype, tuple(shape))


def plain(value: Any) -> Any:
    """Bytes as base64, and an array as lists of the shortest numbers that read back the same."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = widened(np.asarray(value))
    if array.dtype.kind == "c":
        return array.astype(str).tolist()
    if array.dtype.kind == "f" and array.itemsize < 8:
        return array.astype(np.float32).astype(str).astype(float).tolist()
    return array.tolist()


def widened(array: arrays.Array) -> arrays.Array:
    """float32 holds bf16 and float8 exactly, for the formats that know neither."""
    unknown = array.dtype.name.startswith(("bfloat", "float8"))
    return array.astype(np.float32) if unknown else array


def json_text(value: Any) -> str:
    return json.dumps(value, default=plain, ensure_ascii=False)


def cell_text(value: Any) -> str:
    value = plain(value)
    if value is None:
        return ""
    return value if isinstance(value, str) else json_text(value)
