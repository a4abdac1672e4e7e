"""Read-only views of the whole fleet, or of one tenant. None grows with the number of jobs."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from msgspec import Struct
from sqlalchemy import (
    ColumnElement,
    Double,
    asc,
    case,
    cast,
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
from graphmill_scheduler.db.rows import Tenant
from graphmill_scheduler.db.statements import Query, Statement, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs.queues import READY
from graphmill_scheduler.queries import fits
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import first_builds

BUSIEST = 10
UNTIMED_SECONDS = 0.01
"""What a job counts as until its graph has been timed, so that work shows before any worker."""

OF_TENANT = SESSIONS.c.tenant == func.coalesce(param("tenant"), SESSIONS.c.tenant)
"""With None for the `tenant`, every session."""

TASKS_WITH_SESSIONS = TASKS.join(SESSIONS, SESSIONS.c.id == TASKS.c.session)


def _seconds_a_job() -> ColumnElement[Any]:
    """The jobs at the two ends of a session's queue stand for all that are in it."""
    queue = select(*JOBS.c["revision", "size", "count"]).where(
        JOBS.c.session == SESSIONS.c.id, READY
    )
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
    mean = func.sum(seconds * sample.c["count"]) / func.sum(cast(sample.c["count"], Double))
    return select(mean).select_from(jobs).scalar_subquery()


class _Busy(Struct):
    id: int
    tenant: str
    name: str
    options: bytes
    paused: bool
    queued: int
    running: int
    queued_builds: int
    memory: int | None
    """What the job whose turn it is needs."""
    seconds_a_job: float | None


_running = SESSIONS.c.running - first_builds.RUNNING
_BUSY_SESSIONS = Query(
    _Busy,
    select(
        *SESSIONS.c["id", "tenant", "name", "options", "paused"],
        (SESSIONS.c.queued - first_builds.QUEUED).label("queued"),
        _running.label("running"),
        first_builds.QUEUED.label("queued_builds"),
        case((SESSIONS.c.demand.is_not(None), SESSIONS.c.wants_memory)).label("memory"),
        _seconds_a_job().label("seconds_a_job"),
    ).where(SESSIONS.c.queued + SESSIONS.c.running > 0, OF_TENANT),
)
_PARKED = Statement(
    select(*REVISIONS.c["session", "id", "pending"])
    .join(SESSIONS, SESSIONS.c.id == REVISIONS.c.session)
    .where(REVISIONS.c.parked, REVISIONS.c.pending > 0, SESSIONS.c.queued > 0, OF_TENANT)
)
_TASKS = Statement(
    select(TASKS.c.worker, SESSIONS.c.tenant, SESSIONS.c.name, REVISIONS.c.name)
    .add_columns(TASKS.c.kind, TASKS.c.jobs, TASKS.c.leased_at)
    .select_from(TASKS_WITH_SESSIONS.outerjoin(REVISIONS, REVISIONS.c.id == TASKS.c.revision))
    .where(OF_TENANT)
    .order_by(TASKS.c.id)
)
_WAITING_TENANTS = Query(Tenant, select(TENANTS).where(TENANTS.c.waiting > 0))
_RUNNING_BY_TENANT = Statement(
    select(SESSIONS.c.tenant, func.sum(_running))
    .where(SESSIONS.c.id.in_(select(TASKS.c.session)), SESSIONS.c.running > 0)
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
    queued = {t.name: first_builds.waiting_without(tx, t) for t in tx.select(_WAITING_TENANTS)}
    running = dict(tx.tuples(_RUNNING_BY_TENANT))
    return {name: (queued.get(name, 0), int(running.get(name, 0))) for name in queued | running}


def workload(tx: Transaction, tenant: str | None) -> Workload:
    loads = _loads(tx, tenant)
    loads.sort(key=lambda load: (load.paused, -load.waiting_seconds, load.tenant, load.session))
    unfit = sorted((load for load in loads if load.unfit), key=lambda load: -load.unfit)
    return Workload(
        time=tx.now,
        queued=sum(load.queued for load in loads),
        running=sum(load.running for load in loads),
        waiting_seconds=sum(load.waiting_seconds for load in loads if not load.paused),
        sessions=loads[:BUSIEST],
        tasks=_tasks(tx, tenant),
        unfit=sum(load.unfit for load in unfit),
        unfit_sessions=unfit[:BUSIEST],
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
    hardware, loads = fits.Fleet(tx), []
    parked = defaultdict(list)
    for number, revision, pending in tx.tuples(_PARKED, tenant=tenant):
        parked[number].append((definitions.of(tx, revision).memory, pending))
    for row in tx.select(_BUSY_SESSIONS, tenant=tenant):
        # A first build is no job to its user, but it is work for a device.
        seconds = (row.queued + row.queued_builds) * (row.seconds_a_job or UNTIMED_SECONDS)
        place = (row.tenant, row.name, _device(row.options), bool(row.paused))
        load = SessionLoad(*place, row.queued, row.running, seconds)
        if load.queued and not load.paused:
            load.unfit, load.waiting_for = _unfit(hardware, load, row.memory, parked[row.id])
        loads.append(load)
    return loads


def _unfit(
    hardware: fits.Fleet, load: SessionLoad, memory: int | None, parked: list[tuple[int, int]]
) -> tuple[int, str | None]:
    """A job that fits no worker holds up its whole session, unless its graph has stepped aside."""
    if reason := hardware.lacks(load.tenant, load.device, memory or 0):
        return load.queued, reason
    jobs = 0
    for needed, pending in sorted(parked):
        if lacking := hardware.lacks(load.tenant, load.device, needed):
            jobs, reason = jobs + pending, lacking
    return min(jobs, load.queued), reason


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
