"""Cancelling jobs. A reader ends at once; a leased writer only when its worker says so."""

from functools import lru_cache

from sqlalchemy import select, update

from graphmill_models.api.jobs import Selection
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.rows import JOB_COLUMNS, Ending, Group, Job, Session
from graphmill_scheduler.db.statements import Query, Statement, among, given, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import endings, groups, results, selections
from graphmill_scheduler.jobs.queues import NEVER, UNENDED
from graphmill_scheduler.jobs.selections import Filters

Progress = tuple[int, int | None]
"""How many jobs one commit cancelled, and the `before` of the next, if there must be one."""

_PER_COMMIT = 5000
_READ_PER_COMMIT = 50_000

_FLAG_CANCELLING = Statement(update(JOBS).where(among(JOBS.c.id, "ids")).values(cancelling=True))
_UNENDED_IN_GROUP = Query(Job, JOB_COLUMNS.where(groups.IN_PLACES, UNENDED))
_EXPIRE_IN_GROUP = Statement(
    update(JOBS).where(groups.IN_PLACES, ~UNENDED).values(params("expires_at"))
)

_newest_first = select(JOBS.c.id).where(JOBS.c.id < param("before")).order_by(JOBS.c.id.desc())
_nth_newest = _newest_first.limit(1).offset(param("passed"))
_NTH_NEWEST = Statement(_nth_newest)
_NTH_NEWEST_IN_SESSION = Statement(_nth_newest.where(given(JOBS.c.session)))


@lru_cache(maxsize=256)
def _unended(filters: Filters) -> Statement:
    chosen = _newest_first.where(filters.condition(), UNENDED, JOBS.c.id >= param("floor"))
    return Statement(chosen.limit(param("limit")))


def cancel(tx: Transaction, tenant: str, public_id: str) -> Status:
    job = results.find(tx, tenant, public_id)
    if not Status(job.status).ended:
        _cancel(tx, [job])
    return Status(results.job(tx, job.id).status)


def cancel_some(tx: Transaction, tenant: str, chosen: Selection, before: int | None) -> Progress:
    """Cancels the newest of those selected, so that no writer starts for an earlier one's end."""
    filters, values = selections.parse(tx, tenant, chosen)
    before = NEVER if before is None else before
    floor = 0 if chosen.ids else _floor(tx, values["session"], before)
    numbers = tx.column(_unended(filters), **values, floor=floor, before=before, limit=_PER_COMMIT)
    _cancel(tx, results.jobs(tx, numbers))
    return len(numbers), numbers[-1] if len(numbers) == _PER_COMMIT else floor or None


def cancel_group(
    tx: Transaction, tenant: str, session: str, name: str, before: int | None
) -> Progress:
    return _cancel_places(tx, tenant, groups.find(tx, tenant, session, name), before)


def delete_group(
    tx: Transaction, tenant: str, session: str, name: str, before: int | None
) -> Progress:
    """Cancels its jobs and lets their results expire. The group itself goes last."""
    group = groups.find(tx, tenant, session, name)
    count, rest = _cancel_places(tx, tenant, group, before)
    start, stop = rest or 0, before or group.submitted
    tx.run(_EXPIRE_IN_GROUP, group_id=group.id, start=start, stop=stop, expires_at=tx.now)
    if rest is None:
        tx.delete(group)
    return count, rest


def _floor(tx: Transaction, session: int | None, before: int) -> int:
    """The oldest job that this commit looks at. Most of those that it passes have long ended."""
    nth = _NTH_NEWEST_IN_SESSION if session else _NTH_NEWEST
    return tx.value(nth, session=session, before=before, passed=_READ_PER_COMMIT - 1) or 0


def _cancel_places(tx: Transaction, tenant: str, group: Group, before: int | None) -> Progress:
    group.sealed = True
    tx.effects.announced.add((tenant, tx.need(Session, group.session).name or ""))
    stop = before or group.submitted
    start = max(0, stop - _PER_COMMIT)
    unended = tx.select(_UNENDED_IN_GROUP, group_id=group.id, start=start, stop=stop)
    _cancel(tx, unended)
    return len(unended), start or None


def _cancel(tx: Transaction, unended: list[Job]) -> None:
    running = [job for job in unended if job.status == "running"]
    tx.effects.nudged.update(job.worker for job in running if job.worker)
    writers = {job.id for job in running if job.barrier}
    tx.run(_FLAG_CANCELLING, ids=list(writers))
    endings.end(tx, [Ending.cancelled(job) for job in unended if job.id not in writers])
