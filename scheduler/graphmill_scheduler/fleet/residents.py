"""What each worker holds in memory, and which of that it can let go.

A worker may hold thousands of contexts, and lists them all in every heartbeat. So the number of
statements here follows what changed, not how much is held.
"""

from collections.abc import Iterable

from sqlalchemy import delete, or_, select

from graphmill_models.api.protocol import Context, ContextKey, earlier
from graphmill_models.sql.tables import RESIDENTS, REVISIONS, SESSIONS, TENANTS
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.rows import Worker
from graphmill_scheduler.db.statements import Statement, among, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import rosters
from graphmill_scheduler.jobs import chains
from graphmill_scheduler.policy.demands import may_serve
from graphmill_scheduler.sessions import sessions

_on_worker = given(RESIDENTS.c.worker)
_RESIDENT = Statement(select(RESIDENTS.c.session).where(_on_worker))
_DROP = Statement(delete(RESIDENTS).where(_on_worker, among(RESIDENTS.c.session, "ids")))

# A deleted session has no jobs and no home.
_SESSIONS_IN_USE = Statement(
    select(SESSIONS.c.id, SESSIONS.c.pins.is_not(None), TENANTS.c.name, TENANTS.c.confined).where(
        among(SESSIONS.c.id, "ids"),
        TENANTS.c.name == SESSIONS.c.tenant,
        or_(
            SESSIONS.c.state == "open",
            SESSIONS.c.queued + SESSIONS.c.running > 0,
            SESSIONS.c.home.is_not(None),
        ),
    )
)
_REVISIONS_IN_USE = Statement(
    select(REVISIONS.c.id, REVISIONS.c.session).where(
        among(REVISIONS.c.id, "ids"), or_(~REVISIONS.c.retired, REVISIONS.c.pending > 0)
    )
)


def note(tx: Transaction, worker: Worker, contexts: list[Context]) -> None:
    if (packed := pack(contexts)) == worker.contexts:
        return
    worker.contexts = packed
    rosters.changed(tx, worker.id)
    before, now = set(tx.column(_RESIDENT, worker=worker.id)), {_owner(c.key) for c in contexts}
    tx.run(_DROP, worker=worker.id, ids=list(before - now))
    tx.put_many(RESIDENTS, [{"session": session, "worker": worker.id} for session in now - before])


def believable(tx: Transaction, worker: Worker, contexts: list[Context]) -> list[Context]:
    """A dedicated worker's claim to hold anything of another tenant's is ignored."""
    if worker.tenant is None:
        return contexts
    own = _sessions_to_serve(tx, worker.tenant, [context.key for context in contexts])
    return [c for c in contexts if c.key.session in own and c.tenant == worker.tenant]


def spent(tx: Transaction, dedicated_to: str | None, keys: set[ContextKey]) -> set[ContextKey]:
    """The contexts that nothing will use again, on shared workers or on that tenant's own."""
    if not keys:
        return set()
    in_use = _sessions_to_serve(tx, dedicated_to, keys)
    owners = dict(tx.tuples(_REVISIONS_IN_USE, ids=[key.revision for key in keys if key.revision]))

    def is_in_use(key: ContextKey) -> bool:
        if key.revision is not None:
            return owners.get(key.revision) == _owner(key)
        if key.stream is not None:
            place = (tx, _owner(key), key.stream)
            return sessions.has_stream(*place) or chains.stream_is_busy(*place)
        return True

    return {key for key in keys if key.session not in in_use or not is_in_use(key)}


def _sessions_to_serve(
    tx: Transaction, dedicated_to: str | None, keys: Iterable[ContextKey]
) -> set[int]:
    served = set()
    for number, has_pins, *tenant in tx.tuples(_SESSIONS_IN_USE, ids=list({*map(_owner, keys)})):
        if may_serve(dedicated_to, *tenant):
            served |= {number, earlier(number)} if has_pins else {number}
    return served


def _owner(key: ContextKey) -> int:
    """The session, whether these are its present values or its `earlier` ones."""
    return abs(key.session)
