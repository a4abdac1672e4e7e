"""Choosing jobs by id, session, graph, tag and status, to list them or to cancel them."""

from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, and_, func, select

from graphmill_models import limits
from graphmill_models.api.jobs import Selection
from graphmill_models.ids import job_number
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import JOBS, REVISIONS
from graphmill_scheduler.db.packing import pack_tags
from graphmill_scheduler.db.statements import among, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results
from graphmill_scheduler.sessions import sessions


class Filters(Struct, frozen=True):
    """Which filters a selection uses. Selections that agree on that share one statement."""

    ids: bool
    session: bool
    graph: bool
    tags: int
    status: Status | None
    """By value, since only a constant can match a partial index."""

    def condition(self) -> ColumnElement[bool]:
        terms = [results.VISIBLE]
        if self.ids:
            terms.append(among(JOBS.c.id, "ids"))
        if self.session:
            terms.append(given(JOBS.c.session))
        if self.graph:
            graph = select(REVISIONS.c.name).where(REVISIONS.c.id == JOBS.c.revision)
            terms.append(graph.scalar_subquery() == param("graph"))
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
        "ids": [job_number(public_id) for public_id in chosen.ids],
        "session": sessions.find(tx, tenant, chosen.session).id if chosen.session else None,
        "graph": chosen.graph,
        **{f"tag_{at}": pack_tags([tag]) for at, tag in enumerate(tags)},
    }
    filters = Filters(
        bool(chosen.ids), bool(chosen.session), bool(chosen.graph), len(tags), chosen.status
    )
    return filters, values
