"""A graph's first build is a job that no user sees, so no count that users see may include it.

The stored counts do include it, since it takes its turn like any other job.
"""

from sqlalchemy import func, select

from graphmill_models.sql.tables import REVISIONS, SESSIONS, TASKS
from graphmill_scheduler.db.rows import Session, Tenant
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction

_unended = select(func.count()).where(REVISIONS.c.session == SESSIONS.c.id, REVISIONS.c.building)
_running = select(func.count()).where(
    TASKS.c.session == SESSIONS.c.id, TASKS.c.kind == "build", TASKS.c.barrier
)

RUNNING = _running.correlate(SESSIONS).scalar_subquery()
QUEUED = _unended.correlate(SESSIONS).scalar_subquery() - RUNNING
"""Both are for a query of sessions that have jobs."""

_OF_SESSION = Statement(select(QUEUED, RUNNING).where(given(SESSIONS.c.id)))
_QUEUED_IN_TENANT = Statement(
    select(func.sum(QUEUED)).where(given(SESSIONS.c.tenant), SESSIONS.c.queued > 0)
)


def of_session(tx: Transaction, session: Session) -> tuple[int, int]:
    """How many are queued, and how many running."""
    if not session.queued and not session.running:
        return 0, 0
    [(queued, running)] = tx.tuples(_OF_SESSION, id=session.id)
    return queued, running


def waiting_without(tx: Transaction, tenant: Tenant) -> int:
    """The tenant's waiting jobs, less its queued first builds."""
    builds = tenant.waiting and tx.value(_QUEUED_IN_TENANT, tenant=tenant.name)
    return tenant.waiting - int(builds or 0)
