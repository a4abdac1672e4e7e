"""Granting leases, and taking them back."""

from typing import Any, cast

from graphmill_models import limits
from graphmill_scheduler.db.effects import TaskMessage
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Ending, Job, Session, Task, Tenant, Worker
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import tasks
from graphmill_scheduler.jobs import endings, pins, results, transitions
from graphmill_scheduler.policy import slices
from graphmill_scheduler.policy.batching import Waiting
from graphmill_scheduler.policy.placement import SLOTS, Assignment, may_serve
from graphmill_scheduler.policy.slices import Slice

CREDIT_SECONDS = 1.0
"""How much device time a tenant can have saved up by being idle."""


def grant(
    tx: Transaction, session: Session, assignment: Assignment, jobs: list[Waiting], estimate: float
) -> None:
    demand, head, numbers = assignment.demand, jobs[0], [job.id for job in jobs]
    worker = tx.need(Worker, assignment.worker)
    task = Task(
        tx.next_serial(),
        worker.id,
        session.id,
        kind=cast(Any, head.kind),
        revision=head.revision,
        version=(pins.seen_by(session, head.id) or session).version,
        formats=session.formats,
        barrier=head.barrier,
        alone=demand.alone,
        leased_at=tx.now,
        estimate=estimate,
        jobs=pack(numbers),
    )
    transitions.start(tx, task, numbers)
    session.served = task.id
    if task.barrier or session.unsaved:
        session.home = worker.id
    _charge(tx, session, worker, estimate)
    if after := slices.after_lease(slices_of(worker.slices), demand.claim, worker.memory):
        worker.slices = pack(after)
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


def close(tx: Transaction, task: Task, seconds: float, transfers: float = 0.0) -> list[Job]:
    """Ends a lease, charges its tenant, and gives those of its jobs that are still running."""
    settle(tx, task, seconds, transfers)
    tx.changed_sessions.add(task.session)
    return [job for job in results.jobs(tx, task.numbers) if job.status == "running"]


def settle(tx: Transaction, task: Task, seconds: float, transfers: float = 0.0) -> None:
    """Ends a lease and charges its tenant, leaving its jobs as they are."""
    tx.delete(task)
    tenant = tx.need(Tenant, tx.need(Session, task.session).tenant)
    if tx.need(Worker, task.worker).tenant is None:
        # Tasks that mostly move bytes could otherwise keep every slot, at next to no charge.
        taken = max(seconds, transfers / SLOTS)
        tenant.used += (taken - task.estimate) / tenant.weight
    tenant.device_seconds += seconds


def seconds_held(tx: Transaction, task: Task) -> float:
    return max(0.0, tx.now - task.leased_at)


def requeue(tx: Transaction, jobs: list[Job], piece: int | None = None) -> None:
    """Running jobs of one session go back to their places, unless they are no longer wanted."""
    transitions.requeue(tx, [job for job in jobs if not job.cancelling], piece)
    endings.end(tx, [Ending.cancelled(job) for job in jobs if job.cancelling])


def slices_of(stored: bytes | None) -> list[Slice]:
    return unpack(list[Slice], stored) if stored else []


def _charge(tx: Transaction, session: Session, worker: Worker, estimate: float) -> None:
    """In advance, so that running tasks count towards fair shares. `settle` corrects it."""
    tenant = tx.need(Tenant, session.tenant)
    debt, tenant.debt = tenant.debt, 0.0
    if worker.tenant:  # No other tenant could have had this time.
        tenant.used += debt
        return
    tenant.served = session.served
    tenant.used = max(tenant.used, worker.virtual_time - CREDIT_SECONDS) + debt
    # Whoever waits out a slice is not idle, and keeps all that it is owed.
    own = (s for s in slices_of(worker.slices) if s.claim.session == session.id)
    if not any(s.holds(tx.now, running=True) for s in own):
        worker.virtual_time = max(worker.virtual_time, tenant.used)
    tenant.used += estimate / tenant.weight


def _send(tx: Transaction, task: Task, *, small: bool) -> None:
    dedicated_to = tx.need(Worker, task.worker).tenant
    tenant = tx.need(Tenant, tx.need(Session, task.session).tenant)
    # Every lease comes through here, so a mistake in placement fails a job and leaks nothing.
    if not may_serve(dedicated_to, tenant.name, tenant.confined):
        raise RuntimeError(f"the worker {task.worker} may not serve the tenant {tenant.name!r}")
    tx.insert(task)
    payload = pack(tasks.message(tx, task)) if small and not dedicated_to else None
    if payload and len(payload) > limits.INLINE_BYTES:
        payload = None
    tx.effects.leases.append(TaskMessage(task.worker, task.id, task.kind, payload))
