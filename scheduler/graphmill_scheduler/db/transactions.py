"""A transaction: statements, serials, and rows that write themselves back.

Hundreds of requests can share a commit, and most change the same few rows, such as their session's.
So a `Row` is loaded once, changed in memory, and written later. There is one rule for when:

    Before a statement runs, the changed rows of every table that it names are written.

A statement therefore sees all that the transaction has done, and no caller ever flushes. It does
not work the other way: a row in memory does not see an UPDATE of its table.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import astuple

from graphmill_models.errors import Error, InvalidInput, StorageFull
from graphmill_models.sql.tables import CLOCK
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.engines import Driver
from graphmill_scheduler.db.headroom import NEW_WORK_BYTES
from graphmill_scheduler.db.held import HeldRows, Values
from graphmill_scheduler.db.rows import Row
from graphmill_scheduler.db.statements import Query, Statement, given, param, params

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
        self, driver: Driver, cursor: Any, now: float, serial: int, memo: Any, savepoints: bool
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
        self.effects = Effects()
        self.changed_sessions: set[int] = set()
        """Those whose next step may have changed."""
        self.spent: Counter[str] = Counter()
        """How much of its allowance for `chores` each tenant has used."""
        self._driver, self._cursor, self._savepoints = driver, cursor, savepoints
        self._rows = HeldRows()
        self._keys_by_name: dict[tuple[type[Row], Any, str], Any] = {}
        self._may_refuse = False
        self._savepoint: _Savepoint | None = None
        self._shared: dict[Hashable, Any] = {}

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
        self._flush(statement.tables)
        self._before_writing()
        sql, bind = statement.compiled(self._driver.dialect)
        self._cursor.executemany(sql, map(bind, rows))
        count: int = self._cursor.rowcount
        return count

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
        self._execute(_insert(table, tuple(columns)), columns)

    def put_many(self, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self.run_many(_insert(table, tuple(rows[0])), rows)

    def put_series(
        self, table: sa.Table, count: int, rising: dict[str, int | None], same: dict[str, Any]
    ) -> None:
        """Inserts rows that are alike, but for some columns that go up by one from row to row."""
        if count == 1:
            self._execute(_insert(table, (*rising, *same)), rising | same)
        else:
            statement = _insert_series(table, tuple(rising), tuple(same))
            self._execute(statement, {"count": count, **rising, **same})

    # Rows. A key never changes, so what goes by key has nothing to flush.

    def get(self, kind: type[RowT], key: Any) -> RowT | None:
        if row := self._rows.find(kind, key):
            return row
        found = self._execute(_select_row(kind), {"key": key}).fetchall()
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
            self._keys_by_name[kind, owner, name] = row and row.id
        return cast("RowT | None", row)

    def insert(self, row: RowT) -> RowT:
        fields, values = row.__struct_fields__, astuple(row)
        self._execute(_insert(row.table, fields), dict(zip(fields, values, strict=True)))
        return self._rows.add(row, values)

    def delete(self, row: Row) -> None:
        self._before_writing()
        self._execute(_delete_row(type(row)), {"key": self._rows.drop(row)})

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
        if self.serial != self.committed:
            self.run(_SET_CLOCK, serial=self.serial)

    def _before_writing(self) -> None:
        if self._may_refuse and self._savepoint is None:
            self._make_savepoint()

    def _make_savepoint(self) -> None:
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

    def _flush(self, tables: Sequence[sa.Table] | None = None) -> None:
        for row, key, changed in self._rows.changes(tables):
            self._send(_update_row(row.__class__, tuple(changed)), {"key": key, **changed})

    def _flush_and_execute(self, statement: Statement, values: dict[str, Any]) -> Any:
        self._flush(statement.tables)
        return self._execute(statement, values)

    def _execute(self, statement: Statement, values: dict[str, Any]) -> Any:
        if self._may_refuse and statement.writes:
            self._before_writing()
        return self._send(statement, values)

    def _send(self, statement: Statement, values: dict[str, Any]) -> Any:
        sql, bind = statement.compiled(self._driver.dialect)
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
def _update_row(kind: type[Row], columns: tuple[str, ...]) -> Statement:
    return Statement(sa.update(kind.table).where(_has_key(kind)).values(params(*columns)))


@cache
def _delete_row(kind: type[Row]) -> Statement:
    return Statement(sa.delete(kind.table).where(_has_key(kind)))


@cache
def _insert(table: sa.Table, columns: tuple[str, ...]) -> Statement:
    return Statement(sa.insert(table).values(params(*columns)).inline())


@cache
def _insert_series(table: sa.Table, rising: tuple[str, ...], same: tuple[str, ...]) -> Statement:
    series = sa.select(sa.literal(0).label("n")).cte("series", recursive=True)
    series = series.union_all(sa.select(series.c.n + 1).where(series.c.n + 1 < param("count")))
    values = [param(name) + series.c.n for name in rising] + [param(name) for name in same]
    rows = sa.select(*values).select_from(series)
    return Statement(sa.insert(table).from_select([*rising, *same], rows))
