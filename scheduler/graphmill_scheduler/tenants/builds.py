"""The fleet's cache of compiled builds. They are native code, so only workers reach it."""

from graphmill_models.tensors import Digest
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import blobs

KEEP_SECONDS = 30 * 24 * 3600.0


def find(tx: Transaction, tenant: str, key: str) -> Digest | None:
    sql = "UPDATE builds SET used_at = ? WHERE tenant = ? AND key = ? RETURNING digest"
    found: Digest | None = tx.value(sql, tx.now, tenant, key)
    return found


def share(tx: Transaction, tenant: str, key: str, digest: Digest) -> None:
    blobs.locate(tx, tenant, digest)
    sql = "DELETE FROM builds WHERE tenant = ? AND key = ? RETURNING id"
    blobs.release(tx, tx.column(sql, tenant, key))
    number = tx.next_serial()
    tx.put("builds", id=number, tenant=tenant, key=key, digest=digest, used_at=tx.now)
    blobs.refer(tx, tenant, number, [digest])


def expire(tx: Transaction) -> None:
    sql = "DELETE FROM builds WHERE used_at < ? RETURNING id"
    blobs.release(tx, tx.column(sql, tx.now - KEEP_SECONDS))
