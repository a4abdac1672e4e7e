"""Feeds a user's own export. Its signature decides whether, and how, a file is cut into rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from graphmill.bulk.cells import notations_of, row_array
from graphmill.bulk.columns import match_arrays, match_columns
from graphmill.bulk.feeds import Feed, Inputs
from graphmill.files.arrays import Arrays
from graphmill.files.tables import Row, Table, Values
from graphmill.transport.values import to_array
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph.signatures import UNKNOWN_SIZE, Port, Signature
from graphmill_models.limits import MIB
from graphmill_models.tensors import Shape, TensorSpec

BATCH_ROWS = 64
BATCH_BYTES = 16 * MIB


def tensor_feed(
    data: Table | Arrays,
    signature: Signature,
    columns: Sequence[str],
    batch_size: int | None,
    decimal: str | None = None,
) -> Feed:
    if isinstance(data, Arrays):
        return _array_feed(data, signature, columns, batch_size)
    if data.of_media:
        raise InvalidInput(
            "a .pt2 does not say how its images are resized and normalised. "
            "Save them as a .npy or .npz, use an hf: model, or prepare them with --encode. "
            "To read a folder's other files, give their --format"
        )
    return _table_feed(data, signature, columns, batch_size, decimal)


def row_size(signature: Signature) -> int | str | None:
    """The size of the axis 0 that all outputs share with an input, if there is one."""
    leading = {port.shape[:1] for port in signature.outputs}
    if len(leading) != 1 or not (shared := leading.pop()) or shared[0] in (0, UNKNOWN_SIZE):
        return None
    size, ports = shared[0], [*signature.inputs, *signature.outputs]
    if isinstance(size, str) and any(size in port.shape[1:] for port in ports):
        return None
    return size if any(port.shape[:1] == shared for port in signature.inputs) else None


def with_row_axis(outputs: Inputs, signature: Signature) -> Inputs:
    """The outputs of a job of one row, with axis 0 put back where the model squeezed it away."""

    def restored(array: Array, port: Port) -> Array:
        if array.ndim == len(port.shape) or isinstance(port.shape[0], int):
            return array
        # A leading 1 is still the row, unless it is the next axis, which is always 1.
        return array if array.shape[:1] == (1,) and port.shape[1] != 1 else array[None]

    return {port.name: restored(outputs[port.name], port) for port in signature.outputs}


def _table_feed(
    table: Table,
    signature: Signature,
    chosen: Sequence[str],
    batch_size: int | None,
    decimal: str | None,
) -> Feed:
    columns = match_columns(table, signature.inputs, chosen)
    used = [column for names in columns.values() for column in names]
    guessed = not chosen and not all(table.find(name) for name in columns)
    shown = ", ".join(used) if len(used) <= 8 else f"{used[0]} to {used[-1]}"
    notations = notations_of(table, used, decimal)

    def encode(values: Values) -> tuple[Inputs, bool]:
        ports = signature.inputs
        return {p.name: row_array(values, columns[p.name], p, notations) for p in ports}, False

    notices = [f"Reading {shown}; --column picks others"] * guessed
    if not decimal and any(notation.mark == "," for notation in notations.values()):
        notices.append("Reading 1,5 as 1.5; --decimal names the decimal mark")
    feed = Feed(table, used, table.columns, encode, lambda parts: parts[0], notices=notices)
    return batched(feed, signature, batch_size)


def batched(feed: Feed, signature: Signature, batch_size: int | None) -> Feed:
    """Settles how the rows of a table become jobs, by what the first good one gives."""
    size, first = row_size(signature), next(iter(feed.sample(1)), {})
    unbatched = any(first[p.name].ndim < len(p.shape) for p in signature.inputs if first)
    if unbatched and size is not None and all(port.shape for port in signature.inputs):
        return _by_rows(feed, signature, size, {}, batch_size)

    def alone(parts: list[Inputs]) -> Inputs:
        (row,) = parts
        return {p.name: _with_rank(row[p.name], p) for p in signature.inputs}

    return replace(feed, join=alone, cut="rows" if unbatched and size is not None else "each")


def _with_rank(array: Array, port: Port) -> Array:
    return array[None] if array.ndim < len(port.shape) else array


def _array_feed(
    file: Arrays, signature: Signature, chosen: Sequence[str], batch_size: int | None
) -> Feed:
    names = match_arrays(file, signature.inputs, chosen)
    for port in signature.inputs:
        # A wrong dtype is one refusal now, not a failure of every row.
        nothing = np.empty(0, file.arrays[names[port.name]].dtype)
        to_array(f"{names[port.name]!r} in {file.name}", nothing, port.dtype)
    shapes = {port: file.arrays[name].shape for port, name in names.items()}
    stacked = [p.name for p in signature.inputs if len(shapes[p.name]) == len(p.shape) + 1]
    size = row_size(signature)
    split = stacked or _split_inputs(signature, size, shapes)
    lengths = {shapes[port][0] for port in split}
    if not stacked and (len(lengths) != 1 or lengths == {0}):
        _check(file, signature, shapes)
        return _whole(file, names)
    used = [names[port] for port in split]
    others = [name for name in file.arrays if name not in names.values()]
    kept = [name for name in others if file.arrays[name].shape[:1] == shapes[split[0]][:1]]
    constants = {port: file.arrays[names[port]].whole() for port in names if port not in split}
    dtypes = {port.name: port.dtype for port in signature.inputs}

    def encode(values: Values) -> tuple[Inputs, bool]:
        # Converted row by row, so that a number which does not fit fails no other row of its job.
        rows = {port: np.asarray(values[names[port]]) for port in split}
        return {p: to_array(f"input {p!r}", row, dtypes[p]) for p, row in rows.items()}, False

    table = file.table([*dict.fromkeys(used), *kept])
    feed = Feed(table, used, kept, encode, lambda parts: parts[0] | constants, cut="each")
    if stacked or size is None:
        _check(file, signature, shapes | {port: shapes[port][1:] for port in stacked})
        return feed
    return _by_rows(feed, signature, size, constants, batch_size)


def _split_inputs(
    signature: Signature, size: int | str | None, shapes: dict[str, Shape]
) -> list[str]:
    """The inputs that hold the rows, if the graph is valid for a few rows at a time."""
    if size is None:
        return []
    ports = [port for port in signature.inputs if port.shape and shapes[port.name]]
    same = [port.name for port in ports if port.shape[0] == size]
    # An export may give each input's batch axis a name of its own.
    dynamic = [port.name for port in ports if isinstance(port.shape[0], str)]
    counts = [size] if isinstance(size, int) else [1, 2]
    for split, count in product((same, dynamic), counts):
        few = shapes | {port: (count, *shapes[port][1:]) for port in split}
        if signature.accepts(_specs(signature, few)):
            return split
    return []


def _specs(signature: Signature, shapes: dict[str, Shape]) -> dict[str, TensorSpec]:
    return {port.name: TensorSpec(shapes[port.name], port.dtype) for port in signature.inputs}


def _check(file: Arrays, signature: Signature, shapes: dict[str, Shape]) -> None:
    try:
        signature.check(_specs(signature, shapes))
    except InvalidInput as error:
        raise InvalidInput(f"{file.name} does not fit the model: {error}") from None


def fits_whole(file: Arrays, signature: Signature, names: dict[str, str]) -> bool:
    shapes = {port: file.arrays[name].shape for port, name in names.items()}
    return signature.accepts(_specs(signature, shapes))


def whole_inputs(file: Arrays, names: dict[str, str]) -> Inputs:
    return {port: file.arrays[name].whole() for port, name in names.items()}


def _whole(file: Arrays, names: dict[str, str]) -> Feed:
    table = Table(file.name, [], 1, lambda: iter([Row({})]), notices=file.notices)
    inputs = whole_inputs(file, names)
    return Feed(table, [], [], lambda _: (inputs, False), lambda parts: parts[0], cut="whole")


def _by_rows(
    feed: Feed, signature: Signature, size: int | str, constants: Inputs, batch_size: int | None
) -> Feed:
    """A job a row where the scheduler can join them, so that a bad row fails alone."""
    stacked = [port.name for port in signature.inputs if port.name not in constants]
    feed = replace(feed, join=partial(_stacked, constants), cut="rows", separable=stacked)
    if isinstance(size, int):
        return replace(feed, rows_per_job=size, least_rows=size)
    rows = batch_size or _usual_batch(signature)
    rows = min(rows, signature.largest_batch or rows)
    try:
        signature.check_batchable()
    except InvalidGraph:
        return replace(feed, rows_per_job=rows if batch_size else 1)
    return feed if constants else replace(feed, options={"max_batch": rows})


def _stacked(constants: Inputs, rows: list[Inputs]) -> Inputs:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]} | constants


def _usual_batch(signature: Signature) -> int:
    numbers = sum(math.prod(spec.shape[1:]) for spec in signature.example().values())
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, 4 * numbers)))
