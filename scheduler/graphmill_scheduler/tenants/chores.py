"""Work whose size a tenant controls, such as a failure's way down a chain of 100,000 jobs.

Every other write waits for a commit. So a commit gives each tenant an allowance for such work,
and stores the rest as a chore, which later commits carry on with. Whoever leaves a chore must
leave a state in which every promise holds, however long it waits.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from sqlalchemy import delete, exists, func, select

from graphmill_models.sql.tables import CHORES, TENANTS
from graphmill_models.tensors import Tensor
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import blobs

ALLOWANCE = 4096
"""In rows that one statement changes together. The costs below are in that unit."""
JOB_COST = 8
"""Of a job that needs statements of its own."""
ROUND_COST = 32
"""Of each step along a chain, or from one chore to the next."""

_oldest = select(func.min(CHORES.c.id)).where(given(CHORES.c.tenant)).correlate(None)
_TAKE_OLDEST = Statement(
    delete(CHORES)
    .where(CHORES.c.id == _oldest.scalar_subquery())
    .returning(CHORES.c.id, CHORES.c.body)
)
_TENANTS = Statement(
    select(TENANTS.c.name).where(exists().where(CHORES.c.tenant == TENANTS.c.name))
)


class Chore(Struct, tag=True):
    """A stored format. Its tag is the name of its class."""


def allowance(tx: Transaction, tenant: str) -> int:
    """What is left of it in this commit."""
    return max(0, ALLOWANCE - tx.spent[tenant])


def spend(tx: Transaction, tenant: str, cost: int) -> None:
    tx.spent[tenant] += cost


def leave(tx: Transaction, tenant: str, chore: Chore, tensors: Iterable[Tensor] = ()) -> None:
    """It goes behind the tenant's other chores, and keeps the blobs of these tensors."""
    number = tx.next_serial()
    tx.put(CHORES, id=number, tenant=tenant, body=pack(chore))
    blobs.keep(tx, tenant, number, tensors)
    tx.effects.unfinished = True


def take(tx: Transaction, tenant: str) -> Iterator[bytes]:
    """The oldest, for as long as the allowance lasts. One that is not finished is left anew."""
    while allowance(tx, tenant) and (taken := tx.tuples(_TAKE_OLDEST, tenant=tenant)):
        [(number, body)] = taken
        yield body
        blobs.release(tx, [number])
        spend(tx, tenant, ROUND_COST)


def tenants(tx: Transaction) -> list[str]:
    """Those that have any."""
    return tx.column(_TENANTS)
