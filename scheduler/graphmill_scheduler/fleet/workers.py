"""The life of a worker's incarnation: registration, drain and departure."""

from sqlalchemy import func, select

from graphmill_models.api import protocol
from graphmill_models.api.accounts import Action
from graphmill_models.api.fleet import Evict
from graphmill_models.api.protocol import Context, Farewell, Registration
from graphmill_models.errors import Conflict, NotFound, Overloaded
from graphmill_models.sql.tables import SESSIONS, TENANTS, WORKERS
from graphmill_scheduler.db.packing import pack, storable, unpack
from graphmill_scheduler.db.rows import Session, Task, Worker
from graphmill_scheduler.db.statements import Query, Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import deaths, leases, pools, residents
from graphmill_scheduler.tenants import audit

MAX_DEDICATED = 1000
"""For each tenant, since every worker costs the scheduler something."""

_ALL = Query(Worker, select(WORKERS))
_DEDICATED = Statement(select(func.count()).where(given(WORKERS.c.tenant)))
_LAST_HEARTBEATS = Statement(select(*WORKERS.c["id", "seen_at"]))
_AT_HOME = Query(Session, select(SESSIONS).where(given(SESSIONS.c.home)))
_MOST_USED = Statement(select(func.coalesce(func.max(TENANTS.c.used), 0)))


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


def farewell(tx: Transaction, worker: str, message: Farewell) -> None:
    if row := tx.get(Worker, worker):
        if message.crashed:
            deaths.crashed(tx, tx.owned(Task, "worker", worker), message.reason, message.task)
        elif (overstay := message.overstay) and row.tenant is None:
            deaths.overstayed(tx, overstay)
        _remove(tx, row)


def last_heartbeats(tx: Transaction) -> dict[str, float]:
    return dict(tx.tuples(_LAST_HEARTBEATS))


def expire(tx: Transaction, silent: list[str]) -> None:
    for worker in silent:
        if row := tx.get(Worker, worker):
            deaths.vanished(tx, tx.owned(Task, "worker", worker))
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
        _audit(tx, row, "worker.drain")
        pools.changed(tx, row)
        tx.changed_sessions.update(session.id for session in _at_home(tx, worker))
        tx.effects.nudged.add(worker)


def finish_draining(tx: Transaction, row: Worker) -> None:
    """For one that holds no task."""
    if row.state == "draining" and not _at_home(tx, row.id):
        row.state = "drained"


def resume(tx: Transaction, worker: str) -> None:
    if (row := find(tx, worker)).state != "active":
        _audit(tx, row, "worker.resume")
    row.state = "active"
    pools.changed(tx, row)


def evict(tx: Transaction, worker: str, request: Evict) -> None:
    row = find(tx, worker)
    contexts = unpack(list[Context], row.contexts)
    chosen = {c.key.session for c in contexts if request.session in (None, c.session)}
    if request.session and not chosen:
        raise NotFound(f"the worker {worker} holds no session named {request.session!r}")
    row.evicting = pack(sorted(chosen.union(unpack(list[int], row.evicting or pack([])))))
    _audit(tx, row, "worker.evict", request.session)
    tx.effects.nudged.add(worker)


def _audit(tx: Transaction, row: Worker, action: Action, session: str | None = None) -> None:
    """A worker's id ends with its process, so the entry also says where it ran."""
    place = f"{row.device} of {storable(unpack(Registration, row.registration).host)}"[:200]
    audit.record(tx, row.tenant or audit.FLEET, action, session, row.id, place)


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
    for task in tx.owned(Task, "worker", row.id):
        leases.requeue(tx, leases.close(tx, task, 0.0))
    for session in _at_home(tx, row.id):
        session.home = None
        tx.changed_sessions.add(session.id)
    residents.note(tx, row, [])
    tx.delete(row)
    pools.changed(tx, row)
    tx.effects.departed.add(row.id)
