"""What follows from a job's end: its outcome is stored, and what waited for it moves on."""

from itertools import groupby
from operator import attrgetter

from graphmill_scheduler.db.effects import Ended
from graphmill_scheduler.db.packing import storable
from graphmill_scheduler.db.rows import Ending, Revision, Session
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import chains, pieces, results, steps, transitions
from graphmill_scheduler.jobs.bodies import OUTCOMES, packed
from graphmill_scheduler.sessions import definitions, sessions
from graphmill_scheduler.tenants import blobs


def end(tx: Transaction, endings: list[Ending]) -> None:
    """Ends jobs that have not ended, and then those that cannot run without them."""
    while endings:
        endings = sorted(endings, key=attrgetter("job.id"))
        cursors = transitions.end(tx, endings)
        owners = {number: tx.need(Session, number) for number in {e.job.session for e in endings}}
        _store(tx, endings, cursors, owners)
        _announce(tx, endings, owners)
        _update_revisions(tx, endings)
        lost = steps.stop_at_failures(tx, endings)
        lost += [ending.job for ending in endings if ending.outcome.status == "cancelled"]
        endings = chains.unblock(tx, endings)
        if lost:
            doomed = {ending.job.id for ending in endings}
            endings += [e for e in steps.dependents(tx, lost) if e.job.id not in doomed]


def _store(
    tx: Transaction, endings: list[Ending], cursors: list[int], owners: dict[int, Session]
) -> None:
    for session, own in groupby(endings, attrgetter("job.session")):
        OUTCOMES.put(tx, owners[session].tenant, [packed(ending.outcome) for ending in own])
    # Other jobs keep their inputs, so that they can be retried.
    done = (ending.outcome for ending in endings if ending.outcome.status == "succeeded")
    results.drop_inputs(tx, [n for o in done for n in range(o.id, o.id + o.count)])
    for ending, cursor in zip(endings, cursors, strict=True):
        outcome = ending.outcome
        if outcome.dump or any(tensor.blob for tensor in outcome.outputs.values()):
            tensors = (*outcome.outputs.values(), *(outcome.dump or {}).values())
            blobs.keep(tx, owners[ending.job.session].tenant, cursor, tensors)


def _announce(tx: Transaction, endings: list[Ending], owners: dict[int, Session]) -> None:
    for ending in endings:
        job, outcome, session = ending.job, ending.outcome, owners[ending.job.session]
        pieces.tell_followers(tx, job)
        if not job.internal:
            tx.effects.ended.append(
                Ended(
                    session.tenant,
                    job.id,
                    results.present(job.id, outcome, job.short_note),
                    session.name or "",
                    job.kind,
                    job.worker,
                    job.submitted_at,
                    job.started_at,
                    tx.now,
                    outcome.timings,
                    lacks_note=job.short_note == b"",
                )
            )


def _update_revisions(tx: Transaction, endings: list[Ending]) -> None:
    for number in {e.job.revision for e in endings} - {None}:
        revision = tx.need(Revision, number)
        if definitions.generates(tx, number):
            pieces.drop(tx, [e.job.id for e in endings if e.job.revision == number])
        if revision.retired and not revision.pending:
            sessions.nudge_residents(tx, tx.need(Session, revision.session))
    for first_build in [e for e in endings if e.job.internal and e.job.revision]:
        revision, failure = tx.need(Revision, first_build.job.revision), first_build.outcome.error
        revision.building, revision.failure = False, storable(failure.error) if failure else None
