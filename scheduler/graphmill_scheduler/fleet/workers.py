"""The life of a worker's incarnation: registration, heartbeats, drain and departure."""

from sqlalchemy import func, or_, select

from graphmill_models.api import protocol
from graphmill_models.api.fleet import Evict
from graphmill_models.api.protocol import (
    Context,
    Farewell,
    Heartbeat,
    Orders,
    Registration,
)
from graphmill_models.errors import Conflict, NotFound, Overloaded
from graphmill_models.sql.tables import JOBS, SESSIONS, TASKS, TENANTS, WORKERS
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session, Task, Worker
from graphmill_scheduler.db.statements import Query, Statement, among, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import deaths, leases, pools, residents

MAX_DEDICATED = 1000
"""For each tenant, since every worker costs the scheduler something."""

_LONGEST_GAP_GRACES = 5
"""A worker would have expired long before two of its heartbeats were really this far apart."""

_ALL = Query(Worker, select(WORKERS))
_DEDICATED = Statement(select(func.count()).where(given(WORKERS.c.tenant)))
_LAST_HEARTBEATS = Statement(select(*WORKERS.c["id", "seen_at"]))
_TASKS = Query(Task, select(TASKS).where(given(TASKS.c.worker)))
_AT_HOME = Query(Session, select(SESSIONS).where(given(SESSIONS.c.home)))
_MOST_USED = Statement(select(func.coalesce(func.max(TENANTS.c.used), 0)))
_UNWANTED_JOBS = Statement(
    select(JOBS.c.id).where(
        among(JOBS.c.id, "ids"), or_(JOBS.c.status == "cancelled", JOBS.c.cancelling)
    )
)


def find(tx: Transaction, worker: str) -> Worker:
    if (row := tx.get(Worker, worker)) is None:
        raise unknown(worker)
    return row


def unknown(worker: str) -> NotFound:
    return NotFound(f"no live worker has the id {worker!r}")


def speaks_for(tx: Transaction, worker: str, dedicated_to: str | None) -> bool:
    """A token speaks only for workers of its own kind: shared, or dedicated to the same tenant.

    A shared worker that has left may still repeat a report, and is then told how it went.
    """
    row = tx.get(Worker, worker)
    return (row.tenant if row else None) == dedicated_to


def register(
    tx: Transaction,
    worker: str,
    hello: Registration,
    dedicated_to: str | None = None,
    operator: bool = False,
) -> None:
    if hello.protocol != protocol.VERSION:
        older = "this worker" if hello.protocol < protocol.VERSION else "the scheduler"
        raise Conflict(
            f"this worker (Graphmill {hello.release}) speaks protocol {hello.protocol}, and the "
            f"scheduler speaks {protocol.VERSION}. Upgrade Graphmill on {older}"
        )
    if known := tx.get(Worker, worker):
        if known.tenant != dedicated_to:
            raise Conflict(f"another worker has the id {worker!r}")
        return
    if dedicated_to:
        _admit_dedicated(tx, dedicated_to, hello)
    # From zero, it would let a tenant that has used little keep all the others waiting.
    virtual_time = tx.value(_MOST_USED)
    row = Worker(
        worker,
        hello.device,
        hello.arch,
        hello.memory_bytes,
        registration=pack(hello),
        contexts=pack([]),
        counters=pack({}),
        started_at=tx.now,
        seen_at=tx.now,
        virtual_time=virtual_time,
        tenant=dedicated_to,
        operator=operator,
    )
    tx.insert(row)
    pools.changed(tx, row)


