"""Matches a graph's inputs to a file's arrays or columns."""

import fnmatch
import math
import re
from collections.abc import Sequence
from itertools import islice

from graphmill.files.arrays import Arrays
from graphmill.files.tables import Table, folded
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Port

SAMPLE_ROWS = 100

_NUMERIC = re.compile(r"\W*\d")
_NOT_FEATURES = {"id", "index", "key", "name", "label", "target", "class", "y", "error"}


def match_arrays(file: Arrays, ports: list[Port], chosen: Sequence[str]) -> dict[str, str]:
    """The array for each input: as chosen, by name, by position, or the only one that fits."""
    names = list(file.arrays)
    by_folded = {folded(name): name for name in names}
    named = [p.name if p.name in names else by_folded.get(folded(p.name)) for p in ports]
    if chosen:
        picked = list(chosen)
    elif all(named):
        picked = [name for name in named if name]
    elif len(ports) == 1 and len(names) > 1:
        picked = [name for name in names if _could_be(ports[0], file.arrays[name].shape)]
    else:
        picked = names if len(names) == 1 else [f"arr_{index}" for index in range(len(names))]
    if len(picked) != len(ports) or not set(picked) <= set(names):
        held = ", ".join(f"{name} {list(file.arrays[name].shape)}" for name in names[:12])
        raise InvalidInput(
            f"the model takes {_listing(ports)}, but {file.name} holds {held}. "
            "Give the arrays the inputs' names, or one --column for each input, in order"
        )
    return {port.name: name for port, name in zip(ports, picked, strict=True)}


def _could_be(port: Port, shape: tuple[int, ...]) -> bool:
    sizes = zip(port.shape[1:], shape[1:], strict=False)
    return len(shape) == len(port.shape) and all(isinstance(a, str) or a == b for a, b in sizes)


def match_columns(table: Table, ports: list[Port], chosen: Sequence[str]) -> dict[str, list[str]]:
    """The column for each input. A model's only input may instead have a column for each number."""
    picked = chosen_columns(table, chosen)
    named = [table.find(port.name) for port in ports]
    if not picked and all(named):
        picked = [column for column in named if column]
    if len(ports) == 1:
        width = row_width(ports[0])
        features = picked or _features(table, width)
        lone = len(features) == 1 and (picked or _holds_lists(table, features[0]))
        if lone or len(features) == width:
            return {ports[0].name: features}
    elif len(picked) == len(ports):
        return {port.name: [column] for port, column in zip(ports, picked, strict=True)}
    got = f"--column picks {len(picked)}" if chosen else f"in {table.name} {table.listing()}"
    raise InvalidInput(
        f"the model takes {_listing(ports)}, but {got}. Name a column for each input with "
        "--column, or for a single input one for each of its numbers, as in --column 'f*'"
    )


def chosen_columns(table: Table, patterns: Sequence[str]) -> list[str]:
    return [column for pattern in patterns for column in _matching(table, pattern)]


def _matching(table: Table, pattern: str) -> list[str]:
    if found := table.find(pattern):
        return [found]
    return fnmatch.filter(table.columns, pattern) or [table.column(pattern)]


def row_width(port: Port) -> int | None:
    """How many numbers a row of this input has."""
    sizes = port.shape[1:] or port.shape
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(sizes) else None


def _features(table: Table, width: int | None) -> list[str]:
    """An id or a label never stands in for a missing feature."""
    names, others = set(map(folded, table.columns)), set(_NOT_FEATURES)
    if "column_2" not in names:
        others.add("column_1")  # The unnamed index that pandas writes.
    if "x" in names and len(names - others) + 1 == width:
        others.remove("y")  # A coordinate, and not a target.
    columns = [column for column in table.columns if folded(column) not in others]
    if len(columns) == width:
        return columns
    rows = [row.values for row in islice(table.rows(), SAMPLE_ROWS)]
    return [c for c in columns if any(_NUMERIC.match(str(row.get(c))) for row in rows)]


def _holds_lists(table: Table, column: str) -> bool:
    cells = (row.values.get(column) for row in islice(table.rows(), SAMPLE_ROWS))
    return not table.count or any(str(cell).lstrip().startswith("[") for cell in cells)


def _listing(ports: list[Port]) -> str:
    return ", ".join(f"{port.name} {port}" for port in ports) or "no inputs"
