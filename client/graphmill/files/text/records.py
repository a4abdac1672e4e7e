"""Cuts the text of a CSV or TSV into records, and those into cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from graphmill.files.text.lines import TextFile
from graphmill.files.text.numerals import is_number
from graphmill_models.errors import InvalidInput
from graphmill_models.limits import MIB

CELL_CHARACTERS = 16 * MIB

_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)


class Record(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None
    lines: Sequence[str] = ()
    """As they stand in the file."""

    @property
    def width(self) -> int:
        """Cells up to the last that holds something: spreadsheets pad every row."""
        filled = (n for n in range(len(self.cells), 0, -1) if self.cells[n - 1].strip())
        return next(filled, 0)


@dataclass(frozen=True)
class Layout:
    """How a file's text is cut into cells, and where its table starts."""

    delimiter: str
    header: Record
    spaced: bool = False
    quoted: bool = True

    @property
    def named(self) -> bool:
        """A first row of numbers is data, unless it is the 0, 1, 2 that pandas writes."""
        cells = [cell.strip() for cell in self.header.cells if cell.strip()]
        counting = cells == [str(number) for number in range(len(cells))]
        finite = [cell for cell in cells if not _NOT_FINITE.fullmatch(cell)] or cells
        return counting or not all(map(is_number, finite))


def read_records(file: TextFile, layout: Layout) -> Iterator[Record]:
    """The header and all that follows it."""
    held: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(file.lines(), layout.header.line - 1, None):
            held.append(line)
            # Spaces after a closing quote are no part of the cell.
            closed = layout.quoted and len(held) == 1 and line.count('"') % 2 == 0
            yield re.sub(r'" +(?=\r?$)', '"', line) if closed and '" ' in line else line

    reader = csv.reader(
        lines(),
        delimiter=layout.delimiter,
        skipinitialspace=layout.spaced,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    while True:
        line, held = layout.header.line + reader.line_num, []
        try:
            yield Record(line, next(reader), None, held)
        except StopIteration:
            return
        except csv.Error as error:
            reason = (
                f"has a stray quote in {held[0].rstrip()!r:.60} ({error}). Inside a quoted cell, "
                'write a quote as "". If no cell of the file is quoted, pass --no-quotes'
            )
            if "field limit" in str(error):
                reason = f"has a cell of more than {CELL_CHARACTERS:,} characters"
                reason += ", or a quote that is never closed" * (len(held) > 1)
            if len(held) > 1:
                # Where the rows after it begin is anyone's guess.
                raise InvalidInput(f"{file.name}, line {line}, {reason}") from None
            cells = held[0][:CELL_CHARACTERS].rstrip("\r\n").split(layout.delimiter)
            yield Record(line, cells, f"line {line} {reason}", held)
