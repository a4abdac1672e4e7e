"""Begins and commits transactions, and tells other schedulers of them."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import func

from graphmill_models import limits
from graphmill_models.errors import StorageFull, Unavailable
from graphmill_models.sql import schema
from graphmill_models.sql.tables import CLOCK
from graphmill_scheduler.db.engines import check_suitable, driver_of, open_engine
from graphmill_scheduler.db.headroom import NEW_WORK_BYTES, Headroom
from graphmill_scheduler.db.held import Remembered
from graphmill_scheduler.db.statements import Statement, param
from graphmill_scheduler.db.transactions import Transaction

T = TypeVar("T")

_CHANNEL = "graphmill"
_FULL_SECONDS = 10.0
_READY_BYTES = 8 * limits.MIB
_MIGRATION_LOCK = 0x67726170

_FLEET = Statement(sa.select(CLOCK.c.fleet))
_NOTIFY = Statement(sa.select(func.pg_notify(_CHANNEL, param("payload"))))

_postgres_clock = sa.select(
    CLOCK.c.serial, sa.cast(sa.extract("epoch", func.clock_timestamp()), sa.Double)
)
_SQLITE_CLOCK = Statement(sa.select(CLOCK.c.serial, param("now")))
_POSTGRES_CLOCK = Statement(_postgres_clock)
_POSTGRES_CLOCK_LOCKED = Statement(_postgres_clock.with_for_update())

# Either way of beginning to write keeps out every other writer until the commit.
_BEGIN = {
    ("sqlite", "read"): ("BEGIN", _SQLITE_CLOCK),
    ("sqlite", "write"): ("BEGIN IMMEDIATE", _SQLITE_CLOCK),
    ("postgresql", "read"): ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", _POSTGRES_CLOCK),
    ("postgresql", "write"): ("BEGIN", _POSTGRES_CLOCK_LOCKED),
}


class RolledBack(Exception):
    """A step met a fault with no savepoint to go back to, so the whole transaction was undone."""


class Database:
    def __init__(self, url: str, *, migrate: bool = True) -> None:
        self._engine = open_engine(url)
        # SQLite drops a connection's cache when another has written, so one does all the writing.
        self._writing_engine = open_engine(url)
        self._driver = driver_of(self._engine)
        self.sqlite = self._driver.sqlite
        self._name = secrets.token_hex(8)
        self._memo: OrderedDict[int, Any] = OrderedDict()
        self._remembered: Remembered | None = None
        path = self._engine.url.database if self.sqlite else None
        self._headroom = Headroom(Path(path).resolve()) if path else None
        self._short_of_room, self._full_until = False, 0.0
        with self._reachable():
            check_suitable(url)
            if migrate:
                self._migrate()
        self.fleet: str = self.read(lambda tx: tx.value(_FLEET))
        """A random name for this database, the same for every scheduler on it."""

    @property
    def full(self) -> bool:
        """Whether its disk has no room for new work. Of PostgreSQL's, only failed writes tell."""
        return self._short_of_room or time.monotonic() < self._full_until

    @contextmanager
    def writing(self, savepoints: bool) -> Iterator[Transaction]:
        """Commits as the block ends. One runs at a time, across all schedulers."""
        try:
            with self._transaction(self._writing_engine, "write", savepoints) as tx:
                yield tx
                tx.finish()
            self._remembered = tx.remembered
        except Exception as error:
            if savepoints or isinstance(error, Unavailable):
                raise
            raise RolledBack from error

    def read(self, query: Callable[[Transaction], T]) -> T:
        """Runs a function that changes nothing, on a snapshot. Any thread may."""
        with self._transaction(self._engine, "read") as tx:
            return query(tx)

    def notify(self, tx: Transaction, message: str) -> None:
        """Other schedulers hear the message if the transaction commits. PostgreSQL only."""
        tx.run(_NOTIFY, payload=f"{self._name} {message}")

    def listen(self, hear: Callable[[str], None], stop: threading.Event) -> None:
        """Passes on other schedulers' messages, until stopped or `Unavailable`."""
        if self.sqlite:
            stop.wait()
            return
        with self._reachable(), self._connection(self._engine) as pooled:
            connection: Any = pooled.driver_connection
            pooled.detach()
            connection.execute(f"LISTEN {_CHANNEL}")
            while not stop.is_set():
                for notification in connection.notifies(timeout=0.25):
                    sender, _, message = notification.payload.partition(" ")
                    if sender != self._name:
                        hear(message)

    def close(self) -> None:
        self._engine.dispose()
        self._writing_engine.dispose()

    @contextmanager
    def _transaction(
        self, engine: sa.Engine, mode: str, savepoints: bool = False
    ) -> Iterator[Transaction]:
        begin, clock = _BEGIN[engine.name, mode]
        with self._reachable(), self._connection(engine) as connection:
            cursor = connection.cursor()
            cursor.execute(begin)
            sql, bind = clock.compiled(self._driver.dialect)
            cursor.execute(sql, bind({"now": time.time()}))
            [(serial, now)] = cursor.fetchall()
            remembered = self._recall(serial) if mode == "write" else Remembered()
            tx = Transaction(self._driver, cursor, now, serial, self._memo, savepoints, remembered)
            if mode == "write" and self._headroom:
                tx.disk_room = self._headroom.measure(cursor)
                self._short_of_room = tx.disk_room < NEW_WORK_BYTES + _READY_BYTES
            yield tx
            cursor.execute("COMMIT")

    def _recall(self, serial: int) -> Remembered:
        """It comes back only with a commit, so one that fails leaves nothing to be trusted."""
        last, self._remembered = self._remembered, None
        return last if last and last.serial == serial else Remembered()

    @contextmanager
    def _connection(self, engine: sa.Engine) -> Iterator[Any]:
        """The pool rolls back what is handed back uncommitted, which a lost connection cannot."""
        with closing(engine.raw_connection()) as connection:
            try:
                yield connection
            except Exception as error:
                if not self.sqlite and self._driver.is_outage(error):
                    connection.invalidate()
                raise

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._driver.is_outage(error):
                raise
            # After a restart of PostgreSQL no pooled connection works. SQLite's must be kept:
            # on a full disk they can still read, but could not be opened again.
            if not self.sqlite:
                self.close()
            reason = str(getattr(error, "orig", error)).partition("\n")[0]
            if self._driver.is_full(error):
                self._full_until = time.monotonic() + _FULL_SECONDS
                raise StorageFull(f"the database's disk is full: {reason}") from error
            raise Unavailable(f"the database cannot be used: {reason}") from error

    def _migrate(self) -> None:
        with self._engine.connect() as connection:
            if self.sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql("BEGIN")
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
                connection.execute(sa.select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            schema.migrate(connection)
            connection.exec_driver_sql("COMMIT")
