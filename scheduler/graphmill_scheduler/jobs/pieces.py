"""What a job has generated so far.

A follower is shown only what is stored here, and a new lease goes on from it. So no text that
anybody has read is ever repeated or changed. Once the job ends, its answer takes the pieces' place.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import delete, func, select, update

from graphmill_models.api.jobs import NewText
from graphmill_models.api.protocol import Piece
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import job_id
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS, PIECES
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Job, Session
from graphmill_scheduler.db.statements import Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results, stretches
from graphmill_scheduler.sessions import definitions

_in_order = PIECES.c["characters", "id"]
_OF_JOBS = Statement(
    select(*PIECES.c["job", "body"]).where(among(PIECES.c.job, "ids")).order_by(*_in_order)
)
_PAST = Statement(
    select(*PIECES.c["characters", "body"])
    .where(given(PIECES.c.job), PIECES.c.characters > param("after"))
    .order_by(*_in_order)
)
_length = select(func.max(PIECES.c.characters)).where(PIECES.c.job == JOBS.c.id).scalar_subquery()
_LENGTHS = Statement(select(JOBS.c.id, func.coalesce(_length, 0)).where(among(JOBS.c.id, "ids")))
_DROP = Statement(delete(PIECES).where(among(PIECES.c.job, "ids")))
_LIFT_DEADLINES = Statement(
    update(JOBS)
    .where(among(JOBS.c.id, "ids"), JOBS.c.deadline_at.is_not(None))
    .values(deadline_at=None)
)
_MARK_FOLLOWED = Statement(update(JOBS).where(given(JOBS.c.id)).values(followed=True))


def add(tx: Transaction, jobs: Sequence[Job], pieces: Mapping[int, Piece]) -> None:
    """To those of these running jobs that have one."""
    if not (jobs := [job for job in jobs if job.id in pieces]):
        return
    stretches.set_apart(tx, jobs)  # Each will end in its own time.
    lengths = dict(tx.tuples(_LENGTHS, ids=[job.id for job in jobs]))
    rows = []
    for job, number in zip(jobs, tx.serials(len(jobs)), strict=True):
        piece = pieces[job.id]
        characters = lengths[job.id] + len(piece.text)
        rows.append({"id": number, "job": job.id, "characters": characters, "body": pack(piece)})
        if piece.text:
            tell_followers(tx, job)
    tx.put_many(PIECES, rows)
    tx.run(_LIFT_DEADLINES, ids=[job.id for job in jobs])


def of(tx: Transaction, numbers: list[int]) -> dict[int, list[Piece]]:
    found = defaultdict(list)
    for number, body in tx.tuples(_OF_JOBS, ids=numbers):
        found[number].append(unpack(Piece, body))
    return found


def drop(tx: Transaction, numbers: list[int]) -> None:
    if numbers:
        tx.run(_DROP, ids=numbers)


def tell_followers(tx: Transaction, job: Job) -> None:
    if job.followed:
        tx.effects.followed.add((tx.need(Session, job.session).tenant, job_id(job.id)))


def has_no_follower(tx: Transaction, tenant: str, public_id: str) -> bool:
    """Whether it is under way, and nobody has asked for its text yet."""
    job = results.find(tx, tenant, public_id)
    if Status(job.status).ended:
        return False
    if job.kind != "run" or not definitions.generates(tx, job.revision):
        raise InvalidInput(f"job {public_id} generates no text; wait for its result")
    return not job.followed


def follow(tx: Transaction, tenant: str, public_id: str) -> None:
    """Its worker then reports its text at every step, and not once a turn."""
    job = results.find(tx, tenant, public_id)
    stretches.set_apart(tx, [job])
    tx.run(_MARK_FOLLOWED, id=job.id)
    if job.status == "running" and job.worker:
        tx.effects.nudged.add(job.worker)


def read(tx: Transaction, tenant: str, public_id: str, after: int) -> NewText:
    job = results.find(tx, tenant, public_id)
    if Status(job.status).ended:
        return NewText(result=results.of(tx, [job.id])[0])
    rows = tx.tuples(_PAST, job=job.id, after=after)
    text = "".join(unpack(Piece, body).text for _, body in rows)
    return NewText(text[after - rows[-1][0] :] if rows else "")
