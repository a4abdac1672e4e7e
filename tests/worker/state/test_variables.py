import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from graphmill_models.api.protocol import Format
from graphmill_models.graph.optimizers import ParameterGroup
from tests.exported import Function
from tests.worker.harness import Store, exported

SGD = {"name": "SGD", "lr": 0.5}
CHANNELS_LAST = {"net.weight": Format("channels_last", "float32")}
BF16 = {name: Format("contiguous", "bfloat16") for name in ("net.weight", "net.bias")}
WEIGHT_BYTES = (8 * 4 * 3 * 3 + 8) * 4
IMAGES = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))


@cache
def convolution():
    """A model, its evaluation graph and its training graph, with the same names."""
    torch.manual_seed(0)
    net = nn.Conv2d(4, 8, 3)
    answer = Function(lambda self, x: self.net(x).view(len(x), -1), net=net)
    loss = Function(lambda self, x: self.net(x).square().mean(), net=net)
    return net, exported(answer, IMAGES, dynamic=None), exported(loss, IMAGES)


@cache
def counter():
    def body(self, index):
        self.total[:1].add_(1)
        return self.total, self.table[index]

    buffers = {"total": torch.tensor([0.0, 1.001]), "table": torch.arange(3.0)}
    return exported(Function(body, buffers), torch.tensor([0, 1]))


@pytest.fixture
def session():
    store = Store()
    return store.session(store.executor())


def arguments(graph):
    resident = graph.session.executor._memory.sessions[graph.session.id]
    return resident.arguments(resident.builds[graph.revision])


def is_channels_last(graph):
    return arguments(graph)[0].is_contiguous(memory_format=torch.channels_last)


def stepped(net):
    net = copy.deepcopy(net)
    net(IMAGES).square().mean().backward()
    torch.optim.SGD(net.parameters(), lr=0.5).step()
    return net


def test_graphs_of_a_session_use_the_same_tensors(session):
    first, second = session.add(convolution()[1]), session.add(convolution()[1])
    assert (first.build().written, second.build().written) == ([], [])
    assert arguments(first)[0] is arguments(second)[0]
    assert session.held() == WEIGHT_BYTES


def test_only_the_variables_that_a_graph_needs_are_loaded(session):
    graph = session.add(convolution()[1])
    session.add(counter())
    graph.run(IMAGES)
    assert session.state.variables["table"].blob not in session.store.reads


def test_state_is_fetched_only_when_it_has_changed(session):
    graph = session.add(counter(), writes=True)
    for _ in range(3):
        graph.run(torch.tensor([0]))
    assert session.store.state_fetches == 1
    session.add(convolution()[1]).run(IMAGES)
    assert graph.run(torch.tensor([0]))[0] == 4
    assert session.store.state_fetches == 2
    assert "replayed_writes" not in session.executor.counters()


def test_an_assignment_reloads_only_what_changed(session):
    net, converted, _ = convolution()
    graph = session.add(converted)
    graph.run(IMAGES)
    session.assign(**{"net.bias": torch.zeros(8)})
    assert_close(graph.run(IMAGES), torch.conv2d(IMAGES, net.weight).flatten(1))
    assert session.store.reads[session.state.variables["net.weight"].blob] == 1
    assert session.executor.counters()["builds"] == 1
    assert session.held() == WEIGHT_BYTES


def test_a_new_layout_changes_the_resident_tensor_and_no_stale_build_runs(session):
    net, converted, _ = convolution()
    graph = session.add(converted)
    graph.run(IMAGES)
    session.change_formats(CHANNELS_LAST)
    assert_close(graph.run(IMAGES), net(IMAGES).flatten(1))
    assert is_channels_last(graph)
    assert session.executor.counters()["builds"] == 2
    assert session.held() == WEIGHT_BYTES


@pytest.mark.parametrize("resident", [{}, CHANNELS_LAST])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_graph_has_the_layout_that_it_asked_for_whatever_is_resident(session, layout, resident):
    net, converted, _ = convolution()
    session.change_formats(resident)
    graph = session.add(converted, layout=layout)
    assert_close(graph.run(IMAGES), net(IMAGES).flatten(1))
    assert is_channels_last(graph) == (layout == "channels_last")


def test_a_bf16_graph_by_itself_holds_no_exact_value(session):
    net, converted, _ = convolution()
    session.change_formats(BF16)
    answer = session.add(converted, precision="bf16").run(IMAGES)
    assert_close(answer, net(IMAGES).flatten(1), atol=0.03, rtol=0)
    assert session.held() == WEIGHT_BYTES // 2


