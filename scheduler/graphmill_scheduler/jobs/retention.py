"""Forgetting ended jobs, in two stages: first the result, and a week later the record."""

from bisect import bisect_right
from itertools import accumulate

from msgspec import Struct
from sqlalchemy import delete, func, select, update

from graphmill_models import limits
from graphmill_models.api.jobs import Selection
from graphmill_models.sql.tables import FINGERPRINTS, JOBS, KEYS
from graphmill_scheduler.db.effects import CACHED_SECONDS
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Query, Statement, among, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import pieces, results, selections, steps, stretches
from graphmill_scheduler.jobs.bodies import INPUTS, OUTCOMES
from graphmill_scheduler.tenants import blobs, inline

REMEMBER_SECONDS = 7 * 24 * 3600.0
"""How long a job's record and key outlive its result, so that it can say that it expired."""
_PER_COMMIT = 2000
_BYTES_PER_COMMIT = 8 * limits.MIB


class Kept(Struct, gc=False):
    id: int
    count: int
    session: int
    tenant: str
    cursor: int | None
    expired: bool
    ended_at: float | None


_NAMED = Query(Kept, select(JOBS).where(stretches.NAMED))
_DUE = Query(Kept, select(JOBS).where(JOBS.c.expires_at <= param("now")).limit(param("limit")))
_MARK_EXPIRED = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"))
    .values(params("expires_at"))
    .values(expired=True, note=None)
)
_NOTE_SIZES = Statement(
    select(JOBS.c.tenant, func.length(JOBS.c.note)).where(
        among(JOBS.c.id, "ids"), JOBS.c.note.is_not(None)
    )
)
_DROP_KEYS = Statement(delete(KEYS).where(among(KEYS.c.job, "ids")))
_DROP_FINGERPRINTS = Statement(delete(FINGERPRINTS).where(among(FINGERPRINTS.c.job, "ids")))
_DROP_JOBS = Statement(delete(JOBS).where(among(JOBS.c.id, "ids")))


def expire(tx: Transaction, limit: int) -> int:
    """Takes up to so many jobs to their next stage. Says how many, or `limit` if more are due."""
    found = stretches.first(tx, _DUE, limit, now=tx.now)
    due = found[: _affordable(tx, [job.id for job in found])]
    if cursors := {job.id: job.cursor for job in due if not job.expired}:
        _drop_results(tx, cursors)
        cached_since = tx.now - CACHED_SECONDS
        tx.effects.expired.update(job.tenant for job in due if (job.ended_at or 0) > cached_since)
    if old := [job.id for job in due if job.expired]:
        drop_jobs(tx, old)
    return len(due) if len(due) == len(found) else limit


def delete_results(
    tx: Transaction, tenant: str, chosen: Selection, before: int | None
) -> tuple[int, int | None]:
    """Lets some of those selected expire now. Says how many, and where to go on."""
    numbers, rest = selections.newest(tx, tenant, chosen, before, _PER_COMMIT, have_results=True)
    if (count := _affordable(tx, numbers)) < len(numbers):
        numbers, rest = numbers[:count], numbers[count - 1]
    found = stretches.named(tx, _NAMED, numbers)
    owners = [tx.need(Session, number) for number in {job.session for job in found}]
    spared = {number for session in owners for number in steps.scored_next(tx, session)}
    cursors = {job.id: job.cursor for job in found if job.id not in spared}
    blobs.end_holds(tx, list(filter(None, cursors.values())))
    _drop_results(tx, cursors)
    tx.effects.expired.add(tenant)
    emptied = (job.session for job in found if job.id in cursors)
    selections.record(tx, tenant, "results.delete", chosen, before, emptied)
    return len(cursors), rest


def _affordable(tx: Transaction, numbers: list[int]) -> int:
    """How many of these one commit should drop. To drop part of a body is to write the rest."""
    inputs, outcomes = INPUTS.sizes(tx, numbers), OUTCOMES.sizes(tx, numbers)
    totals = accumulate((inputs.get(n, 0) + outcomes.get(n, 0) for n in numbers), initial=0)
    return min(len(numbers), bisect_right(list(totals), _BYTES_PER_COMMIT))


def _drop_results(tx: Transaction, cursors: dict[int, int | None]) -> None:
    drop_tensors(tx, cursors)
    stretches.change(tx, _MARK_EXPIRED, cursors, expires_at=tx.now + REMEMBER_SECONDS)


def drop_tensors(tx: Transaction, cursors: dict[int, int | None]) -> None:
    """Takes each job's cursor by its id. The id owns the inputs' blobs, the cursor the outputs'.

    Their notes stop counting too, so the caller must clear those, or drop the jobs.
    """
    results.drop_inputs(tx, list(cursors))
    OUTCOMES.drop(tx, cursors)
    notes = tx.tuples(_NOTE_SIZES, ids=list(cursors))
    inline.charge_each(tx, ((tenant, -size) for tenant, size in notes))
    blobs.release(tx, [cursor for cursor in cursors.values() if cursor])


def drop_jobs(tx: Transaction, ids: list[int]) -> None:
    pieces.drop(tx, ids)
    tx.run(_DROP_KEYS, ids=ids)
    tx.run(_DROP_FINGERPRINTS, ids=ids)
    stretches.change(tx, _DROP_JOBS, ids)
