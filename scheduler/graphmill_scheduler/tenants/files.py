"""Blobs with names, for OpenAI's batches. Each counts in its tenant's quota until deleted."""

import re

from sqlalchemy import func, select

from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.sql.tables import FILES
from graphmill_models.tensors import Digest
from graphmill_scheduler.db.packing import storable
from graphmill_scheduler.db.rows import File
from graphmill_scheduler.db.statements import Query, Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import audit, blobs

MAX_FILES = 10_000
_NAME_LENGTH = 255

_ALL = Query(File, select(FILES).where(given(FILES.c.tenant)).order_by(FILES.c.id))
_COUNT = Statement(select(func.count()).where(given(FILES.c.tenant)))


def public_id(number: int) -> str:
    return f"file-{number:x}"


def number_in(public: str, prefix: str) -> int:
    """0, which nothing has, if it is no such id."""
    match = re.fullmatch(prefix + "([0-9a-f]{1,15})", public)
    return int(match[1], 16) if match else 0


def upload(tx: Transaction, tenant: str, name: str, digest: Digest, size: int) -> File:
    if tx.value(_COUNT, tenant=tenant) >= MAX_FILES:
        raise InvalidInput(f"a tenant keeps at most {MAX_FILES:,} files; delete some")
    return add(tx, tenant, storable(name[:_NAME_LENGTH]), "batch", digest, size)


def add(tx: Transaction, tenant: str, name: str, purpose: str, digest: Digest, size: int) -> File:
    blobs.require(tx, tenant, {digest: size})
    file = tx.insert(File(tx.next_serial(), tenant, name, purpose, digest, size))
    blobs.refer(tx, tenant, file.id, [digest])
    return file


def find(tx: Transaction, tenant: str, public: str) -> File:
    file = tx.get(File, number_in(public, "file-"))
    if file is None or file.tenant != tenant:
        raise NotFound(f"no file has the id {public!r:.80}")
    return file


def every(tx: Transaction, tenant: str) -> list[File]:
    return tx.select(_ALL, tenant=tenant)


def delete(tx: Transaction, tenant: str, public: str) -> None:
    file = find(tx, tenant, public)
    blobs.end_holds(tx, [file.id])
    blobs.release(tx, [file.id])
    tx.delete(file)
    audit.record(tx, tenant, "file.delete", target=public, detail=file.name)
