"""Opens SQLite or PostgreSQL, set up for a queue."""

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


@dataclass(frozen=True)
class Driver:
    """What must be known of an engine to use its cursors directly."""

    sqlite: bool
    dialect: sa.Dialect
    outages: tuple[type[Exception], ...]
    """The errors that are no one request's fault."""


def driver_of(engine: sa.Engine) -> Driver:
    sqlite, module = engine.name == "sqlite", engine.dialect.loaded_dbapi
    outages = (module.OperationalError, module.InterfaceError, module.InternalError)
    return Driver(sqlite, SQLITE if sqlite else POSTGRES, outages)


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
