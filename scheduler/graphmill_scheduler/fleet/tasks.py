"""What a worker is told about a task that it holds."""

from sqlalchemy import select

from graphmill_models.api import protocol
from graphmill_models.api.protocol import Format, State, Work
from graphmill_models.errors import NotFound
from graphmill_models.sql.tables import INPUTS, JOBS, TASKS
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import Session, Task, Worker
from graphmill_scheduler.db.statements import Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import pins
from graphmill_scheduler.jobs.pins import Pin
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.sessions import checkpoints, definitions, manifests, variables

_WORKS = Statement(
    select(JOBS.c.id, JOBS.c.chained, INPUTS.c.body)
    .join(INPUTS, INPUTS.c.job == JOBS.c.id)
    .where(among(JOBS.c.id, "ids"), UNENDED)
)
_LATER = Statement(
    select(TASKS.c.id)
    .where(given(TASKS.c.worker), TASKS.c.id > param("after"))
    .order_by(TASKS.c.id)
)


def leased_after(tx: Transaction, worker: str, after: int) -> list[int]:
    """Ids commit in order, so a worker that goes on from the last that it heard of misses none."""
    return tx.column(_LATER, worker=worker, after=after)


def held(tx: Transaction, worker: str, number: int) -> Task:
    task = tx.get(Task, number)
    if task is None or task.worker != worker:
        raise NotFound(f"the worker {worker} no longer holds the task {number}")
    return task


def fetch(tx: Transaction, worker: str, number: int) -> protocol.Task:
    return message(tx, held(tx, worker, number))


def message(tx: Transaction, task: Task) -> protocol.Task:
    session, numbers = tx.need(Session, task.session), task.numbers
    works = {}
    for number, chained, body in tx.tuples(_WORKS, ids=numbers):
        works[number] = work = unpack(Work, body)
        work.chained = bool(chained)
    pin = _pin(session, task)
    return protocol.Task(
        task.id,
        task.kind,
        session.tenant,
        protocol.earlier(session.id) if pin else session.id,
        session.name or "",
        last_write_id=(pin or session).last_write,
        manifest_version=(pin or session).manifest,
        format_changes=task.formats,
        revision=task.revision,
        writes=bool(task.barrier) and task.kind == "run",
        jobs=[works[number] for number in numbers if number in works],
        inspect_only=_is_first_build_too_large(tx, task),
    )


def _is_first_build_too_large(tx: Transaction, task: Task) -> bool:
    if task.revision is None or task.kind != "build" or not task.barrier:
        return False
    return definitions.of(tx, task.revision).memory > tx.need(Worker, task.worker).memory


def state(tx: Transaction, worker: str, number: int, log: bool) -> State:
    task = held(tx, worker, number)
    session = tx.need(Session, task.session)
    pin = _pin(session, task)
    manifest = manifests.read(tx, (pin or session).manifest)
    known = {name: v for name, v in variables.of(tx, session).items() if name in manifest.variables}
    return State(
        manifest_version=(pin or session).manifest,
        saved_write_id=pin.last_write if pin else session.saved_write,
        last_write_id=(pin or session).last_write,
        variables=manifest.variables,
        trainers=manifest.trainers,
        format_changes=session.formats,
        changed_formats={
            name: Format(v.layout, v.resident_dtype)
            for name, v in known.items()
            # One that is being given another shape keeps the plain format until it has it.
            if v.changes and v.spec == manifest.variables[name].spec
        },
        written=[name for name, v in known.items() if v.written],
        log=checkpoints.log(tx, session) if log and not pin else [],
    )


def _pin(session: Session, task: Task) -> Pin | None:
    """It may have been made since the lease. All of a task's jobs see the same one."""
    numbers = task.numbers if session.pins else []
    return pins.seen_by(session, numbers[0]) if numbers else None
