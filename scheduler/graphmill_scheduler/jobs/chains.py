"""Jobs that wait for particular other jobs: for their outputs, or behind them in a stream.

A job's `blocked` counts what it still waits for. It is leased only at zero.
"""

from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import and_, delete, func, select, update

from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.validation import NAME_LENGTH
from graphmill_models.ids import job_id
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import (
    INPUTS,
    JOBS,
    LINKS,
)
from graphmill_models.tensors import Output, Tensor
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.rows import Ending, Job, Session
from graphmill_scheduler.db.statements import Statement, among, given, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.policy.inputs import InputChecker
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import blobs

_LINKS_OF = Statement(select(LINKS.c.needs).where(among(LINKS.c.job, "ids")))
_UNLINK = Statement(delete(LINKS).where(among(LINKS.c.job, "ids")))
_TAKE_LINKS_TO = Statement(
    delete(LINKS).where(given(LINKS.c.needs)).returning(LINKS.c.job, LINKS.c.input, LINKS.c.output)
)
_MARK_CHAINED = Statement(update(JOBS).where(among(JOBS.c.id, "ids")).values(chained=True))
_SET_INPUTS = Statement(update(INPUTS).where(given(INPUTS.c.job)).values(params("body")))
_NOTE_SUPPLIED = Statement(
    update(JOBS)
    .where(given(JOBS.c.id))
    .values(params("rows", "length", "bucket", "size", "worker"))
    .values(blocked=JOBS.c.blocked - param("supplied"))
)

_in_stream = and_(given(JOBS.c.session, JOBS.c.stream), JOBS.c.stream.is_not(None), UNENDED)
_ahead_in_stream = and_(_in_stream, JOBS.c.id < param("id"))
_first_in_stream = select(func.min(JOBS.c.id)).where(_in_stream).correlate(None)
_FIRST_IN_STREAM = Statement(_first_in_stream)
_RELEASE_FIRST_IN_STREAM = Statement(
    update(JOBS)
    .where(JOBS.c.behind, JOBS.c.id == _first_in_stream.scalar_subquery())
    .values(behind=False, blocked=JOBS.c.blocked - 1, worker=param("worker"))
)
_PLACES_IN_STREAMS = Statement(
    select(*JOBS.c["session", "stream", "id"]).where(among(JOBS.c.id, "ids"), JOBS.c.behind)
)
_PRIORITY_JUST_AHEAD = Statement(
    select(JOBS.c.priority).where(_ahead_in_stream).order_by(JOBS.c.id.desc()).limit(1)
)

_raise_priority = (
    update(JOBS)
    .where(JOBS.c.priority < param("priority"))
    .values(params("priority"))
    .returning(JOBS.c.id, JOBS.c.session)
)
_RAISE = Statement(_raise_priority.where(among(JOBS.c.id, "ids"), UNENDED))
_RAISE_AHEAD_IN_STREAM = Statement(_raise_priority.where(_ahead_in_stream))


def check(tx: Transaction, tenant: str, name: str, reference: Output) -> Job:
    """Gives the job whose output the input `name` is to be."""
    for text in (name, reference.name):
        if len(text) > NAME_LENGTH or not text.isprintable():
            raise InvalidInput(
                f"a tensor's name has at most {NAME_LENGTH} printable characters; got {text[:80]!r}"
            )
    job = results.find(tx, tenant, reference.job)
    if job.kind == "run" and job.revision and not Status(job.status).ended:
        names = [port.name for port in definitions.of(tx, job.revision).upload.signature.outputs]
        if reference.name not in names:
            raise InvalidInput(_no_output(reference, names))
    return job


def link(tx: Transaction, number: int, needs: dict[str, tuple[Job, str]]) -> list[Ending]:
    """Ties a new job's inputs to others' outputs. Gives its ending, if one has already failed."""
    links = [
        {"job": number, "input": name, "needs": job.id, "output": output}
        for name, (job, output) in needs.items()
    ]
    tx.put_many(LINKS, links)
    earlier = {job.id: job for job, _ in needs.values()}
    tx.run(_MARK_CHAINED, ids=list(earlier))
    for job in earlier.values():
        if Status(job.status).ended:
            expired = Outcome(job.id, "failed", error=results.expiry(f"job {job_id(job.id)}"))
            if endings := _feed(tx, Ending(job, results.outcome(tx, job.id) or expired)):
                return endings
    return []


def unlink(tx: Transaction, numbers: list[int]) -> None:
    """These jobs no longer wait for any output."""
    tx.run(_UNLINK, ids=numbers)