def heartbeat(tx: Transaction, worker: str, beat: Heartbeat, grace_seconds: float) -> Orders:
    row = find(tx, worker)
    tx.past_refusing()
    # It may have been long on its way: all that is sure is that it was made after the one before.
    missed_before = min(tx.now - grace_seconds, row.seen_at - grace_seconds / 2)
    jump = max(0.0, tx.now - row.seen_at - _LONGEST_GAP_GRACES * grace_seconds)
    row.seen_at, row.counters = tx.now, pack(beat.counters)
    residents.note(tx, row, residents.believable(tx, row, beat.contexts))
    if beat.leaving:
        drain(tx, worker)

    held = []
    for task in tx.select(_TASKS, worker=worker):
        if task.id not in beat.tasks and task.leased_at < missed_before:
            leases.requeue(tx, leases.close(tx, task, 0.0))
            row.misses = 1
        else:
            # A tenant may be charged for its lease's age, which a change of clock must not alter.
            task.leased_at = min(task.leased_at + jump, tx.now)
            held.append(task)
    if row.state == "draining" and not held and not _at_home(tx, worker):
        row.state = "drained"

    leased = [number for task in held for number in task.numbers]
    cancel = tx.column(_UNWANTED_JOBS, ids=leased) if leased else []
    release = residents.spent(tx, row, [context.key for context in beat.contexts])
    evict, row.evicting = unpack(list[int], row.evicting) if row.evicting else [], None
    drop = sorted(set(beat.tasks).difference(task.id for task in held))
    return Orders(row.state, cancel, release, evict, drop)


def farewell(tx: Transaction, worker: str, message: Farewell) -> None:
    if row := tx.get(Worker, worker):
        if message.crashed:
            deaths.crashed(tx, tx.select(_TASKS, worker=worker), message.reason, message.task)
        elif (overstay := message.overstay) and row.tenant is None:
            deaths.overstayed(tx, overstay)
        _remove(tx, row)


def last_heartbeats(tx: Transaction) -> dict[str, float]:
    return dict(tx.tuples(_LAST_HEARTBEATS))


def expire(tx: Transaction, silent: list[str]) -> None:
    for worker in silent:
        if row := tx.get(Worker, worker):
            deaths.vanished(tx, tx.select(_TASKS, worker=worker))
            _remove(tx, row)


def expel_incompatible(tx: Transaction) -> None:
    """Removes the workers that joined under another protocol, before this scheduler's upgrade.

    Each then registers again, and is told what to upgrade.
    """
    for row in tx.select(_ALL):
        if unpack(Registration, row.registration).protocol != protocol.VERSION:
            _remove(tx, row)


def drain(tx: Transaction, worker: str) -> None:
    if (row := find(tx, worker)).state == "active":
        row.state = "draining"
        pools.changed(tx, row)
        tx.changed_sessions.update(session.id for session in _at_home(tx, worker))
        tx.effects.nudged.add(worker)


def resume(tx: Transaction, worker: str) -> None:
    row = find(tx, worker)
    row.state = "active"
    pools.changed(tx, row)


def evict(tx: Transaction, worker: str, request: Evict) -> None:
    row = find(tx, worker)
    contexts = unpack(list[Context], row.contexts)
    chosen = {c.key.session for c in contexts if request.session in (None, c.session)}
    if request.session and not chosen:
        raise NotFound(f"the worker {worker} holds no session named {request.session!r}")
    row.evicting = pack(sorted(chosen.union(unpack(list[int], row.evicting or pack([])))))
    tx.effects.nudged.add(worker)


def _admit_dedicated(tx: Transaction, tenant: str, hello: Registration) -> None:
    if not hello.polls:
        raise Conflict(
            f"this worker (Graphmill {hello.release}) needs the broker, which a dedicated token "
            "does not reach. Upgrade Graphmill on this worker"
        )
    if tx.value(_DEDICATED, tenant=tenant) >= MAX_DEDICATED:
        raise Overloaded(f"the tenant {tenant!r} may have {MAX_DEDICATED:,} dedicated workers")


def _at_home(tx: Transaction, worker: str) -> list[Session]:
    return tx.select(_AT_HOME, home=worker)


def _remove(tx: Transaction, row: Worker) -> None:
    for task in tx.select(_TASKS, worker=row.id):
        leases.requeue(tx, leases.close(tx, task, 0.0))
    for session in _at_home(tx, row.id):
        session.home = None
        tx.changed_sessions.add(session.id)
    residents.note(tx, row, [])
    tx.delete(row)
    pools.changed(tx, row)
    tx.effects.departed.add(row.id)
