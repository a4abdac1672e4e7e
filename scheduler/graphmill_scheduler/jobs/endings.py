"""The one way in which a job ends."""

from collections import Counter
from itertools import groupby
from operator import itemgetter

from graphmill_scheduler.db.effects import Ended
from graphmill_scheduler.db.rows import Ending, Group, Revision, Session, Tenant
from graphmill_scheduler.db.transactions import Transaction, pack, storable
from graphmill_scheduler.jobs import chains, results
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs


def end(tx: Transaction, endings: list[Ending]) -> None:
    """Ends jobs that have not ended, and then those that cannot run without them."""
    while endings:
        _record(tx, endings)
        _count(tx, endings)
        endings = chains.unblock(tx, endings)


def _record(tx: Transaction, endings: list[Ending]) -> None:
    now, cursors = tx.now, tx.serials(len(endings))
    # Jobs mostly end as they came, so one statement covers a whole stretch of ids.
    steps = [(e.outcome.status, c - e.job.id, c) for e, c in zip(endings, cursors, strict=True)]
    stretches = [list(stretch) for _, stretch in groupby(steps, itemgetter(0, 1))]
    tx.run_many(
        "UPDATE jobs SET status = ?, cursor = id + ?, ended_at = ?, expires_at = ? + keep_for, "
        "blocked = 0, behind = false WHERE id BETWEEN ? AND ?",
        [
            (status, shift, now, now, first - shift, first - shift + len(rest))
            for (status, shift, first), *rest in stretches
        ],
    )
    # The key refuses a second outcome, whatever else goes wrong.
    tx.put_many("outcomes", ("job", "body"), [(e.job.id, pack(e.outcome)) for e in endings])
    # Other jobs keep their inputs, so that they can be retried.
    spent = [e.job.id for e in endings if e.outcome.status == "succeeded"]
    tx.run("DELETE FROM inputs WHERE job IN (?*)", spent)
    blobs.release(tx, spent)

    owners = {number: tx.need(Session, number) for number in {e.job.session for e in endings}}
    for ending, cursor in zip(endings, cursors, strict=True):
        job, outcome, session = ending.job, ending.outcome, owners[ending.job.session]
        if outcome.dump or any(tensor.blob for tensor in outcome.outputs.values()):
            tensors = (*outcome.outputs.values(), *(outcome.dump or {}).values())
            blobs.keep(tx, session.tenant, cursor, tensors)
        if not job.internal:
            result = results.present(job.id, outcome, job.note)
            tx.effects.ended.append(
                Ended(
                    session.tenant,
                    job.id,
                    result,
                    session.name or "",
                    job.kind,
                    job.worker,
                    job.submitted_at,
                    job.started_at,
                    now,
                    outcome.timings,
                )
            )


def _count(tx: Transaction, endings: list[Ending]) -> None:
    tally = Counter(
        (e.job.session, e.job.revision, e.job.group_id, e.job.status, e.outcome.status)
        for e in endings
    )
    for (session_id, revision_id, group_id, before, after), count in tally.items():
        session = tx.need(Session, session_id)
        tx.stirred.add(session_id)
        if before == "queued":
            session.queued -= count
            tx.need(Tenant, session.tenant).waiting -= count
        else:
            session.running -= count
        if revision_id:
            revision = tx.need(Revision, revision_id)
            revision.pending -= count
            if revision.retired and not revision.pending:
                sessions.nudge_residents(tx, session)
        if group_id and (group := tx.get(Group, group_id)):
            setattr(group, after, getattr(group, after) + count)
    for ending in endings:
        if ending.job.internal and ending.job.revision:
            revision = tx.need(Revision, ending.job.revision)
            revision.building = False
            failure = ending.outcome.error
            revision.failure = storable(failure.error) if failure else None
