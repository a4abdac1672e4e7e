"""Keeps the roster of workers from commit to commit, and reads again only those that changed."""

from functools import lru_cache

from sqlalchemy import select

from graphmill_models.api.protocol import Context
from graphmill_models.sql.tables import WORKERS
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import Session, Task, Worker
from graphmill_scheduler.db.statements import Query
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy.demands import Hardware
from graphmill_scheduler.policy.rosters import Lease, Member, Roster
from graphmill_scheduler.policy.slices import Slice

MISS_SECONDS = 5.0
"""A worker that lost a message counts as this much busier, so that its jobs go elsewhere."""

_ALL = Query(Worker, select(WORKERS))


def changed(tx: Transaction, worker: str) -> None:
    """Whoever changes a worker's state, leases, contexts, slices or misses says so here."""
    _outdated(tx).add(worker)


def current(tx: Transaction) -> Roster:
    roster = tx.lasting(Roster, Roster)
    if outdated := _outdated(tx):
        _update(tx, roster, list(outdated))
        outdated.clear()
    return roster


def idle_kinds(tx: Transaction) -> set[Hardware]:
    """As of the last placement. A step that may be undone must not bring the roster up to date."""
    return tx.lasting(Roster, Roster).idle_kinds()


def hardware_of(row: Worker) -> Hardware:
    return Hardware(row.device.partition(":")[0], row.arch, row.memory, row.tenant)


def _update(tx: Transaction, roster: Roster, workers: list[str]) -> None:
    for worker, tasks in zip(workers, tx.owned_by_each(Task, "worker", workers), strict=True):
        row = tx.get(Worker, worker)
        roster.put(worker, _member(tx, row, tasks) if row and row.state == "active" else None)


def slices_of(stored: bytes | None) -> list[Slice]:
    return unpack(list[Slice], stored) if stored else []


def _outdated(tx: Transaction) -> set[str]:
    return tx.lasting("outdated workers", lambda: {row.id for row in tx.select(_ALL)})


def _member(tx: Transaction, row: Worker, tasks: list[Task]) -> Member:
    leases = [_lease(tx, task) for task in tasks if task.kind != "checkpoint" or task.alone]
    hardware, held = hardware_of(row), _sessions_in(row.contexts)
    return Member(row.id, hardware, leases, held, slices_of(row.slices), row.misses * MISS_SECONDS)


def _lease(tx: Transaction, task: Task) -> Lease:
    tenant = tx.need(Session, task.session).tenant
    return Lease(task.session, bool(task.alone), task.leased_at + task.estimate, tenant)


@lru_cache(maxsize=4096)
def _sessions_in(contexts: bytes) -> frozenset[int]:
    return frozenset(abs(context.key.session) for context in unpack(list[Context], contexts))
