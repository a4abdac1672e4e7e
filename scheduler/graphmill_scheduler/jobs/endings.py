"""What follows from a job's end: its outcome is stored, and what waited for it moves on."""

from graphmill_models.sql.tables import OUTCOMES
from graphmill_scheduler.db.effects import Ended
from graphmill_scheduler.db.packing import pack, storable
from graphmill_scheduler.db.rows import Ending, Revision, Session
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import chains, results, transitions
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs, inline


def end(tx: Transaction, endings: list[Ending]) -> None:
    """Ends jobs that have not ended, and then those that cannot run without them."""
    while endings:
        cursors = transitions.end(tx, endings)
        owners = {number: tx.need(Session, number) for number in {e.job.session for e in endings}}
        _store(tx, endings, cursors, owners)
        _announce(tx, endings, owners)
        _update_revisions(tx, endings)
        endings = chains.unblock(tx, endings)


def _store(
    tx: Transaction, endings: list[Ending], cursors: range, owners: dict[int, Session]
) -> None:
    # The key refuses a second outcome, whatever else goes wrong.
    packed = [(ending.job, pack(ending.outcome)) for ending in endings]
    tx.put_many(OUTCOMES, [{"job": job.id, "body": body} for job, body in packed])
    inline.charge_each(tx, ((owners[job.session].tenant, len(body)) for job, body in packed))
    # Other jobs keep their inputs, so that they can be retried.
    results.drop_inputs(tx, [e.job.id for e in endings if e.outcome.status == "succeeded"])
    for ending, cursor in zip(endings, cursors, strict=True):
        outcome = ending.outcome
        if outcome.dump or any(tensor.blob for tensor in outcome.outputs.values()):
            tensors = (*outcome.outputs.values(), *(outcome.dump or {}).values())
            blobs.keep(tx, owners[ending.job.session].tenant, cursor, tensors)


def _announce(tx: Transaction, endings: list[Ending], owners: dict[int, Session]) -> None:
    for ending in endings:
        job, outcome, session = ending.job, ending.outcome, owners[ending.job.session]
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
        if revision.retired and not revision.pending:
            sessions.nudge_residents(tx, tx.need(Session, revision.session))
    for first_build in [e for e in endings if e.job.internal and e.job.revision]:
        revision, failure = tx.need(Revision, first_build.job.revision), first_build.outcome.error
        revision.building, revision.failure = False, storable(failure.error) if failure else None
