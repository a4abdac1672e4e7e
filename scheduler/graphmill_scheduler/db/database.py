"""Opens SQLite or PostgreSQL, and runs transactions on it. All that differs between them."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_models.sql import schema
from graphmill_scheduler.db.effects import Effects, Notice
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.pipeline import dispatch
from graphmill_scheduler.pipeline.dispatch import Attempt, Operation

T = TypeVar("T")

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
_POSTGRES_NOW = "extract(epoch FROM clock_timestamp())::float8"
_MIGRATION_LOCK = 0x67726170


class Database:
    def __init__(self, url: str) -> None:
        self._engine = open_engine(url)
        # SQLite drops a connection's cache when another has written, so one does all the writing.
        self._writing_engine = open_engine(url)
        self.sqlite = self._engine.name == "sqlite"
        driver = self._engine.dialect.loaded_dbapi
        self._outages = (driver.OperationalError, driver.InterfaceError, driver.InternalError)
        self._name = secrets.token_hex(8)
        self._memo: OrderedDict[int, Any] = OrderedDict()
        with self._reachable():
            self._migrate()
        self.fleet: str = self.read(lambda tx: tx.value("SELECT fleet FROM clock"))
        """A random name for this database, the same for every scheduler on it."""

    def apply(self, operations: Sequence[Operation]) -> tuple[list[Any], Effects]:
        """Commits the operations, and the leases that they make possible, as one transaction.

        An operation that raises changes nothing, and its exception takes its result's place.
        Savepoints are dear, so they are used only in a second try, after one has raised.
        """
        try:
            return self._commit(operations, lambda tx, operation: operation(tx))
        except Unavailable:
            raise
        except Exception:
            return self._commit(operations, self._attempt_apart)

    def read(self, operation: Callable[[Transaction], T]) -> T:
        """Runs an operation that changes nothing, on a snapshot. Any thread may."""
        with self._transaction(writing=False) as tx:
            return operation(tx)

    def listen(self, hear: Callable[[Notice], None], stop: threading.Event) -> None:
        """Tells `hear` of other schedulers' commits, until stopped or `Unavailable`."""
        if self.sqlite:
            stop.wait()
            return
        with self._reachable(), self._connection() as pooled:
            connection: Any = pooled.driver_connection
            pooled.detach()
            connection.execute("LISTEN graphmill")
            while not stop.is_set():
                for message in connection.notifies(timeout=0.25):
                    sender, _, notice = message.payload.partition(" ")
                    if sender != self._name:
                        hear(msgspec.json.decode(notice, type=Notice))

    def close(self) -> None:
        self._engine.dispose()
        self._writing_engine.dispose()

    def _commit(
        self, operations: Sequence[Operation], attempt: Attempt
    ) -> tuple[list[Any], Effects]:
        with self._transaction(writing=True) as tx:
            results = [attempt(tx, operation) for operation in operations]
            dispatch.dispatch(tx, attempt)
            tx.flush()
            if tx.serial != tx.committed:
                tx.run("UPDATE clock SET serial = ?", tx.serial)
            if not self.sqlite:
                self._notify(tx)
        return results, tx.effects

    def _attempt_apart(self, tx: Transaction, operation: Operation) -> Any:
        try:
            with tx.savepoint():
                return operation(tx)
        except self._outages:
            raise
        except Exception as error:
            return error

    def _notify(self, tx: Transaction) -> None:
        numbers = [ended.number for ended in tx.effects.ended]
        span = (min(numbers), max(numbers)) if numbers else None
        notice = Notice(span, bool(tx.effects.announced), tx.effects.forgot)
        if notice != Notice():
            payload = f"{self._name} {msgspec.json.encode(notice).decode()}"
            tx.run("SELECT pg_notify('graphmill', ?)", payload)

    @contextmanager
    def _transaction(self, *, writing: bool) -> Iterator[Transaction]:
        with self._reachable(), self._connection(writing) as connection:
            cursor = connection.cursor()
            if self.sqlite:
                cursor.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                cursor.execute("SELECT serial, ? FROM clock", (time.time(),))
            elif writing:
                cursor.execute("BEGIN")
                cursor.execute(f"SELECT serial, {_POSTGRES_NOW} FROM clock FOR UPDATE")
            else:
                cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                cursor.execute(f"SELECT serial, {_POSTGRES_NOW} FROM clock")
            [(serial, now)] = cursor.fetchall()
            yield Transaction(cursor, self.sqlite, now, serial, self._memo)
            cursor.execute("COMMIT")

    @contextmanager
    def _connection(self, writing: bool = False) -> Iterator[Any]:
        """The pool rolls back what is handed back uncommitted, which a lost connection cannot."""
        engine = self._writing_engine if writing else self._engine
        with closing(engine.raw_connection()) as connection:
            try:
                yield connection
            except self._outages:
                if not self.sqlite:
                    connection.invalidate()
                raise

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except (*self._outages, sa.exc.OperationalError) as error:
            # After a restart of PostgreSQL no pooled connection works. SQLite's must be kept:
            # on a full disk they can still read, but could not be opened again.
            if not self.sqlite:
                self.close()
            reason = str(getattr(error, "orig", error)).partition("\n")[0]
            raise Unavailable(f"the database cannot be used: {reason}") from error

    def _migrate(self) -> None:
        with self._engine.connect() as connection:
            if self.sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql("BEGIN")
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            schema.migrate(connection)
            connection.exec_driver_sql("COMMIT")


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
