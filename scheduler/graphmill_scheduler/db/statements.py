"""Statements, written once in SQLAlchemy Core and compiled once for each kind of database.

Their text then goes straight to the driver's cursor. A small query takes 2 µs that way, and 22
through SQLAlchemy's own `execute`. A lone job runs about 50, so that would add a millisecond.

A constant in a statement is compiled into its text, so that the planner can match it to a partial
index. Only a `param` is bound when the statement runs:

    _LATE = Statement(select(JOBS.c.id).where(JOBS.c.deadline_at < param("now")))
    late = tx.column(_LATE, now=tx.now)
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct
from sqlalchemy import (
    ClauseElement,
    Column,
    ColumnElement,
    Dialect,
    Insert,
    Select,
    SelectBase,
    Table,
    and_,
    bindparam,
    func,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import visitors
from sqlalchemy.sql.compiler import SQLCompiler

StructT = TypeVar("StructT", bound=Struct)

SQLITE: Dialect = sqlite.dialect(paramstyle="qmark")
POSTGRES: Dialect = postgresql.dialect(paramstyle="format")  # type: ignore[no-untyped-call]

# Or `barrier` would be compiled as `barrier = 1`, which matches no index that says `WHERE barrier`.
SQLITE.supports_native_boolean = True


Binder = Callable[[dict[str, Any]], Sequence[Any]]
"""From values by name to the parameters that the driver takes, in order."""


class Statement:
    def __init__(self, clause: ClauseElement) -> None:
        self.tables = tuple({part for part in visitors.iterate(clause) if isinstance(part, Table)})
        """All that it reads or changes."""
        self.writes = not isinstance(clause, SelectBase)
        self.overwrites = self.writes and not isinstance(clause, Insert)
        self.target: Table | None = getattr(clause, "table", None)
        """What it changes, if that is known."""
        self._clause = clause
        self._compiled: dict[Dialect, tuple[str, Binder]] = {}

    def compiled(self, dialect: Dialect) -> tuple[str, Binder]:
        return self._compiled.get(dialect) or self._compile(dialect)

    def _compile(self, dialect: Dialect) -> tuple[str, Binder]:
        sql: Any = self._clause.compile(dialect=dialect, compile_kwargs={"literal_binds": True})
        converters: dict[str, Callable[[Any], str]] = {}
        for part in visitors.iterate(self._clause):
            if isinstance(part, _Holding):
                converters[part.name] = _as_spans
            elif isinstance(part, _Among) and dialect is SQLITE:
                converters[part.name] = _as_json
        binder = _binder(sql.positiontup, converters)
        return self._compiled.setdefault(dialect, (str(sql), binder))


class Query(Statement, Generic[StructT]):
    """A SELECT that gives structs. Of its columns, it reads only those that `kind` has."""

    def __init__(self, kind: type[StructT], clause: Select[Any]) -> None:
        columns = [clause.selected_columns[field] for field in kind.__struct_fields__]
        super().__init__(clause.with_only_columns(*columns, maintain_column_froms=True))
        self.kind = kind


def insert_if_absent(table: Table) -> Statement:
    """Takes every column. Both databases accept PostgreSQL's clause."""
    insert = postgresql.insert(table).values(params(*map(str, table.columns.keys())))
    return Statement(insert.on_conflict_do_nothing().inline())


def param(name: str) -> ColumnElement[Any]:
    return _Param(name)


def params(*names: str) -> dict[str, ColumnElement[Any]]:
    """For `values`: sets each column to the parameter of its own name."""
    return {name: param(name) for name in names}


def given(*columns: Column[Any]) -> ColumnElement[bool]:
    """For `where`: each column equals the parameter of its own name."""
    return and_(*(column == param(str(column.name)) for column in columns))


def among(column: Column[Any], name: str) -> ColumnElement[bool]:
    """The column is in a list. That is one parameter, so one text serves lists of any length."""
    return _Among(column, name)


def holding(key: Column[Any], name: str) -> ColumnElement[bool]:
    """For a table whose rows each stand for `count` keys: the row has any of a sorted list's."""
    return _Holding(key, name)


def reaching(column: Column[Any], name: str, *scope: ColumnElement[bool]) -> ColumnElement[bool]:
    """Likewise, where that column rises along a row: the row has this value, or a higher one."""
    below = select(func.max(column)).where(*scope, column <= param(name)).correlate(None)
    first = func.coalesce(below.scalar_subquery(), param(name))
    return and_(*scope, column >= first, column + column.table.c["count"] > param(name))


def spans(numbers: Sequence[int]) -> list[range]:
    """Sorted and distinct numbers, as the fewest ranges."""
    if not numbers or numbers[-1] - numbers[0] + 1 == len(numbers):
        return [range(numbers[0], numbers[-1] + 1)] if numbers else []
    gaps = [(a, b) for a, b in pairwise(numbers) if b != a + 1]
    firsts, lasts = [numbers[0], *(b for _, b in gaps)], [*(a for a, _ in gaps), numbers[-1]]
    return [range(first, last + 1) for first, last in zip(firsts, lasts, strict=True)]


def _as_json(values: Any) -> str:
    return msgspec.json.encode(values).decode()


def _as_spans(numbers: Sequence[int]) -> str:
    return _as_json({span[0]: span[-1] for span in spans(numbers)})


def _binder(names: list[str], converters: dict[str, Callable[[Any], str]]) -> Binder:
    if len(names) > 1 and not converters:
        return itemgetter(*names)
    return lambda values: [
        converters[name](values[name]) if name in converters else values[name] for name in names
    ]


class _Param(ColumnElement[Any]):
    inherit_cache = False

    def __init__(self, name: str) -> None:
        self.name = name


class _Among(ColumnElement[bool]):
    inherit_cache = False

    def __init__(self, column: Column[Any], name: str) -> None:
        self.column, self.name = column, name


class _Holding(_Among):
    inherit_cache = False


@compiles(_Param)
def _placeholder(element: _Param, compiler: SQLCompiler, **_: Any) -> str:
    return compiler.process(bindparam(element.name))


@compiles(_Among)
def _membership(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.column, **options)
    values = compiler.process(_Param(element.name), **options)
    if compiler.dialect is SQLITE:
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY({values})"


@compiles(_Holding)
def _overlap(element: _Holding, compiler: SQLCompiler, **options: Any) -> str:
    """Both forms leave the planner no choice but two searches of the key for each span."""
    column, spans = (compiler.process(p, **options) for p in (element.column, _Param(element.name)))
    table, key = element.column.table.name, element.column.name
    first, last = "CAST(span.key AS BIGINT)", "CAST(span.value AS BIGINT)"
    start = f"coalesce((SELECT max({key}) FROM {table} WHERE {key} <= {first}), {first})"
    overlaps = f"held.{key} BETWEEN {start} AND {last} AND held.{key} + held.count > {first}"
    if compiler.dialect is SQLITE:
        rows = f"json_each({spans}) AS span CROSS JOIN {table} AS held WHERE {overlaps}"
        return f"{column} IN (SELECT held.{key} FROM {rows})"
    keys = f"ARRAY(SELECT held.{key} FROM {table} AS held WHERE {overlaps})"
    rows = f"json_each_text(CAST({spans} AS JSON)) AS span"
    return f"{column} = ANY(ARRAY(SELECT unnest({keys}) FROM {rows}))"
