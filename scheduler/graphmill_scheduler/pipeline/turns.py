"""Advances sessions: reads the front of each queue, and does what `policy.ordering` says of it.

Every commit comes through here, so a step that raised each time would stop the whole fleet.
Hence each goes through `tx.attempt`, and one that raises costs only its own job or session.
"""

import logging
from itertools import takewhile

from sqlalchemy import update

from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.commands import commands
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.rows import JOB_COLUMNS, Ending, Job, Revision, Session
from graphmill_scheduler.db.statements import Query, Statement, among, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import endings, pins, queues, results, stretches
from graphmill_scheduler.pipeline import fronts, parking
from graphmill_scheduler.policy import ordering
from graphmill_scheduler.policy.demands import Demand
from graphmill_scheduler.policy.ordering import Action, Front, SessionState
from graphmill_scheduler.tenants import chores

log = logging.getLogger(__name__)

_ROUNDS = 64
"""How many of a session's commands, or batches that cannot run, one commit deals with."""
_ENDED_TOGETHER = 256
_LATE_PER_COMMIT = 5000

_LATE = Query(
    Job,
    JOB_COLUMNS.where(JOBS.c.deadline_at.is_not(None), JOBS.c.status == "queued")
    .where(JOBS.c.deadline_at < param("now"))
    .limit(param("limit")),
)
_LIFT_DEADLINES = Statement(update(JOBS).where(among(JOBS.c.id, "ids")).values(deadline_at=None))


def fail_late_jobs(tx: Transaction) -> None:
    if error := tx.attempt(_fail_late_jobs):
        log.error("the jobs past their deadline could not be ended", exc_info=error)


def advance_changed_sessions(tx: Transaction) -> None:
    while tx.changed_sessions:
        number = next(iter(tx.changed_sessions))
        # After a fault, the jobs ahead of the one that causes it get through one at a time.
        if tx.attempt(_advance, number, _ROUNDS) and (error := tx.attempt(_advance, number, 1)):
            contain(tx, number, error)
        tx.changed_sessions.discard(number)


def contain(tx: Transaction, number: int, error: Exception) -> None:
    """Fails the job whose turn it was. If even that cannot be done, pauses its session."""
    reason = f"the scheduler met an unexpected {type(error).__name__} in this job's turn"
    failed = tx.attempt(_fail_front, number, reason) is True
    session = tx.need(Session, number)
    session.demand, session.unsettled = None, failed
    session.paused = session.paused or not failed
    tx.changed_sessions.discard(number)
    outcome = "failed a job" if failed else "paused the session"
    log.error("%s after a fault", outcome, exc_info=error, extra={"session": session.name})


def _advance(tx: Transaction, number: int, rounds: int) -> None:
    """Does all that needs no worker, and leaves on the session what it asks of placement."""
    session = tx.need(Session, number)
    session.demand, session.unsettled = None, False
    fronts.offered(tx).pop(number, None)
    pins.release(tx, session)
    if not (session.queued or session.unsaved or session.home):
        return  # It is idle, or deleted.
    front, job_waits_for_save = None, False
    for _ in range(rounds):
        state = fronts.state(tx, session)
        if (first := fronts.read(tx, session, state)) is None:
            break
        if (action := ordering.action(state, first)) is Action.LEASE:
            front = first
            break
        if first.job.kind == "keep_best" and not chores.allowance(tx, session.tenant):
            session.unsettled = True  # It reads many results.
            break
        if action is Action.REST:
            tx.need(Revision, first.job.revision).parked = True
            break
        if action is Action.PARK:
            session.unsettled = parking.park(tx, session, tx.need(Revision, first.job.revision))
            if session.unsettled:
                break
        elif action is Action.SAVE_FIRST or not _end_here(tx, session, state, first, action):
            job_waits_for_save = True
            break
    else:
        state, session.unsettled = fronts.state(tx, session), True

    if not (job_waits_for_save or (front and front.job.barrier)):
        job_waits_for_save = fronts.command_waits_for_save(tx, session, state)
    if not ordering.keeps_home(state):
        session.home = None
    if ordering.starts_checkpoint(state, job_waits_for_save):
        if session.home:
            leases.grant_checkpoint(tx, session, session.home)
        elif front is None:
            _ask(session, fronts.demand_to_save(tx, session))
    if front is not None:
        _ask(session, fronts.demand(tx, session, state, front))
        if not front.job.barrier:
            fronts.offered(tx)[number] = front


def _ask(session: Session, demand: Demand) -> None:
    session.demand = pack(demand)
    # A home has been found large enough, and is asked for by its name alone.
    session.wants_pool, session.wants_memory = demand.pool, 0 if demand.home else demand.memory


def _end_here(
    tx: Transaction, session: Session, state: SessionState, front: Front, action: Action
) -> bool:
    """Ends a job that needs no worker. False for a command that needs a checkpoint first."""
    if front.stopped:
        _cancel_stopped(tx, session, front)
        return True
    job = results.job(tx, front.job.id)
    if action is Action.CARRY_OUT:
        try:
            ended = [commands.carry_out(tx, session, job)]
        except commands.Unsaved:
            return False
    elif action is Action.CANCEL:
        ended = [Ending.cancelled(job)]
    else:
        reason = ordering.failure_reason(state, front) or ""
        readers = queues.readers(tx, session, queues.barrier(tx, session), _ENDED_TOGETHER)
        alike = [reader.id for reader in readers if reader.revision == job.revision]
        ended = [Ending.failed(other, reason) for other in results.jobs(tx, alike or [job.id])]
    endings.end(tx, ended)
    return True


def _cancel_stopped(tx: Transaction, session: Session, front: Front) -> None:
    """The job whose turn it is, and those right behind it that are stopped too."""
    behind = queues.in_order(tx, session, front.job.id + 1, _ENDED_TOGETHER)
    alike = takewhile(lambda job: fronts.stop_reason(tx, session, job), behind)
    jobs = results.jobs(tx, [job.id for job in (front.job, *alike)])
    reason = f"training has stopped until session.resume(): {front.stopped}"
    endings.end(tx, [Ending.cancelled(job, reason) for job in jobs])


def _fail_front(tx: Transaction, number: int, reason: str) -> bool:
    """Says whether it was any job's turn."""
    session = tx.need(Session, number)
    if job := fronts.first_job(tx, session, fronts.state(tx, session)):
        endings.end(tx, [Ending.failed(results.job(tx, job.id), reason)])
    return job is not None


def _fail_late_jobs(tx: Transaction) -> None:
    late, abandoned = [], []
    for job in stretches.first(tx, _LATE, _LATE_PER_COMMIT, now=tx.now):
        if tx.need(Session, job.session).state == "deleted":
            abandoned.append(job.id)
        else:
            late.append(Ending.late(job))
    stretches.change(tx, _LIFT_DEADLINES, abandoned)
    endings.end(tx, late)
