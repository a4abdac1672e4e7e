"""Finds the delimiter of a CSV or TSV, and its header under whatever title stands above it."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice

from graphmill.files.tables import folded
from graphmill.files.text.lines import TextFile
from graphmill.files.text.numerals import is_number
from graphmill.files.text.records import Layout, Record
from graphmill_models.errors import InvalidInput

DELIMITERS = ",;\t|"
SAMPLE_LINES = 200
TITLE_LINES = 20
NAME_CHARACTERS = 64

_CODE = re.compile(r"[^\s\d]*\d\S*")


def has_header(file: TextFile, wanted: Collection[str]) -> bool:
    """Whether the text opens with a row of names that has one of `wanted`, or a title and that."""
    for number, line in enumerate(islice(file.lines(), 4), 1):
        cells = re.split(f"[{DELIMITERS}]", line.rstrip())
        record = Record(number, [cell.strip().strip('"') for cell in cells])
        # Below the first line, a sentence that happens to hold the word must not count.
        bare_names = _could_be_names(record) and not any(" " in cell for cell in cells)
        if _names_one(record, wanted) and (number == 1 or bare_names):
            return True
    return False


def find_layout(file: TextFile, usual: str, wanted: Collection[str], quoted: bool) -> Layout | None:
    """Tries each delimiter, and takes the one under which the rows agree with a header."""
    lines = list(islice(file.lines(), SAMPLE_LINES))
    candidates = []
    for delimiter in dict.fromkeys(usual + DELIMITERS):
        sample = _sample(lines, delimiter, quoted)
        if not sample:
            continue
        header, *body = _from_header(sample, wanted)
        cuts_numbers = delimiter == "," and _has_decimal_commas(lines[header.line :] or lines)
        merit = (
            _names_one(header, wanted),
            _is_table(header, body),
            -header.line,
            not cuts_numbers,
            header.width,
        )
        if spaced := _is_spaced(header):
            header = next(
                r for r in _sample(lines, delimiter, quoted, True) if r.line >= header.line
            )
        candidates.append((merit, Layout(delimiter, header, spaced, quoted)))
    if not candidates and any(line.strip(DELIMITERS + " \r\n") for line in file.lines()):
        raise InvalidInput(f"{file.name} has no header in its first {SAMPLE_LINES} lines")
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _sample(lines: list[str], delimiter: str, quoted: bool, spaced: bool = False) -> list[Record]:
    quote = '"' if quoted else None
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, quotechar=quote)
    records, line = [], 1
    try:
        for cells in reader:
            if "".join(cells).strip(DELIMITERS + " ") and not lines[line - 1].startswith("sep="):
                records.append(Record(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        pass  # The full read reports it, with its line.
    return records


def _is_table(header: Record, body: list[Record]) -> bool:
    # A title with a comma, above a table that has another delimiter.
    if _is_spaced(header) and body and body[0].width == 1 and _has_delimiter(body[0].cells[0]):
        return False
    agreeing = sum(header.width <= len(r.cells) and r.width <= header.width for r in body)
    return header.width > 1 and 2 * agreeing >= len(body)


def _has_delimiter(text: str) -> bool:
    return any(delimiter in text for delimiter in DELIMITERS)


def _has_decimal_commas(lines: list[str]) -> bool:
    """Whether every line has another delimiter, and every comma stands between digits."""
    return all(
        _has_delimiter(line.replace(",", "")) and not re.search(r"(?<!\d),|,(?!\d)", line)
        for line in lines
        if line.strip()
    )


def _from_header(sample: list[Record], wanted: Collection[str]) -> list[Record]:
    """Drops titles and comments: what is narrower than the table, or set apart from it."""
    for index, record in enumerate(sample[1:TITLE_LINES], 1):
        if _is_header_under(sample[:index], record, sample[index + 1 :], wanted):
            return sample[index:]
    width = Counter(record.width for record in sample[len(sample) // 2 :]).most_common(1)[0][0]
    for index, record in enumerate(sample[:-1]):
        following = sample[index + 1]
        if _names_one(record, wanted):
            return sample[index:]
        apart = following.line > record.line + 1 and record.width < min(width, following.width)
        heads = _names_one(following, wanted) and (record.width < width or width == 1)
        if not (_is_comment(record) or apart or heads or record.width == 1 < width):
            return sample[index:]
    return sample[-1:]


def _is_header_under(
    above: list[Record], record: Record, body: list[Record], wanted: Collection[str]
) -> bool:
    """A title can be as wide as its table, so it takes two signs to pass over the lines above."""
    if not _could_be_names(record):
        return False
    titled = all(
        _is_comment(line) or line.width < record.width or _is_spaced(line) > _is_spaced(record)
        for line in above
    )
    named = _names_one(record, wanted) and not _is_category(record, body, wanted)
    if any(_names_one(line, wanted) for line in above):
        return titled and named
    set_apart = len(above) == 1 and record.line > above[0].line + 1
    all_named = named and all(_names_one(record, [name]) for name in wanted)
    return (titled or set_apart) + _heads_numbers(record, body) + named + all_named >= 2


def _could_be_names(record: Record) -> bool:
    names = [cell.strip() for cell in record.cells if cell.strip()]
    short = all(len(name) <= NAME_CHARACTERS for name in names)
    return len(names) > 1 and short and not any(map(is_number, names))


def _names_one(record: Record, wanted: Collection[str]) -> bool:
    return not {folded(cell) for cell in record.cells}.isdisjoint(map(folded, wanted))


def _is_category(record: Record, body: list[Record], wanted: Collection[str]) -> bool:
    """A word such as `comment` is a value, and no name, if other rows have it too."""
    return any(_names_one(row, wanted) and row.cells != record.cells for row in body)


def _heads_numbers(record: Record, body: list[Record]) -> bool:
    """Whether a name stands over a column of numbers, or one with no digit over dates or codes."""
    for index, name in enumerate(record.cells[: record.width]):
        cells = [row.cells[index].strip() for row in body if index < len(row.cells)]
        differs = is_number if _CODE.fullmatch(name.strip()) else _CODE.fullmatch
        if 2 * sum(1 for cell in cells if differs(cell)) > len(body):
            return True
    return False


def _is_comment(record: Record) -> bool:
    return record.cells[0].startswith(("# ", "//"))


def _is_spaced(record: Record) -> bool:
    """A space after each delimiter: a sentence, or a table typed by hand."""
    return record.width > 1 and all(cell[:1] == " " for cell in record.cells[1 : record.width])
