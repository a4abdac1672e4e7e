"""Which blobs exist, and what refers to them.

Every upload gets a location of its own. So deleting a collected blob's object, which happens
after the commit, can never hit a later upload of the same bytes.

What is uploaded by a signed URL lands in `incoming/`. Such a row never becomes ready.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import and_, case, delete, exists, select, update

from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.sql.tables import (
    BLOBS,
    REFS,
)
from graphmill_models.tensors import Digest, Tensor, blob_sizes
from graphmill_scheduler.db.rows import Tenant
from graphmill_scheduler.db.statements import (
    Query,
    Statement,
    among,
    given,
    insert_if_absent,
    param,
)
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import inline, tenants

HOLD_SECONDS = 3600.0
"""How long an upload waits for something to refer to it."""

LINGER_SECONDS = 60.0
"""How long a blob outlives its last reference, for those who are just about to read it."""


class Blob(Struct):
    location: str
    tenant: str
    digest: Digest
    size: int


_here = given(BLOBS.c.location)
_by_digest = and_(given(BLOBS.c.tenant, BLOBS.c.digest), BLOBS.c.ready)
_by_digests = and_(given(BLOBS.c.tenant), among(BLOBS.c.digest, "digests"), BLOBS.c.ready)
_is_referred_to = exists().where(REFS.c.tenant == BLOBS.c.tenant, REFS.c.digest == BLOBS.c.digest)

_ANY = Statement(select(BLOBS.c.location).limit(1))
_STORED = Query(Blob, select(BLOBS).where(_by_digest))
_STORED_AMONG = Query(Blob, select(BLOBS).where(_by_digests))
_IS_NEEDED = Statement(select(REFS.c.owner).where(given(REFS.c.tenant, REFS.c.digest)).limit(1))
_AT = Query(Blob, select(BLOBS).where(_here))
_of_tenant = select(BLOBS.c.location).where(given(BLOBS.c.tenant)).limit(param("limit"))
_READY_OF_TENANT = Statement(_of_tenant.where(BLOBS.c.ready))
_is_dismissed = and_(BLOBS.c.size == 0, BLOBS.c.location.startswith("incoming/"))
_ARRIVING_OF_TENANT = Statement(
    _of_tenant.where(BLOBS.c.due.is_not(None), ~BLOBS.c.ready, ~_is_dismissed)
)
_SIZES = Statement(select(*BLOBS.c["digest", "size"]).where(_by_digests))
_DUE = Statement(
    select(BLOBS.c.location, and_(BLOBS.c.ready, _is_referred_to))
    .where(BLOBS.c.due <= param("now"))
    .limit(param("limit"))
)
_HOLD = Statement(
    update(BLOBS)
    .where(_by_digests)
    .values(offered_until=param("until"), due=param("until"))
    .returning(BLOBS.c.digest)
)
_CONFIRM = Statement(update(BLOBS).where(_here).values(ready=True, due=param("due")))
_EMPTY = Statement(update(BLOBS).where(_here).values(size=0))
_KEEP = Statement(update(BLOBS).where(_here).values(due=None))
_LINGER = Statement(
    update(BLOBS)
    .where(_by_digest)
    .values(
        due=case((BLOBS.c.offered_until > param("due"), BLOBS.c.offered_until), else_=param("due"))
    )
)
_REFERRED_TO = Statement(select(*REFS.c["tenant", "digest"]).where(among(REFS.c.owner, "owners")))
_END_HOLD = Statement(update(BLOBS).where(_by_digest).values(offered_until=0.0))
_DISCARD = Statement(delete(BLOBS).where(_here).returning(BLOBS.c.tenant, BLOBS.c.size))
_REFER = insert_if_absent(REFS)
_RELEASE = Statement(
    delete(REFS).where(among(REFS.c.owner, "owners")).returning(REFS.c.tenant, REFS.c.digest)
)


def locate(tx: Transaction, tenant: str, digest: Digest) -> Blob:
    for blob in tx.select(_STORED, tenant=tenant, digest=digest):
        return blob
    raise NotFound(_absence(tx, tenant, digest))


def find(tx: Transaction, tenant: str, digests: list[Digest]) -> list[Blob]:
    """Those that are stored."""
    return tx.select(_STORED_AMONG, tenant=tenant, digests=digests)


def _absence(tx: Transaction, tenant: str, digest: Digest) -> str:
    if tx.value(_IS_NEEDED, tenant=tenant, digest=digest) is None:
        return f"no blob has the hash {digest}; upload it first"
    return f"the blob {digest} was damaged; upload it again"


def any_stored(tx: Transaction) -> bool:
    return tx.value(_ANY) is not None


def offer(tx: Transaction, tenant: str, digests: list[Digest]) -> list[Digest]:
    """Holds those that are stored, and gives those that are not."""
    held = tx.column(_HOLD, tenant=tenant, digests=digests, until=tx.now + HOLD_SECONDS)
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
    found = tx.select(_AT, location=location)
    return next((blob for blob in found if blob.tenant == tenant and blob.size), None)


def dismiss(tx: Transaction, tenant: str, location: str) -> None:
    """Frees an expected upload's room.

    Its row stays until it is due, so that whatever its URL is yet used for is collected too.
    """
    if blob := expected(tx, tenant, location):
        tx.need(Tenant, tenant).stored_bytes -= blob.size
        tx.run(_EMPTY, location=location)
        tx.effects.garbage.append(location)


def _insert(tx: Transaction, blob: Blob, metered: bool) -> None:
    account = tenants.ensure(tx, blob.tenant)
    tx.check_disk(0, new_work=metered)
    if metered:
        inline.check_quota(account, blob.size)
    account.stored_bytes += blob.size
    tx.put(BLOBS, **asdict(blob), ready=False, offered_until=0.0, due=tx.now + HOLD_SECONDS)


def confirm(tx: Transaction, location: str, replaces: str | None = None) -> bool:
    """The object is durable, and has its hash. False if the upload outlasted its reservation.

    If the blob is stored already, that copy stays, unless it is at the location `replaces`.
    """
    found = tx.select(_AT, location=location)
    if not found:
        tx.effects.garbage.append(location)
        return False
    [blob] = found
    if replaces:
        discard(tx, replaces)
    stored = tx.select(_STORED, tenant=blob.tenant, digest=blob.digest)
    if not stored:
        tx.run(_CONFIRM, location=location, due=tx.now + HOLD_SECONDS)
    elif stored[0].location != location:
        offer(tx, blob.tenant, [blob.digest])
        discard(tx, location)
    return True


def discard(tx: Transaction, location: str) -> None:
    """Drops a failed upload or a damaged blob. References stay, so a new upload heals them."""
    for tenant, size in tx.tuples(_DISCARD, location=location):
        tx.need(Tenant, tenant).stored_bytes -= size
        tx.effects.garbage.append(location)


def discard_all(tx: Transaction, tenant: str, limit: int) -> int:
    """Drops up to so many of a tenant's blobs and uploads, needed or not, and says how many."""
    found = tx.column(_ARRIVING_OF_TENANT, tenant=tenant, limit=limit)
    found += tx.column(_READY_OF_TENANT, tenant=tenant, limit=limit - len(found))
    for location in found:
        if location.startswith("incoming/"):
            dismiss(tx, tenant, location)
        else:
            discard(tx, location)
    return len(found)


