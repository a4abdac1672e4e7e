"""What depends on a training step: the checkpoints and evaluations that were queued behind it.

They stand for the values after that step. Without it they would save or score other values under
the same name, so they are cancelled with it.
"""

from sqlalchemy import update

from graphmill_models.api.variables import KeepBest
from graphmill_models.ids import job_id, job_number
from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.packing import storable, unpack
from graphmill_scheduler.db.rows import JOB_COLUMNS, Ending, Job, Session
from graphmill_scheduler.db.statements import Query, Statement, among, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import queues, stretches
from graphmill_scheduler.jobs.bodies import INPUTS
from graphmill_scheduler.sessions import definitions, stops

_MOST_DEPENDENTS = 50_000
_DEPENDENTS = Query(
    Job,
    JOB_COLUMNS.where(among(JOBS.c.after_step, "steps"), JOBS.c.after_step.is_not(None))
    .where(JOBS.c.status == "queued")
    .limit(param("limit")),
)
_DEPEND = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"), JOBS.c.id > param("after_step"))
    .values(params("after_step"))
)


def depend_on_last(tx: Transaction, session: Session, jobs: list[int]) -> None:
    if session.last_step:
        stretches.change(tx, _DEPEND, jobs, after_step=session.last_step)


def dependents(tx: Transaction, lost: list[Job]) -> list[Ending]:
    """How the jobs that depend on any of these end, now that these will not take effect."""
    runs = [job for job in lost if job.kind == "run" and job.revision]
    trains = {n: definitions.of(tx, n or 0).training for n in {job.revision for job in runs}}
    numbers = [job.id for job in runs if trains[job.revision]]
    found = stretches.first(tx, _DEPENDENTS, _MOST_DEPENDENTS, steps=numbers) if numbers else []
    reason = "the training step before it did not run"
    return [Ending.cancelled(job, reason) for job in found]


def scored_next(tx: Transaction, session: Session) -> list[int]:
    """The jobs whose results the session's next barrier reads, if that is a `keep_best`."""
    first = queues.barrier(tx, session)
    if first == queues.NEVER or queues.at(tx, first).kind != "keep_best":
        return []
    return list(map(job_number, unpack(KeepBest, INPUTS.raw(tx, first)).jobs))


def stop_at_failures(tx: Transaction, endings: list[Ending]) -> list[Job]:
    """Stops the sessions whose graphs ask for that, and gives the failed jobs that did so."""
    stopping = []
    for ending in endings:
        job, error = ending.job, ending.outcome.error
        if ending.outcome.status != "failed" or job.kind != "run" or job.revision is None:
            continue
        if definitions.of(tx, job.revision).options.stop_on_failure:
            reason = f"job {job_id(job.id)} failed: {error.error if error else 'no reason given'}"
            stop(tx, tx.need(Session, job.session), job.id, reason)
            stopping.append(job)
    return stopping


def stop(tx: Transaction, session: Session, after: int, reason: str) -> None:
    stops.begin(session, after, storable(reason), queues.barrier(tx, session))
