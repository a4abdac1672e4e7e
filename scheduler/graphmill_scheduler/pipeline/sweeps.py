"""What time alone makes due. Each sweep does a bounded amount, so that it holds up no submit."""

from graphmill_scheduler.db.rows import Ending, Revision, Session
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import chains, endings, results
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import blobs, builds

LIMIT = 2000

REMEMBER_SECONDS = 7 * 24 * 3600.0
"""How long a job's record and key outlive its result, so that it can say that it expired."""

_BLOB_OWNERS = ("manifests", "log", "events")
_SESSION_PARTS = ("graphs", "revisions", "variables", "job_groups", "streams", "residents")


def sweep(tx: Transaction, checkpoint_seconds: float) -> bool:
    """Says whether more is due already."""
    overdue = "unsaved_since < ? AND NOT save_due"
    for session in tx.select(Session, overdue, tx.now - checkpoint_seconds):
        session.save_due = True
        tx.stirred.add(session.id)
    unsettled = tx.column("SELECT id FROM sessions WHERE unsettled")
    tx.stirred.update(unsettled)
    _drop_retired(tx)
    builds.expire(tx)
    counts = (_expire_results(tx), _purge_deleted(tx), blobs.collect(tx, LIMIT))
    return bool(unsettled) or LIMIT in counts


def _expire_results(tx: Transaction) -> int:
    sql = "SELECT id, cursor, expired FROM jobs WHERE expires_at <= ? LIMIT ?"
    due = tx.tuples(sql, tx.now, LIMIT)
    if fresh := [(number, cursor) for number, cursor, expired in due if not expired]:
        _drop_tensors(tx, fresh)
        sql = "UPDATE jobs SET expired = true, note = NULL, expires_at = ? WHERE id IN (?*)"
        tx.run(sql, tx.now + REMEMBER_SECONDS, [number for number, _ in fresh])
        tx.effects.forgot = True
    if old := [number for number, _, expired in due if expired]:
        _drop_jobs(tx, old)
    return len(due)


def _purge_deleted(tx: Transaction) -> int:
    count = 0
    for session in tx.select(Session, "state = 'deleted' LIMIT 16"):
        sql = "SELECT id, cursor FROM jobs WHERE session = ? ORDER BY id LIMIT ?"
        jobs = tx.tuples(sql, session.id, LIMIT - count)
        numbers = [number for number, _ in jobs]
        needed = [job for job in results.jobs(tx, numbers) if job.chained]
        endings.end(tx, chains.feed(tx, [Ending.cancelled(job) for job in needed]))
        tx.run("DELETE FROM links WHERE job IN (?*)", numbers)
        _drop_tensors(tx, jobs)
        _drop_jobs(tx, numbers)
        count += len(jobs)
        for table in _BLOB_OWNERS:
            count += _drop_owners(tx, table, session, LIMIT - count)
        if count == LIMIT:
            break
        _drop_session(tx, session)
    return count


def _drop_owners(tx: Transaction, table: str, session: Session, limit: int) -> int:
    owners = tx.column(f"SELECT id FROM {table} WHERE session = ? LIMIT ?", session.id, limit)
    tx.run(f"DELETE FROM {table} WHERE id IN (?*)", owners)
    blobs.release(tx, owners)
    return len(owners)


def _drop_session(tx: Transaction, session: Session) -> None:
    definitions.drop(tx, tx.column("SELECT id FROM revisions WHERE session = ?", session.id))
    for table in _SESSION_PARTS:
        tx.run(f"DELETE FROM {table} WHERE session = ?", session.id)
    tx.stirred.discard(session.id)
    tx.delete(session)


def _drop_retired(tx: Transaction) -> None:
    """A removed graph is kept while a job or a log entry needs it. Its name stays, for listings."""
    unneeded = tx.select(
        Revision,
        "retired AND NOT dropped AND pending = 0 "
        "AND NOT EXISTS (SELECT 1 FROM tasks WHERE tasks.revision = revisions.id) "
        "AND NOT EXISTS "
        "(SELECT 1 FROM log WHERE log.session = revisions.session AND log.revision = revisions.id)",
    )
    for revision in unneeded:
        revision.dropped = True
        definitions.drop(tx, [revision.id])


def _drop_tensors(tx: Transaction, jobs: list[tuple[int, int | None]]) -> None:
    """A job's id owns its inputs' blobs, and its cursor those of its outputs."""
    numbers = [number for number, _ in jobs]
    tx.run("DELETE FROM inputs WHERE job IN (?*)", numbers)
    tx.run("DELETE FROM outcomes WHERE job IN (?*)", numbers)
    blobs.release(tx, numbers + [cursor for _, cursor in jobs if cursor])


def _drop_jobs(tx: Transaction, numbers: list[int]) -> None:
    tx.run("DELETE FROM keys WHERE job IN (?*)", numbers)
    tx.run("DELETE FROM jobs WHERE id IN (?*)", numbers)
