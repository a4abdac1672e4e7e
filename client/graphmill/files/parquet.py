"""Parquet. Cells travel as plain values, and the schema beside them restores their types."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from graphmill.files.snapshots import FileSnapshot
from graphmill.files.spool import Spool
from graphmill.files.tables import Row, Table, cell_text, widened
from graphmill_models.errors import InvalidInput
from graphmill_models.limits import MIB

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise InvalidInput("Parquet needs pyarrow: pip install 'graphmill[parquet]'") from None

BATCH_ROWS = 256


@contextmanager
def _opened(snapshot: FileSnapshot) -> Iterator[Any]:
    try:
        with snapshot.open() as raw, pq.ParquetFile(raw, buffer_size=MIB, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InvalidInput(f"cannot read {snapshot.name} as Parquet: {error}") from None


def read_parquet(snapshot: FileSnapshot) -> Table:
    name = snapshot.name
    with _opened(snapshot) as file:
        schema, count = file.schema_arrow.remove_metadata(), file.metadata.num_rows
    if len(set(schema.names)) < len(schema.names):
        raise InvalidInput(f"{name} has two columns of one name: {', '.join(schema.names)}")
    plain = pa.schema([(field.name, _plain_type(field.type)) for field in schema])

    def rows() -> Iterator[Row]:
        with _opened(snapshot) as file:
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                yield from map(Row, batch.cast(plain).to_pylist())

    return Table(name, schema.names, count, rows, snapshot.path.parent, _as_text(schema))


def common_schema(parts: list[Table]) -> str:
    """The types for files with the same columns. Those left out are told from the cells."""
    schemas = [_from_text(part.schema) for part in parts]
    fields = []
    for name in schemas[0].names:
        kinds = {s.field(name).type: part.name for s, part in zip(schemas, parts, strict=True)}
        kinds = {kind: file for kind, file in kinds.items() if not pa.types.is_null(kind)}
        if len(kinds) == 1:
            fields.append((name, *kinds))
        elif not (all(map(_is_number, kinds)) or all(map(_is_text, kinds))):
            found = ", and ".join(f"{kind} in {file}" for kind, file in kinds.items())
            raise InvalidInput(f"the column {name!r} is {found}. Give it one type")
    return _as_text(pa.schema(fields))


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _as_text(schema: Any) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _from_text(schema: str) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))


def _plain_type(kind: Any) -> Any:
    """The type of plain values that `kind` can be cast to, and back from, without loss."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_decimal(kind):
        return pa.string()
    if types.is_time(kind) or types.is_duration(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    if types.is_float16(kind):
        return pa.float32()
    if types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_plain_type(kind.key_type), _plain_type(kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(_plain_type(kind.value_type))
    return kind


def write_parquet(file: BinaryIO, columns: list[str], spool: Spool, schema: str) -> None:
    known = _from_text(schema) if schema else []
    given = {field.name: field.type for field in known}
    kinds = [given[name] if name in given else _inferred_type(spool, name) for name in columns]
    with pq.ParquetWriter(file, pa.schema(zip(columns, kinds, strict=True))) as writer:
        for chunk in zip(*map(spool.chunks, columns), strict=True):
            arrays = [_column(cells, kind) for cells, kind in zip(chunk, kinds, strict=True)]
            writer.write_table(pa.table(arrays, schema=writer.schema))


def _inferred_type(spool: Spool, column: str) -> Any:
    """The type that holds every cell. Cells with none in common are written as text."""
    schema = pa.schema([(column, pa.null())])
    try:
        for cells in spool.chunks(column):
            array = next((cell for cell in cells if isinstance(cell, np.ndarray)), None)
            if array is not None:
                return _array_type(array)
            found = pa.schema([(column, pa.array(cells).type)])
            schema = pa.unify_schemas([schema, found], promote_options="permissive")
        # One chunk's floats can widen a column to a type that cannot hold another's integers.
        for cells in spool.chunks(column):
            _column(cells, schema.types[0])
        # Arrow has types that Parquet lacks, such as an object without keys.
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
    except (pa.ArrowException, OverflowError):
        return pa.string()
    return schema.types[0]


def _array_type(array: Any) -> Any:
    kind = pa.from_numpy_dtype(widened(array).dtype)
    for _ in array.shape:
        kind = pa.list_(kind)
    return kind


def _column(cells: list[Any], kind: Any) -> Any:
    if pa.types.is_string(kind):
        return pa.array([None if cell is None else cell_text(cell) for cell in cells], kind)
    if pa.types.is_struct(kind):
        # Arrow would fill a missing record with empty text, which is no date or decimal.
        fields = [_column([(cell or {}).get(f.name) for cell in cells], f.type) for f in kind]
        missing = pa.array([cell is None for cell in cells])
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=missing)
    if pa.types.is_map(kind):
        cells = [cell and list(map(tuple, cell)) for cell in cells]
    cells = [widened(cell).tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
    return pa.array(cells, _plain_type(kind)).cast(kind)
