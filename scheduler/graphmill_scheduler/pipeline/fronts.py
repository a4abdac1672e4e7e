"""Reads a session and the front of its queue into the records that the policies decide on."""

import math

from msgspec.structs import replace

from graphmill_models.api.protocol import Format
from graphmill_scheduler.db.rows import Graph, Revision, Session, Task, Tenant, Worker
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import pools, reports, rosters
from graphmill_scheduler.jobs import pins, queues, results
from graphmill_scheduler.policy import batching, deaths, ordering, overtaking, slots
from graphmill_scheduler.policy.batching import BatchCost, Waiting
from graphmill_scheduler.policy.demands import Demand
from graphmill_scheduler.policy.ordering import Eligible, Front, Home, Leased, SessionState
from graphmill_scheduler.policy.overtaking import Barrier
from graphmill_scheduler.sessions import checkpoints, definitions, sessions, stops, variables


def state(tx: Transaction, session: Session) -> SessionState:
    home = tx.need(Worker, session.home) if session.home else None
    tasks = tx.owned(Task, "session", session.id)
    return SessionState(
        queued=session.queued,
        tasks=[Leased(task.kind, task.barrier, task.alone, task.room) for task in tasks],
        checkpoint_every=sessions.setting(session, "checkpoint_every"),
        paused=session.paused or session.marking,
        broken=session.broken,
        unsaved=session.unsaved,
        save_due=session.save_due,
        home=Home(home.memory, home.state == "active") if home else None,
    )


def first_job(tx: Transaction, session: Session, state: SessionState) -> Waiting | None:
    if (eligible := ordering.eligible(state)) is Eligible.NOTHING:
        return None
    if state.queued == 1 and eligible is Eligible.READERS_THEN_BARRIER:
        return queues.only(tx, session)
    barrier = queues.barrier(tx, session)
    jobs = queues.readers(tx, session, barrier, 1)
    if not jobs and eligible is Eligible.READERS_THEN_BARRIER:
        jobs = queues.in_order(tx, session, barrier, 1)
    first = jobs[0] if jobs else None
    if barrier != queues.NEVER and not (first and first.barrier):
        behind = _barrier(tx, session, barrier, first)
        return behind.job if overtaking.overtakes(state, behind) else first
    return first


def command_waits_for_save(tx: Transaction, session: Session, state: SessionState) -> bool:
    """Whether only unsaved writes keep one behind the readers ahead of it."""
    if not state.unsaved or ordering.eligible(state) is Eligible.NOTHING:
        return False
    position = queues.barrier(tx, session)
    return position != queues.NEVER and overtaking.overtakes_once_saved(
        _barrier(tx, session, position)
    )


def _barrier(
    tx: Transaction, session: Session, position: int, reader: Waiting | None = None
) -> Barrier:
    job = queues.at(tx, position)
    if job.kind != "build":
        return Barrier(job, pins=len(pins.of(session)))
    return Barrier(
        job,
        reader=reader,
        urgency=queues.urgency(tx, session) or 0,
        failed_before=tx.need(Revision, job.revision).failure is not None,
    )


def read(tx: Transaction, session: Session, state: SessionState) -> Front | None:
    if (job := first_job(tx, session, state)) is None:
        return None
    if reason := stop_reason(tx, session, job):
        return Front(job, stopped=reason)
    died_alone = bool(job.suspect and results.job(tx, job.id).deaths)
    if job.revision is None:
        return Front(job, died_alone=died_alone)
    revision, unbuilt = tx.need(Revision, job.revision), None
    if revision.writes is None:
        unbuilt = f"the graph {revision.name!r} could not be built: {revision.failure}"
    blocks_others = not job.barrier and session.queued + session.running > revision.pending
    is_first_build = job.barrier and job.kind == "build"
    too_large = (blocks_others or is_first_build) and fits_no_worker(tx, session, revision)
    front = Front(
        job,
        # Any worker can tell what a graph writes, which is all that later jobs wait to know.
        memory=0 if is_first_build and too_large else definitions.of(tx, job.revision).memory,
        unbuilt=unbuilt,
        last_of_graph=revision.pending == 1,
        died_alone=died_alone,
        # It reads every variable, and matters only to unsaved writes.
        changes_formats=bool(session.unsaved and format_changes(tx, session, job)),
        resting=is_resting(tx, revision),
        fits_no_worker=too_large,
        blocks_other_graphs=blocks_others,
    )
    return replace(front, outpaced=True) if _is_outpaced(tx, session, state, front) else front


