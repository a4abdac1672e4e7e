"""Cancelling jobs. A reader ends at once; a leased writer only when its worker says so."""

from graphmill_models.api.jobs import Selection
from graphmill_models.jobs import Status
from graphmill_scheduler.db.rows import Ending, Group, Job
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import endings, groups, results
from graphmill_scheduler.jobs.queues import NEVER
from graphmill_scheduler.queries import jobs
from graphmill_scheduler.sessions import sessions

Progress = tuple[int, int | None]
"""How many jobs one commit cancelled, and the `before` of the next, if there must be one."""

_PER_COMMIT = 5000
_READ_PER_COMMIT = 50_000
_PLACES = "group_id = ? AND place >= ? AND place < ?"


def cancel(tx: Transaction, tenant: str, public_id: str) -> Status:
    job = results.find(tx, tenant, public_id)
    if not Status(job.status).ended:
        _cancel(tx, [job])
    return Status(tx.value("SELECT status FROM jobs WHERE id = ?", job.id))


def cancel_some(tx: Transaction, tenant: str, chosen: Selection, before: int | None) -> Progress:
    """Cancels the newest of those selected, so that no writer starts for an earlier one's end."""
    where, params = jobs.condition(tx, tenant, chosen)
    before = NEVER if before is None else before
    floor = 0 if chosen.ids else _floor(tx, tenant, chosen.session, before)
    numbers = tx.column(
        f"SELECT id FROM jobs WHERE {where} AND ended_at IS NULL AND id >= ? AND id < ? "
        "ORDER BY id DESC LIMIT ?",
        *params,
        floor,
        before,
        _PER_COMMIT,
    )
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
    sql = f"UPDATE jobs SET expires_at = ? WHERE {_PLACES} AND ended_at IS NOT NULL"
    tx.run(sql, tx.now, group.id, rest or 0, before or group.submitted)
    if rest is None:
        tx.delete(group)
    return count, rest


def _floor(tx: Transaction, tenant: str, session: str | None, before: int) -> int:
    """The oldest job that this commit looks at. Most of those that it passes have long ended."""
    scope, params = "true", []
    if session:
        scope, params = "session = ?", [sessions.find(tx, tenant, session).id]
    sql = f"SELECT id FROM jobs WHERE {scope} AND id < ? ORDER BY id DESC LIMIT 1 OFFSET ?"
    return tx.value(sql, *params, before, _READ_PER_COMMIT - 1) or 0


def _cancel_places(tx: Transaction, tenant: str, group: Group, before: int | None) -> Progress:
    group.sealed = True
    tx.effects.announced.add(tenant)
    stop = before or group.submitted
    start = max(0, stop - _PER_COMMIT)
    where = f"{_PLACES} AND ended_at IS NULL"
    unended = tx.records(Job, "jobs", where, group.id, start, stop)
    _cancel(tx, unended)
    return len(unended), start or None


def _cancel(tx: Transaction, unended: list[Job]) -> None:
    running = [job for job in unended if job.status == "running"]
    tx.effects.nudged.update(job.worker for job in running if job.worker)
    writers = {job.id for job in running if job.barrier}
    tx.run("UPDATE jobs SET cancelling = true WHERE id IN (?*)", list(writers))
    endings.end(tx, [Ending.cancelled(job) for job in unended if job.id not in writers])