def needed_by(tx: Transaction, numbers: list[int]) -> list[int]:
    """The jobs whose outputs these still wait for."""
    return tx.column(_LINKS_OF, ids=numbers)


def stream_is_busy(tx: Transaction, session: int, stream: str) -> bool:
    return tx.value(_FIRST_IN_STREAM, session=session, stream=stream) is not None


def pass_on_priority(tx: Transaction, numbers: list[int], priority: int) -> None:
    """All that these new jobs wait for becomes at least as urgent as they are."""
    while numbers:
        ahead = _raise_streams(tx, numbers, priority)
        numbers = _raise(tx, _RAISE, priority, ids=needed_by(tx, numbers + ahead))


def _raise_streams(tx: Transaction, numbers: list[int], priority: int) -> list[int]:
    """Priority never rises along a stream, so the job just ahead speaks for all before it."""
    raised = []
    for session, stream, number in tx.tuples(_PLACES_IN_STREAMS, ids=numbers):
        place = {"session": session, "stream": stream, "id": number}
        if (found := tx.value(_PRIORITY_JUST_AHEAD, **place)) is not None and found < priority:
            raised += _raise(tx, _RAISE_AHEAD_IN_STREAM, priority, **place)
    return raised


def _raise(tx: Transaction, statement: Statement, priority: int, **values: Any) -> list[int]:
    raised = tx.tuples(statement, priority=priority, **values)
    tx.changed_sessions.update(session for _, session in raised)
    return [number for number, _ in raised]


def unblock(tx: Transaction, endings: list[Ending]) -> list[Ending]:
    """Moves on the jobs that waited for these, and gives the endings of those that cannot."""
    if waited := [ending.job.id for ending in endings if ending.job.blocked]:
        unlink(tx, waited)
    streams = {(e.job.session, e.job.stream): e.job.worker for e in endings if e.job.stream}
    for (session, stream), worker in streams.items():
        tx.run(_RELEASE_FIRST_IN_STREAM, session=session, stream=stream, worker=worker)
    return feed(tx, [ending for ending in endings if ending.job.chained])


def feed(tx: Transaction, sources: list[Ending]) -> list[Ending]:
    unable = {ending.job.id: ending for source in sources for ending in _feed(tx, source)}
    return list(unable.values())


def _feed(tx: Transaction, source: Ending) -> list[Ending]:
    """Hands an ended job's outputs to the jobs that take them."""
    wanted: dict[int, dict[str, str]] = {}
    for number, name, output in tx.tuples(_TAKE_LINKS_TO, needs=source.job.id):
        wanted.setdefault(number, {})[name] = output
    unable, source_id, outcome = [], job_id(source.job.id), source.outcome
    for job in results.jobs(tx, list(wanted)):
        if tx.need(Session, job.session).state == "deleted":
            continue
        cause = f"it needs an output of job {source_id}"
        if outcome.status == "cancelled":
            unable.append(Ending.cancelled(job, f"{cause}, which was cancelled"))
        elif outcome.error is not None:
            unable.append(
                Ending.failed(job, f"{cause}, which failed: {outcome.error.error[-500:]}")
            )
        else:
            try:
                _supply(tx, job, source, wanted[job.id])
            except InvalidInput as error:
                unable.append(Ending.failed(job, f"{cause}, which does not fit: {error}"))
    return unable


def _supply(tx: Transaction, job: Job, source: Ending, outputs: dict[str, str]) -> None:
    supplied: dict[str, Tensor] = {}
    for name, output in outputs.items():
        origin = Output(job_id(source.job.id), output)
        if output not in source.outcome.outputs:
            raise InvalidInput(_no_output(origin, list(source.outcome.outputs)))
        supplied[name] = replace(source.outcome.outputs[output], origin=origin)
    work = results.works(tx, [job.id])[job.id]
    work.inputs |= supplied
    complete = not needed_by(tx, [job.id])
    definition = definitions.of(tx, job.revision) if complete and job.revision else None
    size = InputChecker(definition).measure(work.inputs)
    tx.run(_SET_INPUTS, job=job.id, body=pack(work))
    blobs.keep(tx, tx.need(Session, job.session).tenant, job.id, supplied.values())
    tx.run(
        _NOTE_SUPPLIED, **asdict(size), id=job.id, supplied=len(supplied), worker=source.job.worker
    )
    tx.changed_sessions.add(job.session)


def _no_output(reference: Output, names: list[str]) -> str:
    return f"job {reference.job} has no output named {reference.name!r}; its outputs are {names}"
