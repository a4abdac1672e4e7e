"""The unchanging part of each revision of a graph."""

from collections.abc import Callable
from typing import cast

from sqlalchemy import delete, exists, select

from graphmill_models import limits
from graphmill_models.api import protocol
from graphmill_models.errors import NotFound
from graphmill_models.sql.tables import (
    DEFINITIONS,
    LOG,
    REVISIONS,
    TASKS,
)
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Revision, Session
from graphmill_scheduler.db.statements import Query, Statement, among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy.definitions import Definition
from graphmill_scheduler.tenants import blobs

_REMEMBERED = 512

_BODY = Statement(select(DEFINITIONS.c.body).where(given(DEFINITIONS.c.revision)))
_DROP = Statement(delete(DEFINITIONS).where(among(DEFINITIONS.c.revision, "revisions")))
_UNNEEDED = Query(
    Revision,
    select(REVISIONS)
    .where(
        REVISIONS.c.retired,
        ~REVISIONS.c.dropped,
        REVISIONS.c.pending == 0,
        ~exists().where(TASKS.c.revision == REVISIONS.c.id),
        ~exists().where(LOG.c.session == REVISIONS.c.session, LOG.c.revision == REVISIONS.c.id),
    )
    .limit(param("limit")),
)


def add(tx: Transaction, session: Session, name: str, definition: Definition) -> int:
    """Gives the id of the new revision."""
    number = tx.insert(Revision(tx.next_serial(), session.id, name, actor=tx.actor)).id
    tx.put(DEFINITIONS, revision=number, body=pack(definition))
    files = list(recipe.files.values()) if (recipe := definition.upload.recipe) else []
    files += definition.upload.files.values()
    blobs.require_within(tx, session.tenant, files, limits.CODEC_FILE_BYTES)
    blobs.refer(tx, session.tenant, number, [definition.upload.graph, *files])
    return number


def drop(tx: Transaction, revisions: list[int]) -> None:
    tx.run(_DROP, revisions=revisions)
    blobs.release(tx, revisions)


def drop_retired(tx: Transaction, limit: int) -> int:
    """A removed graph is kept while a job or a log entry needs it. Its name stays, for listings."""
    unneeded = tx.select(_UNNEEDED, limit=limit)
    for revision in unneeded:
        revision.dropped = True
    if unneeded:
        drop(tx, [revision.id for revision in unneeded])
    return len(unneeded)


def of(tx: Transaction, revision: int) -> Definition:
    if (known := tx.memo.get(revision)) is not None:
        return cast(Definition, known)
    body = tx.value(_BODY, revision=revision)
    if body is None:
        raise NotFound(f"the graph with revision {revision} has been removed")
    definition = unpack(Definition, body)
    if revision <= tx.committed:
        tx.memo[revision] = definition
        if len(tx.memo) > _REMEMBERED:
            tx.memo.popitem(last=False)
    return definition


def generates(tx: Transaction, revision: int | None) -> bool:
    return revision is not None and of(tx, revision).upload.generates


def revision(tx: Transaction, number: int, reaches: Callable[[str], bool]) -> protocol.Revision:
    """One whose tenant the caller does not reach is like one that does not exist."""
    row = tx.get(Revision, number)
    if row is None or not reaches(tx.need(Session, row.session).tenant):
        raise NotFound(f"the graph with revision {number} has been removed")
    found = of(tx, number)
    upload = found.upload
    return protocol.Revision(
        number, row.name, upload.graph, found.bindings, found.options, found.training, upload.codec
    )
