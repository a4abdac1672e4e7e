"""Items that wait for the rest of their submit, so that a long list is all or nothing.

A draft holds no jobs, so it takes no place in any queue. If its client dies, it only expires.
It may be far too long for one commit, so its submit has three stages:

1. Each part is rehearsed: its jobs are made, and taken back. Any of them may refuse the whole.
2. One small commit accepts it, reserves room for it, and leaves a chore.
3. That chore turns the parts into jobs, in order. Nothing refuses them now.
"""

from msgspec import Struct
from sqlalchemy import exists, func, select, update

from graphmill_models.api.jobs import ExtendDraft, Item, Submit
from graphmill_models.errors import Conflict, InvalidInput
from graphmill_models.ids import job_id
from graphmill_models.options import JobOptions
from graphmill_models.sql.tables import DRAFTS, SESSIONS
from graphmill_models.tensors import Tensor
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Graph, Session
from graphmill_scheduler.db.statements import Query, Statement, given, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import keys, transitions
from graphmill_scheduler.jobs.intake import Intake
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs, chores, inline
from graphmill_scheduler.tenants.chores import Chore

KEEP_SECONDS = 3600.0
"""How long a draft is kept after it last grew, or its last part became jobs."""


class _Part(Struct):
    id: int
    start: int
    size: int
    submit: str | None
    """A hash of the request that it was accepted by."""


_draft = given(DRAFTS.c.session, DRAFTS.c.name)
_LAST = Query(_Part, select(DRAFTS).where(_draft).order_by(DRAFTS.c.start.desc()).limit(1))
_BODY = Statement(select(*DRAFTS.c["id", "body"]).where(_draft, given(DRAFTS.c.start)))
_JOBS = Statement(select(DRAFTS.c.jobs).where(_draft).order_by(DRAFTS.c.start))
_JOBS_OF_PART = Statement(select(DRAFTS.c.jobs).where(given(DRAFTS.c.id)))
_NOTE_JOBS = Statement(
    update(DRAFTS).where(given(DRAFTS.c.id)).values(params("jobs", "submit", "sent_at", "body"))
)
_DROP = inline.dropping(DRAFTS, given(DRAFTS.c.id))
_ABANDONED = Statement(
    select(*DRAFTS.c["session", "name"])
    .where(~exists().where(SESSIONS.c.id == DRAFTS.c.session, SESSIONS.c.reserved > 0))
    .group_by(DRAFTS.c.session, DRAFTS.c.name)
    .having(func.max(DRAFTS.c.sent_at) < param("before"))
    .limit(4)
)


class Rehearsal(Struct):
    """How far the first stage has come. It is not stored: after a crash, it begins again."""

    revision: int = 0
    items: int = 0
    jobs: int = 0
    """Fewer than the items, if some have the keys of jobs that exist."""
    keyed: dict[str, int] = {}
    """A hash of each item that has a key, since no part's rehearsal sees another's."""


class Admit(Chore):
    session: int
    name: str
    graph: str
    options: JobOptions
    submit: str
    start: int
    stop: int
    actor: str | None = None


def extend(
    tx: Transaction, tenant: str, session_name: str, graph: str, name: str, request: ExtendDraft
) -> None:
    session, items = sessions.find_open(tx, tenant, session_name), request.items
    sessions.find_graph(tx, session, graph)
    stored = tx.tuples(_BODY, session=session.id, name=name, start=request.start)
    if stored and stored[0][1] == pack(items):
        return  # The same request again, after a lost reply.
    _check_next(tx, session, name, request.start)
    # An item with a key may already be a job, and would then need no room.
    if not any(item.key for item in items):
        transitions.check_room(tx, tenant, request.start + len(items))
    _store(tx, session, name, request.start, items)


def submit(
    tx: Transaction, tenant: str, session_name: str, graph: str, request: Submit, done: Rehearsal
) -> Rehearsal | None:
    """One commit's worth of the first two stages. None once the draft has been accepted."""
    if request.group:
        raise InvalidInput("a group takes no draft: it is filled one request at a time")
    session, name = sessions.find(tx, tenant, session_name), request.draft or ""
    stop, last = request.start + len(request.items), _last(tx, session.id, name)
    if last and last.start == request.start and last.submit == _hash(session, graph, request):
        return None  # The same request again, after a lost reply.
    _check_next(tx, sessions.find_open(tx, tenant, session_name), name, request.start)
    target = sessions.find_graph(tx, session, graph)
    if done.revision != target.revision:
        done = Rehearsal(target.revision)
    if done.items < stop:
        return _rehearse(tx, session, target, request, done)

    Intake(tx, session, target, request.options).check_stream()
    transitions.check_room(tx, tenant, done.jobs)
    transitions.reserve(tx, session, stop)
    accepted = _hash(session, graph, request)
    _store(tx, session, name, request.start, request.items, accepted)
    chore = Admit(session.id, name, graph, request.options, accepted, 0, stop, tx.actor)
    chores.leave(tx, tenant, chore)
    return None


