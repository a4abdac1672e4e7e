import copy
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from msgspec.structs import replace
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from graphmill.convert import convert
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs, operators, validation
from graphmill_models.graph.nodes import Block, Node, Ref
from graphmill_worker.graphs.modules import build_module, written_variables
from graphmill_worker.graphs.schemas import resolve_operator
from tests.exported import CPU, Built, Function, assert_matches
from tests.mutations import damaged_json, seeded


def converted(model, *inputs):
    return convert(torch.export.export(copy.deepcopy(model), tuple(x.clone() for x in inputs)))


def with_node(node):
    graph = converted(nn.ReLU(), torch.ones(2)).graph
    graph = replace(graph, body=Block(["x"], [node], [Ref(node.name)]))
    return validation.parse(graphs.encode(graph), graphs.custom_operators(graph))


def test_every_allowed_operator_exists_and_the_random_ones_are_known():
    for name in operators.ATEN:
        packet = resolve_operator(name)
        tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
        if torch.Tag.nondeterministic_seeded in tags:
            assert operators.may_be_random(name), name


@pytest.mark.parametrize(
    "name",
    ["aten.from_file", "aten.add.__class__", "aten.add.nothing", "os.system", "load_library.x"],
)
def test_nothing_else_resolves(name):
    with pytest.raises(InvalidGraph):
        resolve_operator(name)


def test_a_custom_operator_runs_where_it_is_registered():
    @torch.library.custom_op("graphmill_tests::accumulate", mutates_args=["total"])
    def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        return total.add_(x).clone()

    accumulate.register_fake(lambda x, total: torch.empty_like(total))
    model = Function(lambda m, x: accumulate(x, m.total), {"total": torch.ones(2)})
    built = Built(converted(model, torch.ones(2)))
    assert_matches(built, model, torch.randn(2))
    assert written_variables(built.graph) == {"total"}


def test_no_string_from_the_graph_reaches_the_generated_source():
    kwargs = {"self": Ref("x"), "approximate": "uploaded_text"}
    node = Node("uploaded name')", "aten.gelu.default", kwargs=kwargs, layer="uploaded layer")
    module = build_module(with_node(node), CPU)
    assert "uploaded" not in module.code
    (made,) = (made for made in module.graph.nodes if made.op == "call_function")
    assert (made.meta["name"], made.meta["layer"]) == (node.name, node.layer)


@pytest.mark.parametrize(
    ("op", "kwargs", "message"),
    [
        ("aten.relu.default", {"self": Ref("x"), "extra": 1}, r"got \['extra'\]"),
        ("aten.relu.default", {}, "needs the argument 'self'"),
        ("aten.random_.from", {"self": Ref("x"), "from": 0, "to": 2}, "use randint"),
        ("mylib.absent.default", {}, "has no operator mylib.absent"),
    ],
)
def test_a_call_that_this_torch_cannot_make_is_refused(op, kwargs, message):
    with pytest.raises(InvalidGraph, match=message):
        build_module(with_node(Node("y", op, kwargs=kwargs)), CPU)


def test_a_negative_base_keeps_its_sign():
    model = Function(lambda _, x: x)
    power = Node("power", "operator.pow", [-1, 2])
    scaled = Node("y", "aten.mul.Tensor", kwargs={"self": Ref("x"), "other": Ref("power")})
    graph = converted(model, torch.ones(1)).graph
    module = build_module(replace(graph, body=Block(["x"], [power, scaled], [Ref("y")])), CPU)
    assert module(torch.ones(1))[0].item() == 1


def frozen_scale(m, x):
    with torch.no_grad():
        scale = m.fc(x).abs().max()
    return m.fc(x) / scale


def straight_through(m, x):
    y = m.fc(x) * 1
    with torch.no_grad():
        y.round_()
        m.fc.bias.mul_(0.5)
    return y + m.fc.bias


def branch(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.fc(x), lambda x: m.fc(x).sin(), (x,))


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True)),
        *(Function(f, fc=nn.Linear(4, 4)) for f in (frozen_scale, straight_through, branch)),
    ],
    ids=["dropout and batch norm", "no_grad", "in place under no_grad", "cond"],
)
def test_gradients_are_bit_equal_to_pytorchs(model):
    x = torch.randn(3, 4)
    built = Built(converted(model, x))
    trained = {name: built.variables[name].requires_grad_() for name, _ in model.named_parameters()}
    for forward in (model, lambda x: built(x)[0]):
        torch.manual_seed(0)
        forward(x).square().sum().backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(trained[name].grad, parameter.grad, rtol=0, atol=0)


def write_through_a_view(m, x):
    y = m.conv(x)
    y.view(-1)[:5] = 0
    return y


