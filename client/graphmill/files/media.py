"""A folder of images or recordings as a table of paths, and the files that such paths lead to."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from graphmill.files.snapshots import InputChanged
from graphmill.files.tables import Row, Table
from graphmill_models.errors import InvalidInput


class Media(NamedTuple):
    """The kind of file that a model reads whole."""

    noun: str
    suffixes: tuple[str, ...]

    def paths(self, folder: Path) -> Iterator[Path]:
        """Every such file under the folder, in the same order each time."""
        return (path for path in visible_files(folder) if path.suffix.lower() in self.suffixes)


IMAGES = Media(
    "images", (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
)
RECORDINGS = Media(
    "recordings",
    (
        *(".aac", ".aif", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".m4b", ".mka", ".mkv"),
        *(
            ".mov",
            ".mp3",
            ".mp4",
            ".mpeg",
            ".mpga",
            ".oga",
            ".ogg",
            ".opus",
            ".wav",
            ".webm",
            ".wma",
        ),
    ),
)


def visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def read_folder(folder: Path, media: Media = IMAGES) -> Table:
    """Lists the files once, so that those added later neither join nor shift the rows."""
    names, others = [], []
    for path in visible_files(folder):
        if path.suffix.lower() in media.suffixes:
            names.append(path.relative_to(folder).as_posix())
        else:
            others.append(path)
    if not names:
        expected = ", ".join(media.suffixes)
        raise InvalidInput(f"{folder} holds no {media.noun}; expected {expected} files")

    def rows() -> Iterator[Row]:
        return map(path_row, names)

    notices = skipped_notice(folder, others)
    return Table(str(folder), ["path"], len(names), rows, folder, of_media=True, notices=notices)


def skipped_notice(folder: Path, others: list[Path]) -> list[str]:
    counts = Counter(path.suffix.lower() for path in others).most_common(5)
    skipped = ", ".join(f"{count:,} {suffix or 'unmarked'}" for suffix, count in counts)
    return [f"{folder}: skipped other files ({skipped})"] if others else []


def read_one(path: Path) -> Table:
    return Table(
        str(path), ["path"], 1, lambda: iter([path_row(path.name)]), path.parent, of_media=True
    )


def path_row(path: str) -> Row:
    printable = path.encode(errors="replace").decode()
    return Row({"path": printable}, None if printable == path else "the file's name is not UTF-8")


class MediaFiles:
    """Notes how each file stands when a run is planned, since the run opens it much later."""

    def __init__(self, folder: Path | None, names: Iterable[str]) -> None:
        self._folder = folder
        self._stamps = {name: _stamp(self._path(name)) for name in names}

    def digest(self) -> str:
        digest = hashlib.sha256()
        for stamp in self._stamps.values():
            digest.update(stamp)
        return digest.hexdigest()[:16]

    @contextmanager
    def unchanged(self, name: str) -> Iterator[Path]:
        """Checks after the file was read, so that no moment is left in between."""
        path = self._path(name)
        try:
            yield path
        finally:
            if _stamp(path) != self._stamps[name]:
                raise InputChanged.of(path)

    def _path(self, name: str) -> Path:
        if self._folder is None and name.strip() and not Path(name).is_absolute():
            raise InvalidInput(
                f"the path {name!r} is relative, and the inputs lie in several folders. "
                "Make the paths absolute, or run each folder by itself"
            )
        return Path(self._folder or "", name)


def _stamp(path: Path) -> bytes:
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return b"unreadable;"
    # Unlike the time of writing, the time of the last change cannot be set back by a copy.
    return b"%x %x;" % (stat.st_size, stat.st_ctime_ns)
