import copy
import gc
import weakref
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from graphmill_models.api.protocol import ContextKey, Work
from graphmill_models.jobs import Call
from graphmill_models.limits import KIB
from graphmill_worker.builds.tiers import Tiers
from graphmill_worker.devices.cpu import CpuDevice
from tests.exported import Function
from tests.worker.harness import Store, Watch, exported

WEIGHT_BYTES = 64 * 64 * 4
MOMENTUM = {"name": "SGD", "lr": 0.01, "momentum": 0.9}
X = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))


@cache
def linear():
    model = nn.Linear(64, 64, bias=False)
    loss = Function(lambda self, x: (x @ self.weight).square().mean(), weight=model.weight)
    return exported(model, X), loss, exported(loss, X)


def add_own_linear(session, prefix="", **options):
    """A graph with weights that no other session has."""
    graph = session.add(linear()[0], prefix=prefix, **options)
    session.assign(**{f"{prefix}weight": (weight := torch.randn(64, 64))})
    return graph, lambda x: x @ weight.T


def resident(executor):
    return {context.key.session for context in executor.contexts()}


def used(executor):
    return sum(context.bytes for context in executor.contexts())


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def exhaust(monkeypatch):
    """Makes every run for which `condition(rows)` holds run out of memory."""

    def install(condition):
        def call(tiers, variables, inputs):
            if condition(len(inputs[0])):
                raise torch.OutOfMemoryError("tried to allocate 2 GiB")
            return real(tiers, variables, inputs)

        real = Tiers.__call__
        monkeypatch.setattr(Tiers, "__call__", call)

    return install


