"""Cancelling jobs. A reader ends at once; a leased writer only when its worker says so."""

from collections.abc import Awaitable, Callable

from sqlalchemy import update

from graphmill_models.api.basics import Changed
from graphmill_models.api.jobs import Selection
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.rows import Ending, Group, Job, Session
from graphmill_scheduler.db.statements import Statement, among, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import endings, groups, results, selections, stretches
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.tenants import audit

Progress = tuple[int, int | None]
"""How many jobs one commit cancelled, and the `before` of the next, if there must be one."""

_PER_COMMIT = 5000

_FLAG_CANCELLING = Statement(update(JOBS).where(among(JOBS.c.id, "ids")).values(cancelling=True))
_EXPIRE_IN_GROUP = Statement(
    update(JOBS).where(groups.IN_PLACES, ~UNENDED).values(params("expires_at"))
)


async def in_commits(step: Callable[[int | None], Awaitable[Progress]]) -> Changed:
    """Takes as many commits as it needs, so that others' requests fit in between."""
    total, before = await step(None)
    while before is not None:
        count, before = await step(before)
        total += count
    return Changed(total)


def cancel(tx: Transaction, tenant: str, public_id: str) -> Status:
    job = results.find(tx, tenant, public_id)
    if not Status(job.status).ended:
        _cancel_selected(tx, tenant, Selection(ids=[public_id]), None, [job])
    return Status(results.job(tx, job.id).status)


def cancel_some(tx: Transaction, tenant: str, chosen: Selection, before: int | None) -> Progress:
    """Cancels the newest of those selected, so that no writer starts for an earlier one's end."""
    numbers, rest = selections.newest(tx, tenant, chosen, before, _PER_COMMIT, have_results=False)
    _cancel_selected(tx, tenant, chosen, before, results.jobs(tx, numbers))
    return len(numbers), rest


def cancel_group(
    tx: Transaction, tenant: str, session: str, name: str, before: int | None
) -> Progress:
    group = groups.find(tx, tenant, session, name)
    was_sealed = group.sealed
    count, rest = _cancel_places(tx, tenant, group, before)
    if count or not was_sealed:
        resumed = before is not None
        audit.record_jobs(tx, tenant, "group.cancel", {session: count}, name, None, resumed)
    return count, rest


def delete_group(
    tx: Transaction, tenant: str, session: str, name: str, before: int | None
) -> Progress:
    """Cancels its jobs and lets their results expire. The group itself goes last."""
    group = groups.find(tx, tenant, session, name)
    count, rest = _cancel_places(tx, tenant, group, before)
    start, stop = rest or 0, before or group.submitted
    tx.run(_EXPIRE_IN_GROUP, group_id=group.id, start=start, stop=stop, expires_at=tx.now)
    counts: dict[str | None, int] = {session: stop - start}
    audit.record_jobs(tx, tenant, "group.delete", counts, name, None, before is not None)
    if rest is None:
        tx.delete(group)
    return count, rest


def _cancel_places(tx: Transaction, tenant: str, group: Group, before: int | None) -> Progress:
    group.sealed = True
    tx.effects.announced.add((tenant, tx.need(Session, group.session).name or ""))
    stop = before or group.submitted
    start = max(0, stop - _PER_COMMIT)
    placed = groups.in_places(tx, group, start, stop)
    unended = results.jobs(tx, [job.id for job in placed if job.ended_at is None])
    _cancel(tx, unended)
    return len(unended), start or None


def _cancel_selected(
    tx: Transaction, tenant: str, chosen: Selection, before: int | None, unended: list[Job]
) -> None:
    owners = (job.session for job in unended if not job.cancelling)
    selections.record(tx, tenant, "jobs.cancel", chosen, before, owners)
    _cancel(tx, unended)


def _cancel(tx: Transaction, unended: list[Job]) -> None:
    running = [job for job in unended if job.status == "running"]
    tx.effects.nudged.update(job.worker for job in running if job.worker)
    writers = {job.id for job in running if job.barrier}
    stretches.change(tx, _FLAG_CANCELLING, writers)
    endings.end(tx, [Ending.cancelled(job) for job in unended if job.id not in writers])
