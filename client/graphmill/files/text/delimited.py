"""CSV and TSV, as programs write them and as spreadsheets and people save them."""

import codecs
import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from graphmill.files.tables import Row, Table, Values, cell_text, plain
from graphmill.files.text.headers import DELIMITERS, find_layout
from graphmill.files.text.lines import TextFile
from graphmill.files.text.numerals import possible_marks
from graphmill.files.text.quotes import settle_quotes
from graphmill.files.text.records import CELL_CHARACTERS, Layout, Record, read_records

_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_FENCE = "```"
"""What encloses a table that was copied from a chat or a README."""
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def read_delimited(
    file: TextFile, usual: str, wanted: Collection[str], quoted: bool | None = None
) -> Table:
    """`usual` is the delimiter that the suffix suggests; `wanted` helps to spot the header."""
    csv.field_size_limit(CELL_CHARACTERS)
    found = find_layout(file, usual, wanted, quoted is not False)
    if found is None:
        return Table(file.name, [], 0, lambda: iter(()))
    layout, notices = settle_quotes(file, found) if quoted is None else (found, [])
    columns, named = _column_names(layout), layout.named
    fenced = file.start().startswith(_FENCE)

    def rows() -> Iterator[Row]:
        for record in islice(read_records(file, layout), named, None):
            if len(columns) == 1:
                # A blank line is no row, so programs write a lone empty cell as "".
                is_row = record.width or '"' in record.lines[0]
            else:
                is_row = record.width and not (named and record.cells == layout.header.cells)
            if is_row and not (fenced and record.lines[0].strip() == _FENCE):
                yield _row(record, columns, layout.delimiter)

    if any(line.strip(DELIMITERS + " \r\n") for line in _lines_above(file, layout)):
        notices.append(f"{file.name}: skipped the title above line {layout.header.line}")
    if named and 2 * sum(len(possible_marks(name)) == 1 for name in columns) > len(columns):
        notices.append(
            f"{file.name}: took line {layout.header.line} for the header, although it is mostly "
            "numbers. If it is a row, add a header above it"
        )
    count = sum(1 for _ in rows())
    return Table(file.name, columns, count, rows, file.folder, all_text=True, notices=notices)


def _lines_above(file: TextFile, layout: Layout) -> Iterator[str]:
    above = islice(file.lines(), layout.header.line - 1)
    return (line for line in above if not line.startswith("sep="))


def _column_names(layout: Layout) -> list[str]:
    header = layout.header
    cells = header.cells[: header.width] if layout.named else [""] * header.width
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, 1):
        name = cell.strip() or f"column_{position}"
        while name in names:
            name = f"{name}_{position}"
        names[name] = None
    return list(names)


def _row(record: Record, columns: list[str], delimiter: str) -> Row:
    cells, error = record.cells, record.error
    if record.width > len(columns):
        last = len(columns) - 1
        cells = [*cells[:last], delimiter.join(cells[last : record.width])]
        if len(columns) > 1 and not error:
            error = (
                f"line {record.line} has {record.width} cells where the header has "
                f"{len(columns)}; put quotes around a cell that holds {delimiter!r}"
            )
    values = dict(zip(columns, chain(cells, [""] * len(columns)), strict=False))
    return Row(values, error, record.line)


def write_delimited(
    file: BinaryIO, columns: list[str], rows: Iterable[Values], delimiter: str
) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file), delimiter=delimiter)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(values.get(column)) for column in columns] for values in rows)


def _inert(value: Any) -> str:
    """A cell that no spreadsheet will run: text that opens like a formula gets an apostrophe."""
    value = plain(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value.strip(" ")):
        return "'" + value
    return cell_text(value)
