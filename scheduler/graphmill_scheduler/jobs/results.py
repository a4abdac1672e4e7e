"""Finding jobs, and reading how they ended."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from graphmill_models import limits
from graphmill_models.api.jobs import Insights, JobInputs, Result
from graphmill_models.api.protocol import Outcome, Work
from graphmill_models.errors import Conflict, Failure, NotFound
from graphmill_models.ids import job_id, job_number, no_such_job
from graphmill_models.jobs import Status
from graphmill_scheduler.db.rows import Job, Session
from graphmill_scheduler.db.transactions import Transaction, unpack

REPLY_BYTES = 32 * limits.MIB

TABLES = "jobs LEFT JOIN outcomes ON outcomes.job = jobs.id"
_SIZES = f"SELECT jobs.id, coalesce(length(note), 0) + coalesce(length(body), 0) FROM {TABLES}"
SELECT = f"SELECT jobs.id, status, note, body FROM {TABLES}"
VISIBLE = (
    "jobs.tenant = ? AND NOT internal "
    "AND (SELECT state FROM sessions WHERE sessions.id = jobs.session) <> 'deleted'"
)
"""The condition on every job that a client is told about. It takes the tenant."""

_STATUSES = {status.value: status for status in Status}


def find(tx: Transaction, tenant: str, public_id: str) -> Job:
    for job in tx.records(Job, "jobs", "id = ?", job_number(public_id)):
        session = tx.need(Session, job.session)
        if session.tenant == tenant and session.state != "deleted" and not job.internal:
            return job
    raise no_such_job(public_id)


def job(tx: Transaction, number: int) -> Job:
    [found] = tx.records(Job, "jobs", "id = ?", number)
    return found


def jobs(tx: Transaction, numbers: list[int]) -> list[Job]:
    return tx.records(Job, "jobs", "id IN (?*)", numbers)


def works(tx: Transaction, numbers: list[int]) -> dict[int, Work]:
    rows = tx.tuples("SELECT job, body FROM inputs WHERE job IN (?*)", numbers)
    return {number: unpack(Work, body) for number, body in rows}


def outcome(tx: Transaction, number: int) -> Outcome | None:
    body = tx.value("SELECT body FROM outcomes WHERE job = ?", number)
    return unpack(Outcome, body) if body else None


def fetch(tx: Transaction, tenant: str, ids: list[str]) -> list[Result]:
    """The results of those that have ended, in the order asked."""
    numbers = [job_number(public_id) for public_id in ids]
    sql = f"SELECT id, ended_at FROM jobs WHERE id IN (?*) AND {VISIBLE}"
    ended_at = dict(tx.tuples(sql, numbers, tenant))
    for public_id, number in zip(ids, numbers, strict=True):
        if number not in ended_at:
            raise no_such_job(public_id)
    return of(tx, [number for number in numbers if ended_at[number] is not None])


def of(tx: Transaction, numbers: list[int]) -> list[Result]:
    """The results of ended jobs, in order, for as many of them as make a reasonable reply."""
    found: list[Result] = []
    size = 0
    for start in range(0, len(numbers), 256):
        # Sizes first, since 256 large results could be more than the scheduler's memory.
        part = numbers[start : start + 256]
        sizes = dict(tx.tuples(f"{_SIZES} WHERE jobs.id IN (?*)", part))
        totals = list(accumulate((sizes[number] for number in part), initial=size))
        part, size = part[: bisect_right(totals, REPLY_BYTES)], totals[-1]
        rows = {row[0]: row for row in tx.tuples(f"{SELECT} WHERE jobs.id IN (?*)", part)}
        found += _present(rows[number] for number in part)
        if size > REPLY_BYTES:
            break
    return found


def present(number: int, ended: Outcome, note: bytes | None) -> Result:
    return Result(job_id(number), _STATUSES[ended.status], ended.outputs, ended.error, note or b"")


def expiry(what: str) -> Failure:
    return Failure(f"the result of {what} has expired; keep_for= keeps one longer", "NotFound")


def insights(tx: Transaction, tenant: str, public_id: str) -> Insights:
    job = find(tx, tenant, public_id)
    if not Status(job.status).ended:
        raise Conflict(f"the job {public_id} is still {job.status}")
    if (ended := outcome(tx, job.id)) is None:
        raise expiry(f"job {public_id}").exception()
    return Insights(ended.dump, ended.profile)


def inputs(tx: Transaction, tenant: str, public_id: str) -> JobInputs:
    job = find(tx, tenant, public_id)
    if job.status not in ("failed", "cancelled"):
        raise Conflict(
            f"only a failed or cancelled job shows its inputs; {public_id} is {job.status}"
        )
    if (work := works(tx, [job.id]).get(job.id)) is None:
        raise NotFound(f"the inputs of job {public_id} are not kept")
    return JobInputs(work.inputs)


def _present(rows: Iterable[Any]) -> list[Result]:
    return [
        present(number, unpack(Outcome, body), note)
        if body
        else Result(job_id(number), Status(status), error=expiry(f"job {job_id(number)}"))
        for number, status, note, body in rows
    ]
