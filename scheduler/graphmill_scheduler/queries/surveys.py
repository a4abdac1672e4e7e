"""Read-only views of the whole fleet, or of one tenant. None grows with the number of jobs."""

from functools import lru_cache

from msgspec import Struct

from graphmill_models import options
from graphmill_models.api.monitoring import SessionLoad, TaskInfo, Workload
from graphmill_models.api.protocol import Context
from graphmill_models.options import SessionOptions
from graphmill_scheduler.db.transactions import Transaction, unpack

BUSIEST = 10
UNTIMED_SECONDS = 0.01
"""What a job counts as until its graph has been timed, so that work shows before any worker."""

_END_OF_QUEUE = (
    "SELECT * FROM (SELECT revision, size FROM jobs "
    "WHERE session = sessions.id AND status = 'queued' AND blocked = 0 "
    "ORDER BY priority {0}, id {0} LIMIT 8) AS one_end"
)
_SECONDS_A_JOB = (
    f"SELECT avg(coalesce(nullif(cost * size, 0), nullif(cost, 0), {UNTIMED_SECONDS})) "
    f"FROM ({_END_OF_QUEUE.format('ASC')} UNION ALL {_END_OF_QUEUE.format('DESC')}) AS sample "
    "LEFT JOIN revisions ON revisions.id = sample.revision"
)


class WorkerLoad(Struct):
    device: str
    """`cpu` or `cuda`."""
    state: str
    budget_bytes: int
    used_bytes: int


class Survey(Struct):
    sessions: list[SessionLoad]
    workers: list[WorkerLoad]
    broken_sessions: int
    drifted_sessions: int
    unsaved_writes: int
    stored_bytes: int
    device_seconds: float


def depths(tx: Transaction) -> dict[str, tuple[int, int]]:
    """The queued and the running jobs of each tenant that has any."""
    queued = dict(tx.tuples("SELECT name, waiting FROM tenants WHERE waiting > 0"))
    sql = "SELECT tenant, sum(running) FROM sessions WHERE id IN (SELECT session FROM tasks) "
    running = dict(tx.tuples(sql + "GROUP BY tenant"))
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
        WorkerLoad(device.partition(":")[0], state, budget, _bytes(contexts))
        for device, state, budget, contexts in tx.tuples(
            "SELECT device, state, memory, contexts FROM workers"
        )
    ]
    [(broken, drifted, unsaved)] = tx.tuples(
        "SELECT count(broken), count(drift), sum(unsaved) FROM sessions WHERE state <> 'deleted'"
    )
    [(stored, seconds)] = tx.tuples("SELECT sum(stored_bytes), sum(device_seconds) FROM tenants")
    totals = (int(unsaved or 0), int(stored or 0), seconds or 0.0)
    return Survey(_loads(tx, None), workers, broken, drifted, *totals)


def _loads(tx: Transaction, tenant: str | None) -> list[SessionLoad]:
    """The jobs at the two ends of a session's queue stand for all that are in it."""
    rows = tx.tuples(
        f"SELECT tenant, name, options, paused, queued, running, ({_SECONDS_A_JOB}) "
        "FROM sessions WHERE queued + running > 0 AND tenant = coalesce(?, tenant)",
        tenant,
    )
    return [
        SessionLoad(
            owner,
            name,
            _device(given),
            bool(paused),
            queued,
            running,
            waiting_seconds=queued * (each or UNTIMED_SECONDS),
        )
        for owner, name, given, paused, queued, running, each in rows
    ]


def _tasks(tx: Transaction, tenant: str | None) -> list[TaskInfo]:
    rows = tx.tuples(
        "SELECT worker, tenant, sessions.name, revisions.name, kind, tasks.jobs, leased_at "
        "FROM tasks JOIN sessions ON sessions.id = tasks.session "
        "LEFT JOIN revisions ON revisions.id = tasks.revision "
        "WHERE tenant = coalesce(?, tenant) ORDER BY tasks.id",
        tenant,
    )
    return [
        TaskInfo(worker, owner, session, graph, kind, len(unpack(list[int], jobs)), leased_at)
        for worker, owner, session, graph, kind, jobs, leased_at in rows
    ]


@lru_cache(maxsize=256)
def _device(given: bytes) -> str:
    return str(unpack(SessionOptions, given).device or options.DEFAULTS.device)


def _bytes(contexts: bytes) -> int:
    return sum(context.bytes for context in unpack(list[Context], contexts))
