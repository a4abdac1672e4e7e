"""Every blob that is stored or needed, and what needs each, in an operator's words."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Select, Table, and_, select, tuple_, union

from graphmill_models.ids import job_id
from graphmill_models.sql.tables import BLOBS, BUILDS, EVENTS, JOBS, LOG, MANIFESTS, REFS, REVISIONS
from graphmill_models.tensors import Digest
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, given, param, reaching
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs.stretches import NAMED
from graphmill_scheduler.sessions.manifests import Manifest
from graphmill_scheduler.tenants.blobs import Blob

USES_SHOWN = 5


class Entry(NamedTuple):
    tenant: str
    digest: Digest
    stored: Blob | None
    """None for one that is still needed, but was found damaged and forgotten."""


class Use(NamedTuple):
    what: str
    remedy: str


def _next_keys(table: Table) -> Select[Any]:
    key = table.c["tenant", "digest"]
    after = tuple_(*key) > tuple_(param("tenant"), param("digest"))
    return select(*key).distinct().where(after).order_by(*key).limit(param("limit"))


def _owner(table: Table, *columns: str) -> Statement:
    return Statement(select(*table.c[columns]).where(table.c.id == param("owner")))


_sources = _next_keys(BLOBS).where(BLOBS.c.ready), _next_keys(REFS)
_keys = union(*(select(keys.subquery()) for keys in _sources)).subquery("keys")
_is_stored = and_(BLOBS.c.tenant == _keys.c.tenant, BLOBS.c.digest == _keys.c.digest, BLOBS.c.ready)
_PAGE = Statement(
    select(_keys, BLOBS.c.location, BLOBS.c.size)
    .outerjoin(BLOBS, _is_stored)
    .order_by(*_keys.c)
    .limit(param("limit"))
)
_OWNERS = Statement(
    select(REFS.c.owner)
    .where(given(REFS.c.tenant, REFS.c.digest))
    .order_by(REFS.c.owner.desc())
    .limit(USES_SHOWN + 1)
)
_MANIFEST = _owner(MANIFESTS, "session", "name", "body")
_STEP = _owner(LOG, "session", "job")
_INPUT = Statement(select(JOBS.c.session).where(NAMED))
_GRAPH = _owner(REVISIONS, "session", "name")
_SUMMARY = _owner(EVENTS, "session", "name", "step")
_BUILD = _owner(BUILDS, "key")
_OUTPUT = Statement(
    select(JOBS.c.session, JOBS.c.id - JOBS.c.cursor + param("owner")).where(
        reaching(JOBS.c.cursor, "owner", given(JOBS.c.tenant)), JOBS.c.cursor <= param("owner")
    )
)


def page(tx: Transaction, tenant: str, digest: str, limit: int) -> list[Entry]:
    """Those that come after this one, in the order of tenants and hashes."""
    rows = tx.tuples(_PAGE, tenant=tenant, digest=digest, limit=limit)
    return [Entry(t, d, location and Blob(location, t, d, size)) for t, d, location, size in rows]


def uses(tx: Transaction, tenant: str, digest: Digest) -> list[Use]:
    """The newest, and one more than is shown if there is one."""
    owners = tx.column(_OWNERS, tenant=tenant, digest=digest)
    return [use for owner in owners for use in _describe(tx, tenant, digest, owner)]


def _describe(tx: Transaction, tenant: str, digest: Digest, owner: int) -> Iterator[Use]:
    """All ids come from one clock, so one table at most has the owner's."""

    def of(number: int) -> str:
        name = session.name if (session := tx.get(Session, number)) else None
        return f"of session {name!r}" if name else "of a deleted session"

    for session, name, body in tx.tuples(_MANIFEST, owner=owner):
        held = ", ".join(unpack(Manifest, body).holders(digest)[:USES_SHOWN])
        place = f"checkpoint {name!r}" if name else "the values"
        remedy = (
            "For a graph's first weights, repeat its add_graph call. "
            "For written values, restore a sound checkpoint, and delete the damaged one."
        )
        yield Use(f"{held} in {place} {of(session)}", remedy)
    for session, job in tx.tuples(_STEP, owner=owner):
        remedy = "Take a checkpoint now, while a worker still holds the step's result."
        yield Use(f"an input of the unsaved step {job_id(job)} {of(session)}", remedy)
    for session in tx.column(_INPUT, ids=[owner]):
        yield Use(f"an input of job {job_id(owner)} {of(session)}", "Submit the job again.")
    for session, job in tx.tuples(_OUTPUT, tenant=tenant, owner=owner):
        yield Use(f"an output of job {job_id(job)} {of(session)}", "Submit the job again.")
    for session, name in tx.tuples(_GRAPH, owner=owner):
        yield Use(f"the graph {name!r} {of(session)}", "Repeat the graph's add_graph call.")
    for session, name, step in tx.tuples(_SUMMARY, owner=owner):
        what = f"the summary of step {step} of graph {name!r} {of(session)}"
        yield Use(what, "A summary goes when its graph is removed.")
    if tx.tuples(_BUILD, owner=owner):
        yield Use("a compiled build", "A worker compiles it again when it needs it.")
