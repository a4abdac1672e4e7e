"""Describing the fleet's workers."""

from sqlalchemy import func, select

from graphmill_models.api.fleet import ContextInfo, WorkerInfo, Workers, WorkerState
from graphmill_models.api.protocol import Context, Registration
from graphmill_models.sql.tables import TASKS, WORKERS
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import Worker
from graphmill_scheduler.db.statements import Query, Statement
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy.demands import may_serve
from graphmill_scheduler.queries.surveys import OF_TENANT, TASKS_WITH_SESSIONS
from graphmill_scheduler.tenants import tenants

_WORKERS = Query(Worker, select(WORKERS).order_by(WORKERS.c.started_at, WORKERS.c.id))
_TASK_COUNTS = Statement(
    select(TASKS.c.worker, func.count())
    .select_from(TASKS_WITH_SESSIONS)
    .where(OF_TENANT)
    .group_by(TASKS.c.worker)
)
_OLDEST_LEASES = Statement(
    select(TASKS.c.worker, func.min(TASKS.c.leased_at)).group_by(TASKS.c.worker)
)


def live(tx: Transaction, tenant: str | None = None) -> list[Worker]:
    """With a tenant, only those that may serve it."""
    rows = tx.select(_WORKERS)
    if tenant is None:
        return rows
    confined = tenants.is_confined(tx, tenant)
    return [row for row in rows if may_serve(row.tenant, tenant, confined)]


def listing(tx: Transaction, tenant: str | None) -> Workers:
    """With a tenant, shows nothing of what the workers do for others."""
    busy = dict(tx.tuples(_TASK_COUNTS, tenant=tenant))
    return Workers([_info(row, tenant, busy.get(row.id, 0)) for row in live(tx, tenant)])


def out_of_touch(
    tx: Transaction, tenant: str | None, grace_seconds: float, lease_seconds: float
) -> tuple[list[str], list[str]]:
    """The workers that have fallen silent, and those that their tasks do not reach.

    A task that heartbeats leave out for `grace_seconds` counts as a miss, and is leased anew. So
    a lease that has outlived that has arrived, and a younger one on a worker with a miss may not.
    """
    oldest, silent, unreached = dict(tx.tuples(_OLDEST_LEASES)), [], []
    for row in live(tx, tenant):
        if tx.now - row.seen_at > max(lease_seconds / 2, grace_seconds):
            silent.append(row.id)
        elif row.misses and oldest.get(row.id, 0) > row.seen_at - 2 * grace_seconds:
            unreached.append(row.id)
    return silent, unreached


def registrations(tx: Transaction) -> list[tuple[WorkerState, Registration]]:
    return [(row.state, unpack(Registration, row.registration)) for row in live(tx)]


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
        tenant=row.tenant,
    )
