"""The one way in which a job enters a session's queue."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import asdict

from graphmill_models import options
from graphmill_models.errors import Overloaded
from graphmill_models.options import JobOptions
from graphmill_scheduler.db.rows import Revision, Session, Tenant
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy.inputs import Extent

DEFAULTS = options.resolve(JobOptions(), options.DEFAULTS)


class Terms(Struct, frozen=True):
    """What the jobs of one request have in common."""

    kind: str
    options: JobOptions = DEFAULTS
    revision: Revision | None = None
    barrier: bool = False
    internal: bool = False
    """The scheduler's own job, which no client sees or cancels."""
    group: int | None = None


class Entry(Struct, gc=False):
    number: int
    body: bytes | None
    extent: Extent = Extent()
    note: bytes | None = None
    place: int | None = None
    needs: int = 0
    behind: bool = False


def admit(tx: Transaction, session: Session, terms: Terms, entries: list[Entry]) -> None:
    tenant, chosen = tx.need(Tenant, session.tenant), terms.options
    if not terms.internal and tenant.waiting + len(entries) > tenant.max_waiting:
        raise Overloaded(
            f"the tenant {tenant.name!r} may have {tenant.max_waiting} jobs waiting and has "
            f"{tenant.waiting}; {len(entries)} more do not fit"
        )
    shared = {
        "session": session.id,
        "tenant": tenant.name,
        "kind": terms.kind,
        "revision": terms.revision and terms.revision.id,
        "group_id": terms.group,
        "barrier": terms.barrier,
        "internal": terms.internal,
        "priority": chosen.priority,
        "tags": tags_text(chosen.tags),
        "stream": chosen.stream,
        "submitted_at": tx.now,
        "deadline_at": chosen.deadline and tx.now + chosen.deadline,
        "keep_for": chosen.keep_for,
        "status": "queued",
    }
    for first, count in _stretches(entries):
        own = {"note": first.note, "blocked": first.needs + first.behind, "behind": first.behind}
        rising = {"id": first.number, "place": first.place}
        tx.put_series("jobs", count, rising, shared | asdict(first.extent) | own)
    bodies = [(entry.number, entry.body) for entry in entries if entry.body]
    tx.put_many("inputs", ("job", "body"), bodies)
    session.queued += len(entries)
    tenant.waiting += len(entries)
    if terms.revision:
        terms.revision.pending += len(entries)
    tx.stirred.add(session.id)


def _stretches(entries: list[Entry]) -> Iterator[tuple[Entry, int]]:
    """The first and the length of each run of entries that differ only in their position."""
    traits = [(e.number - at, e.extent, e.note, e.needs, e.behind) for at, e in enumerate(entries)]
    at = 0
    for _, stretch in groupby(traits):
        count = len(list(stretch))
        yield entries[at], count
        at += count


def tags_text(tags: Sequence[str] | None) -> str | None:
    """One JSON string a line, so that the text of one tag is found only as that whole tag."""
    return "\n" + "".join(json.dumps(tag) + "\n" for tag in tags) if tags else None


def tags_of(text: str | None) -> tuple[str, ...]:
    return tuple(json.loads(line) for line in (text or "").split("\n") if line)
