"""The rows of several files, one after another. Files that do not line up are refused."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphmill.files.arrays import Arrays, LazyArray
from graphmill.files.media import path_row
from graphmill.files.tables import Row, Table
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput

_MOST_NOTICES = 8


def join_tables(name: str, parts: list[Table], keys_vary: bool, notices: list[str]) -> Table:
    """Columns match by name. With `keys_vary`, as in JSON, a file need not have them all."""
    notices = _few([*notices, *(notice for part in parts for notice in part.notices)])
    # Writers leave an empty shard, with or without a header, where a partition had no rows.
    parts = [part for part in parts if part.count] or [max(parts, key=lambda p: len(p.columns))]
    first, count = parts[0], sum(part.count for part in parts)
    if first.of_media:
        return replace(
            first,
            name=name,
            count=count,
            rows=lambda: _path_rows(parts),
            folder=Path(),
            notices=notices,
        )
    renamings = [{} if keys_vary else _renaming(part, first) for part in parts]

    def rows() -> Iterator[Row]:
        for part, names in zip(parts, renamings, strict=True):
            for row in part.rows():
                values = {names.get(c, c): cell for c, cell in row.values.items()}
                yield Row(values, row.error, row.line, part.name)

    columns = [c for part in parts for c in part.columns] if keys_vary else first.columns
    folders = {part.folder and part.folder.resolve() for part in parts}
    return Table(
        name,
        list(dict.fromkeys(columns)),
        count,
        rows,
        first.folder if len(folders) == 1 else None,
        _schema(parts),
        all_text=first.all_text,
        notices=notices,
    )


def _path_rows(parts: list[Table]) -> Iterator[Row]:
    """With paths as the user would type them, since two folders may hold the same names."""
    for part in parts:
        for row in part.rows():
            yield row if row.error else path_row(str(Path(part.folder or "", row.values["path"])))


def _renaming(part: Table, first: Table) -> dict[str, str]:
    """The first file's name for each column. Only a typed header may differ in case."""
    names = {c: (first.find(c) if part.all_text else None) or c for c in part.columns}
    if sorted(names.values()) != sorted(first.columns):
        raise InvalidInput(
            f"{part.name} does not have the columns of {first.name}: {part.listing()}, while in "
            f"{first.name} {first.listing()}. Give each file the same header, or run them apart"
        )
    return names


def _schema(parts: list[Table]) -> str:
    if len({part.schema for part in parts}) == 1:
        return parts[0].schema
    from graphmill.files.parquet import common_schema

    return common_schema(parts)


def _few(notices: list[str]) -> list[str]:
    more = len(notices) - _MOST_NOTICES
    return notices[:_MOST_NOTICES] + [f"And {more:,} more such notices"] * (more > 0)


def join_arrays(name: str, parts: list[Arrays], notices: list[str]) -> Arrays:
    """Along axis 0. A scalar belongs to every row, so it must be the same in each file."""
    first = parts[0]
    if len(parts) == 1:
        return replace(first, notices=notices)
    for part in parts:
        if _forms(part) != _forms(first):
            raise InvalidInput(
                f"{part.name} cannot be joined to {first.name} along axis 0: it holds "
                f"{_listing(part)}, and the other {_listing(first)}"
            )
        if len({array.shape[0] for array in part.arrays.values() if array.shape}) != 1:
            raise InvalidInput(
                f"{part.name} cannot be joined to other files, as its arrays have no rows in "
                f"common: {_listing(part)}. Run each file by itself"
            )
        for key, array in part.arrays.items():
            if not array.shape and array.whole() != first.arrays[key].whole():
                raise InvalidInput(
                    f"the scalar {key!r} differs between {first.name} and {part.name}. "
                    "Run each file by itself"
                )
    arrays = {key: _stacked([part.arrays[key] for part in parts]) for key in first.arrays}
    return Arrays(name, arrays, [*notices, f"Joining {len(parts):,} files along axis 0"])


def _forms(part: Arrays) -> dict[str, object]:
    """Text may differ in width."""
    return {
        key: (
            "text" if a.dtype.kind in "SU" else a.dtype.name,
            a.dtype.kind,
            len(a.shape),
            a.shape[1:],
        )
        for key, a in part.arrays.items()
    }


def _listing(part: Arrays) -> str:
    shown = list(part.arrays.items())[:12]
    return ", ".join(f"{key} {array.dtype.name}{list(array.shape)}" for key, array in shown)


def _stacked(pieces: list[LazyArray]) -> LazyArray:
    if not pieces[0].shape:
        return pieces[0]
    dtype = max((piece.dtype for piece in pieces), key=lambda dtype: dtype.itemsize)

    def chunks() -> Iterator[Array]:
        return (np.asarray(chunk, dtype) for piece in pieces for chunk in piece.chunks())

    return LazyArray(dtype, (sum(p.shape[0] for p in pieces), *pieces[0].shape[1:]), chunks)
