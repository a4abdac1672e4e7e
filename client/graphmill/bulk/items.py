"""Feeds an `hf:` model: finds the columns that hold its texts or images, and encodes each row."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from graphmill.bulk.feeds import Feed, Inputs
from graphmill.files.arrays import Arrays
from graphmill.files.images import ImageFiles
from graphmill.files.tables import Table, Values
from graphmill.hf import Codec
from graphmill_models.errors import InvalidInput

TEXT_COLUMNS = ("text", "review", "sentence", "content", "body", "comment", "message")
QUERY_COLUMNS = ("query", "question")
DOCUMENT_COLUMNS = ("document", "passage", "answer", *TEXT_COLUMNS)
IMAGE_COLUMNS = ("path", "image", "file", "filename")
USUAL_COLUMNS = (*QUERY_COLUMNS, *DOCUMENT_COLUMNS, *IMAGE_COLUMNS)

SAMPLE_ROWS = 16


def item_feed(
    data: Table | Arrays, codec: Codec[Any], columns: Sequence[str], batch_size: int | None
) -> Feed:
    table = data.table(list(data.arrays)) if isinstance(data, Arrays) else data
    task = codec.recipe.task
    images = task == "image-classification"
    if table.of_images and not images:
        raise InvalidInput(
            f"a {task} model reads text, but {table.name} holds images. "
            "To read a folder's other files, give their --format"
        )
    most = 2 if task in ("text-classification", "reranking") else 1
    if len(columns) > most:
        raise InvalidInput(f"a {task} model reads at most {most} --column; got {len(columns)}")
    used = [table.column(name) for name in columns] or _usual_columns(table, task)
    evident = table.find("text") if len(table.columns) > 1 else _first_of(table, USUAL_COLUMNS)
    guessed = not columns and used != [evident]
    notices = [f"Reading {' and '.join(map(repr, used))}; --column picks another"] * guessed
    cells = (_image(row.values.get(used[0])) for row in (table.rows() if images else ()))
    files = ImageFiles(table.folder, (cell for cell in cells if isinstance(cell, str)))

    def encode(values: Values) -> tuple[Inputs, bool]:
        if images:
            if not isinstance(image := _image(values[used[0]]), str):
                return codec.prepare(image)[:2]
            with files.unchanged(image) as path:
                return codec.prepare(path)[:2]
        texts = [_text(values[column], column) for column in used]
        return codec.prepare(texts[0] if len(texts) == 1 else texts)[:2]

    # An image that is in the file itself would only swell the output.
    embedded = images and any(not isinstance(cell, str) for cell in _sample(table, used[0]))
    kept = [column for column in table.columns if not (embedded and column in used)]
    options = {"max_batch": batch_size} if batch_size else {}
    feed = Feed(table, used, kept, encode, lambda parts: parts[0], options=options, notices=notices)
    return replace(feed, linked=files.digest()) if images else feed


def _usual_columns(table: Table, task: str) -> list[str]:
    if task == "reranking":
        pair = [_first_of(table, QUERY_COLUMNS), _first_of(table, DOCUMENT_COLUMNS)]
        if None in pair:
            raise InvalidInput(
                f"a reranker reads two columns, such as 'query' and 'text', but in {table.name} "
                f"{table.listing()}. Name them with --column QUERY --column TEXT"
            )
        return [column for column in pair if column]
    what, usual = ("image", IMAGE_COLUMNS) if "image" in task else ("text", TEXT_COLUMNS)
    if found := _first_of(table, usual):
        return [found]
    # A file with no header has its first text where a name should be, so a name must look like one.
    candidates = [column for column in table.columns if _holds_words(table, column)]
    if len(candidates) == 1 and re.fullmatch(r"[\w.-]{1,32}", candidates[0]):
        return candidates
    raise InvalidInput(
        f"cannot tell which column of {table.name} holds the {what}: {table.listing()}. "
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
