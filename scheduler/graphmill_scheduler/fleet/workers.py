"""The life of a worker's incarnation: registration, heartbeats, drain and departure."""

from graphmill_models.api import protocol
from graphmill_models.api.fleet import ContextInfo, Evict, WorkerInfo, Workers
from graphmill_models.api.protocol import (
    Context,
    ContextKey,
    Farewell,
    Heartbeat,
    Orders,
    Registration,
)
from graphmill_models.errors import Conflict, NotFound
from graphmill_scheduler.db.rows import Revision, Session, Task, Worker
from graphmill_scheduler.db.transactions import Transaction, pack, unpack
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import chains
from graphmill_scheduler.sessions import sessions


def find(tx: Transaction, worker: str) -> Worker:
    if (row := tx.get(Worker, worker)) is None:
        raise NotFound(f"no live worker has the id {worker!r}")
    return row


def register(tx: Transaction, worker: str, hello: Registration) -> None:
    if hello.protocol != protocol.VERSION:
        raise Conflict(
            f"this worker (Graphmill {hello.release}) speaks protocol {hello.protocol}, and the "
            f"scheduler speaks {protocol.VERSION}. Install the scheduler's release on the worker"
        )
    if tx.get(Worker, worker) is not None:
        return
    tx.flush()
    # From zero, it would let a tenant that has used little keep all the others waiting.
    virtual_time = tx.value("SELECT coalesce(max(used), 0) FROM tenants")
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
    )
    tx.insert(row)


def heartbeat(tx: Transaction, worker: str, beat: Heartbeat, grace_seconds: float) -> Orders:
    row = find(tx, worker)
    # It may have been long on its way: all that is sure is that it was made after the one before.
    missed_before = min(tx.now - grace_seconds, row.seen_at - grace_seconds / 2)
    row.seen_at, row.counters = tx.now, pack(beat.counters)
    _note_contexts(tx, row, beat.contexts)
    if beat.leaving:
        drain(tx, worker)

    held = []
    for task in tx.select(Task, "worker = ?", worker):
        if task.id not in beat.tasks and task.leased_at < missed_before:
            leases.revoke(tx, task, suspect=False)
            row.misses = 1
        else:
            held.append(task)
    if row.state == "draining" and not held and not _at_home(tx, worker):
        row.state = "drained"

    sql = "SELECT id FROM jobs WHERE id IN (?*) AND (status = 'cancelled' OR cancelling)"
    cancel = tx.column(sql, [number for task in held for number in task.numbers]) if held else []
    release = [context.key for context in beat.contexts if _is_spent(tx, context.key)]
    evict, row.evicting = unpack(list[int], row.evicting) if row.evicting else [], None
    return Orders(row.state, cancel, release, evict)


def farewell(tx: Transaction, worker: str, message: Farewell) -> None:
    if row := tx.get(Worker, worker):
        death = message.reason if message.crashed else None
        _remove(tx, row, suspect=message.crashed, death=death)


def expire(tx: Transaction, lease_seconds: float) -> list[str]:
    silent = tx.select(Worker, "seen_at < ?", tx.now - lease_seconds)
    for row in silent:
        _remove(tx, row, suspect=True, death=None)
    return [row.id for row in silent]


def drain(tx: Transaction, worker: str) -> None:
    if (row := find(tx, worker)).state == "active":
        row.state = "draining"
        tx.stirred.update(session.id for session in _at_home(tx, worker))
        tx.effects.nudged.add(worker)


def resume(tx: Transaction, worker: str) -> None:
    find(tx, worker).state = "active"


def evict(tx: Transaction, worker: str, request: Evict) -> None:
    row = find(tx, worker)
    contexts = unpack(list[Context], row.contexts)
    chosen = {c.key.session for c in contexts if request.session in (None, c.session)}
    if request.session and not chosen:
        raise NotFound(f"the worker {worker} holds no session named {request.session!r}")
    row.evicting = pack(sorted(chosen.union(unpack(list[int], row.evicting or pack([])))))
    tx.effects.nudged.add(worker)


def listing(tx: Transaction, tenant: str | None) -> Workers:
    """With a tenant, shows nothing of what the workers do for others."""
    busy = dict(
        tx.tuples(
            "SELECT worker, count(*) FROM tasks JOIN sessions ON sessions.id = tasks.session "
            "WHERE tenant = coalesce(?, tenant) GROUP BY worker",
            tenant,
        )
    )
    rows = tx.select(Worker, "true ORDER BY started_at, id")
    return Workers([_info(row, tenant, busy.get(row.id, 0)) for row in rows])


def operators(tx: Transaction) -> set[str]:
    """The custom operators that some live worker allows."""
    hellos = tx.column("SELECT registration FROM workers")
    return {name for hello in hellos for name in unpack(Registration, hello).operators}


def _at_home(tx: Transaction, worker: str) -> list[Session]:
    return tx.select(Session, "home = ?", worker)


def _remove(tx: Transaction, row: Worker, *, suspect: bool, death: str | None) -> None:
    for task in tx.select(Task, "worker = ?", row.id):
        leases.revoke(tx, task, suspect=suspect, death=death)
    for session in _at_home(tx, row.id):
        session.home = None
        tx.stirred.add(session.id)
    tx.run("DELETE FROM residents WHERE worker = ?", row.id)
    tx.delete(row)
    tx.effects.departed.add(row.id)


def _note_contexts(tx: Transaction, row: Worker, contexts: list[Context]) -> None:
    if (packed := pack(contexts)) != row.contexts:
        row.contexts = packed
        tx.run("DELETE FROM residents WHERE worker = ?", row.id)
        pairs = {(context.key.session, row.id) for context in contexts}
        tx.put_many("residents", ("session", "worker"), pairs)


def _is_spent(tx: Transaction, key: ContextKey) -> bool:
    """Whether nothing will use this context again."""
    session = tx.get(Session, key.session)
    if session is None or session.state == "deleted":
        return True
    if session.state == "closed" and not (session.queued or session.running or session.home):
        return True
    if key.revision is not None:
        revision = tx.get(Revision, key.revision)
        return revision is None or (revision.retired and not revision.pending)
    if key.stream is not None:
        place = (tx, session.id, key.stream)
        return not sessions.has_stream(*place) and not chains.stream_is_busy(*place)
    return False


def _info(row: Worker, tenant: str | None, tasks: int) -> WorkerInfo:
    hello = unpack(Registration, row.registration)
    return WorkerInfo(
        id=row.id,
        host=hello.host,
        pid=hello.pid,
        device=row.device,
        arch=row.arch,
        torch=hello.torch,
        state=row.state,
        memory_bytes=row.memory,
        contexts=[
            ContextInfo(context.tenant, context.session, context.graph, context.bytes)
            for context in unpack(list[Context], row.contexts)
            if tenant in (None, context.tenant)
        ],
        tasks=tasks,
        counters={} if tenant else unpack(dict[str, int], row.counters),
        started_at=row.started_at,
        seen_at=row.seen_at,
    )
