"""Jobs that the scheduler carries out itself, at their turn, on a session's saved values.

Assigning, restoring or forking only edits a manifest. So each waits until a checkpoint has
saved the writes that it needs to see, and no worker takes part. Readers that were submitted before
it may still be waiting, so a write pins for them the values that it replaces.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import update

from graphmill_models import options
from graphmill_models.api import variables as api
from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import Conflict, Error, InvalidInput, JobFailed, NotFound
from graphmill_models.options import JobOptions
from graphmill_models.sql.tables import (
    JOBS,
)
from graphmill_models.tensors import Digest, Tensors, blob_sizes
from graphmill_scheduler.commands import evaluations, forks
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Ending, Job, Session
from graphmill_scheduler.db.statements import Statement, given, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import keys, pins, steps, transitions
from graphmill_scheduler.jobs.bodies import INPUTS
from graphmill_scheduler.jobs.transitions import JobTemplate, NewJob
from graphmill_scheduler.policy.evaluations import finite
from graphmill_scheduler.sessions import checkpoints, manifests, sessions, variables
from graphmill_scheduler.sessions.manifests import Manifest
from graphmill_scheduler.tenants import audit, blobs


class Read(Struct, tag="read"):
    """A `Get` or an `ExportVariables`, resolved to output names and the variables behind them."""

    names: dict[str, str]


class Reset(Struct, tag="reset"):
    """Forgets an optimiser's state, once the steps accepted before have run."""

    trainer: str


Queued = (
    Read
    | Reset
    | api.Assign
    | api.Load
    | api.Checkpoint
    | api.KeepBest
    | api.DeleteCheckpoint
    | api.Restore
    | api.Fork
    | api.Close
)
_QUEUED: Any = Queued

_NOTE_CARRIED_OUT = Statement(
    update(JOBS).where(given(JOBS.c.id)).values(params("started_at", "version")).values(attempts=1)
)


class Unsaved(Exception):
    """The command needs a checkpoint first."""


def submit(tx: Transaction, tenant: str, name: str, request: api.SubmitCommand) -> list[str]:
    session = sessions.find(tx, tenant, name)

    def accept() -> list[int]:
        command = _prepare(tx, session, request.command)
        scored = evaluations.check(tx, session, command) if type(command) is api.KeepBest else []
        number = enqueue(tx, session, command)
        if isinstance(command, api.Checkpoint | api.KeepBest):
            steps.depend_on_last(tx, session, [*scored, number])
        return [number]

    return keys.once(tx, session, request.key, request.command, accept)


def copied_blobs(tx: Transaction, tenant: str, name: str, command: api.Command) -> list[Digest]:
    """The saved values that a command would make something new rely on, as they stand now."""
    with suppress(NotFound):
        session = sessions.find(tx, tenant, name)
        match command:
            case api.Restore(checkpoint) | api.Fork(_, str(checkpoint)):
                return list(manifests.named(tx, session, checkpoint).blobs())
            case api.Load(source, checkpoint):
                values = checkpoints.values(tx, tenant, source, checkpoint).values
                return list(blob_sizes(values.values()))
            # With unsaved writes, the worker that saves them checks the rest, and can mend it.
            case api.Checkpoint() | api.KeepBest() | api.Fork() if not session.unsaved:
                return list(manifests.current(tx, session).blobs())
    return []


def enqueue(tx: Transaction, session: Session, command: Queued, internal: bool = False) -> int:
    number = tx.next_serial()
    if isinstance(command, api.Assign):
        blobs.keep(tx, session.tenant, number, command.values.values())
    own = sessions.own_options(session)
    chosen = options.resolve(
        JobOptions(priority=own.priority, keep_for=own.keep_for), options.DEFAULTS
    )
    kind = str(command.__struct_config__.tag)
    template = JobTemplate(kind, chosen, barrier=True, internal=internal)
    transitions.admit(tx, session, template, [NewJob(number, pack(command))])
    return number


def carry_out(tx: Transaction, session: Session, job: Job) -> Ending:
    """Raises `Unsaved`, having changed nothing, if it is too early."""
    command = unpack(_QUEUED, INPUTS.raw(tx, job.id))
    seen = session.version
    try:
        outputs = tx.acting_as(job.actor, _run, session, job, command)
    except Error as error:
        return Ending(job, Outcome(job.id, "failed", error=error.failure()))
    if not job.internal:
        tx.acting_as(job.actor, _audit, session, command)
    tx.run(_NOTE_CARRIED_OUT, id=job.id, started_at=tx.now, version=seen)
    return Ending(job, Outcome(job.id, "succeeded", outputs))


def _prepare(tx: Transaction, session: Session, command: api.Command) -> Queued:
    """Refuses at once what cannot become right by the command's turn."""
    match command:
        case api.Get(name):
            return Read({"output": variables.find(variables.public(tx, session), name).name})
        case api.ExportVariables(names, graph):
            return Read(variables.state_dict(tx, session, names, graph))
        case api.Assign(values):
            checked = variables.check_values(tx, session, values)
            for value in checked.values():
                blobs.require(tx, session.tenant, blob_sizes([value]))
            return api.Assign({name: replace(v, origin=None) for name, v in checked.items()})
        case api.Checkpoint(name) | api.KeepBest(name) if name.startswith("auto-"):
            raise InvalidInput(f"names that start with 'auto-' are the scheduler's; got {name!r}")
        case api.Restore():
            session.last_step = None  # What follows no longer depends on it.
        case api.Close():
            sessions.check_no_draft_is_arriving(session)
            session.state = "closed"
            audit.record(tx, session.tenant, "session.close", session.name)
    return command


