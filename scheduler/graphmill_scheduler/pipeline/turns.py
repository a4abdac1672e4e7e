"""Whose turn it is in a session. This is where the order of reads and writes is kept."""

import math

from graphmill_models.api.protocol import Format
from graphmill_scheduler.commands import commands
from graphmill_scheduler.db.rows import Ending, Graph, Job, Revision, Session, Task, Worker
from graphmill_scheduler.db.transactions import Transaction, pack
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import endings, queues, results
from graphmill_scheduler.policy import batching
from graphmill_scheduler.policy.batching import BatchCost, Waiting
from graphmill_scheduler.policy.placement import Demand
from graphmill_scheduler.sessions import checkpoints, definitions, sessions, variables

_ON_WORKERS = ("run", "build", "op")
_ROUNDS = 64
"""How many commands or doomed batches one transaction deals with."""


def advance(tx: Transaction, number: int, rounds: int = _ROUNDS) -> None:
    """Does all that needs no worker, and leaves on the session what it asks of placement."""
    session = tx.need(Session, number)
    session.demand, session.unsettled = None, False
    if session.state == "deleted":
        return
    tasks = _tasks(tx, session)
    front, must_save = _settle_front(tx, session, tasks, rounds)

    if not session.unsaved and not any(task.barrier for task in tasks):
        session.home = None
    if _may_save(session, tasks) and (must_save or _due(tx, session)):
        if session.home:
            leases.grant_checkpoint(tx, session, session.home)
        elif front is None:
            session.demand = pack(_demand_to_save(tx, session))
    if front is not None:
        session.demand = pack(_demand(tx, session, front))


def fail_front(tx: Transaction, number: int, reason: str) -> bool:
    """Fails the job whose turn it is, and says whether there was one."""
    session = tx.need(Session, number)
    if front := _front(tx, session, _tasks(tx, session)):
        endings.end(tx, [Ending.failed(results.job(tx, front.id), reason)])
    return front is not None


def next_jobs(tx: Transaction, session: Session) -> list[Waiting]:
    """The jobs of the next task, for a session with a demand. A checkpoint has none."""
    front = _front(tx, session, _tasks(tx, session))
    if front is None or front.kind not in _ON_WORKERS or _awaits_save(tx, session, front):
        return []
    hunger = appetite(tx, front)
    if front.barrier:
        room = max(1, _log_limit(session) - session.unsaved)
        count = min(batching.capacity(front, hunger), room)
        return batching.steps(queues.in_order(tx, session, front.id, count), hunger)
    if session.queued == 1:
        return [front]
    window = queues.readers(tx, session, queues.barrier(tx, session), batching.MAX_JOBS)
    return batching.batch(window, hunger)


def appetite(tx: Transaction, job: Waiting) -> BatchCost:
    if job.revision is None or job.kind != "run":
        return BatchCost()
    max_batch = definitions.of(tx, job.revision).options.max_batch
    return BatchCost(max_batch or 1, tx.need(Revision, job.revision).cost)


def format_changes(tx: Transaction, session: Session, job: Waiting) -> dict[str, Format]:
    """What leasing this job would change, as a build of its graph."""
    if job.revision is None or (revision := tx.need(Revision, job.revision)).retired:
        return {}
    graph = tx.named(Graph, "session", session.id, revision.name)
    if graph is None or not (graph.needs_rebuild or job.kind == "build"):
        return {}
    return variables.format_changes(tx, session, graph)


def _tasks(tx: Transaction, session: Session) -> list[Task]:
    return tx.records(Task, "tasks", "session = ?", session.id)


def _settle_front(
    tx: Transaction, session: Session, tasks: list[Task], rounds: int
) -> tuple[Waiting | None, bool]:
    """Gives the job that a worker could start, and whether one waits for a checkpoint instead."""
    for _ in range(rounds):
        front = _front(tx, session, tasks)
        if front is None:
            return None, False
        if front.kind not in _ON_WORKERS:
            try:
                endings.end(tx, [commands.carry_out(tx, session, results.job(tx, front.id))])
            except commands.Unsaved:
                return None, True
        elif _is_needless_build(tx, front):
            endings.end(tx, [Ending.cancelled(results.job(tx, front.id))])
        elif reason := _doom(tx, session, front):
            endings.end(
                tx, [Ending.failed(job, reason) for job in _with_its_like(tx, session, front)]
            )
        elif _awaits_save(tx, session, front):
            return None, True
        else:
            return front, False
    session.unsettled = True
    return None, False


