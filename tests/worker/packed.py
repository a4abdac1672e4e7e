"""A session whose worker packs every weight that it can, however small."""

import pytest
import torch

from graphmill_models.api.protocol import Format
from graphmill_models.graph import packing
from graphmill_worker.devices import cpu
from graphmill_worker.torch_internals import onednn_packs
from tests.worker.harness import Store


@pytest.fixture
def session(monkeypatch):
    if not onednn_packs("float32"):
        pytest.skip("uses oneDNN's x86 kernels")
    monkeypatch.setattr(packing, "FEWEST_VALUES", 1)
    monkeypatch.setattr(packing, "NARROWEST", 1)
    monkeypatch.setattr(cpu, "packing_pays", lambda _, dtype: onednn_packs(dtype))
    torch.manual_seed(0)
    store = Store()
    return store.session(store.executor())


def add_packed(session, converted, **options):
    """With the formats that the scheduler would record."""
    layouts = packing.packable(converted.graph)
    session.change_formats({name: Format(layout, "float32") for name, layout in layouts.items()})
    return session.add(converted, **options)


def build_of(graph):
    return graph.session.executor._memory.sessions[graph.session.id].builds[graph.revision]


def arguments(graph):
    return graph.session.executor._memory.sessions[graph.session.id].arguments(build_of(graph))


def operators(graph):
    """Those of torch's that its build calls, as `add`."""
    targets = (str(node.target) for node in build_of(graph).module.graph.nodes)
    return {target.split(".")[1] for target in targets if target.startswith("aten.")}