def test_an_exact_graph_stays_exact_beside_bf16_and_both_see_a_step(session):
    net, converted, loss = convolution()
    exact = session.add(converted)
    before = exact.run(IMAGES)
    session.change_formats(BF16)
    lower = session.add(converted, precision="bf16")
    assert not torch.equal(lower.run(IMAGES), before)
    assert torch.equal(exact.run(IMAGES), before)
    trainer = session.add(loss, optimizer=SGD)
    for _ in range(2):
        trainer.run(IMAGES)
        net = stepped(net)
        assert torch.equal(arguments(lower)[0], net.weight.bfloat16())
        assert_close(lower.run(IMAGES), net(IMAGES).flatten(1), atol=0.03, rtol=0)
        assert torch.equal(exact.run(IMAGES), net(IMAGES).flatten(1))


def test_a_writer_is_bit_equal_and_saves_contiguous_values_whatever_is_resident(session):
    net, converted, loss = convolution()
    session.change_formats(CHANNELS_LAST)
    reader = session.add(converted)
    reader.run(IMAGES)
    session.add(loss, optimizer=SGD).run(IMAGES)
    assert torch.equal(session.values()["net.weight"], stepped(net).weight)
    assert_close(reader.run(IMAGES), stepped(net)(IMAGES).flatten(1))
    assert is_channels_last(reader)


def test_a_writer_may_ask_for_channels_last(session):
    net, _, loss = convolution()
    session.add(loss, optimizer=SGD, layout="channels_last").run(IMAGES)
    assert_close(session.values()["net.weight"], stepped(net).weight)


def test_two_trainers_of_one_variable_keep_their_own_gradients(session):
    net, _, loss = convolution()
    waiting = session.add(loss, optimizer=SGD, accumulate=100)
    waiting.run(IMAGES * 9)
    session.add(loss, optimizer=SGD).run(IMAGES)
    assert torch.equal(session.values()["net.weight"], stepped(net).weight)


def test_each_output_that_aliases_a_buffer_has_its_own_steps_value(session):
    graph = session.add(counter(), writes=True, max_batch=8)
    good, bad = torch.tensor([0]), torch.tensor([7])
    report = graph.submit(good, good, bad, good)
    assert report.outcomes.pop(2).status == "failed"
    assert [total[0] for total in session.answers(report)] == [1, 2, 3]
    session.move()
    assert graph.run(good)[0] == 4


def test_a_bf16_writer_rounds_only_what_it_changes(session):
    session.add(counter(), writes=True, precision="bf16").run(torch.tensor([0]))
    assert torch.equal(session.values()["total"], torch.tensor([1.0, 1.001]))


def test_a_graph_that_was_only_assumed_to_write_is_passed_over_in_a_replay(session):
    graph = session.add(convolution()[1], writes=True)
    before = graph.run(IMAGES)
    session.move()
    assert torch.equal(graph.run(IMAGES), before)
    session.checkpoint()
    assert (session.state.log, session.store.saves[0].variables) == ([], {})


def test_a_writer_that_is_sent_as_a_reader_does_not_run(session):
    report = session.add(counter()).submit(torch.tensor([0]))
    assert "sent as a reader" in report.outcomes[0].error.error


def test_a_tenants_sessions_share_weights_until_one_writes(session):
    net, converted, loss = convolution()
    store, executor = session.store, session.executor
    forks = [store.session(executor) for _ in range(20)]
    graphs = [fork.add(converted) for fork in forks]
    for graph in graphs:
        graph.run(IMAGES)
    assert sum(fork.held() for fork in forks) == WEIGHT_BYTES

    forks[0].add(loss, optimizer=SGD, groups=[ParameterGroup(["net.bias"], {})]).run(IMAGES)
    assert not torch.equal(graphs[0].run(IMAGES), net(IMAGES).flatten(1))
    assert torch.equal(graphs[1].run(IMAGES), net(IMAGES).flatten(1))
    assert arguments(graphs[0])[0] is arguments(graphs[1])[0]
    executor.evict(forks[0].id)
    assert sum(fork.held() for fork in forks) == WEIGHT_BYTES

    stranger = store.session(executor, tenant="other")
    stranger.add(converted).run(IMAGES)
    assert stranger.held() == WEIGHT_BYTES


def test_variables_with_equal_values_are_not_tied(session):
    def body(self, x):
        self.a.add_(x.sum())
        return self.a, self.b

    model = Function(body, {"a": torch.zeros(2), "b": torch.zeros(2)})
    session.add(exported(model, torch.ones(2)), writes=True).run(torch.ones(2))
    assert_close(session.values(), {"a": torch.full((2,), 2.0), "b": torch.zeros(2)})
