"""What a heartbeat changes, and the orders that answer it.

Most change nothing but the time at which their worker was last heard. `answer_quiet` deals with any
number of those in one read, outside the write lock, and `mark` stores their times later.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from sqlalchemy import or_, select

from graphmill_models.api.protocol import ContextKey, Heartbeat, Orders
from graphmill_models.sql.tables import JOBS, WORKERS
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Task, Worker
from graphmill_scheduler.db.statements import Query, among
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases, residents, rosters, workers
from graphmill_scheduler.jobs import stretches
from graphmill_scheduler.jobs.stretches import NAMED, Extent

_LONGEST_GAP_GRACES = 5
"""A worker would have expired long before two of its heartbeats were really this far apart."""

_WORKERS = Query(Worker, select(WORKERS).where(among(WORKERS.c.id, "workers")))
_UNWANTED_JOBS = Query(
    Extent, select(JOBS).where(NAMED, or_(JOBS.c.status == "cancelled", JOBS.c.cancelling))
)


class Heard(Struct):
    worker: str
    dedicated_to: str | None
    """That of the caller's token."""
    beat: Heartbeat


class Mark(Struct):
    at: float
    counters: dict[str, int]


def accept(tx: Transaction, worker: str, beat: Heartbeat, grace_seconds: float) -> Orders:
    """A task that is not listed, so long after its lease, was lost on the way."""
    row = workers.find(tx, worker)
    tx.past_refusing()
    tasks, jump = tx.owned(Task, "worker", worker), _jump(tx, row, grace_seconds)
    lost = _lost(tx, row, tasks, beat, grace_seconds)
    row.seen_at, row.counters = tx.now, pack(beat.counters)
    residents.note(tx, row, residents.believable(tx, row, beat.contexts))
    if beat.leaving:
        workers.drain(tx, worker)
    for task in lost:
        leases.requeue(tx, leases.close(tx, task, 0.0))
        row.misses = 1
    if not (held := [task for task in tasks if task not in lost]):
        workers.finish_draining(tx, row)
    for task in held:
        # A tenant may be charged for its lease's age, which a change of clock must not alter.
        task.leased_at = min(task.leased_at + jump, tx.now)
    rosters.changed(tx, worker)
    [orders] = _orders(tx, [(row, held, beat)])
    orders.evict, row.evicting = unpack(list[int], row.evicting) if row.evicting else [], None
    return orders


def answer_quiet(
    tx: Transaction, heard: Sequence[Heard], grace_seconds: float
) -> list[tuple[Orders, Mark] | None]:
    """Changes nothing. None for each heartbeat that `accept` must take."""
    names = [one.worker for one in heard]
    rows = {row.id: row for row in tx.select(_WORKERS, workers=names)}
    held = dict(zip(names, tx.owned_by_each(Task, "worker", names), strict=True))
    quiet = {
        at: (row, held[row.id], one.beat)
        for at, one in enumerate(heard)
        if (row := rows.get(one.worker)) and row.tenant == one.dedicated_to
        if not _changes_anything(tx, row, held[row.id], one.beat, grace_seconds)
    }
    orders = dict(zip(quiet, _orders(tx, list(quiet.values())), strict=True))
    return [
        (orders[at], Mark(tx.now, one.beat.counters)) if at in orders else None
        for at, one in enumerate(heard)
    ]


def mark(tx: Transaction, marks: Mapping[str, Mark]) -> None:
    for worker, latest in marks.items():
        if row := tx.get(Worker, worker):
            row.seen_at, row.counters = latest.at, pack(latest.counters)


def _changes_anything(
    tx: Transaction, row: Worker, tasks: list[Task], beat: Heartbeat, grace_seconds: float
) -> bool:
    return bool(
        row.state != "active"
        or beat.leaving
        or row.evicting
        or row.contexts != pack(beat.contexts)
        or _lost(tx, row, tasks, beat, grace_seconds)
        or _jump(tx, row, grace_seconds)
        or any(task.leased_at > tx.now for task in tasks)
    )


def _lost(
    tx: Transaction, row: Worker, tasks: list[Task], beat: Heartbeat, grace_seconds: float
) -> list[Task]:
    # It may have been long on its way: all that is sure is that it was made after the one before.
    missed_before = min(tx.now - grace_seconds, row.seen_at - grace_seconds / 2)
    return [task for task in tasks if task.id not in beat.tasks and task.leased_at < missed_before]


def _jump(tx: Transaction, row: Worker, grace_seconds: float) -> float:
    """How far the clock must have been set forward since the worker's last heartbeat."""
    return max(0.0, tx.now - row.seen_at - _LONGEST_GAP_GRACES * grace_seconds)


def _orders(tx: Transaction, beats: list[tuple[Worker, list[Task], Heartbeat]]) -> list[Orders]:
    leased = [[number for task in tasks for number in task.numbers] for _, tasks, _ in beats]
    found = stretches.named(tx, _UNWANTED_JOBS, (n for numbers in leased for n in numbers))
    unwanted, keys = {job.id for job in found}, defaultdict[str | None, set[ContextKey]](set)
    for row, _, beat in beats:
        keys[row.tenant].update(context.key for context in beat.contexts)
    spent = {tenant: residents.spent(tx, tenant, held) for tenant, held in keys.items()}
    return [
        Orders(
            row.state,
            cancel=sorted(unwanted.intersection(numbers)),
            release=[context.key for context in beat.contexts if context.key in spent[row.tenant]],
            drop=sorted(set(beat.tasks).difference(task.id for task in tasks)),
        )
        for (row, tasks, beat), numbers in zip(beats, leased, strict=True)
    ]
