"""Feeds an `hf:` model: finds the columns that hold its texts or images, and makes the items."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from graphmill.bulk.feeds import Feed, Inputs, RawItem
from graphmill.files.arrays import Arrays
from graphmill.files.images import ImageFiles
from graphmill.files.tables import Table, Values
from graphmill.hf import Codec
from graphmill.requests import raw
from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms

_TEXTS = ("text", "review", "sentence", "content", "body", "comment", "message")
_USUAL = {
    "query": ("query", "question"),
    "document": ("document", "passage", "answer", *_TEXTS),
    "question": ("question", "query"),
    "context": ("context", "passage", "document", *_TEXTS),
    "text": _TEXTS,
    "image": ("path", "image", "file", "filename"),
}
"""The columns that may hold each part of an item. Any other part is in the column of its name."""

SAMPLE_ROWS = 16

Job = tuple[Inputs | RawItem, bool]


def usual_columns(codec: Codec[Any]) -> list[str]:
    """The names by which a header is known."""
    return list(dict.fromkeys(name for part in (*_USUAL, *codec.parts) for name in _names(part)))


def item_feed(
    data: Table | Arrays,
    codec: Codec[Any],
    columns: Sequence[str],
    batch_size: int | None,
    params: dict[str, Any],
) -> Feed:
    table = data.table(list(data.arrays)) if isinstance(data, Arrays) else data
    images = codec.recipe.form == forms.IMAGE
    if table.of_images and not images:
        raise InvalidInput(
            f"this {codec.recipe.task} model reads text, but {table.name} holds images. "
            "To read a folder's other files, give their --format"
        )
    used = _chosen(table, codec, columns) if columns else _guessed(table, codec)
    lone = len(table.columns) == 1
    evident = _first_of(table, usual_columns(codec)) if lone else table.find("text")
    guessed = not columns and used != [evident]
    notices = [f"Reading {' and '.join(map(repr, used))}; --column picks another"] * guessed
    cells = (_image(row.values.get(used[0])) for row in (table.rows() if images else ()))
    files = ImageFiles(table.folder, (cell for cell in cells if isinstance(cell, str)))

    def encode(as_job: Callable[[Any], Job], values: Values) -> Job:
        if not images:
            texts = [_text(values[column], column) for column in used]
            return as_job(texts[0] if len(texts) == 1 else texts)
        if not isinstance(image := _image(values[used[0]]), str):
            return as_job(image)
        with files.unchanged(image) as path:
            return as_job(path)

    # An image that is in the file itself would only swell the output.
    embedded = images and any(not isinstance(cell, str) for cell in _sample(table, used[0]))
    kept = [column for column in table.columns if not (embedded and column in used)]
    feed = Feed(
        table,
        used,
        kept,
        partial(encode, partial(_as_raw, codec, params)),
        lambda parts: parts[0],
        options={"max_batch": batch_size} if batch_size else {},
        notices=notices,
        params=params,
        on_client=partial(encode, partial(_as_tensors, codec, params)),
    )
    return replace(feed, linked=files.digest()) if images else feed


def _as_raw(codec: Codec[Any], params: dict[str, Any], item: Any) -> Job:
    if isinstance(item, np.ndarray):
        from graphmill_models.codecs.pictures import open_picture

        item = open_picture(item)
    try:
        [(form, tensor)] = raw.pack(codec.recipe, item).items()
    except InvalidInput:
        # What is too large to send can still be encoded here, but tensors carry no params.
        if params:
            raise
        return _as_tensors(codec, params, item)
    return RawItem(tensor.data if form == forms.IMAGE else item), False


def _as_tensors(codec: Codec[Any], params: dict[str, Any], item: Any) -> Job:
    prepared = codec.prepare(item, params)
    return prepared.inputs, prepared.truncated


def _names(part: str) -> tuple[str, ...]:
    return _USUAL.get(part, (part,))


def _chosen(table: Table, codec: Codec[Any], columns: Sequence[str]) -> list[str]:
    most = max(len(codec.parts), 2 * getattr(codec, "takes_pairs", False))
    if len(columns) > most:
        raise InvalidInput(
            f"this {codec.recipe.task} model reads at most {most} --column; got {len(columns)}"
        )
    return [table.column(name) for name in columns]


def _guessed(table: Table, codec: Codec[Any]) -> list[str]:
    found = [_first_of(table, _names(part)) for part in codec.parts]
    if all(found):
        return [column for column in found if column]
    if len(found) > 1:
        raise InvalidInput(
            f"this {codec.recipe.task} model reads {len(found)} columns, such as "
            f"{' and '.join(map(repr, codec.parts))}, but in {table.name} {table.listing()}. "
            f"Name them with {' '.join(f'--column {part.upper()}' for part in codec.parts)}"
        )
    # A file with no header has its first text where a name should be, so a name must look like one.
    candidates = [column for column in table.columns if _holds_words(table, column)]
    if len(candidates) == 1 and re.fullmatch(r"[\w.-]{1,32}", candidates[0]):
        return candidates
    raise InvalidInput(
        f"cannot tell which column of {table.name} holds the {codec.parts[0]}: {table.listing()}. "
        "Name it with --column, or add a header if the file has none"
    )


def _first_of(table: Table, names: Sequence[str]) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def _sample(table: Table, column: str) -> list[Any]:
    cells = (row.values.get(column) for row in islice(table.rows(), SAMPLE_ROWS))
    return [cell for cell in cells if cell is not None]


def _holds_words(table: Table, column: str) -> bool:
    return len(table.columns) == 1 or any(
        isinstance(cell, str) and re.search(r"[^\W\d]{2}", cell) for cell in _sample(table, column)
    )


def _text(cell: Any, column: str) -> str:
    if not isinstance(cell, str):
        raise InvalidInput(f"{column!r} must be text; got {cell!r:.60}")
    return cell


def _image(cell: Any) -> Any:
    """A record of bytes and path is how `datasets` stores an image."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
