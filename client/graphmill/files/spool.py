"""Rows parked on disk by column, for the formats that must know every type and size up front."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from graphmill.files.arrays import LazyArray
from graphmill.files.tables import EXACT_IN_FLOAT, Values, cell_text, pack, unpack
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput
from graphmill_models.limits import MIB

CHUNK_ROWS = 8192
CHUNK_BYTES = 4 * MIB

_INTEGERS: tuple[np.dtype[Any], ...] = (np.dtype(np.int64), np.dtype(np.uint64))


class Spool:
    def __init__(self, scratch: IO[bytes], columns: list[str], rows: Iterable[Values]) -> None:
        self.count = 0
        self._scratch = scratch
        self._extents: dict[str, list[tuple[int, int]]] = {column: [] for column in columns}
        chunk, size = [], 0
        for values in rows:
            chunk.append(values)
            size += len(pack(values))
            if len(chunk) == CHUNK_ROWS or size >= CHUNK_BYTES:
                self._park(chunk)
                chunk, size = [], 0
        if chunk:
            self._park(chunk)

    def _park(self, chunk: list[Values]) -> None:
        self.count += len(chunk)
        for column, extents in self._extents.items():
            data = pack([values.get(column) for values in chunk])
            extents.append((self._scratch.tell(), len(data)))
            self._scratch.write(data)

    def chunks(self, column: str) -> Iterator[list[Any]]:
        """A column's cells, cut at the same rows as every other column's."""
        for start, size in self._extents[column]:
            self._scratch.seek(start)
            yield unpack(self._scratch.read(size))

    def array(self, column: str) -> LazyArray:
        """A column as one array. A missing cell is NaN, zero or empty text, as its dtype allows."""
        dtypes, shapes = set(), set()
        for cell in self._cells(column):
            if (numbers := _numbers(cell)) is None:
                return self._text(column)
            dtypes.add(numbers.dtype)
            shapes.add(numbers.shape)
            if len(shapes) > 1:
                if not isinstance(cell, np.ndarray):
                    return self._text(column)
                raise InvalidInput(
                    f"the rows of {column!r} do not fit one array, as their shapes differ: "
                    f"{' and '.join(str(list(shape)) for shape in sorted(shapes))}. "
                    "Write .jsonl or .parquet"
                )
        dtype = np.result_type(*dtypes) if dtypes else np.dtype(np.float32)
        if dtype.kind == "f" and any(map(_has_long_integer, self._cells(column))):
            holding = (d for d in _INTEGERS if all(_holds(d, cell) for cell in self._cells(column)))
            if (whole := next(holding, None)) is None:
                return self._text(column)
            dtype = whole
        missing = np.full(shapes.pop() if shapes else (), 0 if dtype.kind in "biu" else np.nan)

        def chunks() -> Iterator[Array]:
            blank = missing.astype(dtype)
            for cells in self.chunks(column):
                yield np.array([blank if cell is None else cell for cell in cells], dtype)

        return LazyArray(dtype, (self.count, *missing.shape), chunks)

    def _text(self, column: str) -> LazyArray:
        longest = max(len(cell_text(cell)) for cell in self._cells(column))
        dtype = np.dtype(f"U{longest or 1}")
        step = max(1, CHUNK_BYTES // dtype.itemsize)

        def chunks() -> Iterator[Array]:
            for cells in self.chunks(column):
                for start in range(0, len(cells), step):
                    yield np.array([cell_text(cell) for cell in cells[start : start + step]], dtype)

        return LazyArray(dtype, (self.count,), chunks)

    def _cells(self, column: str) -> Iterator[Any]:
        return (cell for cells in self.chunks(column) for cell in cells if cell is not None)


def _has_long_integer(cell: Any) -> bool:
    """Whether a float would change it. NumPy picks one for 7.0 beside it, or 2**63 beside 1."""
    if isinstance(cell, list):
        return any(map(_has_long_integer, cell))
    return isinstance(cell, int) and abs(cell) > EXACT_IN_FLOAT and float(cell) != cell


def _holds(dtype: np.dtype[Any], cell: Any) -> bool:
    try:
        return bool(np.array(cell, dtype).tolist() == cell)
    except (OverflowError, ValueError):
        return False


def _numbers(cell: Any) -> Array | None:
    try:
        array = np.asarray(cell)
    except ValueError:
        return None
    return None if array.dtype.kind in "OSU" else array
