"""Jobs that wait for particular other jobs: for their outputs, or behind them in a stream.

A job's `blocked` counts what it still waits for. It is leased only at zero.
"""

from typing import Any

from msgspec.structs import astuple, replace

from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.validation import NAME_LENGTH
from graphmill_models.ids import job_id
from graphmill_models.jobs import Status
from graphmill_models.tensors import Output, Tensor
from graphmill_scheduler.db.rows import Ending, Job, Session
from graphmill_scheduler.db.transactions import Transaction, pack
from graphmill_scheduler.jobs import results
from graphmill_scheduler.policy.inputs import Gauge
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import blobs

_UNENDED_IN_STREAM = "session = ? AND stream = ? AND stream IS NOT NULL AND ended_at IS NULL"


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
    tx.put_many(
        "links",
        ("job", "input", "needs", "output"),
        [(number, name, job.id, output) for name, (job, output) in needs.items()],
    )
    earlier = {job.id: job for job, _ in needs.values()}
    tx.run("UPDATE jobs SET chained = true WHERE id IN (?*)", list(earlier))
    for job in earlier.values():
        if Status(job.status).ended:
            expired = Outcome(job.id, "failed", error=results.expiry(f"job {job_id(job.id)}"))
            if endings := _feed(tx, Ending(job, results.outcome(tx, job.id) or expired)):
                return endings
    return []


def stream_is_busy(tx: Transaction, session: int, stream: str) -> bool:
    sql = f"SELECT 1 FROM jobs WHERE {_UNENDED_IN_STREAM} LIMIT 1"
    return tx.value(sql, session, stream) is not None


def hasten(tx: Transaction, numbers: list[int], priority: int) -> None:
    """Passes the priority of new jobs to all that they wait for."""
    while numbers:
        ahead = _raise_streams(tx, numbers, priority)
        needed = tx.column("SELECT needs FROM links WHERE job IN (?*)", numbers + ahead)
        numbers = _raise(tx, priority, "id IN (?*) AND ended_at IS NULL", needed)


def _raise_streams(tx: Transaction, numbers: list[int], priority: int) -> list[int]:
    """Priority never rises along a stream, so the job just ahead speaks for all before it."""
    raised, earlier = [], f"{_UNENDED_IN_STREAM} AND id < ?"
    just_ahead = f"SELECT priority FROM jobs WHERE {earlier} ORDER BY id DESC LIMIT 1"
    sql = "SELECT session, stream, id FROM jobs WHERE id IN (?*) AND behind"
    for place in tx.tuples(sql, numbers):
        if (found := tx.value(just_ahead, *place)) is not None and found < priority:
            raised += _raise(tx, priority, earlier, *place)
    return raised


def _raise(tx: Transaction, priority: int, where: str, *params: Any) -> list[int]:
    sql = f"UPDATE jobs SET priority = ? WHERE priority < ? AND {where} RETURNING id, session"
    raised = tx.tuples(sql, priority, priority, *params)
    tx.stirred.update(session for _, session in raised)
    return [number for number, _ in raised]


def unblock(tx: Transaction, endings: list[Ending]) -> list[Ending]:
    """Moves on the jobs that waited for these, and gives the endings of those that cannot."""
    if waited := [ending.job.id for ending in endings if ending.job.blocked]:
        tx.run("DELETE FROM links WHERE job IN (?*)", waited)
    streams = {(e.job.session, e.job.stream): e.job.worker for e in endings if e.job.stream}
    sql = (
        "UPDATE jobs SET behind = false, blocked = blocked - 1, worker = ? "
        f"WHERE behind AND id = (SELECT min(id) FROM jobs WHERE {_UNENDED_IN_STREAM})"
    )
    for (session, stream), worker in streams.items():
        tx.run(sql, worker, session, stream)
    return feed(tx, [ending for ending in endings if ending.job.chained])


def feed(tx: Transaction, sources: list[Ending]) -> list[Ending]:
    doomed = {ending.job.id: ending for source in sources for ending in _feed(tx, source)}
    return list(doomed.values())


def _feed(tx: Transaction, source: Ending) -> list[Ending]:
    """Hands an ended job's outputs to the jobs that take them."""
    wanted: dict[int, dict[str, str]] = {}
    sql = "DELETE FROM links WHERE needs = ? RETURNING job, input, output"
    for number, name, output in tx.tuples(sql, source.job.id):
        wanted.setdefault(number, {})[name] = output
    doomed, source_id, outcome = [], job_id(source.job.id), source.outcome
    for job in results.jobs(tx, list(wanted)):
        if tx.need(Session, job.session).state == "deleted":
            continue
        cause = f"it needs an output of job {source_id}"
        if outcome.status == "cancelled":
            doomed.append(Ending.cancelled(job, f"{cause}, which was cancelled"))
        elif outcome.error is not None:
            doomed.append(
                Ending.failed(job, f"{cause}, which failed: {outcome.error.error[-500:]}")
            )
        else:
            try:
                _supply(tx, job, source, wanted[job.id])
            except InvalidInput as error:
                doomed.append(Ending.failed(job, f"{cause}, which does not fit: {error}"))
    return doomed


def _supply(tx: Transaction, job: Job, source: Ending, outputs: dict[str, str]) -> None:
    supplied: dict[str, Tensor] = {}
    for name, output in outputs.items():
        origin = Output(job_id(source.job.id), output)
        if output not in source.outcome.outputs:
            raise InvalidInput(_no_output(origin, list(source.outcome.outputs)))
        supplied[name] = replace(source.outcome.outputs[output], origin=origin)
    work = results.works(tx, [job.id])[job.id]
    work.inputs |= supplied
    complete = tx.value("SELECT 1 FROM links WHERE job = ? LIMIT 1", job.id) is None
    definition = definitions.of(tx, job.revision) if complete and job.revision else None
    extent = Gauge(definition).measure(work.inputs)
    tx.run("UPDATE inputs SET body = ? WHERE job = ?", pack(work), job.id)
    blobs.keep(tx, tx.need(Session, job.session).tenant, job.id, supplied.values())
    sql = (
        "UPDATE jobs SET rows = ?, length = ?, bucket = ?, size = ?, blocked = blocked - ?, "
        "worker = ? WHERE id = ?"
    )
    tx.run(sql, *astuple(extent), len(supplied), source.job.worker, job.id)
    tx.stirred.add(job.session)


def _no_output(reference: Output, names: list[str]) -> str:
    return f"job {reference.job} has no output named {reference.name!r}; its outputs are {names}"