def require(tx: Transaction, tenant: str, sizes: Mapping[Digest, int]) -> None:
    stored = dict(tx.tuples(_SIZES, tenant=tenant, digests=list(sizes))) if sizes else {}
    for digest, size in sizes.items():
        if digest not in stored:
            raise InvalidInput(_absence(tx, tenant, digest))
        if stored[digest] != size:
            raise InvalidInput(f"the blob {digest} has {stored[digest]} bytes; expected {size}")


def require_within(tx: Transaction, tenant: str, digests: list[Digest], most: int) -> None:
    stored = dict(tx.tuples(_SIZES, tenant=tenant, digests=digests)) if digests else {}
    require(tx, tenant, {digest: min(stored.get(digest, 0), most) for digest in digests})


def refer(tx: Transaction, tenant: str, owner: int, digests: Iterable[Digest]) -> None:
    tx.run_many(
        _REFER, [{"owner": owner, "digest": digest, "tenant": tenant} for digest in digests]
    )


def keep(tx: Transaction, tenant: str, owner: int, tensors: Iterable[Tensor]) -> None:
    refer(tx, tenant, owner, blob_sizes(tensors))


def release(tx: Transaction, owners: list[int]) -> None:
    freed = set(tx.tuples(_RELEASE, owners=owners)) if owners else ()
    due = tx.now + LINGER_SECONDS
    tx.run_many(_LINGER, [{"tenant": t, "digest": digest, "due": due} for t, digest in freed])


def end_holds(tx: Transaction, owners: list[int]) -> None:
    """Lets what these refer to go once it is released, even if it was offered within the hour."""
    used = set(tx.tuples(_REFERRED_TO, owners=owners)) if owners else ()
    tx.run_many(_END_HOLD, [{"tenant": tenant, "digest": digest} for tenant, digest in used])


def collect(tx: Transaction, limit: int) -> int:
    """Looks at blobs that may have lost their last reference, and says at how many."""
    due = tx.tuples(_DUE, now=tx.now, limit=limit)
    for location, wanted in due:
        if wanted:
            tx.run(_KEEP, location=location)
        else:
            discard(tx, location)
    return len(due)
