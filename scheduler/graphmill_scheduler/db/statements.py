"""Statements, written once in SQLAlchemy Core and compiled once for each kind of database.

Their text then goes straight to the driver's cursor. SQLAlchemy's own `execute` would spend several
times as long on a statement as SQLite does, and a job needs dozens.

A constant in a statement is compiled into its text, so that the planner can match it to a partial
index. Only a `param` is bound when the statement runs:

    _LATE = Statement(select(JOBS.c.id).where(JOBS.c.deadline_at < param("now")))
    late = tx.column(_LATE, now=tx.now)
"""

from typing import Any, Generic, TypeVar

from msgspec import Struct
from sqlalchemy import ClauseElement, Column, ColumnElement, Dialect, Select, Table, and_
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import visitors
from sqlalchemy.sql.compiler import SQLCompiler

StructT = TypeVar("StructT", bound=Struct)

SQLITE: Dialect = sqlite.dialect()
POSTGRES: Dialect = postgresql.dialect()  # type: ignore[no-untyped-call]

# Or `barrier` would be compiled as `barrier = 1`, which matches no index that says `WHERE barrier`.
SQLITE.supports_native_boolean = True


class Statement:
    def __init__(self, clause: ClauseElement) -> None:
        parts = list(visitors.iterate(clause))
        self.tables = tuple({part.name for part in parts if isinstance(part, Table)})
        """All that it reads or changes."""
        self.lists = tuple({part.name for part in parts if isinstance(part, _Among)})
        """Its parameters that are lists."""
        self._clause = clause
        self._texts: dict[Dialect, str] = {}

    def text(self, dialect: Dialect) -> str:
        if (text := self._texts.get(dialect)) is None:
            compiled = self._clause.compile(dialect=dialect, compile_kwargs={"literal_binds": True})
            text = self._texts[dialect] = str(compiled)
        return text


class Query(Statement, Generic[StructT]):
    """A SELECT that gives structs. Of its columns, it reads only those that `kind` has."""

    def __init__(self, kind: type[StructT], clause: Select[Any]) -> None:
        columns = [clause.selected_columns[field] for field in kind.__struct_fields__]
        super().__init__(clause.with_only_columns(*columns, maintain_column_froms=True))
        self.kind = kind


def insert_if_absent(table: Table) -> Statement:
    """Takes every column. Both databases accept PostgreSQL's clause."""
    insert = postgresql.insert(table).values(params(*table.columns.keys()))
    return Statement(insert.on_conflict_do_nothing().inline())


def param(name: str) -> ColumnElement[Any]:
    return _Param(name)


def params(*names: str) -> dict[str, ColumnElement[Any]]:
    """For `values`: sets each column to the parameter of its own name."""
    return {name: param(name) for name in names}


def given(*columns: Column[Any]) -> ColumnElement[bool]:
    """For `where`: each column equals the parameter of its own name."""
    return and_(*(column == param(column.name) for column in columns))


def among(column: Column[Any], name: str) -> ColumnElement[bool]:
    """The column is in a list. That is one parameter, so one text serves lists of any length."""
    return _Among(column, name)


class _Param(ColumnElement[Any]):
    inherit_cache = False

    def __init__(self, name: str) -> None:
        self.name = name


class _Among(ColumnElement[bool]):
    inherit_cache = False

    def __init__(self, column: Column[Any], name: str) -> None:
        self.column, self.name = column, name


@compiles(_Param)
def _placeholder(element: _Param, compiler: SQLCompiler, **_: Any) -> str:
    return f":{element.name}" if compiler.dialect is SQLITE else f"%({element.name})s"


@compiles(_Among)
def _membership(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.column, **options)
    values = compiler.process(_Param(element.name), **options)
    if compiler.dialect is SQLITE:
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY({values})"
