"""Deleting a session. It is gone at once for everyone; its data goes a little at a time."""

from sqlalchemy import delete, func, select

from graphmill_models.sql import tables
from graphmill_models.sql.tables import JOBS, MANIFESTS, REVISIONS, SESSIONS, TASKS
from graphmill_scheduler.db.rows import Ending, Session, Task
from graphmill_scheduler.db.statements import Query, Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import chains, endings, results, retention, stretches, transitions
from graphmill_scheduler.sessions import definitions, manifests, sessions
from graphmill_scheduler.tenants import audit, blobs, inline, usage

_OLDEST_TASK = Statement(select(func.min(TASKS.c.id)).where(given(TASKS.c.worker)))
_DELETED = Query(Session, select(SESSIONS).where(SESSIONS.c.state == "deleted").limit(16))
_OLDEST_JOBS = Query(
    retention.Kept,
    select(JOBS).where(given(JOBS.c.session)).order_by(JOBS.c.id).limit(param("limit")),
)
_REVISIONS = Statement(select(REVISIONS.c.id).where(given(REVISIONS.c.session)))

_FIND_AND_DROP_BLOB_OWNERS = [
    (
        Statement(select(table.c.id).where(given(table.c.session)).limit(param("limit"))),
        inline.dropping(table, among(table.c.id, "ids")),
    )
    for table in (tables.LOG, tables.EVENTS, tables.DRAFTS)
]
_MANIFESTS = Statement(
    select(MANIFESTS.c.id).where(given(MANIFESTS.c.session)).limit(param("limit"))
)
_DROP_THE_REST = [
    Statement(delete(table).where(given(table.c.session)))
    for table in (
        tables.GRAPHS,
        tables.REVISIONS,
        tables.VARIABLES,
        tables.GROUPS,
        tables.STREAMS,
        tables.RESIDENTS,
    )
]


def delete_session(tx: Transaction, tenant: str, name: str) -> None:
    if (session := tx.named(Session, "tenant", tenant, name)) is None:
        return
    info = sessions.describe(tx, tenant, name)
    detail = f"created by {info.created_by}" if info.created_by else None
    audit.record(tx, tenant, "session.delete", name, None, detail, info.queued + info.running)
    tasks = tx.owned(Task, "session", session.id)
    # No report will say what these took. A worker's oldest has had its device, and the rest not.
    begun = {tx.value(_OLDEST_TASK, worker=task.worker) for task in tasks}
    for task in tasks:
        tx.effects.nudged.add(task.worker)
        usage.note_payers(task, results.jobs(tx, task.numbers))
        leases.settle(tx, task, leases.seconds_held(tx, task) if task.id in begun else 0.0)
    usage.flush(tx, [session])
    transitions.abandon(tx, session)
    session.state, session.name, session.unsaved = "deleted", None, 0
    session.demand = session.home = session.unsaved_since = session.pins = None
    tx.effects.deleted.add(tenant)
    sessions.nudge_residents(tx, session)


def purge(tx: Transaction, limit: int) -> int:
    """Removes up to so many rows of deleted sessions, and says how many."""
    count = 0
    for session in tx.select(_DELETED):
        if (count := count + purge_session(tx, session, limit - count)) == limit:
            break
    return count


def purge_session(tx: Transaction, session: Session, limit: int) -> int:
    """Likewise for one. If it has fewer, its own row goes too."""
    count = _purge_jobs(tx, session, limit)
    for find, drop in _FIND_AND_DROP_BLOB_OWNERS:
        owners = tx.column(find, session=session.id, limit=limit - count)
        inline.drop(tx, drop, ids=owners)
        blobs.end_holds(tx, owners)
        blobs.release(tx, owners)
        count += len(owners)
    saved = tx.column(_MANIFESTS, session=session.id, limit=limit - count)
    blobs.end_holds(tx, saved)
    manifests.drop(tx, saved)
    if (count := count + len(saved)) < limit:
        revisions = tx.column(_REVISIONS, session=session.id)
        blobs.end_holds(tx, revisions)
        definitions.drop(tx, revisions)
        for drop in _DROP_THE_REST:
            tx.run(drop, session=session.id)
        tx.changed_sessions.discard(session.id)
        tx.delete(session)
    return count


def _purge_jobs(tx: Transaction, session: Session, limit: int) -> int:
    oldest = stretches.first(tx, _OLDEST_JOBS, limit, session=session.id)
    cursors = {job.id: job.cursor for job in oldest}
    numbers = list(cursors)
    # One that has ended has handed on its own outcome, or left a chore that will.
    needed_elsewhere = [j for j in results.jobs(tx, numbers) if j.chained and not cursors[j.id]]
    endings.end(tx, chains.feed(tx, [Ending.cancelled(job) for job in needed_elsewhere]))
    chains.unlink(tx, numbers)
    blobs.end_holds(tx, [*numbers, *filter(None, cursors.values())])
    retention.drop_tensors(tx, cursors)
    retention.drop_jobs(tx, numbers)
    return len(numbers)
