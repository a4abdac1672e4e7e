"""What a worker is told about a task that it holds."""

from sqlalchemy import select

from graphmill_models.api import protocol
from graphmill_models.api.protocol import Format, State, Work
from graphmill_models.errors import NotFound
from graphmill_models.sql.tables import JOBS, TASKS
from graphmill_scheduler.db.rows import Session, Task, Worker
from graphmill_scheduler.db.statements import Statement, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import pieces, pins, stretches
from graphmill_scheduler.jobs.bodies import INPUTS
from graphmill_scheduler.jobs.pins import Pin
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.jobs.stretches import within
from graphmill_scheduler.sessions import checkpoints, definitions, manifests, sessions, variables

_UNENDED = Statement(select(*JOBS.c["id", "count", "chained"]).where(stretches.NAMED, UNENDED))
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
    task = held(tx, worker, number)
    return message(tx, task, works(tx, task, task.numbers))


def message(tx: Transaction, task: Task, jobs: list[Work]) -> protocol.Task:
    session = tx.need(Session, task.session)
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
        jobs=jobs,
        inspect_only=_is_first_build_too_large(tx, task),
        generates=task.generates,
        deterministic=sessions.setting(session, "deterministic"),
    )


def works(tx: Transaction, task: Task, numbers: list[int]) -> list[Work]:
    """Of those of its jobs that have not ended, in that order. Some may be stacks."""
    wanted = sorted(numbers)
    rows = tx.tuples(_UNENDED, ids=wanted) if wanted else []
    unended = {number for at, count, _ in rows for number in within(wanted, at, count)}
    chained = [number for number, _, is_chained in rows if is_chained]
    return unended_works(tx, task, list(filter(unended.__contains__, numbers)), chained)


def unended_works(
    tx: Transaction, task: Task, numbers: list[int], chained: list[int]
) -> list[Work]:
    if numbers == sorted(numbers) and not (chained or task.generates):
        return INPUTS.stacks(tx, numbers)
    found = INPUTS.read(tx, numbers)
    for number in chained:
        found[number].chained = True
    if task.generates:
        for number, stored in pieces.of(tx, list(found)).items():
            found[number].pieces = stored
    return [found[number] for number in numbers if number in found]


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
