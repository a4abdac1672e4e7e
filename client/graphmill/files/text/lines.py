"""A file as text, and plain text as rows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from graphmill.files.snapshots import FileSnapshot
from graphmill.files.tables import Row, Table
from graphmill_models.errors import InvalidInput
from graphmill_models.limits import MIB

LINE_CHARACTERS = 256 * MIB


@dataclass(frozen=True)
class TextFile:
    snapshot: FileSnapshot
    encoding: str

    @property
    def name(self) -> str:
        return self.snapshot.name

    @property
    def folder(self) -> Path:
        return self.snapshot.path.parent

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with io.TextIOWrapper(self.snapshot.open(), self.encoding, newline="") as file:
                yield file
        except UnicodeDecodeError as error:
            raise self._not_text(f"the byte {error.object[error.start]:#04x}") from None
        except (UnicodeError, LookupError) as error:
            raise InvalidInput(f"cannot read {self.name} as {self.encoding}: {error}") from None

    def start(self) -> str:
        """Enough of the text to tell its format by."""
        with self.open() as file:
            return file.read(4096).lstrip("\ufeff \t\r\n")

    def lines(self) -> Iterator[str]:
        """Lines with their endings, which a quoted CSV cell must keep."""
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(LINE_CHARACTERS + 1), ""), 1):
                if len(line) > LINE_CHARACTERS:
                    raise InvalidInput(
                        f"{self.name}, line {number}, has more than {LINE_CHARACTERS:,} characters"
                    )
                if number == 1 and "\0" in line.rstrip("\0\r\n"):
                    raise self._not_text("a zero byte")
                # Files that were joined keep each one's byte-order mark.
                yield line.removeprefix("\ufeff")

    def _not_text(self, found: str) -> InvalidInput:
        return InvalidInput(
            f"{self.name} is not {self.encoding} text: it holds {found}. Save it as UTF-8, "
            "or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        )


def read_text(file: TextFile) -> Table:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                yield Row({"text": line.rstrip("\r\n")}, None, number)

    return Table(file.name, ["text"], sum(1 for _ in rows()), rows, file.folder)
