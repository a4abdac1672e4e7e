"""A stretch: jobs with consecutive ids that are alike in everything else, and share one row.

A request of a thousand like jobs is stored as one. A task takes the front of it, and ends that part
whole. So a row is written for each task, and not for each job. Two rules hide this from the rest:

- Read jobs through `named`, `first` or `newest`, which give each job a record of its own.
- Before changing only some jobs, give them rows of their own, with `change` or `cut`.

A job with a note, a stream or a link has a row to itself, so code for those needs neither rule.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace
from sqlalchemy import insert, select, update

from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.statements import Query, Statement, given, holding, param, params, spans
from graphmill_scheduler.db.transactions import Transaction

JobT = TypeVar("JobT", bound=Struct)
"""Any record of a job that begins with its `id`, and has its row's `count`."""

NAMED = holding(JOBS.c.id, "ids")
"""The condition of a query for `named`."""

_RISING = ("id", "place", "cursor")
_FEW_ROWS = 8

_EXTENTS = Statement(select(*JOBS.c["id", "count"]).where(NAMED))
_SHORTEN = Statement(update(JOBS).where(given(JOBS.c.id)).values(params("count")))
_part = {str(c.name): c + param("skipped") if c.name in _RISING else c for c in JOBS.c}
_part["count"] = param("count")
_COPY_PART = Statement(
    insert(JOBS).from_select(list(_part), select(*_part.values()).where(given(JOBS.c.id)))
)


class Member(Protocol):
    id: int
    count: int


class Extent(Struct, gc=False):
    """The least record, for a query that only finds jobs."""

    id: int
    count: int


def named(tx: Transaction, query: Query[JobT], numbers: Iterable[int], **values: Any) -> list[JobT]:
    """Those of these jobs that the query finds, oldest first."""
    if not (wanted := sorted(set(numbers))):
        return []
    rows: list[Any] = tx.select(query, ids=wanted, **values)
    rows.sort(key=lambda row: row.id)
    return [job for row in rows for job in members(row, within(wanted, row.id, row.count))]


def first(
    tx: Transaction, query: Query[JobT], limit: int, start: int = 0, **values: Any
) -> list[JobT]:
    """So many jobs in the query's order, leaving out any whose id is below `start`."""

    def numbers(row: Any) -> range:
        return range(max(row.id, start), row.id + row.count)

    return page(tx, query, limit, numbers, start=start, **values)


def newest(
    tx: Transaction, query: Query[JobT], limit: int, before: int, ids: list[int], **values: Any
) -> list[JobT]:
    """For a query in falling order. If there are `ids`, which are sorted, it gives no others."""

    def numbers(row: Any) -> Sequence[int]:
        count = min(row.count, before - row.id)
        return (within(ids, row.id, count) if ids else range(row.id, row.id + count))[::-1]

    return page(tx, query, limit, numbers, before=before, ids=ids, **values)


def page(
    tx: Transaction,
    query: Query[JobT],
    limit: int,
    numbers: Callable[[JobT], Sequence[int]],
    **values: Any,
) -> list[JobT]:
    """So many of the jobs that `numbers` picks from each row. Only the first may give none.

    A few long stretches may be enough, so that is tried before a row is read for every job.
    """
    found: list[JobT] = []
    for most in sorted({min(limit + 1, _FEW_ROWS), limit + 1}) if limit else ():
        found, rows = [], tx.select(query, limit=most, **values)
        for row in rows:
            found += members(row, numbers(row)[: limit - len(found)])
        if len(found) == limit or len(rows) < most:
            break
    return found


def members(row: Any, numbers: Sequence[int]) -> list[Any]:
    """A record for each of these jobs of the row's."""
    if row.count == 1:
        return [row] if numbers else []
    if rising := [name for name in _RISING[1:] if getattr(row, name, None) is not None]:
        starts = {name: getattr(row, name) - row.id for name in ("id", *rising)}
        return [replace(row, **{name: at + n for name, at in starts.items()}) for n in numbers]
    kind, (_, *alike) = type(row), astuple(row)
    return [kind(number, *alike) for number in numbers]


def within(numbers: list[int], start: int, count: int) -> list[int]:
    """Of sorted numbers."""
    return numbers[bisect_left(numbers, start) : bisect_left(numbers, start + count)]


def change(tx: Transaction, statement: Statement, numbers: Iterable[int], **values: Any) -> None:
    """Runs an UPDATE or a DELETE of the rows `among` its `ids`, on these jobs and no others."""
    if rows := cut(tx, spans(sorted(set(numbers)))):
        tx.run(statement, ids=rows, **values)


def own_rows(tx: Transaction, jobs: Sequence[Member]) -> list[int]:
    """Like `cut`, for jobs at hand. One that was alone in its row costs no statement."""
    shared = sorted([job.id for job in jobs if job.count > 1])
    return [job.id for job in jobs if job.count == 1] + cut(tx, spans(shared))


def cut(tx: Transaction, parts: Sequence[range]) -> list[int]:
    """Splits rows at both ends of each of these sorted ranges, and gives the rows within them."""
    if not parts:
        return []
    edges = sorted({edge for part in parts for edge in (part.start, part.stop)})
    starts, inside, shortened, copies = [part.start for part in parts], [], [], []
    for row, count in tx.tuples(_EXTENTS, ids=[number for part in parts for number in part]):
        pieces = list(pairwise([row, *within(edges, row + 1, count - 1), row + count]))
        inside += [at for at, _ in pieces if at in parts[bisect_right(starts, at) - 1]]
        if len(pieces) > 1:
            shortened.append({"id": row, "count": pieces[0][1] - row})
            copies += [{"id": row, "skipped": a - row, "count": b - a} for a, b in pieces[1:]]
    tx.run_many(_SHORTEN, shortened)
    tx.run_many(_COPY_PART, copies)
    return inside


def set_apart(tx: Transaction, jobs: Iterable[Member]) -> None:
    """Gives each a row to itself."""
    shared = sorted({job.id for job in jobs if job.count > 1})
    cut(tx, [range(number, number + 1) for number in shared])
