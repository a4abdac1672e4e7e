"""Jobs that cannot be leased for now step aside, so that they hold up no other graph's.

That is so when their graph fits no worker, or rests after killing several. A parked job counts as
blocked, so it keeps its place: no later write passes it, and its deadline still holds.
"""

from sqlalchemy import func, select, update

from graphmill_models.sql.tables import JOBS, REVISIONS
from graphmill_scheduler.db.rows import Revision, Session
from graphmill_scheduler.db.statements import Query, Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import queues, stretches
from graphmill_scheduler.jobs.queues import BLOCKED, PARKED
from graphmill_scheduler.pipeline import fronts

PAGE = 1024

GRAPHS_PER_SWEEP = 32
"""They are drawn at random, so that one which stays parked hides no other."""

_WATCHED = Query(
    Revision,
    select(REVISIONS).where(REVISIONS.c.parked).order_by(func.random()).limit(param("limit")),
)
_PARKED_JOBS = Statement(
    select(JOBS.c.id)
    .where(given(JOBS.c.session, JOBS.c.revision), BLOCKED, JOBS.c.blocked == PARKED)
    .limit(param("limit"))
)
_SET_BLOCKED = Statement(update(JOBS).where(among(JOBS.c.id, "ids")).values(blocked=param("to")))


def park(tx: Transaction, session: Session, revision: Revision) -> bool:
    """Parks the graph's readers among a page from the front. Says whether the page was full."""
    readers = queues.readers(tx, session, queues.barrier(tx, session), PAGE)
    own = [job for job in readers if job.revision == revision.id]
    tx.run(_SET_BLOCKED, ids=stretches.own_rows(tx, own), to=PARKED)
    revision.parked = True
    return len(readers) == PAGE


def release(tx: Transaction) -> bool:
    """Brings back a page of the jobs whose graphs can run again. Says whether more are due."""
    room, watched = PAGE, tx.select(_WATCHED, limit=GRAPHS_PER_SWEEP)
    for revision in watched:
        session = tx.need(Session, revision.session)
        if revision.pending and (
            fronts.is_resting(tx, revision) or fronts.fits_no_worker(tx, session, revision)
        ):
            continue
        ids = tx.column(_PARKED_JOBS, session=session.id, revision=revision.id, limit=room)
        tx.run(_SET_BLOCKED, ids=ids, to=0)
        tx.changed_sessions.add(session.id)
        if not (room := room - len(ids)):
            return True
        revision.parked = False
    return room < PAGE and len(watched) == GRAPHS_PER_SWEEP
