"""A new session with another's graphs and values. The two share every blob."""

from msgspec.structs import replace
from sqlalchemy import select

from graphmill_models.errors import Conflict
from graphmill_models.sql.tables import (
    JOBS,
)
from graphmill_scheduler.db.rows import Graph, Session
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs.queues import UNENDED
from graphmill_scheduler.sessions import definitions, manifests, sessions, variables
from graphmill_scheduler.sessions.manifests import Manifest

_PENDING_WEIGHTS = Statement(
    select(JOBS.c.id)
    .where(given(JOBS.c.session), JOBS.c.barrier, UNENDED, JOBS.c.internal, JOBS.c.kind == "assign")
    .limit(1)
)


def fork(tx: Transaction, source: Session, name: str, manifest: Manifest) -> None:
    if tx.named(Session, "tenant", source.tenant, name) is not None:
        raise Conflict(f"a session is already named {name!r}")
    # A graph's new weights arrive in their turn, so they would be missing from this manifest.
    if tx.value(_PENDING_WEIGHTS, session=source.id):
        raise Conflict("a graph was given new weights after the fork was queued; fork again")
    known = variables.of(tx, source)
    session = sessions.create(tx, source.tenant, name, sessions.own_options(source))
    manifests.install(tx, session, manifest)
    for variable in known.values():
        tx.insert(replace(variable, id=tx.next_serial(), session=session.id, version=0))
    for graph in sessions.graphs_of(tx, source):
        number = tx.next_serial()
        revision = definitions.add(tx, session, graph.name, definitions.of(tx, graph.revision))
        tx.insert(Graph(number, session.id, graph.name, revision))
