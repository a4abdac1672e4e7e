"""Finding jobs, and reading what they were given and how they ended."""

from bisect import bisect_right
from itertools import accumulate

from msgspec import Struct
from sqlalchemy import ColumnElement, and_, func, select

from graphmill_models import limits
from graphmill_models.api.jobs import Insights, JobInputs, Result
from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import Conflict, Failure, NotFound
from graphmill_models.ids import job_id, job_number, job_numbers, no_such_job
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS, SESSIONS
from graphmill_scheduler.db.rows import JOB_COLUMNS, Job, Session
from graphmill_scheduler.db.statements import Query, Statement, among, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import stretches
from graphmill_scheduler.jobs.bodies import INPUTS, OUTCOMES
from graphmill_scheduler.jobs.stretches import NAMED
from graphmill_scheduler.tenants import blobs

REPLY_BYTES = 32 * limits.MIB

_session_state = select(SESSIONS.c.state).where(SESSIONS.c.id == JOBS.c.session).scalar_subquery()
VISIBLE: ColumnElement[bool] = and_(
    given(JOBS.c.tenant), ~JOBS.c.internal, _session_state != "deleted"
)
"""The condition on every job that a client is told about. It takes the `tenant`."""


class _Record(Struct, gc=False):
    id: int
    count: int
    status: str
    note_size: int


_JOBS = Query(Job, JOB_COLUMNS.where(NAMED))
_note_size = func.coalesce(func.length(JOBS.c.note), 0).label("note_size")
_RECORDS = Query(_Record, select(JOBS, _note_size).where(NAMED))
_VISIBLE_RECORDS = Query(_Record, select(JOBS, _note_size).where(NAMED, VISIBLE))
_NOTES = Statement(select(*JOBS.c["id", "note"]).where(among(JOBS.c.id, "ids")))

_STATUSES = {status.value: status for status in Status}


def find(tx: Transaction, tenant: str, public_id: str) -> Job:
    for job in jobs(tx, [job_number(public_id)]):
        session = tx.need(Session, job.session)
        if session.tenant == tenant and session.state != "deleted" and not job.internal:
            return job
    raise no_such_job(public_id)


def job(tx: Transaction, number: int) -> Job:
    [found] = jobs(tx, [number])
    return found


def jobs(tx: Transaction, numbers: list[int]) -> list[Job]:
    return stretches.named(tx, _JOBS, numbers)


def drop_inputs(tx: Transaction, numbers: list[int]) -> None:
    INPUTS.drop(tx, numbers)
    blobs.release(tx, numbers)


def outcome(tx: Transaction, number: int) -> Outcome | None:
    return OUTCOMES.read(tx, [number]).get(number)


def fetch(tx: Transaction, tenant: str, ids: list[str]) -> list[Result]:
    """The results of those that have ended, in the order asked."""
    numbers = job_numbers(ids)
    found = {r.id: r for r in stretches.named(tx, _VISIBLE_RECORDS, numbers, tenant=tenant)}
    for public_id, number in zip(ids, numbers, strict=True):
        if number not in found:
            raise no_such_job(public_id)
    return _results(tx, [found[n] for n in numbers if _STATUSES[found[n].status].ended])


def of(tx: Transaction, numbers: list[int]) -> list[Result]:
    """The results of ended jobs, in order, for as many of them as make a reasonable reply."""
    found = {record.id: record for record in stretches.named(tx, _RECORDS, numbers)}
    return _results(tx, [found[number] for number in numbers])


def _results(tx: Transaction, records: list[_Record]) -> list[Result]:
    # Sizes first, since a few hundred large results could be more than the scheduler's memory.
    sizes = OUTCOMES.sizes(tx, [record.id for record in records])
    totals = accumulate((r.note_size + sizes.get(r.id, 0) for r in records), initial=0)
    records = records[: bisect_right(list(totals), REPLY_BYTES)]
    ended, noted = (
        OUTCOMES.read(tx, [r.id for r in records]),
        [r.id for r in records if r.note_size],
    )
    notes = dict(tx.tuples(_NOTES, ids=noted)) if noted else {}
    return [
        present(r.id, ended[r.id], notes.get(r.id))
        if r.id in ended
        else Result(job_id(r.id), Status(r.status), error=expiry(f"job {job_id(r.id)}"))
        for r in records
    ]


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
        count=ended.count,
    )


def expiry(what: str) -> Failure:
    return Failure(
        f"the result of {what} has expired, or was deleted; keep_for= keeps one longer", "NotFound"
    )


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
    if job.kind not in ("run", "op", "build"):
        raise Conflict(f"only a run or an op has inputs; {public_id} is a {job.kind}")
    if (work := INPUTS.read(tx, [job.id]).get(job.id)) is None:
        raise NotFound(f"the inputs of job {public_id} are not kept")
    return JobInputs(work.inputs)
