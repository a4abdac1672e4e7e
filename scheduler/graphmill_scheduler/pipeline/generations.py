"""Tasks that generate. A sequence outlives a second, so such a task goes on turn after turn.

Its worker reports each job as it ends, and others join in its place. About once a second the worker
stores every token, and ends its turn. If anything else has a claim on the slot, the lease ends
there, and placement decides as it does after any task. So priority, fair share, pause, drain and
rollouts need no rules of their own here.
"""

from sqlalchemy import select

from graphmill_models.api.protocol import Progress, Renewal
from graphmill_models.sql.tables import JOBS, SESSIONS
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Ending, Job, Session, Task, Tenant, Worker
from graphmill_scheduler.db.statements import Query, Statement, among, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases, reports, rosters, tasks
from graphmill_scheduler.jobs import endings, pieces, pins, results, stretches, transitions
from graphmill_scheduler.jobs.stretches import NAMED, Extent
from graphmill_scheduler.pipeline import fronts
from graphmill_scheduler.policy import batching, ordering
from graphmill_scheduler.policy.batching import BatchCost, Waiting
from graphmill_scheduler.policy.demands import Demand
from graphmill_scheduler.policy.ordering import Action

_LATE = Query(Extent, select(JOBS).where(NAMED, JOBS.c.deadline_at < param("now")))
_RIVAL = Statement(
    select(SESSIONS.c.id)
    .where(SESSIONS.c.demand.is_not(None), SESSIONS.c.id != param("session"))
    .where(among(SESSIONS.c.wants_pool, "pools"), SESSIONS.c.wants_memory <= param("memory"))
    .limit(1)
)


def accept(tx: Transaction, worker: str, number: int, progress: Progress) -> Renewal:
    """Fenced like a report. A message that was taken before is only answered again."""
    task = tx.get(Task, number)
    if task is None or task.worker != worker or not task.generates:
        return Renewal()
    tx.check_disk(0, new_work=False)
    tx.past_refusing()
    if progress.number > task.reports and not _take(tx, task, progress):
        return Renewal()
    running = [job for job in results.jobs(tx, task.numbers) if job.status == "running"]
    unknown = sorted({job.id for job in running}.difference(progress.holding))
    return Renewal(
        [job.id for job in running],
        tasks.works(tx, task, unknown) if unknown else [],
        [job.id for job in running if job.followed],
    )


def task_to_join(tx: Transaction, session: Session, worker: str) -> Task | None:
    """The worker's task that the session's next job belongs in, whether or not it has room."""
    held = tx.owned(Task, "worker", worker)
    generating = [task for task in held if task.generates and task.session == session.id]
    first = _next_job(tx, session) if generating else None
    return next((task for task in generating if first and _belongs(session, first, task)), None)


def fill(tx: Transaction, session: Session, task: Task) -> bool:
    """Lets the session's next jobs join the task, and says whether any did."""
    room = min(task.room or 0, batching.MAX_JOBS) - len(task.numbers)
    if room <= 0 or task.alone or tx.need(Worker, task.worker).state != "active":
        return False
    if (first := _next_job(tx, session)) is None or not _belongs(session, first, task):
        return False
    held = results.jobs(tx, task.numbers)
    # Those past a full batch only wait. An urgent job stays queued instead, which ends the lease.
    if first.priority > min(job.priority for job in held):
        room = min(room, fronts.batch_cost(tx, first).max_rows - len(held))
    if room <= 0 or sum(job.size for job in held) >= batching.MAX_BYTES:
        return False
    jobs = fronts.next_readers(tx, session, first, BatchCost(room), room)
    if jobs := [job for job in jobs if not _is_cached_elsewhere(tx, job, task.worker)]:
        leases.extend(tx, task, jobs)
    return bool(jobs)


def _take(tx: Transaction, task: Task, progress: Progress) -> bool:
    """Says whether the lease goes on."""
    session, report = tx.need(Session, task.session), progress.report
    task.reports, task.room = progress.number, progress.room
    running = reports.accept_part(tx, task, report)
    pieces.add(tx, running, progress.pieces)
    if progress.ends_turn:
        running = _fail_late(tx, running)
    task.jobs = pack([job.id for job in running])
    if running and not progress.ends_turn:
        fill(tx, session, task)
        return True
    report = reports.end_turn(tx, task, report)
    if running and _may_go_on(tx, session, task, running):
        leases.renew(tx, task, report.seconds + report.loading)
        fill(tx, session, task)
        return True
    leases.close(tx, task, report.seconds + report.loading)
    # A suspect that has had a turn alone, and drawn tokens in it, has shown that it does no harm.
    acquitted = [job.id for job in running if job.suspect and job.id in progress.pieces]
    transitions.set_aside(tx, task, running, acquitted)
    return False


def _fail_late(tx: Transaction, running: list[Job]) -> list[Job]:
    """A job may wait in a task for long, so its deadline holds until its first token."""
    late = {job.id for job in stretches.named(tx, _LATE, [j.id for j in running], now=tx.now)}
    endings.end(tx, [Ending.late(job) for job in running if job.id in late])
    return [job for job in running if job.id not in late]


def _may_go_on(tx: Transaction, session: Session, task: Task, running: list[Job]) -> bool:
    """Whether placement would surely lease the same jobs to the same worker again."""
    worker = tx.need(Worker, task.worker)
    if task.alone or worker.state != "active" or session.paused or session.broken:
        return False
    # The tenant's cap may have been lowered, or its other sessions may wait for the device.
    if tx.need(Tenant, session.tenant).max_devices and not worker.tenant:
        return False
    # A write may have overtaken it. A new lease names its values as the session's earlier ones.
    if session.pins:
        return False
    if session.demand is not None:
        own = unpack(Demand, session.demand)
        if own.alone or own.priority > min(job.priority for job in running):
            return False
    pools = [*rosters.hardware_of(worker).pools, worker.id]
    return tx.value(_RIVAL, session=session.id, pools=pools, memory=worker.memory) is None


def _next_job(tx: Transaction, session: Session) -> Waiting | None:
    state = fronts.state(tx, session)
    front = fronts.read(tx, session, state)
    return front.job if front and ordering.action(state, front) is Action.LEASE else None


def _is_cached_elsewhere(tx: Transaction, job: Waiting, worker: str) -> bool:
    if job.started_at is None or job.worker == worker:
        return False
    other = tx.get(Worker, job.worker)
    return other is not None and other.state == "active"


def _belongs(session: Session, job: Waiting, task: Task) -> bool:
    """Whether it runs the same graph, on the same values."""
    is_alike = job.kind == "run" and job.revision == task.revision and not job.suspect
    return is_alike and pins.seen_by(session, job.id) == pins.seen_by(session, task.numbers[0])
