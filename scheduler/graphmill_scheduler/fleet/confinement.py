"""Confining a tenant to the workers that are dedicated to it.

Placement keeps its new tasks from shared workers. What they hold already is taken back here, as if
they had left: an operator who has confined a tenant should not have to wait for a long job.
"""

from sqlalchemy import or_, select

from graphmill_models.api.fleet import SetTenant, TenantInfo
from graphmill_models.sql.tables import SESSIONS, TASKS
from graphmill_scheduler.db.rows import Session, Task, Worker
from graphmill_scheduler.db.statements import Query, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.tenants import tenants

_of_tenant = given(SESSIONS.c.tenant)
_TASKS = Query(
    Task, select(TASKS).where(TASKS.c.session.in_(select(SESSIONS.c.id).where(_of_tenant)))
)
_PLACED_OR_WAITING = Query(
    Session,
    select(SESSIONS).where(
        _of_tenant, or_(SESSIONS.c.home.is_not(None), SESSIONS.c.demand.is_not(None))
    ),
)


def configure(tx: Transaction, name: str, request: SetTenant) -> TenantInfo:
    """Sets a tenant's weight, limits or confinement."""
    tenant = tenants.configure(tx, name, request)
    if request.confined is not None:
        _place_anew(tx, name, request.confined)
    return tenant


def _place_anew(tx: Transaction, name: str, confined: bool) -> None:
    def must_give_up(worker: str) -> bool:
        return confined and tx.need(Worker, worker).tenant is None

    tx.effects.confinement_changed = True
    for task in tx.select(_TASKS, tenant=name):
        if must_give_up(task.worker):
            leases.requeue(tx, leases.close(tx, task, 0.0))
            tx.effects.nudged.add(task.worker)
    for session in tx.select(_PLACED_OR_WAITING, tenant=name):
        if session.home and must_give_up(session.home):
            session.home = None
        tx.changed_sessions.add(session.id)
