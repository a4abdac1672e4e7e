"""Picks the reader for an input."""

import hashlib
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphmill.files import arrays, images
from graphmill.files.arrays import Arrays
from graphmill.files.snapshots import FileSnapshot
from graphmill.files.tables import Table
from graphmill.files.text import delimited, headers, lines, objects
from graphmill_models.errors import InvalidInput, NotFound

ARRAY_FORMATS = ("npy", "npz", "safetensors")
FORMATS = ("csv", "tsv", "jsonl", "parquet", "txt", *ARRAY_FORMATS)
ALIASES = {"tab": "tsv", "json": "jsonl", "ndjson": "jsonl", "pq": "parquet", "text": "txt"}


@dataclass(frozen=True)
class Dialect:
    """What the user says about a text input, because the file cannot."""

    encoding: str = "utf-8"
    quotes: bool | None = None
    """Whether quotes enclose cells. None leaves that to the file."""
    decimal: str | None = None


@dataclass(frozen=True)
class Source:
    """An input that can be read any number of times, with the same rows each time."""

    path: Path
    name: str
    format: str
    dialect: Dialect
    snapshot: FileSnapshot
    is_stream: bool = False

    def read(self, wanted: Collection[str] = ()) -> Table | Arrays:
        """`wanted` are column names that, where they appear, mark a line as the header."""
        text = lines.TextFile(self.snapshot, self.dialect.encoding)
        match self.format:
            case "folder":
                return images.read_folder(self.path)
            case "image":
                return images.read_image(self.path)
            case "csv":
                return delimited.read_delimited(text, ",", wanted, self.dialect.quotes)
            case "tsv":
                return delimited.read_delimited(text, "\t", wanted, self.dialect.quotes)
            case "jsonl":
                return objects.read_json(text)
            case "txt":
                return lines.read_text(text)
            case "npy":
                return arrays.read_npy(self.snapshot)
            case "npz":
                return arrays.read_npz(self.snapshot)
            case "safetensors":
                return arrays.read_safetensors(self.snapshot)
            case _:
                from graphmill.files.parquet import read_parquet

                return read_parquet(self.snapshot)

    def fingerprint(self) -> str:
        """Changes when the input does: a file's bytes, or a folder's names, sizes and times."""
        if self.format != "folder":
            return self.snapshot.digest()
        digest = hashlib.sha256()
        for path in images.image_paths(self.path):
            stat = path.stat() if path.exists() else path.lstat()
            entry = (path.relative_to(self.path).parts, stat.st_size, stat.st_mtime_ns)
            digest.update(ascii(entry).encode())
        return digest.hexdigest()

    def is_outdated(self) -> bool:
        """Whether a file was written to since it was opened, as when rows are appended."""
        return self.format != "folder" and self.snapshot.is_outdated()


@contextmanager
def open_source(
    name: str, format: str | None = None, wanted: Collection[str] = (), **options: Any
) -> Iterator[Source]:
    """A file, a folder of images, or `-` for standard input. `options` are those of a `Dialect`.

    A stream is first copied to disk. It is taken for CSV if it opens with a `wanted` column's name.
    """
    path, dialect = Path(name), Dialect(**options)
    if name != "-" and not path.exists():
        raise NotFound(f"the input {name} does not exist")
    if name != "-" and (path.is_dir() or path.is_file()):
        format = "folder" if path.is_dir() else _known(format or path.suffix, name)
        yield Source(path, name, format, dialect, FileSnapshot(path, name))
    else:
        label = "standard input" if name == "-" else name
        format = format and _known(format, label)
        with tempfile.NamedTemporaryFile(prefix="graphmill-input-") as copy:
            with sys.stdin.buffer if name == "-" else path.open("rb") as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
            snapshot = FileSnapshot(Path(copy.name), label)
            format = format or _format_of_stream(lines.TextFile(snapshot, dialect.encoding), wanted)
            yield Source(snapshot.path, label, format, dialect, snapshot, is_stream=True)


def _known(format: str, name: str) -> str:
    format = format.lower().removeprefix(".")
    if f".{format}" in images.SUFFIXES:
        return "image"
    if (format := ALIASES.get(format, format)) in FORMATS:
        return format
    advice = {
        **dict.fromkeys(("xls", "xlsx", "ods"), "Save the sheet as CSV"),
        **dict.fromkeys(("gz", "bz2", "xz", "zst"), "Unpack it, or pipe it in as -"),
    }.get(format, "Name one with --format")
    raise InvalidInput(
        f"cannot read {name}: expected one of {', '.join(FORMATS)}, or a folder of images; "
        f"got {format or 'no suffix'}. {advice}"
    )


def _format_of_stream(text: lines.TextFile, wanted: Collection[str]) -> str:
    if re.match(r"(\[\s*)?\{", text.start()):
        return "jsonl"
    return "csv" if headers.has_header(text, wanted) else "txt"
