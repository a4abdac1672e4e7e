"""How a file's rows become jobs, and what travels with them for whoever collects the results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from graphmill import Item
from graphmill.files.tables import Row, Table, Values, pack
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput

SAMPLE_ROWS = 1000

Inputs = dict[str, Array]

Cut = Literal["rows", "each", "whole"]
"""How a job's outputs map to the file's rows.

`rows`: index i of axis 0 is the job's row i. `each`: the job is one row, which gets them whole.
`whole`: they belong to the whole file, as a loss does.
"""


class RawItem(NamedTuple):
    """A text or an image file, which a worker encodes. It is a job by itself."""

    item: Any


Encoder = Callable[[Values], tuple[Inputs | RawItem, bool]]
"""What a row gives its job, and whether some of it was cut off. May raise `InvalidInput`."""


class Note(Struct, array_like=True, omit_defaults=True):
    """The user's columns for each row of a job."""

    rows: list[Values]
    truncated: bool = False
    raw_at: str | None = None
    """For a raw item, its file and line, which the worker that fails it cannot know."""


class EncodedRow(NamedTuple):
    """One row's share of a job."""

    kept: Values
    inputs: Inputs
    truncated: bool = False
    error: str | None = None
    raw: RawItem | None = None
    place: str = ""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.inputs.values()]


@dataclass(frozen=True)
class Feed:
    table: Table
    used: list[str]
    """The columns that the model reads."""
    kept: list[str]
    """The columns that the output repeats."""
    encode: Encoder
    join: Callable[[list[Inputs]], Inputs]
    """A job's inputs, from what its rows gave."""
    rows_per_job: int = 1
    least_rows: int = 1
    """A job with fewer is filled with copies of its last row, whose results are dropped."""
    cut: Cut = "rows"
    separable: list[str] = field(default_factory=list)
    """The inputs along whose axis 0 `join` stacks rows. Empty if rows affect each other."""
    options: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    linked: str = ""
    """A digest of the other files that the rows lead to."""
    params: dict[str, Any] = field(default_factory=dict)
    on_client: Encoder | None = None
    """If `encode` gives raw items: the same as tensors, for a graph that takes no raw ones."""

    def items(self, skipped: int = 0) -> Iterator[Item]:
        """The jobs of all but the first `skipped` rows: the same each time."""
        parts = map(self._part, islice(self.table.rows(), skipped, None))
        # A job ends early at a bad row or at another shape, so that every row keeps its place.
        for (error, _), alike in groupby(parts, lambda part: (part.error, part.shapes)):
            while job := list(islice(alike, 1 if error else self.rows_per_job)):
                note = Note([part.kept for part in job], any(p.truncated for p in job))
                if raw := job[0].raw:
                    inputs, note.raw_at = raw.item, job[0].place
                else:
                    inputs = None if error else self.filled([part.inputs for part in job])
                yield Item(inputs, pack(note), error)

    def filled(self, rows: list[Inputs]) -> Inputs:
        return self.join(rows + rows[-1:] * (self.least_rows - len(rows)))

    def sample(self, count: int) -> list[Inputs]:
        """What a few good rows of one shape give."""
        parts = map(self._part, islice(self.table.rows(), SAMPLE_ROWS))
        good = list(islice((part for part in parts if not part.error), count))
        return [part.inputs for part in good if part.shapes == good[0].shapes]

    def _part(self, row: Row) -> EncodedRow:
        part = self._encoded(row)
        return part._replace(error=f"{row.file}: {part.error}") if part.error and row.file else part

    def _encoded(self, row: Row) -> EncodedRow:
        kept = {column: row.values[column] for column in self.kept if column in row.values}
        if row.error:
            return EncodedRow(kept, {}, error=row.error)
        for column in self.used:
            cell = row.values.get(column)
            if cell is None or (isinstance(cell, str) and not cell.strip()):
                return EncodedRow(kept, {}, error=f"{column!r} is empty")
        line = f"line {row.line}: " * bool(row.line)
        try:
            given, truncated = self.encode(row.values)
        except InvalidInput as error:
            return EncodedRow(kept, {}, error=line + str(error))
        if isinstance(given, RawItem):
            return EncodedRow(kept, {}, raw=given, place=f"{row.file}: " * bool(row.file) + line)
        return EncodedRow(kept, given, truncated)