def write_a_buffer_through_a_view(m, x):
    m.seen.view(-1)[:7].add_(1)
    return m.conv(x) + m.seen


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.conv(x).view(2, -1),
        lambda m, x: m.conv(x).to(torch.float32).view_as(x.new_ones(2, 36)),
        lambda m, x: m.conv(x).as_strided((4, 3), (9, 1)),
        lambda m, x: m.conv(x) + m.conv.weight.view(-1)[1],
        write_through_a_view,
        write_a_buffer_through_a_view,
    ],
)
def test_channels_last_variables_change_no_answer(function):
    model = Function(function, {"seen": torch.zeros(2, 4, 3, 3)}, conv=nn.Conv2d(3, 4, 3))
    built = Built(converted(model, torch.randn(2, 3, 5, 5)))
    for name in ("conv.weight", "seen"):
        built.variables[name] = built.variables[name].to(memory_format=torch.channels_last)
    assert_matches(built, model, torch.randn(2, 3, 5, 5))
    assert torch.equal(built.variables["seen"], model.seen)


def attention(m, x):
    positions = torch.arange(x.shape[1])
    x = x + m.fc(torch.ones(4)) + m.fc((positions / 8)[:, None].expand(-1, 4))
    future = positions[:, None] < positions
    scores = (x @ x.mT).masked_fill(future, torch.finfo(torch.float32).min)
    return m.fc(scores.float().softmax(-1).to(x.dtype) @ x), future


@pytest.fixture(scope="module")
def attending():
    torch.manual_seed(0)
    model = Function(attention, fc=nn.Linear(4, 4))
    return model, convert(model, example=torch.randn(2, 5, 4))


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_a_lower_precision_gives_a_close_answer_in_the_signatures_dtypes(attending, precision):
    model, result = attending
    x = torch.randn(2, 6, 4)
    got, exact = Built(result, precision)(x), model(x)
    torch.testing.assert_close(got, exact, rtol=0.05, atol=0.05)
    assert not torch.equal(got[0], exact[0])


def test_half_precision_leaves_numbers_beyond_its_range_as_they_are():
    model = Function(lambda _, x: (x / 1e5, x.masked_fill(x > 0, -1e9)))
    assert_matches(
        Built(converted(model, torch.ones(1)), torch.float16), model, torch.tensor([7e4])
    )


def test_every_tensor_is_made_on_the_workers_device(attending):
    graph, device = attending[1].graph, torch.device("cuda:0")
    module = build_module(graph, device)
    with FakeTensorMode():
        variables = [torch.empty(variable.shape, device=device) for variable in graph.variables]
        outputs = module(*variables, torch.empty(2, 5, 4, device=device))
    assert [output.device for output in outputs] == [device, device]


def test_a_module_compiles_as_one_graph():
    model = Function(
        lambda m, x: nn.functional.gelu(branch(m, x), approximate="tanh"), fc=nn.Linear(4, 4)
    )
    built = Built(converted(model, torch.randn(3, 4)))
    built.module = torch.compile(built.module, backend="aot_eager", fullgraph=True)
    assert_matches(built, model, torch.randn(3, 4))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.a.t()[0].unsqueeze(0).add_(1), {"a"}),
        (lambda m, x: m.a.chunk(2)[1].zero_(), {"a"}),
        (lambda m, x: nn.functional.dropout(m.a, training=False).add_(1), {"a"}),
        (lambda m, x: torch.add(x, m.a, out=m.b), {"b"}),
        (lambda m, x: nn.functional.batch_norm(x, m.a[0], m.b[1], training=True), {"a", "b"}),
        (lambda m, x: nn.functional.batch_norm(x, m.a[0], m.b[1]).relu_(), set()),
        (lambda m, x: m.a.clone().add_(m.b), set()),
        (lambda m, x: x.copy_(m.a), set()),
    ],
)
def test_written_variables_are_those_that_a_run_changes(function, expected):
    model = Function(function, {"a": torch.rand(2, 2) + 1, "b": torch.rand(2, 2) + 1})
    built = Built(converted(model, torch.randn(2, 2)))
    built(torch.randn(2, 2))
    changed = {
        name for name in "ab" if not torch.equal(built.variables[name], getattr(model, name))
    }
    assert written_variables(built.graph) == changed == expected


def test_a_graph_cannot_reshape_a_variable_that_others_share():
    graph = converted(Function(lambda m, x: m.a + x, {"a": torch.ones(2)}), torch.ones(2)).graph
    node = Node("y", "aten.unsqueeze_.default", kwargs={"self": Ref("a"), "dim": 0})
    with pytest.raises(InvalidGraph, match="changes the shape of variable 'a'"):
        build_module(replace(graph, body=Block(["a", "x"], [node], [Ref("y")])), CPU)


def test_any_graph_that_parses_gives_a_module_or_a_refusal():
    model = Function(lambda m, x: branch(m, x).to(torch.int8).view(-1).add_(1), fc=nn.Linear(4, 4))
    document = json.loads(graphs.encode(converted(model, torch.ones(2, 4)).graph))

    @seeded(300)
    @given(damaged_json(document))
    def check(damaged):
        with suppress(InvalidGraph):
            graph = validation.parse(json.dumps(damaged).encode())
            module = build_module(graph, CPU, torch.bfloat16)
            assert len(module.graph.find_nodes(op="placeholder")) == len(graph.body.inputs)

    check()
