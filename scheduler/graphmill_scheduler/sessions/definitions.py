"""The unchanging part of each revision of a graph."""

from typing import cast

from graphmill_models.api import protocol
from graphmill_models.errors import NotFound
from graphmill_scheduler.db.rows import Revision, Session
from graphmill_scheduler.db.transactions import Transaction, pack, unpack
from graphmill_scheduler.policy.definitions import Definition
from graphmill_scheduler.tenants import blobs

_REMEMBERED = 512


def add(tx: Transaction, session: Session, name: str, definition: Definition) -> int:
    """Gives the id of the new revision."""
    number = tx.insert(Revision(tx.next_serial(), session.id, name)).id
    tx.put("definitions", revision=number, body=pack(definition))
    blobs.refer(tx, session.tenant, number, [definition.upload.graph])
    return number


def drop(tx: Transaction, revisions: list[int]) -> None:
    tx.run("DELETE FROM definitions WHERE revision IN (?*)", revisions)
    blobs.release(tx, revisions)


def of(tx: Transaction, revision: int) -> Definition:
    if (known := tx.memo.get(revision)) is not None:
        return cast(Definition, known)
    body = tx.value("SELECT body FROM definitions WHERE revision = ?", revision)
    if body is None:
        raise NotFound(f"the graph with revision {revision} has been removed")
    definition = unpack(Definition, body)
    if revision <= tx.committed:
        tx.memo[revision] = definition
        if len(tx.memo) > _REMEMBERED:
            tx.memo.popitem(last=False)
    return definition


def revision(tx: Transaction, number: int) -> protocol.Revision:
    if (row := tx.get(Revision, number)) is None:
        raise NotFound(f"the graph with revision {number} has been removed")
    found = of(tx, number)
    return protocol.Revision(
        number, row.name, found.upload.graph, found.bindings, found.options, found.training
    )
