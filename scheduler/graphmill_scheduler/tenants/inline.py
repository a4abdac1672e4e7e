"""The bytes that a tenant keeps in SQL: inputs, notes, results, drafts, logged writes, summaries.

They share `max_bytes` with its blobs. Whoever writes such a body charges it, and whoever deletes
one learns the size from the delete itself, as `drop` does.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Table, delete, func, select

from graphmill_models.errors import Overloaded
from graphmill_models.limits import size_text
from graphmill_models.sql.tables import SESSIONS
from graphmill_scheduler.db.rows import Tenant
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.db.transactions import Transaction


def check_quota(tenant: Tenant, size: int) -> None:
    if tenant.stored_bytes + tenant.inline_bytes + size > tenant.max_bytes:
        raise Overloaded(
            f"the tenant {tenant.name!r} may store {size_text(tenant.max_bytes)} and has "
            f"{size_text(tenant.stored_bytes + tenant.inline_bytes)}; "
            f"{size_text(size)} more does not fit",
            retry_after=30,
        )


def charge(tx: Transaction, tenant: str, size: int) -> None:
    tx.need(Tenant, tenant).inline_bytes += size
    tx.disk_room -= 2 * max(size, 0)


def charge_each(tx: Transaction, sizes: Iterable[tuple[str, int]]) -> None:
    totals: Counter[str] = Counter()
    for tenant, size in sizes:
        totals[tenant] += size
    for tenant, size in totals.items():
        charge(tx, tenant, size)


def dropping(table: Table, *conditions: ColumnElement[bool]) -> Statement:
    """For `drop`. The session that the rows belong to must still exist."""
    owner = select(SESSIONS.c.tenant).where(SESSIONS.c.id == table.c.session)
    tenant = owner.correlate(table).scalar_subquery()
    returned = (*table.primary_key, tenant, func.length(table.c.body))
    return Statement(delete(table).where(*conditions).returning(*returned))


def drop(tx: Transaction, statement: Statement, /, **values: Any) -> list[int]:
    """Deletes rows, and gives their keys."""
    rows = tx.tuples(statement, **values)
    charge_each(tx, ((tenant, -(size or 0)) for _, tenant, size in rows))
    return [key for key, _, _ in rows]
