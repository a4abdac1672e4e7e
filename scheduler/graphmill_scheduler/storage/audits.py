"""`graphmill doctor --verify`: checks every blob, a page at a time.

It takes no lock and changes nothing, so that a damaged file can still be salvaged or replaced.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from graphmill_models.api.health import Audit, Check
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.queries.blobs import USES_SHOWN, Entry, page, uses
from graphmill_scheduler.storage.checks import Checker, Damage
from graphmill_scheduler.tenants import blobs

PAGE_BLOBS = 256
_FORGOTTEN = Damage("it was found so earlier, and deleted", certain=True)

Read = Callable[..., Awaitable[Any]]
"""Runs a function of a transaction, and of further arguments, on a snapshot."""


async def audit(read: Read, checker: Checker, after: str) -> Audit:
    tenant, _, digest = after.partition("/")
    entries: list[Entry] = await read(page, tenant, digest, PAGE_BLOBS)
    stored = [entry.stored for entry in entries if entry.stored]
    found = dict(zip((blob.location for blob in stored), await checker.check(stored), strict=False))
    if any(found.values()):
        await checker.require_mark()

    result = Audit(next=after if entries else None)
    for entry in entries:
        if entry.stored and entry.stored.location not in found:
            break
        damage = found[entry.stored.location] if entry.stored else _FORGOTTEN
        if damage and (fault := await read(_fault, entry, damage.reason)):
            result.damaged.append(fault)
        result.blobs += 1
        result.bytes += entry.stored.size if entry.stored else 0
        result.next = f"{entry.tenant}/{entry.digest}"
    return result


def _fault(tx: Transaction, entry: Entry, reason: str) -> Check | None:
    """None if the blob was collected or mended while it was being checked."""
    tenant, digest, stored = entry
    needs = uses(tx, tenant, digest)
    if blobs.find(tx, tenant, [digest]) != ([stored] if stored else []) or not (stored or needs):
        return None
    shown = [use.what for use in needs[:USES_SHOWN]] + ["more"] * (len(needs) > USES_SHOWN)
    holds = f"It holds {'; '.join(shown)}" if needs else "Nothing needs it"
    remedies = dict.fromkeys(use.remedy for use in needs) or ["It will be deleted within an hour."]
    upload = f"PUT a good copy, as from a backup, to /v1/blobs/{digest}?tenant={tenant}."
    detail = f"{digest} of tenant {tenant!r} is damaged: {reason}. {holds}"
    return Check("blobs", "fault", detail, " ".join([upload, *remedies]))
