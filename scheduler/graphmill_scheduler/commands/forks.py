"""A new session with another's graphs and values. The two share every blob."""

from msgspec.structs import replace
from sqlalchemy import select

from graphmill_models.api.sessions import SessionInfo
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


def fork_now(tx: Transaction, tenant: str, source: str, checkpoint: str, name: str) -> SessionInfo:
    """No step changes a checkpoint, so this need not wait for those that are queued."""
    fork_checkpoint(tx, sessions.find(tx, tenant, source), name, checkpoint)
    return sessions.describe(tx, tenant, name)


def fork_checkpoint(tx: Transaction, source: Session, name: str, checkpoint: str) -> None:
    """Variables that were added after it have the values that were saved last."""
    chosen, rest = manifests.named(tx, source, checkpoint), manifests.current(tx, source)
    values = rest.variables | manifests.fitting(rest, chosen.variables)
    manifest = manifests.intact(tx, source, Manifest(values, chosen.trainers))
    fork(tx, source, name, manifest, manifests.remarks_of(tx, source, checkpoint).step)


def fork(
    tx: Transaction, source: Session, name: str, manifest: Manifest, steps: int | None
) -> None:
    if tx.named(Session, "tenant", source.tenant, name) is not None:
        raise Conflict(f"a session is already named {name!r}")
    # A graph's new weights arrive in their turn, so they would be missing from this manifest.
    if tx.value(_PENDING_WEIGHTS, session=source.id):
        raise Conflict("a graph was given new weights after the fork was queued; fork again")
    known = variables.of(tx, source)
    session = sessions.create(tx, source.tenant, name, sessions.own_options(source))
    session.steps = session.saved_steps = steps
    manifests.install(tx, session, manifest)
    for variable in known.values():
        tx.insert(replace(variable, id=tx.next_serial(), session=session.id, version=0))
    for graph in sessions.graphs_of(tx, source):
        number = tx.next_serial()
        revision = definitions.add(tx, session, graph.name, definitions.of(tx, graph.revision))
        tx.insert(Graph(number, session.id, graph.name, revision))
