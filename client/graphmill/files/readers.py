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

from graphmill.files import arrays, media
from graphmill.files.arrays import Arrays
from graphmill.files.media import IMAGES, Media
from graphmill.files.snapshots import FileSnapshot, GzipSnapshot
from graphmill.files.tables import Table
from graphmill.files.text import delimited, headers, lines, objects
from graphmill_models.errors import InvalidInput, NotFound

ARRAY_FORMATS = ("npy", "npz", "safetensors")
FORMATS = ("csv", "tsv", "jsonl", "parquet", "txt", *ARRAY_FORMATS)
ALIASES = {"tab": "tsv", "json": "jsonl", "ndjson": "jsonl", "pq": "parquet", "text": "txt"}
PACKED = ("gz", "bz2", "xz", "zst", "lz4", "snappy")

MEDIA_FILE = "image"
"""The format of one recording too. An interrupted run is found by this name, so it stays."""

_READ_IN_ORDER = ("csv", "tsv", "jsonl", "txt", "npy")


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
    media: Media = IMAGES

    @property
    def place(self) -> str:
        """Where it lies. Empty for a stream."""
        return "" if self.is_stream else ascii(self.path.resolve())

    def read(self, wanted: Collection[str] = ()) -> Table | Arrays:
        """`wanted` are column names that, where they appear, mark a line as the header."""
        text = lines.TextFile(self.snapshot, self.dialect.encoding)
        match self.format:
            case "folder":
                return media.read_folder(self.path, self.media)
            case format if format == MEDIA_FILE:
                return media.read_one(self.path)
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
        for path in self.media.paths(self.path):
            stat = path.stat() if path.exists() else path.lstat()
            entry = (path.relative_to(self.path).parts, stat.st_size, stat.st_mtime_ns)
            digest.update(ascii(entry).encode())
        return digest.hexdigest()

    def is_outdated(self) -> bool:
        """Whether a file was written to since it was opened, as when rows are appended."""
        return self.format != "folder" and self.snapshot.is_outdated()


@contextmanager
def open_source(
    name: str,
    format: str | None = None,
    wanted: Collection[str] = (),
    media: Media = IMAGES,
    **options: Any,
) -> Iterator[Source]:
    """A file, a folder of `media`, or `-` for standard input. `options` are those of a `Dialect`.

    A stream is first copied to disk. It is taken for CSV if it opens with a `wanted` column's name.
    """
    path, dialect = Path(name), Dialect(**options)
    if name != "-" and not path.exists():
        raise NotFound(f"the input {name} does not exist")
    if name != "-" and (path.is_dir() or path.is_file()):
        format = "folder" if path.is_dir() else known_format(format or _suffix(path), name, media)
        yield Source(path, name, format, dialect, _snapshot(path, name, format), media=media)
    else:
        label = "standard input" if name == "-" else name
        format = format and known_format(format, label)
        with tempfile.NamedTemporaryFile(prefix="graphmill-input-") as copy:
            with sys.stdin.buffer if name == "-" else path.open("rb") as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
            snapshot = _snapshot(Path(copy.name), label, format)
            format = format or _format_of_stream(lines.TextFile(snapshot, dialect.encoding), wanted)
            yield Source(snapshot.path, label, format, dialect, snapshot, is_stream=True)


def _snapshot(path: Path, name: str, format: str | None) -> FileSnapshot:
    """Goes by the bytes: browsers unpack a .gz, and pandas' .parquet.gz is plain Parquet."""
    snapshot = FileSnapshot(path, name)
    if format == "folder" or not snapshot.is_gzipped():
        return snapshot
    if format and format not in _READ_IN_ORDER:
        raise InvalidInput(f"cannot read {name} as {format} while it is gzipped. Unpack it")
    return GzipSnapshot(path, name)


def _suffix(path: Path) -> str:
    return Path(path.stem).suffix if path.suffix.lower() == ".gz" else path.suffix


def format_of(path: Path) -> str | None:
    """By its suffix, unless it is an image or is unknown."""
    suffix = _suffix(path).lower().removeprefix(".")
    return ALIASES.get(suffix, suffix if suffix in FORMATS else None)


def known_format(format: str, name: str, media: Media = IMAGES) -> str:
    format = format.lower().removeprefix(".").removesuffix(".gz")
    if f".{format}" in media.suffixes:
        return MEDIA_FILE
    if (format := ALIASES.get(format, format)) in FORMATS:
        return format
    advice = {
        **dict.fromkeys(("xls", "xlsx", "ods"), "Save the sheet as CSV"),
        **dict.fromkeys(PACKED, "Unpack it, or pipe it in as -"),
        "gz": "Name what it holds, as in --format csv",
    }.get(format, "Name one with --format")
    raise InvalidInput(
        f"cannot read {name}: expected one of {', '.join(FORMATS)}, or a folder of {media.noun}; "
        f"got {format or 'no suffix'}. {advice}"
    )


def _format_of_stream(text: lines.TextFile, wanted: Collection[str]) -> str:
    if re.match(r"(\[\s*)?\{", text.start()):
        return "jsonl"
    return "csv" if headers.has_header(text, wanted) else "txt"
