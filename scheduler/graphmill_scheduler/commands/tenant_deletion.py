"""Deleting a tenant. It is shut at once, and a chore then clears it within its allowance.

Its audit trail and its usage stay, for operators. They are filed under a name that no tenant can
have, so a later tenant of the same name sees none of them.
"""

from datetime import UTC, datetime
from itertools import count

from sqlalchemy import delete, select

from graphmill_models.errors import Conflict, NotFound
from graphmill_models.ids import DEFAULT_TENANT
from graphmill_models.limits import size_text
from graphmill_models.sql.tables import BATCHES, BUILDS, FILES, SESSIONS, WORKERS
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.db.rows import Session, Tenant
from graphmill_scheduler.db.statements import Query, Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import workers
from graphmill_scheduler.tenants import audit, blobs, chores, tokens, usage
from graphmill_scheduler.tenants.chores import JOB_COST, ROUND_COST, Chore

_SESSION_COST = 8 * ROUND_COST
_ROW_COST = 2
"""Of a row that is purged with its bodies and references."""

_sessions = select(SESSIONS).where(given(SESSIONS.c.tenant)).limit(param("limit"))
_LIVE = Query(Session, _sessions.where(SESSIONS.c.name.is_not(None)))
_REMAINING = Query(Session, _sessions)
_DEDICATED = Statement(select(WORKERS.c.id).where(given(WORKERS.c.tenant)).limit(param("limit")))
_FIND_AND_DROP_BLOB_OWNERS = [
    (
        Statement(select(table.c.id).where(given(table.c.tenant)).limit(param("limit"))),
        Statement(delete(table).where(among(table.c.id, "ids"))),
    )
    for table in (BATCHES, FILES, BUILDS)
]


class Clear(Chore):
    kept_as: str
    """The name for its audit trail and its usage."""


def delete_tenant(tx: Transaction, name: str) -> None:
    if name == DEFAULT_TENANT:
        raise Conflict(f"the tenant {name!r} is GRAPHMILL_TOKEN's own; delete its sessions instead")
    if (tenant := tx.get(Tenant, name)) is None:
        raise NotFound(f"no tenant is named {name!r}")
    if tenant.state != "active":
        return
    usage.note_totals(tx, [name])
    tenant.state, chore = "deleting", Clear(_unused_name(tx, name))
    detail = (
        f"{size_text(tenant.stored_bytes + tenant.inline_bytes)} stored, "
        f"tokens revoked: {tokens.revoke_own(tx, name)}, records kept as {chore.kept_as}"
    )
    audit.record(tx, audit.FLEET, "tenant.delete", target=name, detail=detail)
    chores.leave(tx, name, chore)


def clear(tx: Transaction, name: str, chore: Clear) -> None:
    """Does some of the first stage that has anything left. Nothing can add to an earlier one."""
    for stage, cost in (
        (_delete_sessions, _SESSION_COST),
        (_remove_workers, _SESSION_COST),
        (_purge_sessions, _ROW_COST),
        (_drop_blob_owners, _ROW_COST),
        (blobs.discard_all, JOB_COST),
        (lambda tx, name, limit: audit.move(tx, name, chore.kept_as, limit), 1),
        (lambda tx, name, limit: usage.move(tx, name, chore.kept_as, limit), 1),
    ):
        if done := stage(tx, name, max(1, chores.allowance(tx, name) // cost)):
            chores.spend(tx, name, done * cost)
            chores.leave(tx, name, chore)
            return
    tenant = tx.need(Tenant, name)
    tx.effects.confinement_changed |= bool(tenant.confined)
    tenant.state, tenant.confined = "deleted", False


def _unused_name(tx: Transaction, name: str) -> str:
    moments = (datetime.fromtimestamp(second, UTC) for second in count(int(tx.now)))
    names = (f"{name}@{moment:%Y-%m-%dT%H:%M:%S}" for moment in moments)
    return next(name for name in names if not usage.any_of(tx, name))


def _delete_sessions(tx: Transaction, name: str, limit: int) -> int:
    found = tx.select(_LIVE, tenant=name, limit=limit)
    for session in found:
        deletion.delete_session(tx, name, session.name or "")
    return len(found)


def _remove_workers(tx: Transaction, name: str, limit: int) -> int:
    workers.expire(tx, found := tx.column(_DEDICATED, tenant=name, limit=limit))
    return len(found)


def _purge_sessions(tx: Transaction, name: str, limit: int) -> int:
    """The sweeps would get there too, but they take only a few sessions at a time."""
    done, each = 0, _SESSION_COST // _ROW_COST
    for session in tx.select(_REMAINING, tenant=name, limit=1 + limit // each):
        if done < limit:
            done += each + deletion.purge_session(tx, session, limit - done)
    return done


def _drop_blob_owners(tx: Transaction, name: str, limit: int) -> int:
    for find, drop in _FIND_AND_DROP_BLOB_OWNERS:
        if owners := tx.column(find, tenant=name, limit=limit):
            tx.run(drop, ids=owners)
            blobs.release(tx, owners)
            return len(owners)
    return 0