def _run(tx: Transaction, session: Session, job: Job, command: Queued) -> Tensors:
    """Every case checks all that could refuse it before it changes anything."""
    match command:
        case Read(names):
            saved = _saved(tx, session, names.values()).variables
            return {output: saved[name] for output, name in names.items()}
        case api.Assign(values):
            _write(tx, session, job, _saved(tx, session), values)
        case Reset(trainer):
            ours = _saved(tx, session)
            if trainer in ours.trainers:
                others = {name: state for name, state in ours.trainers.items() if name != trainer}
                _write(tx, session, job, Manifest(ours.variables, others), {})
        case api.Load(source, checkpoint):
            theirs = checkpoints.values(tx, session.tenant, source, checkpoint).values
            _load(tx, session, job, theirs)
        case api.Restore(checkpoint):
            _restore(tx, session, job, checkpoint)
        case api.Checkpoint(name, metrics, notes):
            if manifests.number_of(tx, session, name) is not None:
                raise Conflict(f"a checkpoint is already named {name!r}; delete it first")
            checkpoints.keep(tx, session, _whole(tx, session), name, finite(metrics), notes)
        case api.KeepBest():
            evaluations.keep_best(tx, session, job, command, partial(_whole, tx, session))
        case api.DeleteCheckpoint(name):
            manifests.named(tx, session, name)
            manifests.drop(tx, [manifests.number_of(tx, session, name) or 0])
        case api.Fork(name, None):
            forks.fork(tx, session, name, _whole(tx, session), session.steps)
        case api.Fork(name, str(checkpoint)):
            _beyond(tx, session, manifests.named(tx, session, checkpoint))
            forks.fork_checkpoint(tx, session, name, checkpoint)
        case api.Close():
            if not session.broken:
                _saved(tx, session)
            sessions.nudge_residents(tx, session)
    return {}


def _audit(tx: Transaction, session: Session, command: Queued) -> None:
    """At its turn, since until then it may fail or be cancelled."""
    record = partial(audit.record, tx, session.tenant)
    match command:
        case api.Assign(values):
            record("variables.set", session.name, detail=audit.some_of(list(values)))
        case api.Load(source, checkpoint):
            record("variables.set", session.name, detail=f"from {checkpoint} of {source}")
        case api.Restore(name):
            record("checkpoint.restore", session.name, name)
        case api.DeleteCheckpoint(name):
            record("checkpoint.delete", session.name, name)


def _saved(tx: Transaction, session: Session, names: Iterable[str] | None = None) -> Manifest:
    """The manifest, once it has the latest values of these variables, or of everything."""
    if session.unsaved:
        known = variables.of(tx, session)
        if names is None or any(known[name].written for name in names):
            raise JobFailed(session.broken) if session.broken else Unsaved
    return manifests.current(tx, session)


def _whole(tx: Transaction, session: Session) -> Manifest:
    return manifests.intact(tx, session, _saved(tx, session))


def _beyond(tx: Transaction, session: Session, checkpoint: Manifest) -> Manifest:
    """The manifest, for the variables that were added after a checkpoint."""
    later = variables.of(tx, session).keys() - checkpoint.variables.keys()
    return _saved(tx, session, () if session.broken else later)


def _load(tx: Transaction, session: Session, job: Job, offered: Tensors) -> None:
    """The two sessions may tie their weights differently, so every name counts."""
    ours, known = _saved(tx, session), variables.public(tx, session)
    values: Tensors = {}
    for name, value in offered.items():
        if name in known and values.setdefault(known[name].name, value) != value:
            raise Conflict(f"{name!r} is tied to another variable, but their values differ")
    if not values:
        raise Conflict("the checkpoint has none of the session's variables")
    _require_intact(tx, session, ours, Manifest(manifests.fitting(ours, values)))
    _write(tx, session, job, ours, values)


def _restore(tx: Transaction, session: Session, job: Job, name: str) -> None:
    checkpoint = manifests.named(tx, session, name)
    ours = _beyond(tx, session, checkpoint)
    values = manifests.fitting(ours, checkpoint.variables)
    _require_intact(tx, session, ours, checkpoint)
    if session.unsaved:
        for variable in variables.of(tx, session).values():
            if variable.written:
                variable.version = session.version + 1
    session.broken = session.drift = None
    session.replay_failures = 0
    session.steps = session.saved_steps = manifests.remarks_of(tx, session, name).step
    for graph in sessions.graphs_of(tx, session):
        graph.restored = name
    _write(tx, session, job, Manifest(ours.variables, checkpoint.trainers), values)


def _require_intact(tx: Transaction, session: Session, ours: Manifest, new: Manifest) -> None:
    """Damaged values must not displace good ones. Those that would change nothing may pass."""
    known = variables.of(tx, session)
    changing = {
        name: value
        for name, value in new.variables.items()
        if known[name].written or value != ours.variables[name]
    }
    manifests.intact(tx, session, Manifest(changing, new.trainers))


def _write(tx: Transaction, session: Session, job: Job, base: Manifest, values: Tensors) -> None:
    pins.keep(tx, session, job.id)
    checkpoints.truncate(tx, session, job.id)
    session.version += 1
    session.last_write = job.id
    manifests.install(tx, session, Manifest(base.variables | values, base.trainers))
    for name, variable in variables.of(tx, session).items():
        if name in values and (job.kind != "restore" or values[name] != base.variables[name]):
            variable.version = session.version
