"""A command's inputs as one: a file, several files, or folders of shards."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphmill.files import joins
from graphmill.files.arrays import Arrays
from graphmill.files.cache import cache_key
from graphmill.files.media import IMAGES, Media, skipped_notice, visible_files
from graphmill.files.readers import (
    MEDIA_FILE,
    PACKED,
    Dialect,
    Source,
    format_of,
    known_format,
    open_source,
)
from graphmill.files.tables import Table
from graphmill_models.errors import InvalidInput, NotFound


@dataclass(frozen=True)
class Shards:
    """Files of one format, whose rows follow one another. It offers what a `Source` does."""

    name: str
    sources: list[Source]
    place: str
    notices: list[str]

    @property
    def format(self) -> str:
        return self.sources[0].format

    @property
    def dialect(self) -> Dialect:
        return self.sources[0].dialect

    def read(self, wanted: Collection[str] = ()) -> Table | Arrays:
        parts = [source.read(wanted) for source in self.sources]
        if arrays := [part for part in parts if isinstance(part, Arrays)]:
            return joins.join_arrays(self.name, arrays, self.notices)
        tables = [part for part in parts if isinstance(part, Table)]
        return joins.join_tables(self.name, tables, self.format == "jsonl", self.notices)

    def fingerprint(self) -> str:
        return cache_key(*((source.place, source.fingerprint()) for source in self.sources))

    def is_outdated(self) -> bool:
        return any(source.is_outdated() for source in self.sources)


Input = Source | Shards


@contextmanager
def open_input(
    names: Sequence[str],
    format: str | None = None,
    wanted: Collection[str] = (),
    media: Media = IMAGES,
    **options: Any,
) -> Iterator[Input]:
    """Takes what `open_source` does, in the order given, and also folders of shards."""
    files: list[str] = []
    notices: list[str] = []
    for name in names:
        if holds_shards(name, format, media):
            shards, skipped = _list_shards(Path(name), format, media)
            files += map(str, shards)
            notices += skipped_notice(Path(name), skipped)
        else:
            files.append(name)
    _refuse_repeats(files)
    with ExitStack() as stack:
        opened = (open_source(file, format, wanted, media, **options) for file in files)
        sources = list(map(stack.enter_context, opened))
        if len(names) == 1 and files == list(names):
            yield sources[0]
            return
        _refuse_other_formats(sources)
        label = names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)
        yield Shards(label, sources, ascii([Path(name).resolve() for name in names]), notices)


def check_paths(
    names: Sequence[str], format: str | None, output: Path | None, media: Media = IMAGES
) -> None:
    """For a command to call before its work. An output must never replace or join the input."""
    written = output and output.resolve()
    for name in names:
        path = Path(name).resolve()
        if name != "-" and not Path(name).exists():
            raise NotFound(f"the input {name} does not exist")
        if written == path:
            raise InvalidInput(f"the output {output} is the input; choose another name")
        inside = written and written.is_relative_to(path) and holds_shards(name, format, media)
        if written and inside and not _is_marked(written.relative_to(path)):
            raise InvalidInput(
                f"the output {output} lies among the shards in {name}, where it would be read as "
                "one. Write it to another folder, or start its name with _"
            )


def holds_shards(name: str, format: str | None, media: Media) -> bool:
    """Images often lie beside a table of labels, so a folder with any is one of images."""
    if name == "-" or not Path(name).is_dir():
        return False
    if format:
        return known_format(format, name, media) != MEDIA_FILE
    return not any(media.paths(Path(name)))


def _list_shards(folder: Path, format: str | None, media: Media) -> tuple[list[Path], list[Path]]:
    """The shards in order, and the other files that the user should hear were skipped."""
    if (folder / "_delta_log").is_dir():
        raise InvalidInput(
            f"{folder} is a Delta table, whose files also hold deleted rows. Export it as Parquet"
        )
    found = sorted(visible_files(folder), key=_natural_order)
    unmarked = [path for path in found if not _is_marked(path.relative_to(folder))]
    formats = {path: format_of(_unpacked(path)) for path in found}
    kinds = sorted({kind for path in unmarked if (kind := formats[path])})
    if format:
        kinds = [known_format(format, str(folder))]
    elif len(kinds) > 1:
        raise InvalidInput(
            f"{folder} holds {' and '.join(kinds)} files. Pick one kind with --format, "
            "or name the files"
        )
    # Hadoop's part-00000 has no suffix.
    shards = [path for path in unmarked if formats[path] in kinds] or unmarked * bool(format)
    if not shards:
        raise InvalidInput(
            f"{folder} holds no {media.noun}, and no files in a known format. "
            "If its files have no suffix, name their format with --format"
        )
    others = set(found).difference(shards)
    return shards, [
        path for path in found if path in others and (path.suffix or path.stem[0] != "_")
    ]


def _is_marked(relative: Path) -> bool:
    """Spark and Hadoop mark what is not data in this way, as in _SUCCESS and _temporary/."""
    return any(part.startswith(("_", ".")) for part in relative.parts)


def _unpacked(path: Path) -> Path:
    """So that a shard which cannot be unpacked is refused, and not skipped."""
    return path.with_suffix("") if path.suffix.lower()[1:] in PACKED else path


def _natural_order(path: Path) -> list[list[str | int]]:
    """part-2 comes before part-10."""
    pieces = (re.split(r"([0-9]+)", part) for part in path.parts)
    return [[int(p) if at % 2 else p for at, p in enumerate(part)] for part in pieces]


def _refuse_repeats(files: list[str]) -> None:
    seen: dict[Path, str] = {}
    for name in files:
        path = _unpacked(Path(name).resolve())
        if path in seen:
            raise InvalidInput(
                f"{seen[path]} and {name} are the same input, whose rows would run twice. "
                "Leave one out"
            )
        seen[path] = name


def _refuse_other_formats(sources: list[Source]) -> None:
    kinds = {
        source.media.noun[:-1]
        if source.format in ("folder", MEDIA_FILE)
        else source.format: source.name
        for source in reversed(sources)
    }
    if len(kinds) > 1:
        found = ", and ".join(f"{name} is {kind}" for kind, name in kinds.items())
        raise InvalidInput(f"the inputs must have one format, but {found}")
