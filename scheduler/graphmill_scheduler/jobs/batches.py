"""OpenAI's batches. The work is a group's. This record holds the rest, and outlives the group."""

from typing import Literal

from msgspec import Struct
from sqlalchemy import select

from graphmill_models.api.jobs import OpenGroup
from graphmill_models.errors import NotFound
from graphmill_models.sql.tables import BATCHES
from graphmill_models.tensors import Digest
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Batch
from graphmill_scheduler.db.statements import Query, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import groups
from graphmill_scheduler.tenants import audit, blobs, files

KEEP_SECONDS = 30 * 24 * 3600.0
"""How long results wait for somebody to ask for their batch, and its record after that."""

_of_tenant = select(BATCHES).where(given(BATCHES.c.tenant), BATCHES.c.id < param("before"))
_NEWEST = Query(Batch, _of_tenant.order_by(BATCHES.c.id.desc()).limit(param("limit")))


class Conclusion(Struct):
    status: Literal["completed", "cancelled", "failed"]
    at: float = 0.0
    completed: int = 0
    failed: int = 0
    files: dict[str, str] = {}
    """The ids of its `output` and `error` files, if they have any lines."""
    reason: str = ""


class BatchRecord(Struct):
    model: str
    session: str
    graph: str
    endpoint: str
    input_file: str
    input_blob: Digest
    lines: int
    jobs: int
    priority: int
    max_length: int
    metadata: dict[str, str] | None
    id: int = 0
    cancelled_at: float | None = None
    conclusion: Conclusion | None = None
    actor: str | None = None
    """Its jobs are this token's, whoever's request submits them."""

    @property
    def public_id(self) -> str:
        """Its group's name too."""
        return f"batch_{self.id:x}"


def create(tx: Transaction, tenant: str, record: BatchRecord) -> BatchRecord:
    for old in tx.select(
        _NEWEST, tenant=tenant, before=int((tx.now - KEEP_SECONDS) * 1e6), limit=8
    ):
        if (ended := unpack(BatchRecord, old.body).conclusion) and ended.at < tx.now - KEEP_SECONDS:
            tx.delete(old)
    record.id, record.actor = tx.next_serial(), tx.actor
    groups.open(tx, tenant, record.session, record.public_id, OpenGroup(record.graph))
    files.find(tx, tenant, record.input_file)
    blobs.refer(tx, tenant, record.id, [record.input_blob])
    tx.insert(Batch(record.id, tenant, pack(record)))
    return record


def find(tx: Transaction, tenant: str, public: str) -> BatchRecord:
    row = tx.get(Batch, files.number_in(public, "batch_"))
    if row is None or row.tenant != tenant:
        raise NotFound(f"no batch has the id {public!r:.80}")
    return unpack(BatchRecord, row.body)


def newest(tx: Transaction, tenant: str, before: int, limit: int) -> list[BatchRecord]:
    rows = tx.select(_NEWEST, tenant=tenant, before=before, limit=limit)
    return [unpack(BatchRecord, row.body) for row in rows]


def mark_cancelled(tx: Transaction, tenant: str, public: str) -> BatchRecord:
    record = find(tx, tenant, public)
    if not (record.conclusion or record.cancelled_at):
        record.cancelled_at = tx.now
        audit.record(tx, tenant, "batch.cancel", record.session, record.public_id)
        tx.need(Batch, record.id).body = pack(record)
    return record


def conclude(
    tx: Transaction,
    tenant: str,
    public: str,
    conclusion: Conclusion,
    written: dict[str, tuple[Digest, int]],
) -> BatchRecord:
    """Makes files of the blobs that were `written`. Of two that conclude it, the first counts."""
    record = find(tx, tenant, public)
    if record.conclusion is None:
        for kind, blob in written.items():
            file = files.add(tx, tenant, f"{public}_{kind}.jsonl", "batch_output", *blob)
            conclusion.files[kind] = files.public_id(file.id)
        record.conclusion, conclusion.at = conclusion, tx.now
        tx.need(Batch, record.id).body = pack(record)
        blobs.release(tx, [record.id])
    return record
