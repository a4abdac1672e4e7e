"""The tasks of a worker that died: finding the job that killed it, and charging its tenant."""

from sqlalchemy import update

from graphmill_models.api.protocol import Overstay
from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.rows import Ending, Job, Revision, Session, Task, Tenant, Worker
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import endings
from graphmill_scheduler.policy.deaths import MAX_DEATHS, RESTART_SECONDS, piece
from graphmill_scheduler.sessions import checkpoints
from graphmill_scheduler.tenants import usage

_COUNT_DEATH = Statement(update(JOBS).where(given(JOBS.c.id)).values(deaths=JOBS.c.deaths + 1))


def crashed(tx: Transaction, tasks: list[Task], cause: str, holder: int | None) -> None:
    """`holder` is the task that held the device. The others are only most likely innocent.

    So their jobs are suspects too, but their batches stay whole and their tenants pay nothing.
    """
    for task in tasks:
        jobs = leases.close(tx, task, 0.0)
        if holder not in (None, task.id):
            leases.requeue(tx, jobs, piece=len(jobs))
            continue
        session = tx.need(Session, task.session)
        if tx.need(Worker, task.worker).tenant is None:  # Otherwise it held up no other tenant.
            lost = leases.seconds_held(tx, task) + RESTART_SECONDS
            _add_debt(tx, session.tenant, lost)
            usage.charge(tx, task, lost)
        _count_against_graph(tx, task.revision)
        if task.kind == "checkpoint":
            checkpoints.replay_failed(tx, session, f"its worker died ({cause})")
        else:
            blame(tx, task, jobs, cause)


def overstayed(tx: Transaction, task: Overstay) -> None:
    """A restart to stop a job holds up the others as long as a crash does, so it costs the same."""
    if (tenant := tx.get(Tenant, task.tenant)) and tenant.state == "active":
        revision = tx.get(Revision, task.revision) if task.revision else None
        session = tx.need(Session, revision.session).name if revision else None
        _add_debt(tx, task.tenant, RESTART_SECONDS)
        usage.charge_tenant(tx, task.tenant, session, RESTART_SECONDS)
        _count_against_graph(tx, task.revision)


def vanished(tx: Transaction, tasks: list[Task]) -> None:
    """A box that falls silent has most often lost its power or network, so nobody is blamed."""
    for task in tasks:
        suspect(tx, task, leases.close(tx, task, 0.0))


def suspect(tx: Transaction, task: Task, jobs: list[Job]) -> None:
    """Sequences are slow one by one, so they are first tried again together."""
    stay_together = task.generates and not task.alone
    leases.requeue(tx, jobs, len(jobs) if stay_together else piece(len(jobs)))


def blame(tx: Transaction, task: Task, jobs: list[Job], cause: str) -> None:
    """Makes suspects of a closed task's jobs. A death counts against one that ran alone."""
    if task.alone and len(task.numbers) == len(jobs) == 1:
        [job] = jobs
        tx.run(_COUNT_DEATH, id=job.id)
        if job.deaths + 1 >= MAX_DEATHS:
            reason = f"it was run alone {MAX_DEATHS} times, and its worker died each time: {cause}"
            endings.end(tx, [Ending.failed(job, reason)])
            return
    suspect(tx, task, jobs)


def _add_debt(tx: Transaction, tenant_name: str, seconds: float) -> None:
    """Kept apart from `used`, from which the next worker starts: that would forgive it at once."""
    tenant = tx.need(Tenant, tenant_name)
    tenant.debt += seconds / tenant.weight
    tenant.served = tx.next_serial()


def _count_against_graph(tx: Transaction, revision_id: int | None) -> None:
    if revision := revision_id and tx.get(Revision, revision_id):
        revision.deaths += 1
        revision.died_at = tx.now
