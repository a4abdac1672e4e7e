"""The end of every write transaction: move the stirred sessions on, and fill the free slots.

Every commit comes through here, so a step that raised each time would stop the whole fleet.
Hence each goes through `attempt`, and one that raises costs only its own job or session.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from graphmill_scheduler.db.rows import Ending, Job, Session
from graphmill_scheduler.db.transactions import Transaction, unpack
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import endings
from graphmill_scheduler.pipeline import turns
from graphmill_scheduler.policy import placement
from graphmill_scheduler.policy.placement import Assignment, Demand, Hardware, Seat, Share, Snapshot
from graphmill_scheduler.sessions import variables

log = logging.getLogger(__name__)

Operation = Callable[[Transaction], Any]
Attempt = Callable[[Transaction, Operation], Any]
"""Runs an operation. If that raises, this either raises too, or undoes it and gives the error."""

_ROUNDS = 4
_LATE_PER_COMMIT = 5000

MISS_SECONDS = 5.0
"""A worker that lost a message counts as this much busier, so that its jobs go elsewhere."""


def dispatch(tx: Transaction, attempt: Attempt) -> None:
    if error := attempt(tx, _fail_late):
        log.error("the jobs past their deadline could not be ended", exc_info=error)
    _advance_stirred(tx, attempt)
    for _ in range(_ROUNDS):
        if (snapshot := _snapshot(tx)) is None or not _fill(tx, attempt, snapshot):
            break


def _fail_late(tx: Transaction) -> None:
    where = "deadline_at < ? AND deadline_at IS NOT NULL AND status = 'queued' LIMIT ?"
    late, deleted = [], []
    for job in tx.records(Job, "jobs", where, tx.now, _LATE_PER_COMMIT):
        if tx.need(Session, job.session).state == "deleted":
            deleted.append(job.id)
        else:
            late.append(Ending.failed(job, "its deadline passed before it started"))
    if deleted:
        tx.run("UPDATE jobs SET deadline_at = NULL WHERE id IN (?*)", deleted)
    endings.end(tx, late)


def _advance_stirred(tx: Transaction, attempt: Attempt) -> None:
    while tx.stirred:
        session = next(iter(tx.stirred))
        advance = partial(turns.advance, number=session)
        # The jobs ahead of the one at fault get through one at a time.
        if attempt(tx, advance) and (error := attempt(tx, partial(advance, rounds=1))):
            _contain(tx, attempt, session, error)
        tx.stirred.discard(session)


def _fill(tx: Transaction, attempt: Attempt, snapshot: Snapshot) -> bool:
    """Says whether any lease was granted."""
    granted = False
    for assignment in placement.place(snapshot):
        result = attempt(tx, partial(_lease, assignment=assignment))
        if isinstance(result, Exception):
            _contain(tx, attempt, assignment.demand.session, result)
        else:
            granted |= result
        _advance_stirred(tx, attempt)
    return granted


def _contain(tx: Transaction, attempt: Attempt, number: int, error: Exception) -> None:
    """Fails the job whose turn it was. If even that cannot be done, pauses its session."""
    reason = f"the scheduler met an unexpected {type(error).__name__} in this job's turn"
    failed = attempt(tx, partial(turns.fail_front, number=number, reason=reason)) is True
    session = tx.need(Session, number)
    session.demand, session.unsettled = None, failed
    session.paused = session.paused or not failed
    tx.stirred.discard(number)
    outcome = "failed a job" if failed else "paused the session"
    log.error("%s after a fault", outcome, exc_info=error, extra={"session": session.name})


def _snapshot(tx: Transaction) -> Snapshot | None:
    tx.flush()
    if tx.value("SELECT 1 FROM sessions WHERE demand IS NOT NULL LIMIT 1") is None:
        return None
    residents: dict[int, set[str]] = defaultdict(set)
    seats = _seats(tx, residents)
    if all(seat.tasks >= placement.SLOTS for seat in seats):
        return None
    bodies = tx.column("SELECT demand FROM sessions WHERE demand IS NOT NULL")
    demands = [unpack(Demand, body) for body in bodies]
    sql = "SELECT session, worker FROM residents WHERE session IN (?*)"
    for session, worker in tx.tuples(sql, [demand.session for demand in demands]):
        residents[session].add(worker)
    sql = "SELECT name, used, weight FROM tenants WHERE name IN (?*)"
    rows = tx.tuples(sql, list({demand.tenant for demand in demands}))
    return Snapshot(demands, seats, {name: Share(*share) for name, *share in rows}, residents)


def _seats(tx: Transaction, residents: dict[int, set[str]]) -> list[Seat]:
    """Also notes in `residents` the sessions that the workers are running now."""
    sql = "SELECT id, device, arch, memory, misses FROM workers WHERE state = 'active'"
    seats = {
        worker: Seat(worker, Hardware(device.partition(":")[0], arch, memory), 0, n * MISS_SECONDS)
        for worker, device, arch, memory, n in tx.tuples(sql)
    }
    sql = (
        "SELECT worker, session, alone, leased_at, estimate FROM tasks "
        "WHERE kind <> 'checkpoint' OR alone"
    )
    for worker, session, alone, leased_at, estimate in tx.tuples(sql):
        if seat := seats.get(worker):
            seat.tasks += placement.SLOTS if alone else 1
            # A task that is overdue is expected to take as long again as it is overdue.
            seat.free_in += abs(leased_at + estimate - tx.now)
            residents[session].add(worker)
    return list(seats.values())


def _lease(tx: Transaction, assignment: Assignment) -> bool:
    """Does nothing if the session's earlier leases have changed what it asks for."""
    asked, worker = assignment.demand, assignment.worker
    session = tx.need(Session, asked.session)
    if session.demand is None:
        return False
    demand = unpack(Demand, session.demand)
    if (
        demand.home not in (None, worker)
        or demand.alone != asked.alone
        or demand.memory > asked.memory
    ):
        return False
    if jobs := turns.next_jobs(tx, session):
        variables.change_formats(tx, session, turns.format_changes(tx, session, jobs[0]))
        estimate = turns.appetite(tx, jobs[0]).seconds(sum(job.size for job in jobs))
        leases.grant(tx, session, worker, jobs, estimate)
    else:
        leases.grant_checkpoint(tx, session, worker, alone=demand.alone)
    tx.stirred.add(session.id)
    return True
