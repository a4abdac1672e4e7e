"""Opens SQLite or PostgreSQL, set up for a queue."""

import sqlite3
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from graphmill_models.errors import InvalidInput
from graphmill_scheduler.db.statements import POSTGRES, SQLITE

_SQLITE_SETUP = (
    "PRAGMA busy_timeout = 10000",
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    "PRAGMA secure_delete = FAST",
    "PRAGMA cache_size = -8192",
    "PRAGMA temp_store = MEMORY",
    "PRAGMA journal_size_limit = 134217728",
)
_POSTGRES_SETUP = (
    # A scheduler that froze in a transaction must not keep the others from the clock's lock.
    "SET idle_in_transaction_session_timeout = '5s'",
    # A queue's tables swing between empty and huge faster than their statistics follow.
    "SET enable_seqscan = off",
    "SET enable_bitmapscan = off",
    "SET jit = off",
)
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 15000, "keepalives_idle": 5}

_SQLITE_OUTAGES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}
_POSTGRES_OUTAGES = (
    "08",  # The connection failed.
    "25006",  # It has become a standby.
    "25P03",  # This scheduler froze in a transaction.
    "28",  # The login was refused.
    "3D",  # The database is gone.
    "40",  # A deadlock, or a conflict with recovery.
    "53",  # Out of disk, memory or connections.
    "55P03",  # A lock timed out.
    "57",  # It is stopping or starting, or an operator cancelled the statement.
    "58",  # An I/O error.
    "XX",  # Corruption.
)
"""By the start of their SQLSTATE."""


@dataclass(frozen=True)
class Driver:
    """What must be known of an engine to use its cursors directly."""

    sqlite: bool
    dialect: sa.Dialect
    error: type[Exception]
    """The base of all that its driver raises."""

    def is_outage(self, error: Exception) -> bool:
        """Whether the database is at fault, and not the statement, so that waiting may help."""
        if isinstance(error, sa.exc.DBAPIError) and isinstance(error.orig, Exception):
            error = error.orig
        if not isinstance(error, self.error):
            return False
        if self.sqlite:
            return getattr(error, "sqlite_errorcode", 0) & 0xFF in _SQLITE_OUTAGES
        if state := getattr(error, "sqlstate", None):
            return bool(state.startswith(_POSTGRES_OUTAGES))
        # The server gave no code, so either it was not reached or psycopg refused a value.
        return type(error).__name__ not in ("DataError", "ProgrammingError")


def driver_of(engine: sa.Engine) -> Driver:
    sqlite = engine.name == "sqlite"
    return Driver(sqlite, SQLITE if sqlite else POSTGRES, engine.dialect.loaded_dbapi.Error)


def open_engine(text: str) -> sa.Engine:
    scheme = text.partition("://")[0]
    if scheme not in ("sqlite", "postgres", "postgresql", "postgresql+psycopg"):
        raise InvalidInput("a database URL starts with sqlite:/// or postgresql://")
    url = sa.make_url(text)
    setup: tuple[str, ...] = _SQLITE_SETUP
    arguments: dict[str, Any] = {"isolation_level": None, "cached_statements": 512}
    if scheme != "sqlite":
        url = url.set(drivername="postgresql+psycopg")
        setup, arguments = _POSTGRES_SETUP, {**_POSTGRES_TIMEOUTS, **url.query, "autocommit": True}
    try:
        engine = sa.create_engine(url, connect_args=arguments, pool_size=16, pool_use_lifo=True)
    except ModuleNotFoundError:
        raise InvalidInput("PostgreSQL needs Graphmill's extra `postgres`") from None

    @sa.event.listens_for(engine, "connect")
    def set_up(connection: Any, _record: Any) -> None:
        for statement in setup:
            connection.execute(statement)

    return engine
