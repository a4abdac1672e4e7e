"""JSON objects as rows: one a line, or all in one array."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO, TextIO

from graphmill.files.tables import EXACT_IN_FLOAT, Row, Table, Values, json_text, pack
from graphmill.files.text import lines
from graphmill.files.text.lines import TextFile
from graphmill_models.errors import InvalidInput

MOST_COLUMNS = 65_536
CHUNK_CHARACTERS = 64 * 1024

_LOOKAHEAD = 32
"""The decoder stumbles over a number, a word or an escape that a chunk cuts within this much."""
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")


def read_json(file: TextFile) -> Table:
    is_array = file.start().startswith("[")

    def rows() -> Iterator[Row]:
        return _array_rows(file) if is_array else _line_rows(file)

    columns: dict[str, None] = {}
    count = 0
    for row in rows():
        if count == 0 and row.error and re.match(r"\{\s*[\r\n]", file.start()):
            raise InvalidInput(
                f"{file.name} opens with an indented object; expected an array of objects, or one "
                "object on each line. `jq -c .` puts each on a line, and `jq .KEY` picks an array"
            )
        count += 1
        columns.update(dict.fromkeys(row.values))
        if len(columns) > MOST_COLUMNS:
            raise InvalidInput(f"{file.name} has more than {MOST_COLUMNS:,} different keys")
    if count and not columns:
        reason = next(rows()).error or "its objects are empty"
        raise InvalidInput(f"{file.name} holds no JSON object with keys: {reason}")
    return Table(file.name, list(columns), count, rows, file.folder)


def _line_rows(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            row = _row(_DECODER.decode(line), number)
        except json.JSONDecodeError as error:
            reason = f"{error.msg} at character {error.pos + 1} of {line.rstrip()[:40]!r}"
            row = Row({}, f"line {number} is not JSON: {reason}")
        except RecursionError:
            row = Row({}, f"line {number} is nested too deeply")
        yield row


def _array_rows(file: TextFile) -> Iterator[Row]:
    with file.open() as text:
        array = _Cursor(text, file.name)
        array.take("[")
        while array.peek() != "]":
            line = array.line
            yield _row(array.value(), line)
            if array.peek() != "]":
                array.take(",", "a comma or the array's closing ]")
        array.take("]")
        array.take("", "nothing after the array")


def _row(value: Any, line: int) -> Row:
    try:
        pack(value)
    except UnicodeEncodeError:
        # Valid JSON, yet no output could hold it.
        return Row({}, f"line {line} holds half of a Unicode surrogate pair")
    except RecursionError:
        return Row({}, f"line {line} is nested too deeply")
    if not isinstance(value, dict):
        return Row({}, f"line {line} is not a JSON object: {json_text(value)[:40]}")
    return Row(value, None, line)


class _Cursor:
    """Walks along a JSON document, with only about one value of it in memory."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            spaces = _SPACE.match(self._text, self._at)
            self._advance(spaces.end() if spaces else self._at)
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def take(self, character: str, expected: str = "") -> None:
        if self.peek() != character:
            raise self._refusal(f"expected {expected or character}")
        self._advance(self._at + len(character))

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated string") or self._near_end(error.pos)
                if not (cut and self._read()):
                    self._advance(error.pos)
                    raise self._refusal(error.msg) from None
            except RecursionError:
                raise self._refusal("it is nested too deeply") from None
            else:
                if not (self._near_end(end) and self._read()):
                    self._advance(end)
                    return value

    def _near_end(self, position: int) -> bool:
        return len(self._text) - position < _LOOKAHEAD

    def _read(self) -> bool:
        """Doubles what is held, so that a long value is decoded only a few times over."""
        held = len(self._text) - self._at
        if held > lines.LINE_CHARACTERS:
            raise self._refusal(f"a row has more than {lines.LINE_CHARACTERS:,} characters")
        if more := self._file.read(max(CHUNK_CHARACTERS, held + 1)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _refusal(self, reason: str) -> InvalidInput:
        found = self._text[self._at : self._at + 40]
        return InvalidInput(
            f"cannot read {self._name} as a JSON array, on line {self.line}: {reason}; "
            f"got {repr(found) if found else 'the end of the file'}"
        )


def _integer(digits: str) -> int | str:
    """An integer too long for 64 bits keeps its digits, as text."""
    return int(digits) if len(digits) <= 20 and -(2**63) <= int(digits) < 2**64 else digits


def _float(text: str) -> float | int | str:
    """So do 9007199254740993.0, which a float would turn into its neighbour, and 1e999."""
    number = float(text)
    if abs(number) < EXACT_IN_FLOAT:
        return number
    if math.isinf(number):
        return text
    exact = Decimal(text)
    if abs(number) > 2**64 or exact == Decimal(number):
        return number
    return _integer(str(int(exact))) if exact == int(exact) else text


_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_float)


def write_json_lines(file: BinaryIO, columns: list[str], rows: Iterable[Values]) -> None:
    for values in rows:
        ordered = {column: values[column] for column in columns if column in values}
        file.write(json_text(ordered).encode() + b"\n")
