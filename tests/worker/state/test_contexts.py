import pytest

from graphmill_models.api.protocol import Context, ContextKey
from graphmill_worker.state.contexts import ContextRegistry, DeviceResource, Label

KEYS = {
    "session": ContextKey(1),
    "graph": ContextKey(1, revision=5),
    "stream": ContextKey(1, stream="s"),
    "neighbour": ContextKey(2),
}


@pytest.fixture
def closed():
    return []


@pytest.fixture
def registry(closed):
    registry = ContextRegistry()
    for name, key in KEYS.items():
        label = Label("tenant", f"session{key.session}", name if key.revision else None)
        registry.add(key, label, DeviceResource(lambda name=name: closed.append(name), lambda: 10))
    return registry


def test_bytes_are_accounted_for_by_context_and_by_session(registry):
    assert Context(KEYS["graph"], "tenant", "session1", "graph", 10) in registry.contexts()
    assert [registry.nbytes(), registry.nbytes(1), registry.nbytes(3)] == [40, 30, 0]


def test_destroying_a_graph_leaves_its_session(registry, closed):
    registry.destroy(KEYS["graph"])
    assert (closed, registry.nbytes(1)) == (["graph"], 20)


def test_destroying_a_session_destroys_what_is_in_it_first(registry, closed):
    registry.destroy(KEYS["session"])
    assert closed == ["stream", "graph", "session"]
    assert [context.key for context in registry.contexts()] == [KEYS["neighbour"]]


def test_unknown_keys_and_second_destroys_do_nothing(registry, closed):
    for key in (ContextKey(9), ContextKey(1, revision=9), KEYS["graph"], KEYS["graph"]):
        registry.destroy(key)
    assert closed == ["graph"]


def test_a_destructor_that_raises_stops_no_other(registry, closed, caplog):
    registry.add(KEYS["graph"], Label("tenant", "session1"), DeviceResource(lambda: 1 / 0))
    registry.destroy_all()
    assert (sorted(closed), registry.contexts()) == (sorted(KEYS), [])
    assert "ZeroDivisionError" in caplog.text
