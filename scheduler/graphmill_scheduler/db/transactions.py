"""A transaction: statements, serials, and rows that write themselves back.

Hundreds of requests can share a commit, and most change the same few rows, such as their session's.
So a `Row` is loaded once, changed in memory, and written later. There is one rule for when:

    Before a statement runs, the changed rows of every table that it names are written.

A statement therefore sees all that the transaction has done, and no caller ever flushes.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import astuple

from graphmill_models.errors import InvalidInput
from graphmill_models.sql.tables import CLOCK
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.engines import Driver
from graphmill_scheduler.db.rows import Row
from graphmill_scheduler.db.statements import Query, Statement, given, param, params

T = TypeVar("T")
RowT = TypeVar("RowT", bound=Row)
StructT = TypeVar("StructT", bound=Struct)

_TOO_LONG_TO_INDEX = "54000"

_SET_CLOCK = Statement(sa.update(CLOCK).values(params("serial")))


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
        self.effects = Effects()
        self.changed_sessions: set[int] = set()
        """Those whose next step may have changed."""
        self._driver, self._cursor, self._savepoints = driver, cursor, savepoints
        self._rows: dict[sa.Table, dict[Any, tuple[Any, tuple[Any, ...]]]] = defaultdict(dict)
        """By table and key: each row in memory, and the values that the database has for it."""
        self._named: dict[tuple[type[Row], Any, str], Any] = {}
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

    # Statements

    def run(self, statement: Statement, /, **values: Any) -> int:
        """Gives the number of rows that it changed."""
        count: int = self._flush_and_execute(statement, values).rowcount
        return count

    def run_many(self, statement: Statement, rows: Sequence[dict[str, Any]]) -> int:
        if not rows:
            return 0
        self._flush(statement.tables)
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
            return [cast(StructT, self._hold(kind, row)) for row in rows]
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
        if held := self._rows[kind.table].get(key):
            row: RowT = held[0]
            return row
        found = self._execute(_select_row(kind), {"key": key}).fetchall()
        return self._hold(kind, found[0]) if found else None

    def need(self, kind: type[RowT], key: Any) -> RowT:
        """A row that another row refers to."""
        row = self.get(kind, key)
        assert row is not None, f"{kind.table} has no row {key}"
        return row

    def named(self, kind: type[RowT], scope: str, owner: Any, name: str) -> RowT | None:
        """The row with that name among those whose column `scope` is `owner`."""
        row = self._named.get((kind, owner, name))
        if row is None or row.name != name:
            found = self.select(_select_named(kind, scope), **{scope: owner, "name": name})
            row = self._named[kind, owner, name] = found[0] if found else None
        return cast("RowT | None", row)

    def insert(self, row: RowT) -> RowT:
        fields, values = row.__struct_fields__, astuple(row)
        self._execute(_insert(row.table, fields), dict(zip(fields, values, strict=True)))
        self._rows[row.table][values[0]] = (row, values)
        return row

    def delete(self, row: Row) -> None:
        key = astuple(row)[0]
        self._execute(_delete_row(type(row)), {"key": key})
        self._rows[row.table].pop(key, None)
        self._named.clear()

    # Steps of a commit

    def attempt(self, step: Callable[..., T], *args: Any) -> T | Exception:
        """With savepoints, a step that raises is undone, and its exception is its result."""
        if not self._savepoints:
            return step(self, *args)
        try:
            with self._savepoint():
                return step(self, *args)
        except self._driver.outages:
            raise
        except Exception as error:
            return error

    def finish(self) -> None:
        """Writes all that is still only in memory."""
        self._flush(self._rows)
        if self.serial != self.committed:
            self.run(_SET_CLOCK, serial=self.serial)

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        effects, changed_sessions = self.effects, set(self.changed_sessions)
        self._flush(self._rows)
        self._cursor.execute("SAVEPOINT step")
        self.effects = Effects()
        try:
            yield
            self._flush(self._rows)
            effects.absorb(self.effects)
        except Exception:
            self._cursor.execute("ROLLBACK TO step")
            self.changed_sessions = changed_sessions
            self._rows.clear()
            self._named.clear()
            raise
        finally:
            self.effects = effects
            self._cursor.execute("RELEASE step")

    def _hold(self, kind: type[RowT], values: tuple[Any, ...]) -> RowT:
        rows = self._rows[kind.table]
        if (held := rows.get(values[0])) is None:
            held = rows[values[0]] = (kind(*values), values)
        row: RowT = held[0]
        return row

    def _flush(self, tables: Iterable[sa.Table]) -> None:
        for table in tables:
            if not (rows := self._rows.get(table)):
                continue
            for key, (row, stored) in rows.items():
                if (values := astuple(row)) != stored:
                    columns = zip(row.__struct_fields__, values, stored, strict=True)
                    changed = {name: new for name, new, old in columns if new != old}
                    self._execute(
                        _update_row(row.__class__, tuple(changed)), {"key": key, **changed}
                    )
                    rows[key] = (row, values)

    def _flush_and_execute(self, statement: Statement, values: dict[str, Any]) -> Any:
        self._flush(statement.tables)
        return self._execute(statement, values)

    def _execute(self, statement: Statement, values: dict[str, Any]) -> Any:
        sql, bind = statement.compiled(self._driver.dialect)
        try:
            return self._cursor.execute(sql, bind(values))
        except Exception as error:
            # The driver files this with outages, which fail every request in the commit.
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
