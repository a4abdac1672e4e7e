"""Granting leases, and taking them back."""

from itertools import chain
from typing import Any, cast

from graphmill_models import limits
from graphmill_scheduler.db.effects import TaskMessage
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.rows import Ending, Job, Session, Task, Tenant, Worker
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import rosters, tasks
from graphmill_scheduler.fleet.rosters import slices_of
from graphmill_scheduler.jobs import endings, pins, results, transitions
from graphmill_scheduler.policy import slices
from graphmill_scheduler.policy.batching import Waiting
from graphmill_scheduler.policy.demands import SLOTS, Assignment, may_serve
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import usage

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
    if head.kind == "run" and not head.barrier and definitions.generates(tx, head.revision):
        task.room = len(jobs)  # Its worker soon says how many more it would take.
    transitions.start(tx, task, jobs)
    session.served = task.id
    if task.barrier or session.unsaved:
        session.home = worker.id
    _charge(tx, session, worker, estimate)
    if after := slices.after_lease(slices_of(worker.slices), demand.claim, worker.memory):
        worker.slices = pack(after)
    _send(tx, task, jobs)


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
    _send(tx, task, [])


def close(tx: Transaction, task: Task, seconds: float) -> list[Job]:
    """Ends a lease, charges its tenant, and gives those of its jobs that are still running."""
    return close_with(tx, task, jobs_of(tx, [task])[0], seconds)


def close_with(
    tx: Transaction, task: Task, jobs: list[Job], seconds: float, transfers: float = 0.0
) -> list[Job]:
    """Likewise, for a caller that has read its jobs."""
    if not task.payers:
        usage.note_payers(task, jobs)
    settle(tx, task, seconds, transfers)
    tx.changed_sessions.add(task.session)
    return [job for job in jobs if job.status == "running"]


def jobs_of(tx: Transaction, leased: list[Task]) -> list[list[Job]]:
    """Each task's, in one read."""
    held = [sorted(task.numbers) for task in leased]
    found = {job.id: job for job in results.jobs(tx, list(chain(*held)))}
    return [list(filter(None, map(found.get, numbers))) for numbers in held]


def settle(tx: Transaction, task: Task, seconds: float, transfers: float = 0.0) -> None:
    """Ends a lease and charges its tenant, leaving its jobs as they are."""
    tx.delete(task)
    rosters.changed(tx, task.worker)
    _correct_charge(tx, task, seconds, transfers)


def renew(tx: Transaction, task: Task, seconds: float) -> None:
    """A generating task begins another turn, which is charged and timed as a new lease is."""
    session = tx.need(Session, task.session)
    _correct_charge(tx, task, seconds)
    session.served, task.leased_at, task.payers = tx.next_serial(), tx.now, None
    rosters.changed(tx, task.worker)
    _charge(tx, session, tx.need(Worker, task.worker), task.estimate)


def extend(tx: Transaction, task: Task, jobs: list[Waiting]) -> None:
    """More jobs join a generating task."""
    transitions.start(tx, task, jobs)
    task.jobs = pack(task.numbers + [job.id for job in jobs])


def seconds_held(tx: Transaction, task: Task) -> float:
    return max(0.0, tx.now - task.leased_at)


def requeue(tx: Transaction, jobs: list[Job], piece: int | None = None) -> None:
    """Running jobs of one session go back to their places, unless they are no longer wanted."""
    transitions.requeue(tx, [job for job in jobs if not job.cancelling], piece)
    endings.end(tx, [Ending.cancelled(job) for job in jobs if job.cancelling])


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


def _correct_charge(tx: Transaction, task: Task, seconds: float, transfers: float = 0.0) -> None:
    tenant = tx.need(Tenant, tx.need(Session, task.session).tenant)
    if tx.need(Worker, task.worker).tenant is None:
        # Tasks that mostly move bytes could otherwise keep every slot, at next to no charge.
        taken = max(seconds, transfers / SLOTS)
        tenant.used += (taken - task.estimate) / tenant.weight
    usage.charge(tx, task, seconds)


def _send(tx: Transaction, task: Task, jobs: list[Waiting]) -> None:
    dedicated_to = tx.need(Worker, task.worker).tenant
    tenant = tx.need(Tenant, tx.need(Session, task.session).tenant)
    # Every lease comes through here, so a mistake in placement fails a job and leaks nothing.
    if not may_serve(dedicated_to, tenant.name, tenant.confined):
        raise RuntimeError(f"the worker {task.worker} may not serve the tenant {tenant.name!r}")
    tx.insert(task)
    rosters.changed(tx, task.worker)
    payload = None if dedicated_to else _payload(tx, task, jobs)
    tx.effects.leases.append(TaskMessage(task.worker, task.id, task.kind, payload))


def _payload(tx: Transaction, task: Task, jobs: list[Waiting]) -> bytes | None:
    """None for a task that is too large for the broker. Its worker fetches that."""
    if sum(job.size for job in jobs) > limits.INLINE_BYTES:
        return None
    works = tasks.unended_works(tx, task, task.numbers, [job.id for job in jobs if job.chained])
    payload = pack(tasks.message(tx, task, works))
    return payload if len(payload) <= limits.INLINE_BYTES else None
