"""Forgetting ended jobs, in two stages: first the result, and a week later the record."""

from sqlalchemy import delete, func, select, update

from graphmill_models.sql.tables import FINGERPRINTS, JOBS, KEYS, OUTCOMES
from graphmill_scheduler.db.effects import CACHED_SECONDS
from graphmill_scheduler.db.statements import Statement, among, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results
from graphmill_scheduler.tenants import blobs, inline

REMEMBER_SECONDS = 7 * 24 * 3600.0
"""How long a job's record and key outlive its result, so that it can say that it expired."""

_DUE = Statement(
    select(*JOBS.c["id", "cursor", "expired", "tenant", "ended_at"])
    .where(JOBS.c.expires_at <= param("now"))
    .limit(param("limit"))
)
_MARK_EXPIRED = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"))
    .values(params("expires_at"))
    .values(expired=True, note=None)
)
_DROP_OUTCOMES = inline.dropping(OUTCOMES, among(OUTCOMES.c.job, "ids"))
_NOTE_SIZES = Statement(
    select(JOBS.c.tenant, func.length(JOBS.c.note)).where(
        among(JOBS.c.id, "ids"), JOBS.c.note.is_not(None)
    )
)
_DROP_KEYS = Statement(delete(KEYS).where(among(KEYS.c.job, "ids")))
_DROP_FINGERPRINTS = Statement(delete(FINGERPRINTS).where(among(FINGERPRINTS.c.job, "ids")))
_DROP_JOBS = Statement(delete(JOBS).where(among(JOBS.c.id, "ids")))


def expire(tx: Transaction, limit: int) -> int:
    """Takes up to so many jobs to their next stage, and says how many."""
    due = tx.tuples(_DUE, now=tx.now, limit=limit)
    if cursors := {number: cursor for number, cursor, expired, *_ in due if not expired}:
        drop_tensors(tx, cursors)
        tx.run(_MARK_EXPIRED, ids=list(cursors), expires_at=tx.now + REMEMBER_SECONDS)
        cached_since = tx.now - CACHED_SECONDS
        tx.effects.expired.update(tenant for *_, tenant, ended_at in due if ended_at > cached_since)
    if old := [number for number, _, expired, *_ in due if expired]:
        drop_jobs(tx, old)
    return len(due)


def drop_tensors(tx: Transaction, cursors: dict[int, int | None]) -> None:
    """Takes each job's cursor by its id. The id owns the inputs' blobs, the cursor the outputs'.

    Their notes stop counting too, so the caller must clear those, or drop the jobs.
    """
    results.drop_inputs(tx, list(cursors))
    inline.drop(tx, _DROP_OUTCOMES, ids=list(cursors))
    notes = tx.tuples(_NOTE_SIZES, ids=list(cursors))
    inline.charge_each(tx, ((tenant, -size) for tenant, size in notes))
    blobs.release(tx, [cursor for cursor in cursors.values() if cursor])


def drop_jobs(tx: Transaction, ids: list[int]) -> None:
    tx.run(_DROP_KEYS, ids=ids)
    tx.run(_DROP_FINGERPRINTS, ids=ids)
    tx.run(_DROP_JOBS, ids=ids)
