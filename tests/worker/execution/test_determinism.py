"""A session's `deterministic` option, on each device."""

import pytest
import torch
from torch import nn

from graphmill_models.api.protocol import Work
from graphmill_models.jobs import Call
from tests.exported import Function
from tests.worker.hardware import DEVICES, make_device
from tests.worker.harness import Store, exported

X = torch.arange(4.0)


@pytest.fixture(params=DEVICES)
def device(request):
    return make_device(request.param)


@pytest.fixture
def threads():
    """On one thread, a CPU's kernels are deterministic anyway."""
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_only_a_deterministic_session_is_refused_an_operator_with_no_such_kernel(device):
    put = exported(Function(lambda _, x: x.put(x.long(), -x)), X, dynamic=None)
    store = Store()
    executor = store.executor(device=device)
    strict, plain = store.session(executor, deterministic=True), store.session(executor)
    [refused] = strict.add(put).submit(X).outcomes
    assert "deterministic=True, and torch has no deterministic kernel for put_" in str(
        refused.error
    )
    assert torch.equal(plain.add(put).run(X), -X)

    inputs = {"x": store.pack("default", X), "at": store.pack("default", X.long())}
    call = Call("put", [{"tensor": "x"}, {"tensor": "at"}, {"tensor": "x"}])
    [refused] = strict.perform(strict.task("op", [Work(99, inputs, call=call)])).outcomes
    assert "deterministic=True" in refused.error.error


def test_steps_that_add_from_many_threads_replay_to_the_same_bits(device, threads):
    """The gradient of an index adds many rows into each of a few."""
    table = nn.Parameter(torch.randn(3, 8))
    ids, target = torch.randint(3, (50_000,)), torch.randn(50_000, 8)
    model = Function(lambda m, ids, target: (m.table[ids] - target).square().mean(), table=table)
    store = Store()
    session = store.session(store.executor(device=device), deterministic=True)
    graph = session.add(exported(model, ids, target), optimizer={"name": "SGD", "lr": 1.0})
    graph.map(*[(ids, target)] * 4)
    [first] = session.executor._memory.sessions[session.id].variables.masters.values()
    session.executor = store.executor(device=device)
    assert session.checkpoint().drift is None
    assert torch.equal(session.values()["table"], first.cpu())
