"""Picks the writer for an output, which appears under its name whole or not at all."""

import glob
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, BinaryIO

import psutil

from graphmill.files.arrays import Arrays, LazyArray, write_npz, write_safetensors
from graphmill.files.readers import ALIASES
from graphmill.files.spool import Spool
from graphmill.files.tables import Values
from graphmill.files.text.delimited import write_delimited
from graphmill.files.text.objects import write_json_lines
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput

TEXT_FORMATS = ("csv", "tsv", "jsonl")
_ARRAY_WRITERS = {"npz": write_npz, "safetensors": write_safetensors}
FORMATS = (*TEXT_FORMATS, "parquet", *_ARRAY_WRITERS)


@dataclass(frozen=True)
class Destination:
    path: Path | None
    """None for standard output."""
    format: str

    @classmethod
    def file(cls, path: Path) -> "Destination":
        """Refuses now what could otherwise fail only once all the work is done."""
        suffix = path.suffix.lower().removeprefix(".")
        format = "jsonl" if suffix == "ndjson" else suffix
        if format not in FORMATS:
            raise InvalidInput(
                f"cannot write {path}: expected a name that ends in .{', .'.join(FORMATS)}"
                + (f". Did you mean .{ALIASES[suffix]}?" if ALIASES.get(suffix) in FORMATS else "")
            )
        check_writable(path)
        if format == "parquet":
            import_module("graphmill.files.parquet")
        return cls(path, format)

    @property
    def holds_arrays(self) -> bool:
        return self.format in _ARRAY_WRITERS

    def write_rows(self, columns: list[str], rows: Iterable[Values], schema: str = "") -> None:
        """`schema` is that of the Parquet file from which some of the columns came."""
        with self._opened() as file:
            if self.format == "jsonl":
                write_json_lines(file, columns, rows)
            elif self.format in TEXT_FORMATS:
                write_delimited(file, columns, rows, "\t" if self.format == "tsv" else ",")
            else:
                with self.scratch() as scratch:
                    self._write_spooled(file, columns, Spool(scratch, columns, rows), schema)

    def scratch(self) -> IO[bytes]:
        """Beside the output, because the system's temporary folder may be in memory."""
        return tempfile.TemporaryFile(dir=self.path and self.path.parent)

    def _write_spooled(self, file: BinaryIO, columns: list[str], spool: Spool, schema: str) -> None:
        if self.holds_arrays:
            _ARRAY_WRITERS[self.format](file, {column: spool.array(column) for column in columns})
        else:
            from graphmill.files.parquet import write_parquet

            write_parquet(file, columns, spool, schema)

    def write_arrays(self, arrays: Mapping[str, Array]) -> None:
        """A table gets a row for each of their rows, or one in all if they have none in common."""
        lazy = {name: LazyArray.of(array) for name, array in arrays.items()}
        lengths = {array.shape[:1] for array in arrays.values()}
        if self.holds_arrays:
            with self._opened() as file:
                _ARRAY_WRITERS[self.format](file, lazy)
        elif len(lengths) == 1 and lengths != {()}:
            table = Arrays("the result", lazy).table(list(arrays))
            self.write_rows(table.columns, (row.values for row in table.rows()))
        else:
            self.write_rows(list(arrays), [dict(arrays)])

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        if self.path is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        else:
            with atomically(self.path) as file:
                yield file


def check_writable(path: Path) -> None:
    """For a command to call before its work, and not to find out after it."""
    folder = path.resolve().parent
    if not folder.is_dir():
        raise InvalidInput(f"cannot write {path}: the folder {folder} does not exist")
    if path.is_dir():
        raise InvalidInput(f"cannot write {path}: it is a folder")
    if not os.access(folder, os.W_OK):
        raise InvalidInput(f"cannot write {path}: no permission to write in {folder}")


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    check_writable(path)
    # A link is written through, and not replaced.
    path = path.resolve()
    # Cut short, so that the longest name that a folder takes leaves room for the suffix.
    stem = f".{path.name[:50]}"
    for abandoned in path.parent.glob(f"{glob.escape(stem)}.*.partial"):
        writer = abandoned.name.split(".")[-2]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            abandoned.unlink(missing_ok=True)
    partial = path.with_name(f"{stem}.{threading.get_native_id()}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
