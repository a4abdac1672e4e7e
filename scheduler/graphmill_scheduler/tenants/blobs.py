"""Which blobs exist, and what refers to them.

Every upload gets a location of its own. So deleting a collected blob's object, which happens
after the commit, can never hit a later upload of the same bytes.

What is uploaded by a signed URL lands in `incoming/`. Such a row never becomes ready.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import asdict

from graphmill_models.errors import InvalidInput, NotFound, Overloaded
from graphmill_models.limits import size_text
from graphmill_models.tensors import Digest, Tensor, blob_sizes
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import tenants

HOLD_SECONDS = 3600.0
"""How long an upload waits for something to refer to it."""

LINGER_SECONDS = 60.0
"""How long a blob outlives its last reference, for those who are just about to read it."""

_BLOB = "tenant = ? AND digest = ? AND ready"


class Blob(Struct):
    location: str
    tenant: str
    digest: Digest
    size: int


def locate(tx: Transaction, tenant: str, digest: Digest) -> Blob:
    for blob in tx.records(Blob, "blobs", _BLOB, tenant, digest):
        return blob
    raise NotFound(f"no blob has the hash {digest}; upload it first")


def any_stored(tx: Transaction) -> bool:
    return tx.value("SELECT 1 FROM blobs LIMIT 1") is not None


def offer(tx: Transaction, tenant: str, digests: list[Digest]) -> list[Digest]:
    """Holds those that are stored, and gives those that are not."""
    until = tx.now + HOLD_SECONDS
    held = tx.column(
        "UPDATE blobs SET offered_until = ?, due = ? "
        "WHERE tenant = ? AND digest IN (?*) AND ready RETURNING digest",
        until,
        until,
        tenant,
        digests,
    )
    return sorted(set(digests) - set(held))


def reserve(tx: Transaction, tenant: str, digest: Digest, size: int, metered: bool = True) -> str:
    """Gives the location to write to. Workers are not metered: accepted jobs must finish."""
    location = f"{digest[:2]}/{digest}-{tx.next_serial():x}"
    _insert(tx, Blob(location, tenant, digest, size), metered)
    return location


def expect(tx: Transaction, tenant: str, digest: Digest, size: int, metered: bool) -> str:
    """Makes room for an upload by a signed URL, and gives its id."""
    upload = f"{tx.next_serial():x}"
    _insert(tx, Blob(incoming(digest, upload), tenant, digest, size), metered)
    return upload


def incoming(digest: Digest, upload: str) -> str:
    return f"incoming/{digest}-{upload}"


def expected(tx: Transaction, tenant: str, location: str) -> Blob | None:
    found = tx.records(Blob, "blobs", "location = ? AND tenant = ? AND size > 0", location, tenant)
    return found[0] if found else None


def dismiss(tx: Transaction, tenant: str, location: str) -> None:
    """Frees an expected upload's room.

    Its row stays until it is due, so that whatever its URL is yet used for is collected too.
    """
    if blob := expected(tx, tenant, location):
        tenants.ensure(tx, tenant).stored_bytes -= blob.size
        tx.run("UPDATE blobs SET size = 0 WHERE location = ?", location)
        tx.effects.garbage.append(location)


def _insert(tx: Transaction, blob: Blob, metered: bool) -> None:
    tenant, size = blob.tenant, blob.size
    account = tenants.ensure(tx, tenant)
    if metered and account.stored_bytes + size > account.max_bytes:
        raise Overloaded(
            f"the tenant {tenant!r} may store {size_text(account.max_bytes)} and has "
            f"{size_text(account.stored_bytes)}; {size_text(size)} more does not fit",
            retry_after=30,
        )
    account.stored_bytes += size
    tx.put("blobs", **asdict(blob), ready=False, offered_until=0.0, due=tx.now + HOLD_SECONDS)


def confirm(tx: Transaction, location: str) -> bool:
    """The object is durable, and has its hash. False if the upload outlasted its reservation."""
    found = tx.records(Blob, "blobs", "location = ?", location)
    if not found:
        tx.effects.garbage.append(location)
        return False
    [blob] = found
    stored = tx.value(f"SELECT location FROM blobs WHERE {_BLOB}", blob.tenant, blob.digest)
    if stored is None:
        due = tx.now + HOLD_SECONDS
        tx.run("UPDATE blobs SET ready = true, due = ? WHERE location = ?", due, location)
    elif stored != location:
        offer(tx, blob.tenant, [blob.digest])
        discard(tx, location)
    return True


def discard(tx: Transaction, location: str) -> None:
    """Drops a failed upload or a damaged blob. References stay, so a new upload heals them."""
    sql = "DELETE FROM blobs WHERE location = ? RETURNING tenant, size"
    for tenant, size in tx.tuples(sql, location):
        tenants.ensure(tx, tenant).stored_bytes -= size
        tx.effects.garbage.append(location)


def require(tx: Transaction, tenant: str, sizes: Mapping[Digest, int]) -> None:
    sql = "SELECT digest, size FROM blobs WHERE tenant = ? AND digest IN (?*) AND ready"
    stored = dict(tx.tuples(sql, tenant, list(sizes))) if sizes else {}
    for digest, size in sizes.items():
        if digest not in stored:
            raise InvalidInput(f"no blob has the hash {digest}; upload it first")
        if stored[digest] != size:
            raise InvalidInput(f"the blob {digest} has {stored[digest]} bytes; expected {size}")


def refer(tx: Transaction, tenant: str, owner: int, digests: Iterable[Digest]) -> None:
    if rows := [(owner, digest, tenant) for digest in digests]:
        sql = "INSERT INTO refs (owner, digest, tenant) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        tx.run_many(sql, rows)


def keep(tx: Transaction, tenant: str, owner: int, tensors: Iterable[Tensor]) -> None:
    refer(tx, tenant, owner, blob_sizes(tensors))


def release(tx: Transaction, owners: list[int]) -> None:
    freed = set(tx.tuples("DELETE FROM refs WHERE owner IN (?*) RETURNING tenant, digest", owners))
    if freed:
        due = tx.now + LINGER_SECONDS
        tx.run_many(
            "UPDATE blobs SET due = CASE WHEN offered_until > ? THEN offered_until ELSE ? END "
            f"WHERE {_BLOB}",
            [(due, due, *blob) for blob in freed],
        )


def collect(tx: Transaction, limit: int) -> int:
    """Looks at blobs that may have lost their last reference, and says at how many."""
    due = tx.tuples(
        "SELECT location, ready AND EXISTS "
        "(SELECT 1 FROM refs WHERE refs.tenant = blobs.tenant AND refs.digest = blobs.digest) "
        "FROM blobs WHERE due <= ? LIMIT ?",
        tx.now,
        limit,
    )
    for location, wanted in due:
        if wanted:
            tx.run("UPDATE blobs SET due = NULL WHERE location = ?", location)
        else:
            discard(tx, location)
    return len(due)
