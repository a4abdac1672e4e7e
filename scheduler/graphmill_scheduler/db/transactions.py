"""A transaction: statements, serials, and rows that write themselves back.

Hundreds of requests can share a commit, and most change the same few rows, such as their session's.
So a `Row` is loaded once, changed in memory, and written later. There is one rule for when:

    Before a statement runs, the changed rows of every table that it names are written.

A statement therefore sees all that the transaction has done, and no caller ever flushes. It does
not work the other way: a row in memory does not see an UPDATE of its table. New and deleted rows
wait by the same rule, so those of many requests go to the database together.

Rows are also remembered from one commit to the next, for as long as no other scheduler writes.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import astuple

from graphmill_models.errors import Error, InvalidInput, StorageFull
from graphmill_models.sql.tables import CLOCK
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.engines import Driver
from graphmill_scheduler.db.headroom import NEW_WORK_BYTES
from graphmill_scheduler.db.held import HeldRows, Remembered, Values
from graphmill_scheduler.db.rows import Row
from graphmill_scheduler.db.statements import Query, Statement, among, given, param, params

T = TypeVar("T")
RowT = TypeVar("RowT", bound=Row)
StructT = TypeVar("StructT", bound=Struct)

_TOO_LONG_TO_INDEX = "54000"

_SET_CLOCK = Statement(sa.update(CLOCK).values(params("serial")))


class _Savepoint(NamedTuple):
    """What the transaction held when it was made."""

    effects: Effects
    changed_sessions: set[int]
    rows: dict[Row, Values]


class Transaction:
    def __init__(
        self,
        driver: Driver,
        cursor: Any,
        now: float,
        serial: int,
        memo: Any,
        savepoints: bool,
        remembered: Remembered,
    ) -> None:
        self.now = now
        """By the database's clock."""
        self.serial = serial
        """The last one given out."""
        self.committed = serial
        """The last one that an earlier transaction gave out."""
        self.memo = memo
        """What `definitions` has already read; it outlives the transaction."""
        self.disk_room = math.inf
        """How many more bytes the database may take, where that is known."""
        self.actor: str | None = None
        """The id of the token whose request is being applied. None for the scheduler's own work."""
        self.effects = Effects()
        self.changed_sessions: set[int] = set()
        """Those whose next step may have changed."""
        self.spent: Counter[str] = Counter()
        """How much of its allowance for `chores` each tenant has used."""
        self._driver, self._cursor, self._savepoints = driver, cursor, savepoints
        self.remembered = remembered
        self._rows, self._keys_by_name = HeldRows(remembered), remembered.keys_by_name
        self._may_refuse = self._has_written = False
        self._savepoint: _Savepoint | None = None
        self._shared: dict[Hashable, Any] = {}
        self._unsent: dict[sa.Table, list[tuple[Statement, dict[str, Any]]]] = {}

    def serials(self, count: int) -> range:
        """New ids. They follow the clock, so even a restored backup never repeats one."""
        first = max(self.serial + 1, int(self.now * 1e6))
        self.serial = first + count - 1
        return range(first, first + count)

    def next_serial(self) -> int:
        return self.serials(1)[0]

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes something that cannot change once, for all the requests that share a commit."""
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    def lasting(self, key: Hashable, make: Callable[[], T]) -> T:
        """Likewise, for as long as rows are remembered. Its owner keeps it up to date."""
        if key not in self.remembered.views:
            self.remembered.views[key] = make()
        found: T = self.remembered.views[key]
        return found

    def acting_as(self, actor: str | None, step: Callable[..., T], /, *args: Any) -> T:
        """Runs a step on that token's behalf."""
        before, self.actor = self.actor, actor
        try:
            return step(self, *args)
        finally:
            self.actor = before

    def check_disk(self, size: int, *, new_work: bool) -> None:
        """Refuses to add bytes that would leave no room for deleting."""
        # Each is written twice: to the log, and to the database.
        if self.disk_room < 2 * size + new_work * NEW_WORK_BYTES:
            raise StorageFull("the database's disk is full. Delete a session, or make room on it")

    # Statements

    def run(self, statement: Statement, /, **values: Any) -> int:
        """Gives the number of rows that it changed."""
        count: int = self._flush_and_execute(statement, values).rowcount
        return count

    def run_many(self, statement: Statement, rows: Sequence[dict[str, Any]]) -> int:
        if not rows:
            return 0
        self._before_running(statement)
        self._before_writing()
        return self._send_each(statement, rows)

    def tuples(self, statement: Statement, /, **values: Any) -> list[Any]:
        rows: list[Any] = self._flush_and_execute(statement, values).fetchall()
        return rows

    def column(self, statement: Statement, /, **values: Any) -> list[Any]:
        return [row[0] for row in self._flush_and_execute(statement, values).fetchall()]

    def value(self, statement: Statement, /, **values: Any) -> Any:
        rows = self._flush_and_execute(statement, values).fetchall()
        return rows[0][0] if rows else None

    def select(self, query: Query[StructT], /, **values: Any) -> list[StructT]:
        """Changes to a `Row` are written back. Any other struct is only a copy."""
        kind, rows = query.kind, self._flush_and_execute(query, values).fetchall()
        if issubclass(kind, Row):
            return [cast(StructT, self._rows.hold(kind, row)) for row in rows]
        return [kind(*row) for row in rows]

    def put(self, table: sa.Table, /, **columns: Any) -> None:
        """Inserts into a table that has no `Row`."""
        self.put_many(table, [columns])

    def put_many(self, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self._write(table, _insert(table, tuple(rows[0])), rows)

    # Rows. A key never changes, so what goes by key need not write changed rows first.

    def get(self, kind: type[RowT], key: Any) -> RowT | None:
        if row := self._rows.find(kind, key):
            return row
        self._send_unsent([kind.table])
        found = self._send(_select_row(kind), {"key": key}).fetchall()
        return self._rows.hold(kind, found[0]) if found else None

    def need(self, kind: type[RowT], key: Any) -> RowT:
        """A row that another row refers to."""
        row = self.get(kind, key)
        assert row is not None, f"{kind.table} has no row {key}"
        return row

    def named(self, kind: type[RowT], scope: str, owner: Any, name: str) -> RowT | None:
        """The row with that name among those whose column `scope` is `owner`."""
        row: Any = self._rows.find(kind, self._keys_by_name.get((kind, owner, name)))
        if row is None or row.name != name:
            found: Any = self.select(_select_named(kind, scope), **{scope: owner, "name": name})
            row = found[0] if found else None
            if row:
                self._keys_by_name[kind, owner, name] = row.id
        return cast("RowT | None", row)

    def owned(self, kind: type[RowT], column: str, owner: Any) -> list[RowT]:
        """The few rows with that value in a column that never changes, in their keys' order."""
        return self.owned_by_each(kind, column, [owner])[0]

    def owned_by_each(self, kind: type[RowT], column: str, owners: list[Any]) -> list[list[RowT]]:
        keys = self.remembered.keys_by_owner.setdefault(kind, {}).setdefault(column, {})
        if unknown := {owner: list[Any]() for owner in owners if owner not in keys}:
            for row in self.select(_select_owned(kind, column), owners=list(unknown)):
                unknown[getattr(row, column)].append(astuple(row)[0])
            keys |= unknown
        return [[self.need(kind, key) for key in sorted(keys[owner])] for owner in owners]

    def insert(self, row: RowT) -> RowT:
        fields, values = row.__struct_fields__, astuple(row)
        self.put_many(row.table, [dict(zip(fields, values, strict=True))])
        for keys in self.remembered.lists_with(row):
            keys.append(values[0])
        return self._rows.add(row, values)

    def delete(self, row: Row) -> None:
        self._before_writing()
        self._write(row.table, _delete_row(type(row)), [{"key": self._rows.drop(row)}])

    # Steps of a commit

    def apply(self, request: Callable[["Transaction"], T]) -> T | Exception:
        """A request that is refused is undone, and its `Error` is its reply.

        Savepoints are dear, so one is made only when a request that may still be refused first
        writes. Until then, all that it has changed is in memory.
        """
        if self._savepoints:
            return self.attempt(request)
        self._rows.begin_step()
        self._may_refuse = True
        try:
            reply = request(self)
        except Error as refusal:
            if not self._may_refuse:
                raise
            self._undo_step()
            return refusal
        finally:
            self._may_refuse = False
        self._keep_step()
        return reply

    def past_refusing(self) -> None:
        """Spares a frequent request its savepoint. If it is refused after all, `RolledBack`."""
        self._may_refuse = False

    def undo(self) -> None:
        """Takes back all that the request has done, as a refusal would. It may then only reply."""
        self._undo_step()

    def attempt(self, step: Callable[..., T], *args: Any) -> T | Exception:
        """With savepoints, a step that raises anything is undone, and gives its exception."""
        self._rows.begin_step()
        if not self._savepoints:
            return step(self, *args)
        self._flush()
        self._make_savepoint()
        try:
            result = step(self, *args)
            self._flush()
        except Exception as error:
            if self._driver.is_outage(error):
                raise
            self._undo_step()
            return error
        self._keep_step()
        return result

    def finish(self) -> None:
        """Writes all that is still only in memory."""
        self._flush()
        if self._has_written or self.serial != self.committed:
            self.serial = max(self.serial, self.committed + 1)
            self.run(_SET_CLOCK, serial=self.serial)
        self._rows.remember()
        self.remembered.serial = self.serial

    def _before_writing(self) -> None:
        if self._may_refuse and self._savepoint is None:
            self._make_savepoint()

    def _make_savepoint(self) -> None:
        self._send_unsent(list(self._unsent))
        self._cursor.execute("SAVEPOINT step")
        self._savepoint = _Savepoint(
            self.effects, set(self.changed_sessions), self._rows.as_stored()
        )
        self.effects = Effects()

    def _keep_step(self) -> None:
        if self._savepoint:
            self._savepoint.effects.absorb(self.effects)
            self._release(self._savepoint)

    def _undo_step(self) -> None:
        self._rows.undo_step()
        if self._savepoint:
            self._cursor.execute("ROLLBACK TO step")
            self._rows.roll_back_to(self._savepoint.rows)
            self.changed_sessions = self._savepoint.changed_sessions
            self._release(self._savepoint)

    def _release(self, savepoint: _Savepoint) -> None:
        self._cursor.execute("RELEASE step")
        self.effects, self._savepoint = savepoint.effects, None

    def _write(self, table: sa.Table, statement: Statement, rows: Sequence[dict[str, Any]]) -> None:
        """A step that can be undone writes at once, so that an error is known to be its own."""
        self._before_writing()
        self._unsent.setdefault(table, []).extend([(statement, row) for row in rows])
        if self._savepoint:
            self._send_unsent([table])

    def _send_unsent(self, tables: Sequence[sa.Table]) -> None:
        for table in tables:
            for statement, alike in groupby(self._unsent.pop(table, ()), itemgetter(0)):
                self._send_each(statement, [row for _, row in alike])

    def _flush(self, tables: Sequence[sa.Table] | None = None) -> None:
        if self._unsent:
            self._send_unsent(list(self._unsent) if tables is None else tables)
        updates: dict[Statement, list[dict[str, Any]]] = {}
        for row, key, changed in self._rows.changes(tables):
            update = _update_row(row.__class__, tuple(changed))
            updates.setdefault(update, []).append({"key": key, **changed})
        for update, rows in updates.items():
            self._send_each(update, rows)

    def _before_running(self, statement: Statement) -> None:
        self._flush(statement.tables)
        if statement.overwrites:
            self._rows.note_overwritten(statement.target)

    def _flush_and_execute(self, statement: Statement, values: dict[str, Any]) -> Any:
        self._before_running(statement)
        if self._may_refuse and statement.writes:
            self._before_writing()
        return self._send(statement, values)

    def _send_each(self, statement: Statement, rows: Sequence[dict[str, Any]]) -> int:
        if len(rows) == 1:
            self._send(statement, rows[0])
        else:
            sql, bind = statement.compiled(self._driver.dialect)
            self._has_written = True
            self._cursor.executemany(sql, map(bind, rows))
        count: int = self._cursor.rowcount
        return count

    def _send(self, statement: Statement, values: dict[str, Any]) -> Any:
        sql, bind = statement.compiled(self._driver.dialect)
        self._has_written |= statement.writes
        try:
            return self._cursor.execute(sql, bind(values))
        except Exception as error:
            if getattr(error, "sqlstate", None) == _TOO_LONG_TO_INDEX:
                raise InvalidInput("a name is over the database's limit of 2 kB") from None
            raise


def _has_key(kind: type[Row]) -> sa.ColumnElement[bool]:
    return kind.table.c[kind.__struct_fields__[0]] == param("key")


@cache
def _select_row(kind: type[RowT]) -> Query[RowT]:
    return Query(kind, sa.select(kind.table).where(_has_key(kind)))


@cache
def _select_named(kind: type[RowT], scope: str) -> Query[RowT]:
    table = kind.table
    return Query(kind, sa.select(table).where(given(table.c[scope], table.c.name)))


@cache
def _select_owned(kind: type[RowT], column: str) -> Query[RowT]:
    return Query(kind, sa.select(kind.table).where(among(kind.table.c[column], "owners")))


@cache
def _update_row(kind: type[Row], columns: tuple[str, ...]) -> Statement:
    return Statement(sa.update(kind.table).where(_has_key(kind)).values(params(*columns)))


@cache
def _delete_row(kind: type[Row]) -> Statement:
    return Statement(sa.delete(kind.table).where(_has_key(kind)))


@cache
def _insert(table: sa.Table, columns: tuple[str, ...]) -> Statement:
    return Statement(sa.insert(table).values(params(*columns)).inline())