def _is_outpaced(tx: Transaction, session: Session, state: SessionState, front: Front) -> bool:
    """Whether an idle worker would be worth the checkpoint that lets a session leave its home."""
    if not (session.home and session.unsaved_since and front.job.kind == "run"):
        return False
    if sessions.setting(session, "deterministic"):  # Another kind of device gives other bits.
        return False
    if tx.need(Tenant, session.tenant).max_devices:  # That worker may be one too many.
        return False
    home = rosters.hardware_of(tx.need(Worker, session.home))
    if not (others := [idle for idle in rosters.idle_kinds(tx) if idle.kind != home.kind]):
        return False
    wanted = demand(tx, session, state, front)
    if tx.now - session.unsaved_since < slots.least_stay(wanted):
        return False
    return any(h.fits(wanted) and slots.is_worth_moving(wanted, home.kind, h.kind) for h in others)


def offered(tx: Transaction) -> dict[int, Front]:
    """By session, the readers for which this commit has asked placement for a worker."""
    return tx.shared("fronts", dict)


def stop_reason(tx: Transaction, session: Session, job: Waiting) -> str | None:
    if not (session.stops and job.barrier):
        return None
    is_step = job.kind == "run" and job.revision and definitions.of(tx, job.revision).training
    is_stoppable = is_step or job.kind in ("checkpoint", "keep_best")
    return stops.reason_for(session, job.id) if is_stoppable else None


def is_resting(tx: Transaction, revision: Revision) -> bool:
    return deaths.is_resting(revision.deaths, tx.now - (revision.died_at or 0.0))


def fits_no_worker(tx: Transaction, session: Session, revision: Revision) -> bool:
    """Not said if there is no worker at all, since then no other graph could run either."""
    largest = pools.largest_budget(tx, session)
    return largest is not None and definitions.of(tx, revision.id).memory > largest


def batch_cost(tx: Transaction, job: Waiting, worker: str | None = None) -> BatchCost:
    """On that worker, or else wherever it has run lately."""
    if job.revision is None or job.kind != "run":
        return BatchCost()
    max_batch = definitions.of(tx, job.revision).options.max_batch
    if definitions.generates(tx, job.revision):
        # A prompt's size says nothing of its answer's. A turn takes a second in any case.
        return BatchCost(max_batch or 1)
    revision = tx.need(Revision, job.revision)
    per_byte = revision.cost
    if worker and (known := reports.speeds_of(revision)):
        own = known.get(rosters.hardware_of(tx.need(Worker, worker)).kind)
        per_byte = own.per_byte if own else None
    return BatchCost(max_batch or 1, per_byte, revision.growth)


def next_readers(
    tx: Transaction, session: Session, first: Waiting, cost: BatchCost, limit: int
) -> list[Waiting]:
    """The first reader, with the best company for it among so many that see the same values."""
    after, before = pins.span(session, first.id)
    before = min(before, queues.barrier(tx, session))
    return batching.batch(queues.readers(tx, session, before, limit, after), cost)


def format_changes(tx: Transaction, session: Session, job: Waiting) -> dict[str, Format]:
    """What leasing this job would change, as a build of its graph."""
    if job.revision is None or (revision := tx.need(Revision, job.revision)).retired:
        return {}
    graph = tx.named(Graph, "session", session.id, revision.name)
    if graph is None or not (graph.needs_rebuild or job.kind == "build"):
        return {}
    return variables.format_changes(tx, session, graph)


def demand(tx: Transaction, session: Session, state: SessionState, front: Front) -> Demand:
    """Where the session generates already, placement's slot only lets more jobs join that task.

    It still asks for those slots: while its tenant is owed time, no other's task then takes them.
    """
    job, cost = front.job, batch_cost(tx, front.job)
    count = min(batching.capacity(job, cost), session.queued)
    single = job.barrier or job.suspect or job.kind == "build"
    generating = sum(task.room is not None for task in state.tasks)
    joins = generating if definitions.generates(tx, job.revision) else 0
    return Demand(
        session.id,
        session.tenant,
        priority=job.priority if session.queued == 1 else queues.urgency(tx, session) or 0,
        served=queues.NEVER if joins else session.served,
        tasks=1 if single else math.ceil(session.queued / count) + joins,
        seconds=cost.seconds(job.size * count),
        device=sessions.setting(session, "device"),
        memory=max(front.memory, checkpoints.replay_memory(tx, session)),
        home=session.home,
        near=None if job.suspect else job.worker,
        alone=bool(job.suspect),
        confined=bool(tx.need(Tenant, session.tenant).confined),
        size=job.size * count,
        speeds=reports.speeds_of(tx.need(Revision, job.revision)) if job.revision else {},
        since=max(job.id, session.served) / 1e6,  # Ids follow the clock, in microseconds.
    )


def demand_to_save(tx: Transaction, session: Session) -> Demand:
    """For a session that has lost its home. After a failure it too is a suspect."""
    return Demand(
        session.id,
        session.tenant,
        priority=queues.urgency(tx, session) or 0,
        device=sessions.setting(session, "device"),
        memory=checkpoints.replay_memory(tx, session),
        alone=session.replay_failures > 0,
        confined=bool(tx.need(Tenant, session.tenant).confined),
    )
