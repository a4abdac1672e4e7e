"""What every table is declared with."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Index,
    Integer,
    MetaData,
    text,
)

metadata = MetaData()

# SQLite stores a table in the order of its key only if that is declared as exactly INTEGER.
Int = BigInteger().with_variant(Integer(), "sqlite")


def key(name: str = "id", kind: Any = Int) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def required(kind: Any, *names: str, default: str | None = None) -> list[Column[Any]]:
    value = text(default) if default else None
    return [Column(name, kind, nullable=False, server_default=value) for name in names]


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def partial(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    condition = text(where)
    return Index(name, *columns, unique=unique, sqlite_where=condition, postgresql_where=condition)
