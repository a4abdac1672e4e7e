"""Graphs as other protocols name them: `SESSION.GRAPH`, or `GRAPH` in the session `default`."""

from collections.abc import Iterator

from graphmill_models.api.sessions import ListSessions
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.ids import check_name
from graphmill_models.items.recipes import Recipe
from graphmill_scheduler.db.rows import Graph
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.monitoring.inference import Model
from graphmill_scheduler.policy.items import recipe_for_items
from graphmill_scheduler.sessions import definitions, sessions

DEFAULT_SESSION = "default"


def model_named(tenant: str, name: str) -> Model:
    session, dot, graph = name.rpartition(".")
    try:
        session = check_name("session", session) if dot else DEFAULT_SESSION
        return tenant, session, check_name("graph", graph)
    except InvalidInput:
        raise NotFound(f"no model is named {name[:200]!r}") from None


def name_of(model: Model) -> str:
    _, session, graph = model
    return graph if session == DEFAULT_SESSION else f"{session}.{graph}"


def find(tx: Transaction, model: Model) -> Graph:
    tenant, session, graph = model
    return sessions.find_graph(tx, sessions.find(tx, tenant, session), graph)


def recipe(tx: Transaction, graph: Graph) -> Recipe:
    """Says why not, if the graph takes no raw items."""
    return recipe_for_items(definitions.of(tx, graph.revision))


def every(tx: Transaction, tenant: str) -> Iterator[tuple[Model, Graph]]:
    request = ListSessions()
    while True:
        page = sessions.listing(tx, tenant, request)
        for session in page.sessions:
            for graph in sessions.graphs_of(tx, sessions.find(tx, tenant, session.name)):
                yield (tenant, session.name, graph.name), graph
        if page.next is None:
            return
        request = ListSessions(after=page.next)
