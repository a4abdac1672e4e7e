"""Device time and stored bytes, by day, tenant, session and token.

A task's time is added to its session's row, which the end of a task writes anyway. So it costs no
statement, and is as durable as the task's results. `flush` later moves it to the table `usage`.
"""

from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import case, delete, literal_column, select, tuple_, update
from sqlalchemy.dialects import postgresql

from graphmill_models.sql.tables import USAGE
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Job, Session, Task, Tenant
from graphmill_scheduler.db.statements import Statement, given, param, params
from graphmill_scheduler.db.transactions import Transaction

KEEP_DAYS = 400
DAY_SECONDS = 86400

_UNFLUSHED_BYTES = 2048
"""About 90 tokens' time. Every task rewrites it, so a session with more is flushed early."""

NONE = ""
"""In place of a session or a token, as part of a key."""

Seconds = dict[int, dict[str, float]]
"""A stored format: by day, and then by token."""
Payers = dict[str, int]
"""A stored format: each token's weight."""

_insert = postgresql.insert(USAGE).values(params(*map(str, USAGE.columns.keys())))
_new, _old = _insert.excluded, USAGE.c
_is_fuller = _new.stored_bytes > _old.stored_bytes
_ADD = Statement(
    _insert.on_conflict_do_update(
        index_elements=list(USAGE.primary_key),
        set_={
            "device_seconds": _old.device_seconds + _new.device_seconds,
            "stored_bytes": case((_is_fuller, _new.stored_bytes), else_=_old.stored_bytes),
        },
        where=_is_fuller | (_new.device_seconds > literal_column("0")),
    ).inline()
)
_ANY = Statement(select(USAGE.c.day).where(given(USAGE.c.tenant)).limit(1))
_key, _page = tuple_(*USAGE.primary_key), select(*USAGE.primary_key).limit(param("limit"))
_OLD = Statement(_page.where(USAGE.c.day < param("before")))
_DROP = Statement(delete(USAGE).where(given(*USAGE.primary_key)))
_MOVE = Statement(
    update(USAGE)
    .where(_key.in_(_page.where(given(USAGE.c.tenant)).correlate(None)))
    .values(tenant=param("to"))
)


def today(tx: Transaction) -> int:
    return int(tx.now // DAY_SECONDS)


def note_payers(task: Task, jobs: Sequence[Job]) -> None:
    """Jobs of many tokens share a task, and so its time: each by the size of its inputs.

    A prompt's size says nothing of its answer's. So a job that generates counts once for each of
    the turn's reports at which the task held it.
    """
    payers = unpack(Payers, task.payers) if task.payers else {}
    if not task.generates and len(actors := {job.actor for job in jobs}) == 1:
        payers[actors.pop() or NONE] = 1
    else:
        for job in jobs:
            actor = job.actor or NONE
            payers[actor] = payers.get(actor, 0) + (1 if task.generates else job.size or 1)
    task.payers = pack(payers) if payers else None


def charge(tx: Transaction, task: Task, seconds: float) -> None:
    """A task with no jobs is a checkpoint, which counts for whoever made the session."""
    if not seconds:
        return
    session = tx.need(Session, task.session)
    tx.need(Tenant, session.tenant).device_seconds += seconds
    payers = unpack(Payers, task.payers) if task.payers else {session.actor or NONE: 1}
    days = unpack(Seconds, session.usage) if session.usage else {}
    spent, each = days.setdefault(today(tx), {}), seconds / sum(payers.values())
    for actor, weight in payers.items():
        spent[actor] = spent.get(actor, 0.0) + weight * each
    session.usage = pack(days)
    if len(session.usage) > _UNFLUSHED_BYTES:
        flush(tx, [session])


def charge_tenant(tx: Transaction, tenant: str, session: str | None, seconds: float) -> None:
    """For time that no lease accounts for any more, so that its token is not known."""
    tx.need(Tenant, tenant).device_seconds += seconds
    tx.run_many(_ADD, [_row(tenant, today(tx), session or NONE, NONE, seconds=seconds)])


def flush(tx: Transaction, sessions: Iterable[Session]) -> None:
    """Must come before a session loses its name."""
    rows = []
    for session in sessions:
        for day, spent in unpack(Seconds, session.usage).items() if session.usage else ():
            place = (session.tenant, day, session.name or NONE)
            rows += [_row(*place, actor, seconds=seconds) for actor, seconds in spent.items()]
        session.usage = None
    tx.run_many(_ADD, rows)


def note_sizes(tx: Transaction, sizes: Mapping[int, Mapping[str, int]]) -> None:
    """Takes what each token stores in each of some sessions, and flushes those."""
    sessions = [s for number in sizes if (s := tx.get(Session, number)) and s.name]
    flush(tx, sessions)
    rows = [
        _row(session.tenant, today(tx), session.name or NONE, actor, size=size)
        for session in sessions
        for actor, size in sizes[session.id].items()
        if size
    ]
    tx.run_many(_ADD, rows)


def note_totals(tx: Transaction, tenants: Iterable[str]) -> None:
    """What counts against each one's quota, which has a blob once however many sessions use it."""
    rows = [
        _row(name, today(tx), NONE, NONE, size=size)
        for name in tenants
        if (tenant := tx.get(Tenant, name)) and tenant.state == "active"
        if (size := tenant.stored_bytes + tenant.inline_bytes)
    ]
    tx.run_many(_ADD, rows)


def any_of(tx: Transaction, tenant: str) -> bool:
    return tx.value(_ANY, tenant=tenant) is not None


def expired(tx: Transaction, limit: int) -> list[dict[str, object]]:
    """The keys of old rows. No index finds them, so this is for a reader, and `drop` follows."""
    names = USAGE.primary_key.columns.keys()
    found = tx.tuples(_OLD, before=today(tx) - KEEP_DAYS, limit=limit)
    return [dict(zip(names, key, strict=True)) for key in found]


def drop(tx: Transaction, keys: list[dict[str, object]]) -> None:
    tx.run_many(_DROP, keys)


def move(tx: Transaction, tenant: str, to: str, limit: int) -> int:
    """Files up to so many of a tenant's rows under another name, and says how many."""
    return tx.run(_MOVE, tenant=tenant, to=to, limit=limit)


def _row(
    tenant: str, day: int, session: str, actor: str, seconds: float = 0.0, size: int = 0
) -> dict[str, object]:
    key = {"tenant": tenant, "day": day, "session": session, "actor": actor}
    return {**key, "device_seconds": seconds, "stored_bytes": size}
