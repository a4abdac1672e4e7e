"""What a session stores, measured when somebody asks. A running total would cost every job."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, func, select, union_all

from graphmill_models.sql import tables
from graphmill_models.sql.tables import BLOBS, JOBS, REFS, SESSIONS
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants.usage import NONE

_WITH_BODIES = (tables.LOG, tables.EVENTS, tables.DRAFTS)
_submitter = func.coalesce(JOBS.c.actor, NONE).label("actor")
_creator = select(func.coalesce(SESSIONS.c.actor, NONE)).where(SESSIONS.c.id == param("session"))
_jobs = given(JOBS.c.session)


def _in_stretch(key: ColumnElement[int], first: ColumnElement[int]) -> ColumnElement[bool]:
    return and_(key >= first, key < first + JOBS.c["count"])


def _sum_of_lengths(body: ColumnElement[bytes]) -> Select[Any]:
    return select(func.coalesce(func.sum(func.length(body)), 0))


# A job's id owns the blobs of its inputs, and its cursor those of its outputs.
_referred_to = union_all(
    *(
        select(_submitter, REFS.c.digest).where(_jobs, _in_stretch(REFS.c.owner, first))
        for first in (JOBS.c.id, JOBS.c.cursor)
    ),
    *(
        select(_creator.scalar_subquery(), REFS.c.digest).where(
            given(table.c.session), REFS.c.owner == table.c.id
        )
        for table in (tables.MANIFESTS, tables.REVISIONS, *_WITH_BODIES)
    ),
).subquery("referred_to")
_blob_size = select(BLOBS.c.size).where(
    given(BLOBS.c.tenant), BLOBS.c.digest == _referred_to.c.digest, BLOBS.c.ready
)
_bodies = [
    _sum_of_lengths(table.c.body).where(_in_stretch(table.c.job, JOBS.c.id)).scalar_subquery()
    for table in (tables.INPUTS, tables.OUTCOMES)
]
_parts = union_all(
    select(
        func.min(_referred_to.c.actor).label("actor"), _blob_size.scalar_subquery().label("size")
    ).group_by(_referred_to.c.digest),
    select(_submitter, sum(_bodies, func.coalesce(func.length(JOBS.c.note), 0))).where(_jobs),
    *(
        select(
            _creator.scalar_subquery(),
            _sum_of_lengths(table.c.body).where(given(table.c.session)).scalar_subquery(),
        )
        for table in _WITH_BODIES
    ),
).subquery("parts")
_BY_ACTOR = Statement(select(_parts.c.actor, func.sum(_parts.c.size)).group_by(_parts.c.actor))

_PAGE = Statement(
    select(SESSIONS.c.name)
    .where(given(SESSIONS.c.tenant), SESSIONS.c.name > param("after"))
    .order_by(SESSIONS.c.name)
    .limit(param("limit"))
)


def page(tx: Transaction, tenant: str, after: str, limit: int) -> list[str]:
    """The names of a tenant's next sessions."""
    return tx.column(_PAGE, tenant=tenant, after=after, limit=limit)


def measure(tx: Transaction, tenant: str, names: Iterable[str]) -> dict[Session, Counter[str]]:
    """Each one's bytes by token: a job's are its submitter's, and the rest the creator's."""
    found = filter(None, (tx.named(Session, "tenant", tenant, name) for name in names))
    return {session: _by_actor(tx, session) for session in found}


def _by_actor(tx: Transaction, session: Session) -> Counter[str]:
    rows = tx.tuples(_BY_ACTOR, tenant=session.tenant, session=session.id)
    return Counter({actor: int(size) for actor, size in rows if size})
