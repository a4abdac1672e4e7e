"""Jobs' inputs and outcomes. Small ones of consecutive jobs share a row, as a stack or a list.

These rows are cut apart from the jobs' own, so a lease or a change of status rewrites no tensor.
Dropping some of a row's bodies rewrites the rest, which is why a shared row is kept small.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from msgspec import Raw, msgpack
from sqlalchemy import Table, and_, case, delete, func, literal_column, select

from graphmill_models import limits
from graphmill_models.api import stacks
from graphmill_models.api.protocol import Outcome, Work
from graphmill_models.sql import tables
from graphmill_models.sql.tables import JOBS
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.statements import Statement, holding, param, spans
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs.stretches import within
from graphmill_scheduler.tenants import inline

RecordT = TypeVar("RecordT", Work, Outcome)

SHARED_BYTES = 64 * limits.KIB
_LONGEST_LIST = 64

Packed = tuple[int, int, bytes]
"""The first of some jobs, how many they are, and their body in MessagePack."""


def packed(record: Work | Outcome) -> Packed:
    return record.id, record.count, pack(record)


class Bodies(Generic[RecordT]):
    """One of the two tables. The jobs' tenant is charged for the bytes."""

    def __init__(self, table: Table, kind: type[RecordT]) -> None:
        job, count, body = table.c["job", "count", "body"]
        row = select(func.max(JOBS.c.id)).where(JOBS.c.id <= job).correlate(table).scalar_subquery()
        tenant = select(JOBS.c.tenant).where(JOBS.c.id == row).correlate(None).scalar_subquery()
        named = holding(job, "ids")
        goes_whole = and_(job >= param("start"), job + count <= param("stop"))
        shared_body = case((and_(count > literal_column("1"), ~goes_whole), body))
        self._table = table
        self._decode: Any = msgpack.Decoder(list[Raw] | kind).decode
        self._read = Statement(select(job, count, body).where(named))
        self._sizes = Statement(select(job, count, func.length(body)).where(named))
        self._drop = Statement(
            delete(table).where(named).returning(job, count, tenant, func.length(body), shared_body)
        )

    def put(self, tx: Transaction, tenant: str, bodies: Iterable[Packed]) -> None:
        """In the order of their ids."""
        rows = list(_rows(bodies))
        tx.put_many(self._table, [{"job": j, "count": c, "body": body} for j, c, body in rows])
        inline.charge(tx, tenant, sum(len(body) for *_, body in rows))

    def stacks(self, tx: Transaction, numbers: Iterable[int]) -> list[RecordT]:
        """Of those that have one, oldest first, and stacked where they are stored so."""
        wanted = sorted(set(numbers))
        rows = sorted(tx.tuples(self._read, ids=wanted)) if wanted else []
        return [r for job, n, body in rows for r in self._some(job, body, within(wanted, job, n))]

    def read(self, tx: Transaction, numbers: Iterable[int]) -> dict[int, RecordT]:
        return {record.id: record for record in stacks.spread(self.stacks(tx, numbers))}

    def raw(self, tx: Transaction, number: int) -> bytes:
        """Of a job that came alone, as a command does."""
        [(_, _, body)] = tx.tuples(self._read, ids=[number])
        return bytes(body)

    def sizes(self, tx: Transaction, numbers: Iterable[int]) -> dict[int, int]:
        """What each costs to read. A row is read whole, so the first to ask for it pays for all."""
        places = {number: at for at, number in enumerate(dict.fromkeys(numbers))}
        found, wanted = dict[int, int](), sorted(places)
        for job, count, size in tx.tuples(self._sizes, ids=wanted) if wanted else ():
            found |= dict.fromkeys(sharing := within(wanted, job, count), size // count)
            found[min(sharing, key=places.__getitem__)] = size
        return found

    def drop(self, tx: Transaction, numbers: Iterable[int]) -> None:
        """Their jobs must still exist."""
        if not (wanted := sorted(unwanted := set(numbers))):
            return
        # Nothing is kept of the rows within this, so their bodies are not read.
        longest = max(spans(wanted), key=len)
        dropped = tx.tuples(self._drop, ids=wanted, start=longest.start, stop=longest.stop)
        inline.charge_each(tx, ((tenant, -size) for _, _, tenant, size, _ in dropped))
        for job, count, tenant, _, body in dropped:
            if len(within(wanted, job, count)) < count:
                kept = [number for number in range(job, job + count) if number not in unwanted]
                self.put(tx, tenant, self._some_packed(job, body, kept))

    def _some_packed(self, job: int, body: bytes, numbers: list[int]) -> Iterable[Packed]:
        if isinstance(held := self._decode(body), list):
            return [(number, 1, bytes(held[number - job])) for number in numbers]
        return map(packed, self._some(job, body, numbers))

    def _some(self, job: int, body: bytes, numbers: list[int]) -> list[RecordT]:
        if isinstance(held := self._decode(body), list):
            return [self._decode(held[number - job]) for number in numbers]
        return [stacks.part(held, span.start - job, span.stop - job) for span in spans(numbers)]


INPUTS, OUTCOMES = Bodies(tables.INPUTS, Work), Bodies(tables.OUTCOMES, Outcome)


def _rows(bodies: Iterable[Packed]) -> Iterator[Packed]:
    """A stack keeps a row to itself."""
    first, size, parts = 0, 0, list[bytes]()
    for job, count, body in bodies:
        is_full = size + len(body) > SHARED_BYTES or len(parts) == _LONGEST_LIST
        if parts and (is_full or count > 1 or job != first + len(parts)):
            yield _list(first, parts)
            parts = []
        if count > 1:
            yield job, count, body
            continue
        first, size = (first, size + len(body)) if parts else (job, len(body))
        parts.append(body)
    if parts:
        yield _list(first, parts)


def _list(first: int, parts: list[bytes]) -> Packed:
    return first, len(parts), pack(list(map(Raw, parts))) if len(parts) > 1 else parts[0]
