"""Why a queued job is not running, in words."""

from sqlalchemy import select

from graphmill_models.ids import job_id
from graphmill_models.sql.tables import TASKS
from graphmill_scheduler.db.rows import Job, Revision, Session, Tenant
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import chains, queues, results
from graphmill_scheduler.policy import deaths
from graphmill_scheduler.queries import fits
from graphmill_scheduler.sessions import checkpoints, definitions, sessions
from graphmill_scheduler.tenants import tenants

_INTERNAL = {
    "build": "a graph's first build",
    "assign": "a graph's new weights",
    "reset": "a graph's optimiser to be reset",
}

_CHECKPOINT_TASK = Statement(
    select(TASKS.c.id).where(given(TASKS.c.session), TASKS.c.kind == "checkpoint")
)


def waiting_for(tx: Transaction, job: Job) -> str:
    session = tx.need(Session, job.session)
    if session.paused:
        return "the session to be resumed"
    if session.marking:
        return _INTERNAL["build"]
    return (
        _unfit(tx, session, job)
        or _resting(tx, job)
        or _out_of_turn(tx, session, job)
        or _at_cap(tx, session)
        or _no_slot(session, job)
    )


def _unfit(tx: Transaction, session: Session, job: Job) -> str | None:
    if job.kind not in ("run", "build", "op") and not (session.unsaved or session.queued > 1):
        return None
    needed = definitions.of(tx, job.revision).memory if job.revision else 0
    needed = max(needed, checkpoints.replay_memory(tx, session))
    return fits.Fleet(tx).lacks(session.tenant, sessions.setting(session, "device"), needed)


def _resting(tx: Transaction, job: Job) -> str | None:
    revision = tx.need(Revision, job.revision) if job.revision else None
    if revision and deaths.is_resting(revision.deaths, tx.now - (revision.died_at or 0.0)):
        return f"a pause, since {revision.deaths} workers in a row have died running its graph"
    return None


def _out_of_turn(tx: Transaction, session: Session, job: Job) -> str | None:
    if needed := chains.needed_by(tx, [job.id]):
        return f"an output of job {job_id(min(needed))}"
    if job.blocked and job.blocked != queues.PARKED:
        return "the jobs before it in its stream"
    barrier = queues.barrier(tx, session)
    if barrier < job.id:
        first = results.job(tx, barrier)
        unfit = _unfit(tx, session, first)
        return _name(first) + (f", which waits for {unfit}" if unfit else "")
    ahead = session.running or queues.readers(tx, session, barrier, 1)
    if job.barrier and (ahead or queues.first_blocked(tx, session) < job.id):
        return "the jobs submitted before it to end"
    saving = tx.value(_CHECKPOINT_TASK, session=session.id)
    return "a checkpoint of the session's writes" if saving and not session.demand else None


def _name(barrier: Job) -> str:
    if barrier.internal:
        return _INTERNAL[barrier.kind]
    kind = "write" if barrier.kind == "run" else barrier.kind
    return f"the {kind} before it, job {job_id(barrier.id)}"


def _at_cap(tx: Transaction, session: Session) -> str | None:
    cap = tx.need(Tenant, session.tenant).max_devices
    if cap and tenants.devices(tx).get(session.tenant, 0) >= cap:
        return f"one of the tenant's devices, as it is capped at {cap:,}"
    return None


def _no_slot(session: Session, job: Job) -> str:
    if job.suspect:
        return "a worker to itself, since a worker died while holding it"
    if session.home:
        return f"a free slot on the worker {session.home}, which holds the session's unsaved writes"
    return "a free slot on a worker"
