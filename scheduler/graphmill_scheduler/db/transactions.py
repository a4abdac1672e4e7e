"""A transaction: plain SQL, serials, and rows that write themselves back when changed.

Statements go straight to the driver, because building each with SQLAlchemy would take longer
than running it. `?` is a parameter, and `IN (?*)` takes a list.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from graphmill_models.errors import InvalidInput
from graphmill_scheduler.db.effects import Effects

pack = msgspec.msgpack.encode
T = TypeVar("T")

_TOO_LONG_TO_INDEX = "54000"


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def unpack(kind: type[T], data: bytes) -> T:
    return cast(T, _decoder(cast(Any, kind)).decode(data))


def storable(words: str) -> str:
    """Text from a worker, for a column. PostgreSQL's cannot hold a NUL."""
    return words.replace("\0", " ")


class Row(Struct, eq=False):
    """A whole row of `table`, whose first field is its key."""

    table: ClassVar[str]


RowT = TypeVar("RowT", bound=Row)
StructT = TypeVar("StructT", bound=Struct)


@cache
def _select(kind: Any, table: str) -> str:
    return f"SELECT {', '.join(kind.__struct_fields__)} FROM {table} WHERE "


@cache
def _insert(table: str, columns: tuple[str, ...]) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


@cache
def _insert_series(table: str, columns: tuple[str, ...], rising: int) -> str:
    values = ["? + n"] * rising + ["?"] * (len(columns) - rising)
    return (
        "WITH RECURSIVE series (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM series WHERE n + 1 < ?)"
        f" INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(values)} FROM series"
    )


@lru_cache(maxsize=1024)
def _translate(sql: str, sqlite: bool) -> str:
    if sqlite:
        return sql.replace("IN (?*)", "IN (SELECT value FROM json_each(?))")
    return sql.replace("IN (?*)", "= ANY(?)").replace("?", "%s")


class Transaction:
    def __init__(self, cursor: Any, sqlite: bool, now: float, serial: int, memo: Any) -> None:
        self.now = now
        """By the database's clock."""
        self.serial = serial
        """The last one given out."""
        self.committed = serial
        """The last one that an earlier transaction gave out."""
        self.memo = memo
        """What `definitions` has already read; it outlives the transaction."""
        self.effects = Effects()
        self.stirred: set[int] = set()
        """Sessions whose next step may have changed."""
        self._cursor = cursor
        self._sqlite = sqlite
        self._rows: dict[tuple[type[Row], Any], tuple[Row, tuple[Any, ...]]] = {}
        self._lookups: dict[tuple[Any, ...], Row] = {}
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

    def run(self, sql: str, *params: Any) -> Any:
        if self._sqlite and "?*" in sql:
            params = tuple(
                msgspec.json.encode(p).decode() if isinstance(p, list) else p for p in params
            )
        try:
            return self._cursor.execute(_translate(sql, self._sqlite), params)
        except Exception as error:
            # The driver files this with outages, which fail every request in the commit.
            if getattr(error, "sqlstate", None) == _TOO_LONG_TO_INDEX:
                raise InvalidInput("a name is over the database's limit of 2 kB") from None
            raise

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._cursor.executemany(_translate(sql, self._sqlite), rows)

    def tuples(self, sql: str, *params: Any) -> list[Any]:
        rows: list[Any] = self.run(sql, *params).fetchall()
        return rows

    def column(self, sql: str, *params: Any) -> list[Any]:
        return [row[0] for row in self.tuples(sql, *params)]

    def value(self, sql: str, *params: Any) -> Any:
        rows = self.tuples(sql, *params)
        return rows[0][0] if rows else None

    def records(self, kind: type[StructT], table: str, where: str, *params: Any) -> list[StructT]:
        """Copies of the columns that `kind` names. Changing one changes nothing."""
        return [kind(*row) for row in self.tuples(_select(kind, table) + where, *params)]

    def get(self, kind: type[RowT], key: Any) -> RowT | None:
        if held := self._rows.get((kind, key)):
            return cast(RowT, held[0])
        found = self._load(kind, f"{kind.__struct_fields__[0]} = ?", key)
        return found[0] if found else None

    def need(self, kind: type[RowT], key: Any) -> RowT:
        """A row that another row refers to."""
        row = self.get(kind, key)
        assert row is not None, f"{kind.table} has no row {key}"
        return row

    def named(self, kind: type[RowT], scope: str, owner: Any, name: str) -> RowT | None:
        """The row with that name among those whose column `scope` is `owner`."""
        if (row := self._lookups.get((kind, owner, name))) is None:
            for row in self._load(kind, f"{scope} = ? AND name = ?", owner, name):
                self._lookups[kind, owner, name] = row
        return cast("RowT | None", row)

    def select(self, kind: type[RowT], where: str, *params: Any) -> list[RowT]:
        self.flush()
        return self._load(kind, where, *params)

    def put(self, table: str, /, **columns: Any) -> None:
        """Inserts into a table whose rows are never held."""
        self.run(_insert(table, tuple(columns)), *columns.values())

    def put_series(
        self, table: str, count: int, rising: dict[str, int | None], same: dict[str, Any]
    ) -> None:
        """Inserts rows that are alike, but for some columns that go up by one from row to row."""
        columns, values = (*rising, *same), (*rising.values(), *same.values())
        if count == 1:
            self.run(_insert(table, columns), *values)
        else:
            self.run(_insert_series(table, columns, len(rising)), count, *values)

    def put_many(self, table: str, columns: tuple[str, ...], rows: Iterable[Sequence[Any]]) -> None:
        self.run_many(_insert(table, columns), rows)

    def insert(self, row: RowT) -> RowT:
        values = astuple(row)
        self.run(_insert(row.table, row.__struct_fields__), *values)
        self._rows[type(row), values[0]] = (row, values)
        return row

    def delete(self, row: Row) -> None:
        key = astuple(row)[0]
        self.run(f"DELETE FROM {row.table} WHERE {row.__struct_fields__[0]} = ?", key)
        self._rows.pop((type(row), key), None)
        self._lookups.clear()

    def flush(self) -> None:
        """Writes the changed columns of every changed row."""
        for identity, (row, stored) in self._rows.items():
            if (values := astuple(row)) != stored:
                fields = row.__struct_fields__
                changed = [i for i, value in enumerate(values) if value != stored[i]]
                settings = ", ".join(f"{fields[i]} = ?" for i in changed)
                sql = f"UPDATE {row.table} SET {settings} WHERE {fields[0]} = ?"
                self.run(sql, *(values[i] for i in changed), values[0])
                self._rows[identity] = (row, values)

    def renamed(self) -> None:
        """Must follow a change of a row's name."""
        self.flush()
        self._lookups.clear()

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undoes all that the block did, if it raises."""
        effects, stirred = self.effects, set(self.stirred)
        self.flush()
        self.run("SAVEPOINT operation")
        self.effects = Effects()
        try:
            yield
            self.flush()
            effects.absorb(self.effects)
        except Exception:
            self.run("ROLLBACK TO operation")
            self.stirred = stirred
            self._rows.clear()
            self._lookups.clear()
            raise
        finally:
            self.effects = effects
            self.run("RELEASE operation")

    def _load(self, kind: type[RowT], where: str, *params: Any) -> list[RowT]:
        rows = self.tuples(_select(kind, kind.table) + where, *params)
        held = (self._rows.setdefault((kind, row[0]), (kind(*row), row)) for row in rows)
        return [cast(RowT, row) for row, _ in held]
