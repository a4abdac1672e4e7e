"""Read-only views of the whole fleet, or of one tenant. None grows with the number of jobs."""

from functools import lru_cache
from typing import Any

from msgspec import Struct
from sqlalchemy import (
    ColumnElement,
    asc,
    desc,
    func,
    select,
    union_all,
)

from graphmill_models import options
from graphmill_models.api.monitoring import SessionLoad, TaskInfo, Workload
from graphmill_models.api.protocol import Context
from graphmill_models.options import SessionOptions
from graphmill_models.sql.tables import (
    JOBS,
    REVISIONS,
    SESSIONS,
    TASKS,
    TENANTS,
    WORKERS,
)
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.statements import Statement, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs.queues import READY

BUSIEST = 10
UNTIMED_SECONDS = 0.01
"""What a job counts as until its graph has been timed, so that work shows before any worker."""

OF_TENANT = SESSIONS.c.tenant == func.coalesce(param("tenant"), SESSIONS.c.tenant)
"""With None for the `tenant`, every session."""

TASKS_WITH_SESSIONS = TASKS.join(SESSIONS, SESSIONS.c.id == TASKS.c.session)


def _seconds_a_job() -> ColumnElement[Any]:
    """The jobs at the two ends of a session's queue stand for all that are in it."""
    queue = select(*JOBS.c["revision", "size"]).where(JOBS.c.session == SESSIONS.c.id, READY)
    ends = [
        queue.order_by(order(JOBS.c.priority), order(JOBS.c.id)).limit(8).correlate(SESSIONS)
        for order in (asc, desc)
    ]
    sample = union_all(*(select(end.subquery()) for end in ends)).subquery("sample")
    cost = REVISIONS.c.cost
    seconds = func.coalesce(
        func.nullif(cost * sample.c.size, 0), func.nullif(cost, 0), UNTIMED_SECONDS
    )
    jobs = sample.outerjoin(REVISIONS, REVISIONS.c.id == sample.c.revision)
    return select(func.avg(seconds)).select_from(jobs).scalar_subquery()


_BUSY_SESSIONS = Statement(
    select(*SESSIONS.c["tenant", "name", "options", "paused", "queued", "running"])
    .add_columns(_seconds_a_job())
    .where(SESSIONS.c.queued + SESSIONS.c.running > 0, OF_TENANT)
)
_TASKS = Statement(
    select(TASKS.c.worker, SESSIONS.c.tenant, SESSIONS.c.name, REVISIONS.c.name)
    .add_columns(TASKS.c.kind, TASKS.c.jobs, TASKS.c.leased_at)
    .select_from(TASKS_WITH_SESSIONS.outerjoin(REVISIONS, REVISIONS.c.id == TASKS.c.revision))
    .where(OF_TENANT)
    .order_by(TASKS.c.id)
)
_QUEUED_BY_TENANT = Statement(select(*TENANTS.c["name", "waiting"]).where(TENANTS.c.waiting > 0))
_RUNNING_BY_TENANT = Statement(
    select(SESSIONS.c.tenant, func.sum(SESSIONS.c.running))
    .where(SESSIONS.c.id.in_(select(TASKS.c.session)))
    .group_by(SESSIONS.c.tenant)
)
_WORKERS = Statement(select(*WORKERS.c["device", "state", "memory", "contexts"]))
_SESSION_TOTALS = Statement(
    select(
        func.count(SESSIONS.c.broken), func.count(SESSIONS.c.drift), func.sum(SESSIONS.c.unsaved)
    ).where(SESSIONS.c.state != "deleted")
)
_TENANT_TOTALS = Statement(
    select(func.sum(TENANTS.c.stored_bytes), func.sum(TENANTS.c.device_seconds))
)


class WorkerMemory(Struct):
    device: str
    """`cpu` or `cuda`."""
    state: str
    budget_bytes: int
    used_bytes: int


class Survey(Struct):
    sessions: list[SessionLoad]
    workers: list[WorkerMemory]
    broken_sessions: int
    drifted_sessions: int
    unsaved_writes: int
    stored_bytes: int
    device_seconds: float


def depths(tx: Transaction) -> dict[str, tuple[int, int]]:
    """The queued and the running jobs of each tenant that has any."""
    queued, running = dict(tx.tuples(_QUEUED_BY_TENANT)), dict(tx.tuples(_RUNNING_BY_TENANT))
    return {name: (queued.get(name, 0), int(running.get(name, 0))) for name in queued | running}


def workload(tx: Transaction, tenant: str | None) -> Workload:
    loads = _loads(tx, tenant)
    loads.sort(key=lambda load: (load.paused, -load.waiting_seconds, load.tenant, load.session))
    return Workload(
        time=tx.now,
        queued=sum(load.queued for load in loads),
        running=sum(load.running for load in loads),
        waiting_seconds=sum(load.waiting_seconds for load in loads if not load.paused),
        sessions=loads[:BUSIEST],
        tasks=_tasks(tx, tenant),
    )


def fleet(tx: Transaction) -> Survey:
    workers = [
        WorkerMemory(device.partition(":")[0], state, budget, _bytes(contexts))
        for device, state, budget, contexts in tx.tuples(_WORKERS)
    ]
    [(broken, drifted, unsaved)] = tx.tuples(_SESSION_TOTALS)
    [(stored, seconds)] = tx.tuples(_TENANT_TOTALS)
    totals = (int(unsaved or 0), int(stored or 0), seconds or 0.0)
    return Survey(_loads(tx, None), workers, broken, drifted, *totals)


def _loads(tx: Transaction, tenant: str | None) -> list[SessionLoad]:
    rows = tx.tuples(_BUSY_SESSIONS, tenant=tenant)
    return [
        SessionLoad(
            owner,
            name,
            _device(chosen),
            bool(paused),
            queued,
            running,
            waiting_seconds=queued * (each or UNTIMED_SECONDS),
        )
        for owner, name, chosen, paused, queued, running, each in rows
    ]


def _tasks(tx: Transaction, tenant: str | None) -> list[TaskInfo]:
    rows = tx.tuples(_TASKS, tenant=tenant)
    return [
        TaskInfo(worker, owner, session, graph, kind, len(unpack(list[int], jobs)), leased_at)
        for worker, owner, session, graph, kind, jobs, leased_at in rows
    ]


@lru_cache(maxsize=256)
def _device(chosen: bytes) -> str:
    return str(unpack(SessionOptions, chosen).device or options.DEFAULTS.device)


def _bytes(contexts: bytes) -> int:
    return sum(context.bytes for context in unpack(list[Context], contexts))
