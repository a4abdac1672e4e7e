"""The fleet's cache of compiled builds. They are native code, so only workers reach it."""

from sqlalchemy import delete, update

from graphmill_models.sql.tables import BUILDS
from graphmill_models.tensors import Digest
from graphmill_scheduler.db.statements import Statement, given, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import blobs

KEEP_SECONDS = 30 * 24 * 3600.0

_by_key = given(BUILDS.c.tenant, BUILDS.c.key)
_USE = Statement(update(BUILDS).where(_by_key).values(params("used_at")).returning(BUILDS.c.digest))
_DROP = Statement(delete(BUILDS).where(_by_key).returning(BUILDS.c.id))
_DROP_UNUSED = Statement(
    delete(BUILDS).where(BUILDS.c.used_at < param("since")).returning(BUILDS.c.id)
)


def dedicated_key(key: str) -> str:
    """A tenant's dedicated workers and the shared ones must never run each other's code.

    So they file their builds apart. No key that a worker can ask for has a `/`.
    """
    return f"dedicated/{key}"


def find(tx: Transaction, tenant: str, key: str) -> Digest | None:
    found: Digest | None = tx.value(_USE, tenant=tenant, key=key, used_at=tx.now)
    return found


def share(tx: Transaction, tenant: str, key: str, digest: Digest) -> None:
    blobs.locate(tx, tenant, digest)
    blobs.release(tx, tx.column(_DROP, tenant=tenant, key=key))
    number = tx.next_serial()
    tx.put(BUILDS, id=number, tenant=tenant, key=key, digest=digest, used_at=tx.now)
    blobs.refer(tx, tenant, number, [digest])


def expire(tx: Transaction) -> None:
    blobs.release(tx, tx.column(_DROP_UNUSED, since=tx.now - KEEP_SECONDS))
