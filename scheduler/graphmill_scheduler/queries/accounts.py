"""Reading the audit trail and the usage: of some tenants, or with None of all."""

from datetime import date, timedelta
from functools import lru_cache
from typing import Any, get_args

from sqlalchemy import ColumnElement, Table, case, func, or_, select

from graphmill_models.api.accounts import (
    Action,
    AuditEntry,
    AuditTrail,
    Dimension,
    ListAudit,
    ReadUsage,
    Scoped,
    Usage,
    UsageRow,
)
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import job_id
from graphmill_models.sql.tables import AUDIT, USAGE
from graphmill_scheduler.db.statements import Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs.queues import NEVER
from graphmill_scheduler.jobs.selections import position
from graphmill_scheduler.tenants import actors
from graphmill_scheduler.tenants.usage import DAY_SECONDS, NONE

MOST_ROWS = 100_000

_EPOCH = date(1970, 1, 1)
_COLUMNS = {"day": "day", "tenant": "tenant", "token": "actor", "session": "session"}

Filters = frozenset[str]
"""The names of those that a request uses. Requests that agree on that share one statement."""


def audit_trail(tx: Transaction, tenants: list[str] | None, request: ListAudit) -> AuditTrail:
    filters, values = _parse(tenants, request)
    rows = tx.tuples(
        _entries(filters),
        **values,
        actions=_actions(request.action),
        start=values["first_day"] * DAY_SECONDS,
        stop=(values["last_day"] + 1) * DAY_SECONDS,
        before=position("after", request.after) if request.after else NEVER,
        limit=request.limit,
    )
    page = [
        AuditEntry(job_id(number), time, tenant or None, actors.known(tx, actor), *rest)
        for number, time, tenant, actor, *rest in rows
    ]
    return AuditTrail(page, page[-1].id if len(page) == request.limit else None)


def usage(tx: Transaction, tenants: list[str] | None, request: ReadUsage) -> Usage:
    filters, values = _parse(tenants, request)
    asked = {*(request.per or get_args(Dimension))}
    asked |= {"tenant"} if "session" in asked else set()
    apart = tuple(name for name in get_args(Dimension) if name in asked)
    found = tx.tuples(_sums(filters, apart), **values)
    if len(found) > MOST_ROWS:
        raise InvalidInput(
            f"usage is given in at most {MOST_ROWS:,} rows; ask for fewer days or dimensions"
        )
    return Usage([_row(tx, dict(zip(apart, keys, strict=True)), s, b) for *keys, s, b in found])


def _parse(tenants: list[str] | None, request: Scoped) -> tuple[Filters, dict[str, Any]]:
    first, last = request.since or date.min, request.until or date.max
    if first > last:
        raise InvalidInput(f"since must not be after until; got {first} and {last}")
    used = {"tenants": tenants, "session": request.session, "by": request.by}
    days = {"first_day": (first - _EPOCH).days, "last_day": (last - _EPOCH).days}
    return frozenset(name for name, value in used.items() if value is not None), used | days


def _conditions(table: Table, filters: Filters) -> list[ColumnElement[bool]]:
    known = {
        "tenants": among(table.c.tenant, "tenants"),
        "session": given(table.c.session),
        "by": actors.called(table.c.actor),
    }
    return [condition for name, condition in known.items() if name in filters]


def _actions(asked: str | None) -> list[str]:
    every = get_args(Action)
    if found := [action for action in every if asked in (None, action, *action.split("."))]:
        return found
    raise InvalidInput(f"an action is one of {', '.join(every)}, or a word of one; got {asked!r}")


@lru_cache
def _entries(filters: Filters) -> Statement:
    return Statement(
        select(*AUDIT.c["id", "time", "tenant", "actor", "action"])
        .add_columns(*AUDIT.c["session", "target", "count", "detail"])
        .where(*_conditions(AUDIT, filters), among(AUDIT.c.action, "actions"))
        .where(AUDIT.c.time >= param("start"), AUDIT.c.time < param("stop"))
        .where(AUDIT.c.id < param("before"))
        .order_by(AUDIT.c.id.desc())
        .limit(param("limit"))
    )


@lru_cache
def _sums(filters: Filters, apart: tuple[str, ...]) -> Statement:
    """Seconds add up every way. Bytes add up within a day, and then the fullest day counts."""
    names = [_COLUMNS[name] for name in apart]
    # Sessions share blobs, so their sizes do not add up to their tenant's, which has its own row.
    in_parts = {"token", "session", "by"}.intersection([*apart, *filters])
    counted = USAGE.c.session != NONE if in_parts else USAGE.c.session == NONE
    keys = [USAGE.c[name] for name in dict.fromkeys([*names, "day"])]
    days = (
        select(*keys, func.sum(USAGE.c.device_seconds).label("seconds"))
        .add_columns(func.sum(case((counted, USAGE.c.stored_bytes), else_=0)).label("size"))
        .where(*_conditions(USAGE, filters))
        .where(USAGE.c.day.between(param("first_day"), param("last_day")))
        .group_by(*keys)
        .subquery("days")
    )
    kept = [days.c[name] for name in names]
    seconds, size = func.sum(days.c.seconds), func.max(days.c.size)
    sums = select(*kept, seconds, size).group_by(*kept).having(or_(seconds > 0, size > 0))
    return Statement(sums.order_by(*kept).limit(MOST_ROWS + 1))


def _row(tx: Transaction, keys: dict[str, Any], seconds: float, size: int) -> UsageRow:
    day = _EPOCH + timedelta(keys["day"]) if "day" in keys else None
    token = actors.describe(tx, keys.get("token"))
    return UsageRow(day, keys.get("tenant"), token, keys.get("session") or None, seconds, int(size))
