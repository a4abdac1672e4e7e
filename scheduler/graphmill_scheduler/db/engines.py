"""Opens SQLite or PostgreSQL, set up for a queue."""

import re
import sqlite3
from dataclasses import dataclass
from functools import partial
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
# Up to the path: the login, which an `@` in the query does not end, and the hosts.
_POSTGRES_URL = re.compile(r"^[^:]*://((?![^@]*\?\w+=)[^:/]*(?::[^@]*)?@|)([^/?]*)")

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

    def is_full(self, error: Exception) -> bool:
        error = getattr(error, "orig", error)
        if self.sqlite:
            return getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
        return getattr(error, "sqlstate", None) == "53100"


def driver_of(engine: sa.Engine) -> Driver:
    sqlite = engine.name == "sqlite"
    return Driver(sqlite, SQLITE if sqlite else POSTGRES, engine.dialect.loaded_dbapi.Error)


def open_engine(text: str) -> sa.Engine:
    engine = _create(text)
    setup = _SQLITE_SETUP if engine.name == "sqlite" else _POSTGRES_SETUP

    @sa.event.listens_for(engine, "connect")
    def set_up(connection: Any, _record: Any) -> None:
        for statement in setup:
            connection.execute(statement)

    return engine


def check_suitable(text: str) -> None:
    """Refuses a database that would seem to work at first. Nothing in it is changed."""
    engine = _create(text, prepare_threshold=None)
    try:
        if engine.name == "sqlite":
            _check_sqlite()
        else:
            _check_own_sessions(engine)
    except sa.exc.ProgrammingError as error:
        raise _unreadable(error.orig) from None
    finally:
        engine.dispose()


def _check_sqlite() -> None:
    if sqlite3.sqlite_version_info < (3, 35):
        raise InvalidInput(
            "Graphmill needs SQLite 3.35 or later, for RETURNING, and this Python has "
            f"{sqlite3.sqlite_version}. Use a Python with a newer one, or PostgreSQL"
        )


def _check_own_sessions(engine: sa.Engine) -> None:
    """Settings, prepared statements and LISTEN all need a connection to keep its server process.

    A pooler that lends them for less gives two connections the same one, or changes a connection's.
    The turns are uneven, or one that goes round its processes could seem to do neither.
    """
    with engine.connect() as first, engine.connect() as second:
        pairs = {
            (connection, connection.scalar(sa.select(sa.func.pg_backend_pid())))
            for connection in (first, first, second) * 10
        }
    if not len(pairs) == len({process for _, process in pairs}) == 2:
        raise InvalidInput(
            "the database's connections share their sessions, as in PgBouncer's transaction mode, "
            "which loses the scheduler's settings, prepared statements and LISTEN. Connect to "
            "PostgreSQL itself, or set pool_mode = session for this database"
        )


def _create(text: str, **psycopg_options: Any) -> sa.Engine:
    scheme = text.partition("://")[0]
    if scheme not in ("sqlite", "postgres", "postgresql", "postgresql+psycopg"):
        raise InvalidInput("a database URL starts with sqlite:/// or postgresql://")
    create = partial(sa.create_engine, pool_size=16, pool_use_lifo=True)
    try:
        if scheme == "sqlite":
            return create(text, connect_args={"isolation_level": None, "cached_statements": 512})
        arguments = {"autocommit": True, **psycopg_options}
        return create(_postgres_url(text), connect_args=arguments, use_native_hstore=False)
    except ModuleNotFoundError:
        raise InvalidInput("PostgreSQL needs Graphmill's extra `postgres`") from None
    except (ValueError, sa.exc.ArgumentError) as error:
        raise _unreadable(error) from None


def _postgres_url(text: str) -> sa.URL:
    """SQLAlchemy cannot read a list of hosts, so libpq does, and they go into the query."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    _, login, hosts, rest = _POSTGRES_URL.split(text, maxsplit=1)
    url = sa.make_url(f"postgresql+psycopg://{login}{rest}")
    try:
        places = conninfo_to_dict(f"postgresql://{hosts}")
    except ProgrammingError:
        # Not libpq's own words: what passes for a host here may be part of a mistyped password.
        raise ValueError("its hosts are HOST:PORT,HOST:PORT") from None
    options = {name: str(value) for name, value in (_POSTGRES_TIMEOUTS | places).items()}
    query = {**options, **url.query}
    if isinstance(host := query.get("host", ""), tuple) or "," in host:
        query.setdefault("target_session_attrs", "read-write")
    return url.set(query=query)


def _unreadable(reason: object) -> InvalidInput:
    return InvalidInput(f"the database's URL cannot be used: {str(reason).strip()}")
