"""The audit trail. An entry is written in the commit of its act, so neither outlives the other.

Only what a token did is recorded, and only if it changed something. The scheduler's own tidying has
no `tx.actor`, and leaves no entry.
"""

from collections.abc import Mapping, Sequence

from sqlalchemy import delete, func, select, update

from graphmill_models.api.accounts import Action
from graphmill_models.sql.tables import AUDIT
from graphmill_scheduler.db.statements import Statement, given, param
from graphmill_scheduler.db.transactions import Transaction

FLEET = ""
"""In place of a tenant, for an act that only operators may know of."""

KEEP_DAYS = 400
MOST_ALIKE = 10_000
"""Of one action by one token in one tenant. So a flood of acts pushes out only its own kind."""

_REQUEST_SECONDS = 60.0
_NAMES_SHOWN = 5

_alike = given(*AUDIT.c["tenant", "actor", "action"])
_LAST_ORDINAL = Statement(select(func.coalesce(func.max(AUDIT.c.ordinal), 0)).where(_alike))
_TRIM = Statement(delete(AUDIT).where(_alike, AUDIT.c.ordinal <= param("ordinal")))
_RECENT = Statement(
    select(*AUDIT.c["session", "target", "detail", "id"])
    .where(_alike, AUDIT.c.time > param("since"))
    .order_by(AUDIT.c.ordinal)
)
_COUNT_MORE = Statement(
    update(AUDIT).where(given(AUDIT.c.id)).values(count=AUDIT.c["count"] + param("more"))
)
_page = select(AUDIT.c.id).limit(param("limit")).correlate(None)
_EXPIRE = Statement(delete(AUDIT).where(AUDIT.c.id.in_(_page.where(AUDIT.c.id < param("before")))))
_MOVE = Statement(
    update(AUDIT)
    .where(AUDIT.c.id.in_(_page.where(given(AUDIT.c.tenant))))
    .values(tenant=param("to"))
)


def record(
    tx: Transaction,
    tenant: str,
    action: Action,
    session: str | None = None,
    target: str | None = None,
    detail: str | None = None,
    count: int | None = None,
) -> None:
    _append(tx, tenant, action, {session: count}, target, detail)


def record_jobs(
    tx: Transaction,
    tenant: str,
    action: Action,
    counts: Mapping[str | None, int],
    target: str | None,
    detail: str | None,
    resumed: bool,
) -> None:
    """An entry for each session in `counts`. A request's later commits add to its earlier ones'."""
    new = dict(counts)
    if resumed and new and tx.actor:
        alike = {"tenant": tenant, "actor": tx.actor, "action": action}
        recent = tx.tuples(_RECENT, **alike, since=tx.now - _REQUEST_SECONDS)
        begun = {session: id for session, *rest, id in recent if rest == [target, detail]}
        more = [{"id": begun[name], "more": new.pop(name)} for name in counts if name in begun]
        tx.run_many(_COUNT_MORE, more)
    _append(tx, tenant, action, new, target, detail)


def some_of(names: Sequence[str]) -> str:
    """For a detail, which must stay short."""
    shown, rest = ", ".join(name[:80] for name in names[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    return f"{shown} and {rest:,} more" if rest > 0 else shown


def expire(tx: Transaction, limit: int) -> int:
    """Drops up to so many old entries, and says how many. Ids are microseconds."""
    return tx.run(_EXPIRE, before=int((tx.now - KEEP_DAYS * 86400) * 1e6), limit=limit)


def move(tx: Transaction, tenant: str, to: str, limit: int) -> int:
    """Files up to so many of a tenant's entries under another name, and says how many."""
    return tx.run(_MOVE, tenant=tenant, to=to, limit=limit)


def _append(
    tx: Transaction,
    tenant: str,
    action: Action,
    counts: Mapping[str | None, int | None],
    target: str | None,
    detail: str | None,
) -> None:
    if not (tx.actor and counts):
        return
    alike = {"tenant": tenant, "actor": tx.actor, "action": action}
    shared = {**alike, "time": tx.now, "target": target, "detail": detail}
    last = tx.value(_LAST_ORDINAL, **alike)
    rows = [
        {"id": tx.next_serial(), "ordinal": ordinal, "session": session, "count": count, **shared}
        for ordinal, (session, count) in enumerate(counts.items(), last + 1)
    ]
    tx.put_many(AUDIT, rows)
    if (excess := last + len(rows) - MOST_ALIKE) > 0:
        tx.run(_TRIM, **alike, ordinal=excess)
