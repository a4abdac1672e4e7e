"""Granting leases, and taking them back."""

from typing import Any, cast

from sqlalchemy import update

from graphmill_models import limits
from graphmill_models.sql.tables import (
    JOBS,
)
from graphmill_scheduler.db.effects import TaskMessage
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.rows import Ending, Job, Session, Task, Tenant, Worker
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import tasks
from graphmill_scheduler.jobs import endings, results, transitions
from graphmill_scheduler.policy.batching import Waiting
from graphmill_scheduler.sessions import checkpoints

MAX_DEATHS = 3

CREDIT_SECONDS = 1.0
"""How much device time a tenant can have saved up by being idle."""

_COUNT_DEATH = Statement(update(JOBS).where(given(JOBS.c.id)).values(deaths=JOBS.c.deaths + 1))


def grant(
    tx: Transaction, session: Session, worker: str, jobs: list[Waiting], estimate: float
) -> None:
    head, numbers = jobs[0], [job.id for job in jobs]
    task = Task(
        tx.next_serial(),
        worker,
        session.id,
        kind=cast(Any, head.kind),
        revision=head.revision,
        version=session.version,
        formats=session.formats,
        barrier=head.barrier,
        alone=head.suspect,
        leased_at=tx.now,
        estimate=estimate,
        jobs=pack(numbers),
    )
    transitions.start(tx, task, numbers)
    session.served = task.id
    if task.barrier or session.unsaved:
        session.home = worker
    _charge(tx, session, tx.need(Worker, worker), estimate)
    _send(tx, task, small=sum(job.size for job in jobs) <= limits.INLINE_BYTES)


def grant_checkpoint(tx: Transaction, session: Session, worker: str, alone: bool = False) -> None:
    """It takes no slot, unless it is to have the worker to itself."""
    session.home = worker
    task = Task(
        tx.next_serial(),
        worker,
        session.id,
        kind="checkpoint",
        revision=None,
        version=session.version,
        formats=session.formats,
        barrier=False,
        alone=alone,
        leased_at=tx.now,
        estimate=0.0,
        jobs=pack([]),
    )
    _send(tx, task, small=True)


def close(tx: Transaction, task: Task, seconds: float) -> list[Job]:
    """Ends a lease, charges its tenant, and gives those of its jobs that are still running."""
    tx.delete(task)
    tx.changed_sessions.add(task.session)
    tenant = tx.need(Tenant, tx.need(Session, task.session).tenant)
    tenant.used += (seconds - task.estimate) / tenant.weight
    tenant.device_seconds += seconds
    return [job for job in results.jobs(tx, task.numbers) if job.status == "running"]


def revoke(tx: Transaction, task: Task, *, suspect: bool, death: str | None = None) -> None:
    """Takes back a lease. Only a reported death counts against what the worker held."""
    jobs = close(tx, task, 0.0)
    if death is None:
        requeue(tx, jobs, suspect=suspect)
    elif task.kind == "checkpoint":
        session = tx.need(Session, task.session)
        checkpoints.replay_failed(tx, session, f"its worker died ({death})")
    else:
        blame(tx, task, jobs, death)


def blame(tx: Transaction, task: Task, jobs: list[Job], death: str) -> None:
    """Makes suspects of a closed task's jobs. A death counts against one that ran alone."""
    if task.alone and jobs:
        [job] = jobs
        tx.run(_COUNT_DEATH, id=job.id)
        if job.deaths + 1 >= MAX_DEATHS:
            reason = f"it was run alone {MAX_DEATHS} times, and its worker died each time: {death}"
            endings.end(tx, [Ending.failed(job, reason)])
            return
    requeue(tx, jobs, suspect=True)


def requeue(tx: Transaction, jobs: list[Job], *, suspect: bool) -> None:
    """Running jobs of one session go back to their places, unless they are no longer wanted."""
    transitions.requeue(tx, [job for job in jobs if not job.cancelling], suspect=suspect)
    endings.end(tx, [Ending.cancelled(job) for job in jobs if job.cancelling])


def _charge(tx: Transaction, session: Session, worker: Worker, estimate: float) -> None:
    """In advance, so that running tasks count towards fair shares. `close` corrects it."""
    tenant = tx.need(Tenant, session.tenant)
    tenant.used = max(tenant.used, worker.virtual_time - CREDIT_SECONDS)
    worker.virtual_time = max(worker.virtual_time, tenant.used)
    tenant.used += estimate / tenant.weight


def _send(tx: Transaction, task: Task, *, small: bool) -> None:
    tx.insert(task)
    payload = pack(tasks.message(tx, task)) if small else None
    if payload and len(payload) > limits.INLINE_BYTES:
        payload = None
    tx.effects.leases.append(TaskMessage(task.worker, task.id, task.kind, payload))
