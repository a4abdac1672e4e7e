"""Once a first build shows that its graph writes, the graph's queued jobs become barriers.

Until the last is marked, one of them could be taken for a reader. So the session starts nothing.
"""

from sqlalchemy import select, update

from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.tenants import chores
from graphmill_scheduler.tenants.chores import Chore

_PAGE = Statement(
    select(JOBS.c.id)
    .where(given(JOBS.c.session), JOBS.c.id > param("after"), JOBS.c.id <= param("last"))
    .order_by(JOBS.c.id)
    .limit(param("limit"))
)
_MAKE_BARRIERS = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"), given(JOBS.c.revision), JOBS.c.kind == "run", UNENDED)
    .values(barrier=True)
)


class Mark(Chore):
    session: int
    revision: int
    after: int
    last: int
    """Later jobs are barriers from the start."""


def mark(tx: Transaction, chore: Mark) -> None:
    if (session := tx.get(Session, chore.session)) is None:
        return
    limit = chores.allowance(tx, session.tenant)
    page = tx.column(_PAGE, session=session.id, after=chore.after, last=chore.last, limit=limit)
    tx.run(_MAKE_BARRIERS, ids=page, revision=chore.revision)
    chores.spend(tx, session.tenant, len(page))
    session.marking = len(page) == limit
    tx.changed_sessions.add(session.id)
    if session.marking:
        chore.after = max(page, default=chore.after)
        chores.leave(tx, session.tenant, chore)
