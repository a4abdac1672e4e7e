"""Fills free slots: `policy.placement` picks sessions for workers, and `policy.batching` jobs."""

from itertools import takewhile

from sqlalchemy import func, select

from graphmill_models.sql.tables import SESSIONS
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import Session, Tenant
from graphmill_scheduler.db.statements import Statement, among, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases, rosters
from graphmill_scheduler.jobs import queues
from graphmill_scheduler.pipeline import fronts, generations, turns
from graphmill_scheduler.policy import batching, ordering, placement
from graphmill_scheduler.policy.batching import Rushes, Waiting
from graphmill_scheduler.policy.demands import Assignment, Demand, Share, Snapshot
from graphmill_scheduler.policy.ordering import Action
from graphmill_scheduler.policy.rosters import Roster
from graphmill_scheduler.sessions import variables

_ROUNDS = 4
"""A lease changes what its session asks for, so placement looks again, up to so many times."""

_wanting = SESSIONS.c.demand.is_not(None)
_within_reach = select(SESSIONS.c.demand).where(
    _wanting, among(SESSIONS.c.wants_pool, "pools"), SESSIONS.c.wants_memory <= param("memory")
)
_DEMANDS = Statement(_within_reach.where(~among(SESSIONS.c.tenant, "at_cap")))
_DEMANDS_OF = Statement(_within_reach.where(among(SESSIONS.c.tenant, "tenants")))

# Steps from one pool to the next, where DISTINCT would read every session that waits.
_least_pool = select(func.min(SESSIONS.c.wants_pool).label("pool")).where(_wanting)
_pools = _least_pool.cte("pools", recursive=True)
_next_pool = _least_pool.where(SESSIONS.c.wants_pool > _pools.c.pool).scalar_subquery()
_pools = _pools.union_all(select(_next_pool).where(_pools.c.pool.is_not(None)))
_WANTED_POOLS = Statement(select(_pools.c.pool).where(_pools.c.pool.is_not(None)))


def fill_free_slots(tx: Transaction) -> None:
    for _ in range(_ROUNDS):
        snapshot, granted = _snapshot(tx), []
        assignments = placement.place(snapshot) if snapshot else []
        for assignment in assignments:
            if isinstance(result := tx.attempt(_lease, assignment), Exception):
                turns.contain(tx, assignment.demand.session, result)
            granted.append(result is True)
            turns.advance_changed_sessions(tx)
        asks_again = any(tx.need(Session, each.demand.session).demand for each in assignments)
        if not any(granted) or (all(granted) and not asks_again):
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
    if session.running and (task := generations.task_to_join(tx, session, worker)):
        if joined := generations.fill(tx, session, task):
            tx.effects.nudged.add(worker)
        return joined
    if jobs := _next_jobs(tx, session, worker):
        variables.change_formats(tx, session, fronts.format_changes(tx, session, jobs[0]))
        estimate = fronts.batch_cost(tx, jobs[0], worker).seconds(sum(job.size for job in jobs))
        leases.grant(tx, session, assignment, jobs, estimate)
    elif not session.home:
        leases.grant_checkpoint(tx, session, worker, alone=asked.alone)
    # A session with a home starts its own checkpoints, as it advances.
    tx.changed_sessions.add(session.id)
    return True


def _next_jobs(tx: Transaction, session: Session, worker: str) -> list[Waiting]:
    """The jobs of the next task, for a session with a demand. A checkpoint has none."""
    state = fronts.state(tx, session)
    front = fronts.offered(tx).pop(session.id, None) or fronts.read(tx, session, state)
    if front is None or ordering.action(state, front) is not Action.LEASE:
        return []
    first, cost = front.job, fronts.batch_cost(tx, front.job, worker)
    if first.barrier and first.kind == "run":
        count = min(batching.capacity(first, cost), max(1, state.room_in_log))
        steps = batching.steps(queues.in_order(tx, session, first.id, count), cost)
        return list(takewhile(lambda job: not fronts.stop_reason(tx, session, job), steps))
    if first.barrier or session.queued == 1:
        return [first]
    rushes = tx.lasting(Rushes, Rushes)
    most = rushes.most(session.id, first, cost, tx.now)
    jobs = fronts.next_readers(tx, session, first, cost, most)
    rushes.note(session.id, jobs, tx.now)
    return jobs


def _snapshot(tx: Transaction) -> Snapshot | None:
    """None if nothing waits that a free slot could take."""
    if not (wanted := tx.column(_WANTED_POOLS)):
        return None
    roster = rosters.current(tx)
    if not (demands := _demands_within_reach(tx, roster, wanted)):
        return None
    tenants = (tx.need(Tenant, name) for name in {demand.tenant for demand in demands})
    shares = {t.name: Share(t.used, t.weight, t.debt, t.served, t.max_devices) for t in tenants}
    if capped := [name for name, share in shares.items() if share.max_devices]:
        # A session that waits for a busy worker still has its turn at its tenant's devices.
        demands = [demand for demand in demands if demand.tenant not in capped]
        kinds = roster.kinds()
        pools = {p for kind in kinds for p in kind.pools} | (roster.members.keys() & wanted)
        reach = {"pools": list(pools), "memory": max(kind.memory for kind in kinds)}
        bodies = tx.column(_DEMANDS_OF, tenants=capped, **reach)
        demands += [unpack(Demand, body) for body in bodies]
    return roster.snapshot(demands, shares, tx.now)


def _demands_within_reach(tx: Transaction, roster: Roster, wanted: list[str]) -> list[Demand]:
    """Sessions that wait for hardware that is busy, absent or another's are not even read."""
    free = [(pool, kind) for kind in roster.kinds_with_room() for pool in kind.pools]
    free += [(home, kind) for home in wanted if (kind := roster.with_room(home))]
    at_cap = [t for t in roster.capped if roster.is_at_cap(t, tx.need(Tenant, t).max_devices)]
    bodies = []
    for query, dedicated in ((_DEMANDS, False), (_DEMANDS_OF, True)):
        if own := [(pool, kind) for pool, kind in free if bool(kind.dedicated_to) is dedicated]:
            pools, kinds = zip(*own, strict=True)
            reach = {"pools": list({*pools}), "memory": max(kind.memory for kind in kinds)}
            tenants = list({kind.dedicated_to for kind in kinds})
            bodies += tx.column(query, tenants=tenants, at_cap=at_cap, **reach)
    return [unpack(Demand, body) for body in dict.fromkeys(bodies)]
