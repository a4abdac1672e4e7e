"""What the fleet could run, whether or not it is busy."""

from sqlalchemy import func, select

from graphmill_models.sql.tables import SESSIONS, WORKERS
from graphmill_scheduler.db.rows import Session, Tenant, Worker
from graphmill_scheduler.db.statements import Statement, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import rosters
from graphmill_scheduler.policy.demands import Hardware, may_serve
from graphmill_scheduler.sessions import sessions

_LARGEST_OF_EACH_KIND = Statement(
    select(*WORKERS.c["device", "arch"], func.max(WORKERS.c.memory), WORKERS.c.tenant)
    .where(WORKERS.c.state == "active")
    .group_by(*WORKERS.c["device", "arch", "tenant"])
)
_WANTING_MORE = Statement(
    select(SESSIONS.c.id)
    .where(SESSIONS.c.demand.is_not(None), given(SESSIONS.c.wants_pool))
    .where(SESSIONS.c.wants_memory > param("memory"))
)


def largest_budget(tx: Transaction, session: Session) -> int | None:
    """Among the workers that the session may use. None if there are none."""
    device, confined = sessions.setting(session, "device"), tx.need(Tenant, session.tenant).confined
    allowed = (k for k in _kinds(tx) if may_serve(k.dedicated_to, session.tenant, confined))
    return max((kind.memory for kind in allowed if kind.matches(device)), default=None)


def changed(tx: Transaction, worker: Worker) -> None:
    """A worker has come or gone. Sessions whose next job may now fit none must look again."""
    rosters.changed(tx, worker.id)
    kinds = _kinds(tx)
    for pool in rosters.hardware_of(worker).pools:
        if budgets := [kind for kind in kinds if pool in kind.pools]:
            # Every tenant can count on the shared workers, but not on those dedicated to others.
            shared = [kind.memory for kind in budgets if not kind.dedicated_to]
            surely = max(shared, default=min(kind.memory for kind in budgets))
            tx.changed_sessions.update(tx.column(_WANTING_MORE, wants_pool=pool, memory=surely))


def _kinds(tx: Transaction) -> list[Hardware]:
    return [Hardware(*row) for row in tx.tuples(_LARGEST_OF_EACH_KIND)]
