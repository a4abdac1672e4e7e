"""Feeds an `hf:` model: finds the columns that hold its texts or files, and makes the items."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from graphmill.bulk.feeds import Feed, Inputs, RawItem
from graphmill.files.arrays import Arrays
from graphmill.files.media import MediaFiles
from graphmill.files.tables import Table, Values, plain
from graphmill.hf import Codec
from graphmill.requests import raw
from graphmill_models.codecs.tasks.generation import PromptCodec
from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms

TEXT_COLUMNS = ("text", "review", "sentence", "content", "body", "comment", "message")
_USUAL = {
    "query": ("query", "question"),
    "document": ("document", "passage", "answer", *TEXT_COLUMNS),
    "question": ("question", "query"),
    "context": ("context", "passage", "document", *TEXT_COLUMNS),
    "text": TEXT_COLUMNS,
    "image": ("path", "image", "file", "filename"),
}
_OF_GENERATORS = {
    "prompt": ("messages", "prompt", *TEXT_COLUMNS),
    "audio": ("path", "audio", "file", "filename", "recording"),
}
"""The columns that may hold each part of an item. Any other part is in the column of its name."""

SAMPLE_ROWS = 16

Job = tuple[Inputs | RawItem, bool]


def usual_columns(codec: Codec[Any]) -> list[str]:
    """The names by which a header is known."""
    return list(
        dict.fromkeys(name for part in (*_USUAL, *codec.parts) for name in columns_for(part))
    )


def item_feed(
    data: Table | Arrays,
    codec: Codec[Any],
    columns: Sequence[str],
    batch_size: int | None,
    params: dict[str, Any],
) -> Feed:
    table = data.table(list(data.arrays)) if isinstance(data, Arrays) else data
    media = codec.recipe.form != forms.TEXT
    if table.of_media and not media:
        raise InvalidInput(
            f"this {codec.recipe.task} model reads text, but {table.name} holds images. "
            "To read a folder's other files, give their --format"
        )
    used = _chosen(table, codec, columns) if columns else _guessed(table, codec)
    lone = len(table.columns) == 1
    evident = first_of(table, usual_columns(codec)) if lone else table.find("text")
    guessed = not columns and used != [evident]
    notices = [f"Reading {' and '.join(map(repr, used))}; --column picks another"] * guessed
    holds_chats = isinstance(codec, PromptCodec) and _holds_chats(table, used[0])
    if isinstance(codec, PromptCodec) and codec.chats and not holds_chats:
        notices.append(
            f"Each text is continued as it is. To ask it as a user, add --prompt '{{{used[0]}}}'"
        )
    cells = (as_file(row.values.get(used[0])) for row in (table.rows() if media else ()))
    files = MediaFiles(table.folder, (cell for cell in cells if isinstance(cell, str)))

    def encode(as_job: Callable[[Any], Job], values: Values) -> Job:
        if holds_chats:
            return as_job(as_chat(values[used[0]], used[0]))
        if not media:
            texts = [as_text(values[column], column) for column in used]
            return as_job(texts[0] if len(texts) == 1 else texts)
        if not isinstance(file := as_file(values[used[0]]), str):
            return as_job(file)
        with files.unchanged(file) as path:
            return as_job(path)

    # An image or a recording that is in the file itself would only swell the output.
    embedded = media and any(not isinstance(cell, str) for cell in _sample(table, used[0]))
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
    return replace(feed, linked=files.digest()) if media else feed


def _as_raw(codec: Codec[Any], params: dict[str, Any], item: Any) -> Job:
    if isinstance(item, np.ndarray) and codec.recipe.form != forms.AUDIO:
        from graphmill_models.codecs.pictures import open_picture

        item = open_picture(item)
    try:
        [(form, tensor)] = raw.pack(codec.recipe, item).items()
    except InvalidInput:
        # What is too large to send can still be encoded here, but tensors carry no params.
        if params or codec.recipe.generation:
            raise
        return _as_tensors(codec, params, item)
    return RawItem(item if form == forms.TEXT else tensor.data), False


def _as_tensors(codec: Codec[Any], params: dict[str, Any], item: Any) -> Job:
    prepared = codec.prepare(item, params)
    return prepared.inputs, prepared.truncated


def columns_for(part: str) -> tuple[str, ...]:
    return (_USUAL | _OF_GENERATORS).get(part, (part,))


def _chosen(table: Table, codec: Codec[Any], columns: Sequence[str]) -> list[str]:
    most = max(len(codec.parts), 2 * getattr(codec, "takes_pairs", False))
    if len(columns) > most:
        raise InvalidInput(
            f"this {codec.recipe.task} model reads at most {most} --column; got {len(columns)}"
        )
    return [table.column(name) for name in columns]


def _guessed(table: Table, codec: Codec[Any]) -> list[str]:
    found = [first_of(table, columns_for(part)) for part in codec.parts]
    if all(found):
        return [column for column in found if column]
    if len(found) > 1:
        raise InvalidInput(
            f"this {codec.recipe.task} model reads {len(found)} columns, such as "
            f"{' and '.join(map(repr, codec.parts))}, but in {table.name} {table.listing()}. "
            f"Name them with {' '.join(f'--column {part.upper()}' for part in codec.parts)}"
        )
    # A file with no header has its first text where a name should be, so a name must look like one.
    candidates = [column for column in table.columns if holds_words(table, column)]
    if len(candidates) == 1 and re.fullmatch(r"[\w.-]{1,32}", candidates[0]):
        return candidates
    raise InvalidInput(
        f"cannot tell which column of {table.name} holds the {codec.parts[0]}: {table.listing()}. "
        "Name it with --column, or add a header if the file has none"
    )


def first_of(table: Table, names: Sequence[str]) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def _sample(table: Table, column: str) -> list[Any]:
    cells = (row.values.get(column) for row in islice(table.rows(), SAMPLE_ROWS))
    return [cell for cell in cells if cell is not None]


def holds_words(table: Table, column: str) -> bool:
    return len(table.columns) == 1 or any(
        isinstance(cell, str) and re.search(r"[^\W\d]{2}", cell) for cell in _sample(table, column)
    )


def as_text(cell: Any, column: str) -> str:
    if not isinstance(cell, str):
        raise InvalidInput(f"{column!r} must be text; got {cell!r:.60}")
    return cell


def _holds_chats(table: Table, column: str) -> bool:
    return column == table.find("messages") or any(
        isinstance(cell, dict | list) for cell in _sample(table, column)
    )


def as_chat(cell: Any, column: str) -> Any:
    """In a CSV the messages are JSON."""
    try:
        messages = json.loads(cell) if isinstance(cell, str) else plain(cell)
    except (ValueError, RecursionError):
        raise InvalidInput(f"{column!r} must be a list of messages; got {cell!r:.60}") from None
    return messages if isinstance(messages, dict) else {"messages": messages}


def as_file(cell: Any) -> Any:
    """A record of bytes and path is how `datasets` stores an image or a recording."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