def _front(tx: Transaction, session: Session, tasks: list[Task]) -> Waiting | None:
    """Tasks count, not running jobs: a cancelled reader may still be on its worker."""
    if not session.queued or session.paused or any(task.barrier for task in tasks):
        return None
    barrier = queues.barrier(tx, session)
    if readers := queues.readers(tx, session, barrier, 1):
        return readers[0]
    if any(task.kind != "checkpoint" for task in tasks):
        return None
    return next(iter(queues.in_order(tx, session, barrier, 1)), None)


def _is_needless_build(tx: Transaction, job: Waiting) -> bool:
    """A first build whose jobs have all ended. If it fits no worker, it would block for ever."""
    is_first_build = job.kind == "build" and bool(job.barrier)
    return is_first_build and tx.need(Revision, job.revision).pending == 1


def _doom(tx: Transaction, session: Session, job: Waiting) -> str | None:
    """Why a job cannot run at all. Its graph's first build, if any, ended before its turn."""
    if session.broken:
        return session.broken
    if job.revision is not None and not job.barrier:
        revision = tx.need(Revision, job.revision)
        if revision.writes is None:
            return f"the graph {revision.name!r} could not be built: {revision.failure}"
    return None


def _with_its_like(tx: Transaction, session: Session, front: Waiting) -> list[Job]:
    window = queues.readers(tx, session, queues.barrier(tx, session), 256) or [front]
    return results.jobs(tx, [job.id for job in window if job.revision == front.revision])


def _awaits_save(tx: Transaction, session: Session, job: Waiting) -> bool:
    """Replay is exact only in the formats that the log was written in, and should be short."""
    if not session.unsaved:
        return False
    log_is_full = job.barrier and job.kind == "run" and session.unsaved >= _log_limit(session)
    # Its worker may have died of the replay before it. A checkpoint tells the two apart.
    died_alone = job.suspect and results.job(tx, job.id).deaths
    if log_is_full or died_alone or _outgrows_home(tx, session, job):
        return True
    return bool(format_changes(tx, session, job))


def _outgrows_home(tx: Transaction, session: Session, job: Waiting) -> bool:
    """Once saved, the session is free to go to a worker that the job fits."""
    return session.home is not None and _memory(tx, job) > tx.need(Worker, session.home).memory


def _memory(tx: Transaction, job: Waiting) -> int:
    return definitions.of(tx, job.revision).memory if job.revision else 0


def _log_limit(session: Session) -> int:
    return 2 * int(sessions.setting(session, "checkpoint_every"))


def _may_save(session: Session, tasks: list[Task]) -> bool:
    """Not beside a suspect, or the deaths that it causes would count against the session."""
    busy = any(task.kind == "checkpoint" or task.alone for task in tasks)
    return bool(session.unsaved and not session.broken and not busy)


def _due(tx: Transaction, session: Session) -> bool:
    leaving = session.home is not None and tx.need(Worker, session.home).state != "active"
    full = session.unsaved >= sessions.setting(session, "checkpoint_every")
    return bool(session.save_due or leaving or full)


def _demand_to_save(tx: Transaction, session: Session) -> Demand:
    """For a session that has lost its home. After a failure it too is a suspect."""
    return Demand(
        session.id,
        session.tenant,
        priority=queues.urgency(tx, session) or 0,
        device=sessions.setting(session, "device"),
        memory=checkpoints.replay_memory(tx, session),
        alone=session.replay_failures > 0,
    )


def _demand(tx: Transaction, session: Session, front: Waiting) -> Demand:
    hunger = appetite(tx, front)
    count = min(batching.capacity(front, hunger), session.queued)
    single = front.barrier or front.suspect or front.kind == "build"
    return Demand(
        session.id,
        session.tenant,
        priority=queues.urgency(tx, session) or 0,
        served=session.served,
        tasks=1 if single else math.ceil(session.queued / count),
        seconds=hunger.seconds(front.size * count),
        device=sessions.setting(session, "device"),
        memory=max(_memory(tx, front), checkpoints.replay_memory(tx, session)),
        home=session.home,
        near=None if front.suspect else front.worker,
        alone=bool(front.suspect),
    )
