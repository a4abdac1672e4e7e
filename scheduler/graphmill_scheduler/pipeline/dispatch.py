"""Fills free slots: `policy.placement` picks sessions for workers, and `policy.batching` jobs."""

from collections import defaultdict

from sqlalchemy import or_, select

from graphmill_models.sql.tables import RESIDENTS, SESSIONS, TASKS, TENANTS, WORKERS
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, among, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import pins, queues
from graphmill_scheduler.pipeline import fronts, turns
from graphmill_scheduler.policy import batching, ordering, placement, slices
from graphmill_scheduler.policy.batching import Waiting
from graphmill_scheduler.policy.ordering import Action
from graphmill_scheduler.policy.placement import (
    Assignment,
    Demand,
    Hardware,
    Share,
    Snapshot,
    WorkerLoad,
)
from graphmill_scheduler.sessions import variables

_ROUNDS = 4
"""A lease changes what its session asks for, so placement looks again, up to so many times."""

MISS_SECONDS = 5.0
"""A worker that lost a message counts as this much busier, so that its jobs go elsewhere."""

_demands = select(SESSIONS.c.demand).where(SESSIONS.c.demand.is_not(None))
_within_reach = _demands.where(
    among(SESSIONS.c.wants_pool, "pools"), SESSIONS.c.wants_memory <= param("memory")
)
_DEMANDS = Statement(_within_reach)
_DEMANDS_OF = Statement(_within_reach.where(among(SESSIONS.c.tenant, "tenants")))
_ANY_DEMAND = Statement(_demands.limit(1))
_RESIDENTS = Statement(
    select(*RESIDENTS.c["session", "worker"]).where(among(RESIDENTS.c.session, "sessions"))
)
_SHARES = Statement(
    select(*TENANTS.c["name", "used", "weight", "debt", "served"]).where(
        among(TENANTS.c.name, "tenants")
    )
)
_ACTIVE_WORKERS = Statement(
    select(*WORKERS.c["id", "device", "arch", "memory", "tenant", "misses", "slices"]).where(
        WORKERS.c.state == "active"
    )
)
_TASKS_IN_SLOTS = Statement(
    select(*TASKS.c["worker", "session", "alone", "leased_at", "estimate"]).where(
        or_(TASKS.c.kind != "checkpoint", TASKS.c.alone)
    )
)


def fill_free_slots(tx: Transaction) -> None:
    for _ in range(_ROUNDS):
        snapshot, granted = _snapshot(tx), False
        for assignment in placement.place(snapshot) if snapshot else ():
            if isinstance(result := tx.attempt(_lease, assignment), Exception):
                turns.contain(tx, assignment.demand.session, result)
            granted |= result is True
            turns.advance_changed_sessions(tx)
        if not granted:
            return


def _lease(tx: Transaction, assignment: Assignment) -> bool:
    """Does nothing if the session's earlier leases have changed what it asks for."""
    asked, worker = assignment.demand, assignment.worker
    session = tx.need(Session, asked.session)
    if session.demand is None:
        return False
    demand = unpack(Demand, session.demand)
    if (
        demand.home not in (None, worker)
        or (demand.alone and not asked.alone)
        or demand.memory > asked.memory
    ):
        return False
    if jobs := _next_jobs(tx, session):
        variables.change_formats(tx, session, fronts.format_changes(tx, session, jobs[0]))
        estimate = fronts.batch_cost(tx, jobs[0]).seconds(sum(job.size for job in jobs))
        leases.grant(tx, session, assignment, jobs, estimate)
    else:
        leases.grant_checkpoint(tx, session, worker, alone=asked.alone)
    tx.changed_sessions.add(session.id)
    return True


def _next_jobs(tx: Transaction, session: Session) -> list[Waiting]:
    """The jobs of the next task, for a session with a demand. A checkpoint has none."""
    state = fronts.state(tx, session)
    front = fronts.read(tx, session, state)
    if front is None or ordering.action(state, front) is not Action.LEASE:
        return []
    first, cost = front.job, fronts.batch_cost(tx, front.job)
    if first.barrier and first.kind == "run":
        count = min(batching.capacity(first, cost), max(1, state.room_in_log))
        return batching.steps(queues.in_order(tx, session, first.id, count), cost)
    if first.barrier or session.queued == 1:
        return [first]
    after, before = pins.span(session, first.id)
    before = min(before, queues.barrier(tx, session))
    return batching.batch(queues.readers(tx, session, before, batching.MAX_JOBS, after), cost)


def _snapshot(tx: Transaction) -> Snapshot | None:
    """None if nothing waits that a free slot could take."""
    if tx.value(_ANY_DEMAND) is None:
        return None
    residents: dict[int, set[str]] = defaultdict(set)
    loads = _loads(tx, residents)
    if not (demands := _demands_within_reach(tx, loads)):
        return None
    for session, worker in tx.tuples(_RESIDENTS, sessions=[d.session for d in demands]):
        residents[session].add(worker)
    shares = tx.tuples(_SHARES, tenants=list({demand.tenant for demand in demands}))
    return Snapshot(demands, loads, {name: Share(*share) for name, *share in shares}, residents)


def _demands_within_reach(tx: Transaction, loads: list[WorkerLoad]) -> list[Demand]:
    """Sessions that wait for hardware that is busy, absent or another's are not even read."""
    free = [load for load in loads if load.tasks < placement.SLOTS]
    bodies = []
    if shared := [load for load in free if not load.hardware.dedicated_to]:
        bodies += tx.column(_DEMANDS, **_reach(shared))
    if dedicated := [load for load in free if load.hardware.dedicated_to]:
        tenants = [load.hardware.dedicated_to for load in dedicated]
        bodies += tx.column(_DEMANDS_OF, tenants=tenants, **_reach(dedicated))
    return [unpack(Demand, body) for body in dict.fromkeys(bodies)]


def _reach(free: list[WorkerLoad]) -> dict[str, object]:
    kinds = {load.hardware for load in free}
    pools = {pool for kind in kinds for pool in kind.pools} | {load.worker for load in free}
    return {"pools": list(pools), "memory": max(kind.memory for kind in kinds)}


def _loads(tx: Transaction, residents: dict[int, set[str]]) -> list[WorkerLoad]:
    """Also notes in `residents` the sessions that the workers are running now."""
    loads, sliced = {}, {}
    for worker, device, arch, memory, tenant, misses, stored in tx.tuples(_ACTIVE_WORKERS):
        hardware = Hardware(device.partition(":")[0], arch, memory, tenant)
        loads[worker] = WorkerLoad(worker, hardware, 0, misses * MISS_SECONDS)
        if stored:
            sliced[worker] = leases.slices_of(stored)
    for worker, session, alone, leased_at, estimate in tx.tuples(_TASKS_IN_SLOTS):
        if load := loads.get(worker):
            load.tasks += placement.SLOTS if alone else 1
            # A task that is overdue is expected to take as long again as it is overdue.
            load.free_in += abs(leased_at + estimate - tx.now)
            residents[session].add(worker)
    for worker, held in sliced.items():
        running = [s.claim.session for s in held if worker in residents[s.claim.session]]
        loads[worker].claims = tuple(slices.claims(held, running, tx.now))
    return list(loads.values())
