"""Jobs that wait for particular other jobs: for their outputs, or behind them in a stream.

A job's `blocked` counts what it still waits for. It is leased only at zero.
"""

import math
from collections import defaultdict

from msgspec.structs import asdict, replace
from sqlalchemy import and_, delete, exists, func, select, update

from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.validation import NAME_LENGTH
from graphmill_models.ids import job_id
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS, LINKS
from graphmill_models.tensors import Output, Tensor
from graphmill_scheduler.db.rows import Ending, Job, Session
from graphmill_scheduler.db.statements import Statement, among, given, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results, stretches
from graphmill_scheduler.jobs.bodies import INPUTS, packed
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.policy.inputs import InputChecker
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import blobs, chores
from graphmill_scheduler.tenants.chores import Chore

_BYTES_A_ROW = 1024
"""Each job that takes an inline output gets a copy. So many bytes cost about what a row does."""

_LINKS_OF = Statement(select(LINKS.c.needs).where(among(LINKS.c.job, "ids")))
_UNLINK = Statement(delete(LINKS).where(among(LINKS.c.job, "ids")))
_AWAITED = Statement(
    select(JOBS.c.id).where(among(JOBS.c.id, "ids"), exists().where(LINKS.c.needs == JOBS.c.id))
)
_TAKERS = Statement(select(LINKS.c.job).where(given(LINKS.c.needs)).limit(param("limit")))
# The `+ 0` keeps the planner from reading every link to the job.
_TAKE_LINKS = Statement(
    delete(LINKS)
    .where(among(LINKS.c.job, "ids"), LINKS.c.needs + 0 == param("needs"))
    .returning(LINKS.c.job, LINKS.c.input, LINKS.c.output)
)
_MARK_CHAINED = Statement(update(JOBS).where(among(JOBS.c.id, "ids")).values(chained=True))
_NOTE_SUPPLIED = Statement(
    update(JOBS)
    .where(given(JOBS.c.id))
    .values(params("rows", "length", "bucket", "size", "worker"))
    .values(blocked=JOBS.c.blocked - param("supplied"))
)

_in_stream = and_(given(JOBS.c.session, JOBS.c.stream), JOBS.c.stream.is_not(None), UNENDED)
_first_in_stream = select(func.min(JOBS.c.id)).where(_in_stream).correlate(None)
_FIRST_IN_STREAM = Statement(_first_in_stream)
_RELEASE_FIRST_IN_STREAM = Statement(
    update(JOBS)
    .where(JOBS.c.behind, JOBS.c.id == _first_in_stream.scalar_subquery())
    .values(behind=False, blocked=JOBS.c.blocked - 1, worker=param("worker"))
)


class Feed(Chore):
    """Jobs still wait for this ended one. It has its own copy, since the result may expire."""

    outcome: Outcome
    worker: str | None

    @classmethod
    def of(cls, ending: Ending) -> "Feed":
        return cls(replace(ending.outcome, dump=None, profile=None), ending.job.worker)


def check(tx: Transaction, tenant: str, name: str, reference: Output) -> Job:
    """Gives the job whose output the input `name` is to be."""
    for text in (name, reference.name):
        if len(text) > NAME_LENGTH or not text.isprintable():
            raise InvalidInput(
                f"a tensor's name has at most {NAME_LENGTH} printable characters; got {text[:80]!r}"
            )
    job = results.find(tx, tenant, reference.job)
    if job.kind == "run" and job.revision and not Status(job.status).ended:
        names = [port.name for port in definitions.of(tx, job.revision).signature.outputs]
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
    stretches.set_apart(tx, earlier.values())
    tx.run(_MARK_CHAINED, ids=list(earlier))
    for job in earlier.values():
        if Status(job.status).ended:
            expired = Outcome(job.id, "failed", error=results.expiry(f"job {job_id(job.id)}"))
            source = Feed(results.outcome(tx, job.id) or expired, job.worker)
            if endings := _feed(tx, source, [number]):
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


def unblock(tx: Transaction, endings: list[Ending]) -> list[Ending]:
    """Moves on the jobs that waited for these, and gives the endings of those that cannot."""
    if waited := [ending.job.id for ending in endings if ending.job.blocked]:
        unlink(tx, waited)
    streams = {(e.job.session, e.job.stream): e.job.worker for e in endings if e.job.stream}
    for (session, stream), worker in streams.items():
        tx.run(_RELEASE_FIRST_IN_STREAM, session=session, stream=stream, worker=worker)
    return feed(tx, [ending for ending in endings if ending.job.chained])


def feed(tx: Transaction, ended: list[Ending]) -> list[Ending]:
    """Hands these jobs' outputs on, and gives the endings of the jobs that cannot take them."""
    awaited = set(tx.column(_AWAITED, ids=[e.job.id for e in ended])) if ended else ()
    sources = [(tx.need(Session, e.job.session).tenant, e) for e in ended if e.job.id in awaited]
    unable = {
        ending.job.id: ending
        for tenant, source in sources
        for ending in feed_some(tx, tenant, Feed.of(source))
    }
    for tenant in {tenant for tenant, _ in sources}:
        chores.spend(tx, tenant, chores.ROUND_COST)
    return list(unable.values())


def feed_some(tx: Transaction, tenant: str, source: Feed) -> list[Ending]:
    """Those that the allowance does not reach keep their links, and so stay blocked."""
    outputs = source.outcome.outputs.values()
    cost = chores.JOB_COST + sum(len(tensor.data or b"") for tensor in outputs) // _BYTES_A_ROW
    limit = math.ceil(chores.allowance(tx, tenant) / cost)
    takers = tx.column(_TAKERS, needs=source.outcome.id, limit=limit) if limit else []
    chores.spend(tx, tenant, cost * len(takers))
    if len(takers) == limit:
        chores.leave(tx, tenant, source, outputs)
    return _feed(tx, source, takers) if takers else []


def _feed(tx: Transaction, source: Feed, takers: list[int]) -> list[Ending]:
    outcome, wanted = source.outcome, defaultdict[int, dict[str, str]](dict)
    for number, name, output in tx.tuples(_TAKE_LINKS, needs=outcome.id, ids=takers):
        wanted[number][name] = output
    unable, source_id = [], job_id(outcome.id)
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


def _supply(tx: Transaction, job: Job, source: Feed, outputs: dict[str, str]) -> None:
    supplied: dict[str, Tensor] = {}
    for name, output in outputs.items():
        origin = Output(job_id(source.outcome.id), output)
        if output not in source.outcome.outputs:
            raise InvalidInput(_no_output(origin, list(source.outcome.outputs)))
        supplied[name] = replace(source.outcome.outputs[output], origin=origin)
    work = INPUTS.read(tx, [job.id])[job.id]
    work.inputs |= supplied
    complete = not needed_by(tx, [job.id])
    definition = definitions.of(tx, job.revision) if complete and job.revision else None
    size = InputChecker(definition).measure(work.inputs)
    tenant = tx.need(Session, job.session).tenant
    INPUTS.drop(tx, [job.id])
    INPUTS.put(tx, tenant, [packed(work)])
    blobs.keep(tx, tenant, job.id, supplied.values())
    tx.run(_NOTE_SUPPLIED, **asdict(size), id=job.id, supplied=len(supplied), worker=source.worker)
    tx.changed_sessions.add(job.session)


def _no_output(reference: Output, names: list[str]) -> str:
    return f"job {reference.job} has no output named {reference.name!r}; its outputs are {names}"
