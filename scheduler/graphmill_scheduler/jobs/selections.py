"""Choosing jobs by id, session, graph, tag, token and status, to list, cancel or delete them."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, and_, func, select

from graphmill_models import limits
from graphmill_models.api.accounts import Action
from graphmill_models.api.jobs import Selection
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.ids import job_number
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS, REVISIONS
from graphmill_scheduler.db.packing import pack_tags
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Query, Statement, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results, stretches
from graphmill_scheduler.jobs.queues import NEVER, UNENDED
from graphmill_scheduler.jobs.stretches import Extent
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import actors, audit

_READ_PER_COMMIT = 50_000

_newest_first = select(JOBS).where(JOBS.c.id < param("before")).order_by(JOBS.c.id.desc())
_nth_newest = _newest_first.with_only_columns(JOBS.c.id).limit(1).offset(param("passed"))
_NTH_NEWEST = Statement(_nth_newest)
_NTH_NEWEST_IN_SESSION = Statement(_nth_newest.where(given(JOBS.c.session)))


class Filters(Struct, frozen=True):
    """Which filters a selection uses. Selections that agree on that share one statement."""

    ids: bool
    session: bool
    graph: bool
    by: bool
    tags: int
    status: Status | None
    """By value, since only a constant can match a partial index."""

    def condition(self) -> ColumnElement[bool]:
        terms = [results.VISIBLE]
        if self.ids:
            terms.append(stretches.NAMED)
        if self.session:
            terms.append(given(JOBS.c.session))
        if self.graph:
            graph = select(REVISIONS.c.name).where(REVISIONS.c.id == JOBS.c.revision)
            terms.append(graph.scalar_subquery() == param("graph"))
        if self.by:
            terms.append(actors.called(JOBS.c.actor))
        for at in range(self.tags):
            terms.append(func.replace(JOBS.c.tags, param(f"tag_{at}"), "") != JOBS.c.tags)
        if self.status:
            terms.append(JOBS.c.status == self.status.value)
        return and_(*terms)


def parse(tx: Transaction, tenant: str, chosen: Selection) -> tuple[Filters, dict[str, Any]]:
    """Its filters, and the parameters of their condition."""
    # With one tag more than a job can have, it already matches none.
    tags = list(dict.fromkeys(chosen.tags))[: limits.TAGS + 1]
    values = {
        "tenant": tenant,
        "ids": sorted(set(map(job_number, chosen.ids))),
        "session": sessions.find(tx, tenant, chosen.session).id if chosen.session else None,
        "graph": chosen.graph,
        "by": chosen.by,
        **{f"tag_{at}": pack_tags([tag]) for at, tag in enumerate(tags)},
    }
    ids, session, graph, by = map(bool, (chosen.ids, chosen.session, chosen.graph, chosen.by))
    return Filters(ids, session, graph, by, len(tags), chosen.status), values


def position(field: str, text: str) -> int:
    try:
        return job_number(text)
    except NotFound:
        raise InvalidInput(
            f"{field} takes a cursor that an earlier reply gave; got {text!r}"
        ) from None


def end_of(chosen: Selection) -> int:
    """A position after that of every job selected."""
    return NEVER if chosen.before is None else position("before", chosen.before)


def newest(
    tx: Transaction,
    tenant: str,
    chosen: Selection,
    before: int | None,
    limit: int,
    have_results: bool,
) -> tuple[list[int], int | None]:
    """One commit's share of those that have a result, or else of those that have not ended.

    Also gives the `before` of the next commit, if there must be one.
    """
    filters, values = parse(tx, tenant, chosen)
    before = end_of(chosen) if before is None else before
    floor = 0 if chosen.ids else _floor(tx, values["session"], before)
    page = stretches.newest(tx, _page(filters, have_results), limit, before, floor=floor, **values)
    numbers = [job.id for job in page]
    return numbers, numbers[-1] if len(numbers) == limit else floor or None


def record(
    tx: Transaction,
    tenant: str,
    action: Action,
    chosen: Selection,
    before: int | None,
    owners: Iterable[int],
) -> None:
    """Audits one commit's share, given the session of each job that it affected."""
    counts = {tx.need(Session, number).name: count for number, count in Counter(owners).items()}
    one = chosen.ids[0] if len(chosen.ids) == 1 else None
    filters = {
        "ids": None if one else audit.some_of(chosen.ids),
        "graph": chosen.graph,
        "status": chosen.status,
        "tags": audit.some_of(chosen.tags),
        "by": chosen.by,
        "before": chosen.before,
    }
    detail = "; ".join(f"{name} {value}" for name, value in filters.items() if value)
    whole = None if one else "all of the session's" if chosen.session else "all of the tenant's"
    audit.record_jobs(tx, tenant, action, counts, one, detail or whole, before is not None)


@lru_cache(maxsize=256)
def _page(filters: Filters, have_results: bool) -> Query[Extent]:
    state = and_(~UNENDED, ~JOBS.c.expired) if have_results else UNENDED
    chosen = _newest_first.where(filters.condition(), state, JOBS.c.id >= param("floor"))
    return Query(Extent, chosen.limit(param("limit")))


def _floor(tx: Transaction, session: int | None, before: int) -> int:
    """The oldest row that this commit looks at. Most of those that it passes are not selected."""
    nth = _NTH_NEWEST_IN_SESSION if session else _NTH_NEWEST
    return tx.value(nth, session=session, before=before, passed=_READ_PER_COMMIT - 1) or 0