def test_ten_sessions_in_three_times_the_budget_all_answer_in_rotation(store):
    executor = store.executor(budget := 4 * WEIGHT_BYTES)
    readers = [add_own_linear(store.session(executor)) for _ in range(9)]
    trainer = store.session(executor).add(linear()[2], optimizer=MOMENTUM)
    model = copy.deepcopy(linear()[1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(4):
        for graph, plain in readers:
            assert_close(graph.run(X), plain(X))
            assert used(executor) <= budget
        optimizer.zero_grad()
        (loss := model(X)).backward()
        optimizer.step()
        assert trainer.run(X) == loss
        assert used(executor) <= budget
    assert len(store.saves) == 9 + 3
    assert "replayed_writes" not in executor.counters()
    assert torch.equal(trainer.session.values()["weight"], model.weight)


def test_the_least_recently_used_session_is_the_one_evicted(store):
    executor = store.executor(2 * WEIGHT_BYTES)
    a, b, c = (add_own_linear(store.session(executor))[0] for _ in range(3))
    for graph in (a, b, a, c):
        graph.run(X)
    assert resident(executor) == {a.session.id, c.session.id}


def test_chained_outputs_go_before_any_session_does(store):
    executor = store.executor(2 * WEIGHT_BYTES)
    a, b = (add_own_linear(store.session(executor))[0] for _ in range(2))
    a.run(X, chained=True)
    assert a.session.held() == WEIGHT_BYTES + X.nbytes
    b.run(X)
    assert a.session.held() == b.session.held() == WEIGHT_BYTES


def test_a_session_whose_save_fails_is_evicted_and_replayed(store, monkeypatch):
    session = store.session(store.executor())
    graph = session.add(linear()[2], optimizer=MOMENTUM)
    first = graph.run(X)
    monkeypatch.setattr(store, "save", lambda _: 1 / 0)
    session.executor.evict(session.id)
    assert session.executor.contexts() == []
    assert graph.run(X) < first
    assert session.executor.counters()["replayed_writes"] == 1


def test_graphs_of_one_session_that_do_not_fit_together_take_turns(store):
    session = store.session(store.executor(3 * WEIGHT_BYTES))
    trainers = [session.add(linear()[2], optimizer=MOMENTUM, prefix=p) for p in ("a.", "b.")]
    for _ in range(3):
        assert trainers[0].run(X) == trainers[1].run(X)
        assert session.held() <= 3 * WEIGHT_BYTES


def test_a_graph_that_cannot_fit_says_so_and_evicts_nobody(store):
    executor = store.executor(2 * WEIGHT_BYTES)
    neighbour, _ = add_own_linear(store.session(executor))
    neighbour.run(X)
    report = store.session(executor).add(linear()[2], optimizer=MOMENTUM).submit(X)
    assert "needs 48.0 KiB" in report.outcomes[0].error.error
    assert "budget of 32.0 KiB" in report.outcomes[0].error.error
    assert used(executor) == neighbour.session.held() == WEIGHT_BYTES


def test_out_of_memory_first_evicts(store, exhaust):
    executor = store.executor()
    (idle, _), (graph, _) = (add_own_linear(store.session(executor), max_batch=8) for _ in range(2))
    idle.run(X)
    exhaust(lambda _: idle.session.id in resident(executor))
    assert [outcome.batch_size for outcome in graph.submit(X, X + 1).outcomes] == [2, 2]
    assert resident(executor) == {graph.session.id}


def test_out_of_memory_then_halves_the_batch_and_splits_a_job(store, exhaust):
    graph, plain = add_own_linear(store.session(store.executor()), max_batch=16)
    exhaust(lambda rows: rows > 4)
    items = [torch.randn(1, 64) for _ in range(16)] + [torch.randn(13, 64)]
    report = graph.submit(*items, watch=(watch := Watch()))
    assert [len(batch) for batch in watch.batches[:6]] == [16, 8, 4, 4, 4, 4]
    assert_close(graph.session.answers(report), [plain(x) for x in items])
    assert report.notice is None


def test_out_of_memory_at_last_fails_the_job_with_the_sizes_named(store, exhaust):
    graph, _ = add_own_linear(store.session(store.executor(100 * KIB)), max_batch=16)
    exhaust(lambda _: True)
    message = graph.submit(X).outcomes[0].error.error
    assert message.startswith("out of memory: the job's inputs take 512 B")
    assert "holds 16.0 KiB of this worker's budget of 100.0 KiB" in message


def test_a_real_failed_allocation_fails_only_its_job(store):
    model = Function(lambda _, x: x.expand(x.shape[0] ** 8, -1, -1).clone().sum())
    graph = store.session(store.executor()).add(exported(model, torch.ones(2, 3)))
    huge, small = graph.submit(torch.ones(64, 3), torch.ones(2, 3)).outcomes
    assert huge.error.error.startswith("out of memory")
    assert small.status == "succeeded"


def test_inputs_over_the_budget_run_in_parts_if_their_rows_allow(store):
    session, x = store.session(store.executor(128 * KIB)), torch.randn(2000, 64)
    graph, plain = add_own_linear(session, max_batch=4000)
    assert_close(graph.run(x), plain(x))
    assert "out of memory" in session.add(linear()[0]).submit(x).outcomes[0].error.error


def test_running_out_while_loading_evicts_and_tries_again(store):
    class Small(CpuDevice):
        def copy_in(self, tensor):
            if tensor.nbytes == WEIGHT_BYTES and used(executor):
                raise torch.OutOfMemoryError("full")
            return tensor

    executor = store.executor(device=Small())
    for graph, plain in [add_own_linear(store.session(executor)) for _ in range(2)]:
        assert_close(graph.run(X), plain(X))
        assert used(executor) == graph.session.held() == WEIGHT_BYTES


def test_a_matmul_larger_than_the_budget_runs_in_tiles(store):
    session = store.session(store.executor(64 * KIB))
    a, b = torch.randn(200, 150), torch.randn(150, 100)
    inputs = {"a": store.pack("default", a), "b": store.pack("default", b)}
    call = Call("matmul", [{"tensor": "a"}, {"tensor": "b"}])
    report = session.perform(session.task("op", [Work(1, inputs, call=call)]))
    assert_close(session.answers(report), [a @ b], atol=1e-4, rtol=1e-4)
    assert session.executor.counters()["op_tiles"] > 1


def test_100_rounds_leave_the_registry_empty_and_nothing_else_behind(store):
    executor, tensors = store.executor(), []
    linear()
    sources = len(torch.fx.graph_module._loader.eval_cache)
    gc.disable()  # Device memory must not have to wait for the collector.
    try:
        for _ in range(100):
            session = store.session(executor)
            reader, trainer = session.add(linear()[0]), session.add(linear()[2], optimizer=MOMENTUM)
            held = executor._memory.sessions
            for graph in (reader, trainer):
                graph.run(X, stream="s", chained=True)
                tensors += map(weakref.ref, held[session.id].variables.bound(graph.revision))
            executor.release(ContextKey(session.id, reader.revision))
            executor.evict(session.id)
            assert executor.contexts() == []
        assert [tensor for tensor in tensors if tensor() is not None] == []
        assert len(torch.fx.graph_module._loader.eval_cache) == sources
    finally:
        gc.enable()


def test_a_builds_destructor_that_raises_leaks_nothing_else(store, monkeypatch):
    monkeypatch.setattr(Tiers, "close", lambda _: 1 / 0)
    graph, plain = add_own_linear(session := store.session(executor := store.executor()))
    graph.run(X)
    executor.release(ContextKey(session.id, graph.revision))
    assert used(executor) == 0
    assert_close(graph.run(X), plain(X))
    executor.shutdown()
    assert executor.contexts() == []
