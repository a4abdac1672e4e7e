"""Tells quotes that enclose a cell from quotes that are part of a text.

Most programs write TSV without quoting, and scripts write CSV so too. If one text then opens with
a quote and a later one ends in 13", the file still parses, with the rows between inside one cell.
"""

import re
from collections import Counter
from dataclasses import replace
from typing import Literal

from graphmill.files.text.lines import TextFile
from graphmill.files.text.numerals import is_number
from graphmill.files.text.records import Layout, Record, read_records
from graphmill_models.errors import InvalidInput

Sign = Literal["needed", "optional", "bare", "broken", "rows", "numbered rows", "lines"]
"""What a record's quotes say about the file.

They are `needed` for a cell that could not be written without them, and `optional` around any
other. They are `bare` in the middle of a cell, and `broken` if they do not parse. What they enclose
may look like `rows` or even `numbered rows`. In doubt, as in a lone column, it is only `lines`.
"""


def settle_quotes(file: TextFile, layout: Layout) -> tuple[Layout, list[str]]:
    """The layout to read the file with, and notices of what remains in doubt."""
    signs, first = _survey(file, layout)
    hiding = signs["rows"] + signs["numbered rows"]
    is_table = layout.header.width > 1
    quoted_header = "optional" in first and first["optional"].line == layout.header.line
    if layout.delimiter == "\t" and not quoted_header:
        against = signs["broken"] + hiding * is_table
        stray = against or signs["bare"] >= signs["optional"] + signs["lines"]
        if stray and against + signs["bare"] > signs["needed"]:
            notice = f"{file.name}: read quotes as text. If they enclose cells, pass --quotes"
            return replace(layout, quoted=False), [notice] * bool(hiding)
    # A file that quotes other cells soundly was written by a program that knows how.
    doubt = first.get("numbered rows") or first.get("rows") or first.get("lines")
    if doubt is None or (signs["needed"] and not hiding):
        return layout, []
    last = doubt.line + len(doubt.lines) - 1
    found = (
        f"{file.name}: the quote in {doubt.lines[0].rstrip()!r:.60} on line {doubt.line} "
        f"closes on line {last}"
    )
    if signs["numbered rows"] or (hiding and not signs["needed"]):
        raise InvalidInput(
            f"{found}, and what it encloses looks like rows. If they are rows, pass --no-quotes, "
            'or put such texts in quotes and write their own as "". If it is a cell, pass --quotes'
        )
    return layout, [f"{found}, so those lines are one row. If they are not, pass --no-quotes"]


def _survey(file: TextFile, layout: Layout) -> tuple[Counter[Sign], dict[Sign, Record]]:
    """How many records show each sign, and the first that does."""
    signs: Counter[Sign] = Counter()
    first: dict[Sign, Record] = {}
    if not any('"' in line for line in file.lines()):
        return signs, first
    try:
        for record in read_records(file, layout):
            if '"' in record.lines[0]:
                signs[sign := _sign(record, layout)] += 1
                first.setdefault(sign, record)
    except InvalidInput:
        signs["broken"] += 1  # If the quotes stand, the full read reports it.
    return signs, first


def _sign(record: Record, layout: Layout) -> Sign:
    if record.error:
        return "broken"
    text, width = "".join(record.lines), layout.header.width
    holding = [cell for cell in record.cells if '"' in cell]
    if any(cell.replace('"', '""').join('""') in text for cell in holding):
        return "needed"
    if len(record.lines) > 1 and width == 1:
        return "rows" if re.search(r'\d"\s*$', record.lines[-1]) else "lines"
    if len(record.lines) > 1:
        rows = [line.rstrip("\r\n").split(layout.delimiter) for line in record.lines]
        return _sign_of_rows([row for row in rows if "".join(row).strip()], layout)
    if layout.delimiter == "\t" and len(record.cells) < width <= text.count("\t") + 1:
        return "rows"
    if holding:
        return "bare"
    return "needed" if any(layout.delimiter in cell for cell in record.cells) else "optional"


def _sign_of_rows(rows: list[list[str]], layout: Layout) -> Sign:
    """`rows` are the lines of one record, each cut as if quotes meant nothing."""
    first, *others = rows
    if min(len(first), len(rows[-1])) < layout.header.width:
        return "needed"
    if any(map(_counts_up, zip(*rows, strict=False))):
        return "numbered rows"

    def is_row(cells: list[str]) -> bool:
        # In a sentence, a space follows the comma.
        prose = layout.delimiter != "\t" and any(cell[:1] == " " for cell in cells[1:])
        alike = all(is_number(b) for a, b in zip(first, cells, strict=False) if is_number(a))
        fits = layout.header.width <= len(cells) <= len(layout.header.cells)
        return fits and alike and (layout.spaced or not prose)

    if is_row(first) and 2 * sum(map(is_row, others)) > len(others):
        return "rows"
    # Rows whose texts have commas of their own are too wide, but they still begin as rows.
    return "lines" if all(is_row(cells[: layout.header.width]) for cells in rows) else "needed"


def _counts_up(cells: tuple[str, ...]) -> bool:
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20]
    return len(numbers) == len(cells) and numbers == [numbers[0] + n for n in range(len(cells))]
