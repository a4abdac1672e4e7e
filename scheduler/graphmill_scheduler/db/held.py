"""The rows that a transaction holds in memory, and which of them may have changed.

A commit is a series of steps, such as one request or one session's advance. No code keeps a row
from one step to the next, so only the rows handed out in a step can change in it. That keeps both
writing rows back and undoing a step in proportion to what the step touched.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeVar

from msgspec.structs import astuple
from sqlalchemy import Table

from graphmill_scheduler.db.rows import Row

RowT = TypeVar("RowT", bound=Row)
Values = tuple[Any, ...]

_MOST_REMEMBERED = 20_000
_WITH_ROWS = {kind.table for kind in Row.__subclasses__()}


class Remembered:
    """What one commit leaves for the next, which may trust it if no other scheduler has written."""

    def __init__(self) -> None:
        self.serial: int | None = None
        """The clock as that commit left it. Every commit that writes moves the clock."""
        self.rows: dict[tuple[type[Row], Any], Values] = {}
        self.keys_by_name: dict[tuple[type[Row], Any, str], Any] = {}
        self.keys_by_owner: dict[type[Row], dict[str, dict[Any, list[Any]]]] = {}
        """By a column, and then by those of its values that have been asked for."""
        self.views: dict[Hashable, Any] = {}

    def forget_rows(self) -> None:
        self.rows.clear()
        self.keys_by_name.clear()
        self.keys_by_owner.clear()

    def lists_with(self, row: Row) -> list[list[Any]]:
        """Those lists of `keys_by_owner` in which the row belongs."""
        columns = self.keys_by_owner.get(type(row), {}).items()
        found = (owners.get(getattr(row, column)) for column, owners in columns)
        return [keys for keys in found if keys is not None]


class HeldRows:
    def __init__(self, remembered: Remembered) -> None:
        self._remembered, self._is_outdated = remembered, False
        self._by_key: dict[tuple[type[Row], Any], Any] = {}
        self._stored: dict[Row, Values] = {}
        """What the database has for each."""
        self._before_step: dict[Row, Values] = {}
        self._maybe_changed: dict[Table, list[Row]] = defaultdict(list)

    def find(self, kind: type[RowT], key: Any) -> RowT | None:
        """None if only the database can tell."""
        row: RowT | None = self._by_key.get((kind, key))
        if row is None:
            values = self._remembered.rows.get((kind, key))
            return self.add(kind(*values), values) if values else None
        if row not in self._before_step:
            self._before_step[row] = astuple(row)
            self._maybe_changed[kind.table].append(row)
        return row

    def hold(self, kind: type[RowT], values: Values) -> RowT:
        """The one object for a row that was just read."""
        return self.find(kind, values[0]) or self.add(kind(*values), values)

    def add(self, row: RowT, values: Values) -> RowT:
        self._by_key[type(row), values[0]] = row
        self._stored[row] = self._before_step[row] = values
        self._maybe_changed[row.table].append(row)
        return row

    def drop(self, row: Row) -> Any:
        """Gives its key."""
        key = self._stored.pop(row)[0]
        del self._by_key[type(row), key]
        self._remembered.rows.pop((type(row), key), None)
        for keys in self._remembered.lists_with(row):
            keys.remove(key)
        return key

    def changes(
        self, tables: Iterable[Table] | None = None
    ) -> Iterator[tuple[Row, Any, dict[str, Any]]]:
        """Each changed row, its key and its changed columns. They then count as stored."""
        for table in self._maybe_changed if tables is None else tables:
            if not (rows := self._maybe_changed.get(table)):
                continue
            for row in rows:
                if (stored := self._stored.get(row)) and (values := astuple(row)) != stored:
                    columns = zip(row.__struct_fields__, values, stored, strict=True)
                    yield row, stored[0], {name: new for name, new, old in columns if new != old}
                    self._stored[row] = values
            rows[:] = dict.fromkeys(filter(self._before_step.__contains__, rows))

    def note_overwritten(self, table: Table | None) -> None:
        """A statement has changed rows of that table, or of any, that may be in memory."""
        if table is None or table in _WITH_ROWS:
            self._is_outdated = True
            self._remembered.forget_rows()

    def remember(self) -> None:
        """Once all changes are written."""
        if len(self._remembered.rows) > _MOST_REMEMBERED:
            self._remembered.forget_rows()
        if not self._is_outdated:
            self._remembered.rows |= {(type(row), v[0]): v for row, v in self._stored.items()}

    def begin_step(self) -> None:
        self._before_step = {}

    def undo_step(self) -> None:
        """In memory. What the step has already written becomes a change, to be written back."""
        for row, values in self._before_step.items():
            for name, value in zip(row.__struct_fields__, values, strict=True):
                setattr(row, name, value)

    def as_stored(self) -> dict[Row, Values]:
        return dict(self._stored)

    def roll_back_to(self, stored: dict[Row, Values]) -> None:
        """The database has gone back to where it was when `as_stored` gave this."""
        self._stored = stored
        self._remembered.keys_by_owner.clear()
        self._by_key = {(type(row), values[0]): row for row, values in stored.items()}
        self._maybe_changed.clear()
        for row in stored:
            self._maybe_changed[row.table].append(row)
