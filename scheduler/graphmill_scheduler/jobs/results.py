"""Finding jobs, and reading what they were given and how they ended."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from sqlalchemy import (
    ColumnElement,
    and_,
    func,
    select,
)

from graphmill_models import limits
from graphmill_models.api.jobs import Insights, JobInputs, Result
from graphmill_models.api.protocol import Outcome, Work
from graphmill_models.errors import Conflict, Failure, NotFound
from graphmill_models.ids import job_id, job_number, no_such_job
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import (
    INPUTS,
    JOBS,
    OUTCOMES,
    SESSIONS,
)
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import JOB_COLUMNS, Job, Session
from graphmill_scheduler.db.statements import Query, Statement, among, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import blobs, inline

REPLY_BYTES = 32 * limits.MIB

_session_state = select(SESSIONS.c.state).where(SESSIONS.c.id == JOBS.c.session).scalar_subquery()
VISIBLE: ColumnElement[bool] = and_(
    given(JOBS.c.tenant), ~JOBS.c.internal, _session_state != "deleted"
)
"""The condition on every job that a client is told about. It takes the `tenant`."""

WITH_OUTCOMES = JOBS.outerjoin(OUTCOMES, OUTCOMES.c.job == JOBS.c.id)

_JOB = Query(Job, JOB_COLUMNS.where(given(JOBS.c.id)))
_JOBS = Query(Job, JOB_COLUMNS.where(among(JOBS.c.id, "ids")))
_ENDED_AT = Statement(select(*JOBS.c["id", "ended_at"]).where(among(JOBS.c.id, "ids"), VISIBLE))
_INPUTS = Statement(select(*INPUTS.c["job", "body"]).where(among(INPUTS.c.job, "ids")))
_DROP_INPUTS = inline.dropping(INPUTS, among(INPUTS.c.job, "ids"))
_OUTCOME = Statement(select(OUTCOMES.c.body).where(given(OUTCOMES.c.job)))

_results = select(JOBS.c.id).select_from(WITH_OUTCOMES).where(among(JOBS.c.id, "ids"))
_RESULTS = Statement(_results.add_columns(JOBS.c.status, JOBS.c.note, OUTCOMES.c.body))
_RESULT_SIZES = Statement(
    _results.add_columns(
        func.coalesce(func.length(JOBS.c.note), 0) + func.coalesce(func.length(OUTCOMES.c.body), 0)
    )
)

_STATUSES = {status.value: status for status in Status}


def find(tx: Transaction, tenant: str, public_id: str) -> Job:
    for job in tx.select(_JOB, id=job_number(public_id)):
        session = tx.need(Session, job.session)
        if session.tenant == tenant and session.state != "deleted" and not job.internal:
            return job
    raise no_such_job(public_id)


def job(tx: Transaction, number: int) -> Job:
    [found] = tx.select(_JOB, id=number)
    return found


def jobs(tx: Transaction, numbers: list[int]) -> list[Job]:
    return tx.select(_JOBS, ids=numbers)


def bodies(tx: Transaction, numbers: list[int]) -> dict[int, bytes]:
    """What each was submitted with, if that is still kept: a `Work`, or a command."""
    return dict(tx.tuples(_INPUTS, ids=numbers))


def works(tx: Transaction, numbers: list[int]) -> dict[int, Work]:
    return {number: unpack(Work, body) for number, body in bodies(tx, numbers).items()}


def drop_inputs(tx: Transaction, numbers: list[int]) -> None:
    inline.drop(tx, _DROP_INPUTS, ids=numbers)
    blobs.release(tx, numbers)


def outcome(tx: Transaction, number: int) -> Outcome | None:
    body = tx.value(_OUTCOME, job=number)
    return unpack(Outcome, body) if body else None


def fetch(tx: Transaction, tenant: str, ids: list[str]) -> list[Result]:
    """The results of those that have ended, in the order asked."""
    numbers = [job_number(public_id) for public_id in ids]
    ended_at = dict(tx.tuples(_ENDED_AT, ids=numbers, tenant=tenant))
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
        sizes = dict(tx.tuples(_RESULT_SIZES, ids=part))
        totals = list(accumulate((sizes[number] for number in part), initial=size))
        part, size = part[: bisect_right(totals, REPLY_BYTES)], totals[-1]
        rows = {row[0]: row for row in tx.tuples(_RESULTS, ids=part)}
        found += _present(rows[number] for number in part)
        if size > REPLY_BYTES:
            break
    return found


def present(number: int, ended: Outcome, note: bytes | None) -> Result:
    return Result(
        job_id(number),
        _STATUSES[ended.status],
        ended.outputs,
        ended.error,
        note or b"",
        tokens=ended.tokens,
        truncated=ended.truncated,
        codec=ended.codec,
    )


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