def admit(tx: Transaction, chore: Admit) -> None:
    """Turns the next part into jobs."""
    if (session := tx.get(Session, chore.session)) is None or session.state == "deleted":
        return
    number, items = _take(tx, session, chore.name, chore.start)
    graph = sessions.find_graph(tx, session, chore.graph)
    transitions.reserve(tx, session, -len(items))
    intake = Intake(tx, session, graph, chore.options, reserved=True)
    made = tx.acting_as(chore.actor, lambda _: intake.accept(items, first=chore.start))
    tx.run(_NOTE_JOBS, id=number, jobs=pack(made), submit=chore.submit, sent_at=tx.now, body=None)
    blobs.release(tx, [number])
    chores.spend(tx, session.tenant, chores.JOB_COST * len(items))
    chore.start += len(items)
    if chore.start < chore.stop:
        chores.leave(tx, session.tenant, chore)


def jobs(tx: Transaction, tenant: str, session: str, name: str) -> list[str] | None:
    """The ids of an accepted draft's jobs, once it has them all."""
    owner = sessions.find(tx, tenant, session).id
    if (last := _last(tx, owner, name)) is None:
        raise Conflict(f"the session {session!r} was deleted, and the draft {name!r} with it")
    if tx.value(_JOBS_OF_PART, id=last.id) is None:
        return None
    parts = tx.column(_JOBS, session=owner, name=name)
    return [job_id(number) for part in parts for number in unpack(list[int], part)]


def discard(tx: Transaction, tenant: str, session: str, name: str) -> bool:
    """Drops the last part, unless the draft has been accepted. Says whether more remain."""
    last = _last(tx, sessions.find(tx, tenant, session).id, name)
    if last is None or last.submit:
        return False
    _drop(tx, last)
    return last.start > 0


def expire(tx: Transaction) -> bool:
    """Drops a few last parts, and says whether there were any."""
    abandoned = tx.tuples(_ABANDONED, before=tx.now - KEEP_SECONDS)
    for session, name in abandoned:
        _drop(tx, *tx.select(_LAST, session=session, name=name))
    return bool(abandoned)


def _rehearse(
    tx: Transaction, session: Session, graph: Graph, request: Submit, done: Rehearsal
) -> Rehearsal:
    items, newest = request.items, tx.serial
    if done.items < request.start:
        _, items = _take(tx, session, request.draft or "", done.items)
    for item in items:
        if item.key and done.keyed.setdefault(item.key, own := hash(pack(item))) != own:
            raise Conflict(f"the key {item.key!r} was already used for a different job")
    intake = Intake(tx, session, graph, request.options, request.invalid == "fail")
    made = sum(number > newest for number in set(intake.accept(items, first=done.items)))
    tx.undo()
    return Rehearsal(done.revision, done.items + len(items), done.jobs + made, done.keyed)


def _check_next(tx: Transaction, session: Session, name: str, start: int) -> None:
    last = _last(tx, session.id, name)
    if last and last.submit:
        raise Conflict(f"the draft {name!r} has been submitted; choose another name")
    if start != (size := last.start + last.size if last else 0):
        raise Conflict(
            f"the draft {name!r} has {size} items; got start={start}. A draft is dropped once it "
            "is refused, or has not grown for an hour"
        )


def _hash(session: Session, graph: str, request: Submit) -> str:
    content = (graph, request.key, request.options, request.items)
    return keys.Key(session, "draft", request.draft or "", content).content


def _store(
    tx: Transaction,
    session: Session,
    name: str,
    start: int,
    items: list[Item],
    submit: str | None = None,
) -> None:
    number, body = tx.next_serial(), pack(items)
    transitions.check_room(tx, session.tenant, 0, len(body))
    inline.charge(tx, session.tenant, len(body))
    place = {"session": session.id, "name": name, "start": start, "size": len(items)}
    tx.put(DRAFTS, id=number, **place, submit=submit, sent_at=tx.now, body=body)
    inputs = (value for item in items for value in item.inputs.values())
    blobs.keep(tx, session.tenant, number, (value for value in inputs if type(value) is Tensor))


def _last(tx: Transaction, session: int, name: str) -> _Part | None:
    return next(iter(tx.select(_LAST, session=session, name=name)), None)


def _take(tx: Transaction, session: Session, name: str, start: int) -> tuple[int, list[Item]]:
    """A part's id, and its items. Its bytes stop counting, since its jobs' are about to."""
    [(number, body)] = tx.tuples(_BODY, session=session.id, name=name, start=start)
    inline.charge(tx, session.tenant, -len(body))
    return number, unpack(list[Item], body)


def _drop(tx: Transaction, part: _Part) -> None:
    blobs.release(tx, inline.drop(tx, _DROP, id=part.id))
