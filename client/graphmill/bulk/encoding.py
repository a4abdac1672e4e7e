"""Feeds a model what the user's `--encode` function makes of each row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from msgspec.structs import replace as replace_in_row

from graphmill.bulk.columns import chosen_columns
from graphmill.bulk.feeds import SAMPLE_ROWS, Feed, Inputs
from graphmill.bulk.functions import UserFunction
from graphmill.bulk.items import item_feed
from graphmill.bulk.models import Model
from graphmill.bulk.tensors import batched, row_size
from graphmill.files.arrays import Arrays
from graphmill.files.media import MediaFiles
from graphmill.files.tables import Row, Table, Values, unused_name
from graphmill.requests.items import Packer
from graphmill.transport.values import to_array
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Port, Signature

Encode = Callable[[Values], Any]


def encoded_feed(
    data: Table | Arrays,
    model: Model,
    function: UserFunction,
    columns: Sequence[str],
    batch_size: int | None,
    params: dict[str, Any],
) -> Feed:
    if not function.takes(1):
        raise InvalidInput(f"{function.name} must take one argument, the row as a dict")
    table = data.rows_table() if isinstance(data, Arrays) else data
    picked = chosen_columns(table, columns)
    encode, kept = _on_rows(function, table, picked), _light_columns(table)
    if model.codec:
        items, names = _with_items(table, function, encode)
        feed = item_feed(items, model.codec, names, batch_size, params)
        return replace(feed, kept=[c for c in feed.kept if c in kept or c in names])
    as_inputs = _as_inputs(model.signature, function, encode)
    _first_answer(table, as_inputs)
    feed = Feed(table, picked, kept, lambda values: (as_inputs(values), False), lambda p: p[0])
    return batched(feed, model.signature, batch_size)


def _on_rows(function: UserFunction, table: Table, picked: list[str]) -> Encode:
    if not table.of_media:
        return lambda values: function({c: values.get(c) for c in picked or table.columns})
    files = MediaFiles(table.folder, (row.values["path"] for row in table.rows()))

    def on_image(values: Values) -> Any:
        with files.unchanged(values["path"]) as path:
            return function({"path": str(path)})

    return on_image


def _light_columns(table: Table) -> list[str]:
    """Images and arrays that are in the file itself would only swell the output."""
    first = next(table.rows(), Row({})).values

    def is_heavy(cell: Any) -> bool:
        cell = cell.get("bytes") if isinstance(cell, dict) else cell
        return isinstance(cell, bytes) or getattr(cell, "ndim", 0) > 0

    return [column for column in table.columns if not is_heavy(first.get(column))]


def _first_answer(table: Table, encode: Encode) -> Any:
    """A function that fails on every row is one refusal now, and not a file full of errors."""
    errors = []
    for row in islice((row for row in table.rows() if not row.error), SAMPLE_ROWS):
        try:
            return encode(row.values)
        except InvalidInput as error:
            errors.append(error)
    if errors:
        raise InvalidInput(
            f"--encode failed on each of the {len(errors):,} rows tried. On the first, {errors[0]}"
        )
    return None


def _as_inputs(signature: Signature, function: UserFunction, encode: Encode) -> Encode:
    packer, has_rows = Packer(signature), row_size(signature) is not None

    def as_row(port: Port, value: Any) -> Array:
        array = to_array(f"input {port.name!r}", value, port.dtype)
        # A tokenizer gives a batch of one.
        is_batch = has_rows and array.ndim == len(port.shape) and array.shape[:1] == (1,)
        # A copy, because the function may fill the same array for the next row.
        return (array[0, ...] if is_batch else array).copy()

    def as_inputs(values: Values) -> Inputs:
        given = encode(values)
        try:
            pairs = zip(signature.inputs, packer.ordered(given), strict=True)
            return {port.name: as_row(port, value) for port, value in pairs}
        except InvalidInput as error:
            raise InvalidInput(f"what {function.name} gave does not fit: {error}") from None

    return as_inputs


def _with_items(table: Table, function: UserFunction, encode: Encode) -> tuple[Table, list[str]]:
    """For an `hf:` model, the table gains columns that hold what the function gave."""

    def cells(values: Values) -> list[Any]:
        given = encode(values)
        parts = given if isinstance(given, tuple | list) and len(given) == 2 else [given]
        if isinstance(given, dict) and "messages" in given:
            return [given]
        if not all(isinstance(part, str | bytes | PathLike) for part in parts):
            raise InvalidInput(
                f"{function.name} must give an hf: model a text, a pair of texts, a chat, or a "
                f"file's path or bytes; got a {type(given).__name__}"
            )
        return list(map(fspath, parts))

    count = len(_first_answer(table, cells) or [None])
    names = [unused_name(name, table.columns) for name in ("encoded", "encoded_pair")[:count]]

    def with_item(row: Row) -> Row:
        try:
            if len(found := cells(row.values)) != count:
                raise InvalidInput(f"{function.name} must give a pair for every row, or for none")
        except InvalidInput as error:
            return replace_in_row(row, error=f"line {row.line}: " * bool(row.line) + str(error))
        return replace_in_row(row, values=row.values | dict(zip(names, found, strict=True)))

    def rows() -> Iterator[Row]:
        return (row if row.error else with_item(row) for row in table.rows())

    columns = [*table.columns, *names]
    return replace(table, columns=columns, rows=rows, folder=Path(), of_media=False), names
