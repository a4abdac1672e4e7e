import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from graphmill_models import limits
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs, operators, validation
from graphmill_models.graph.expressions import call
from graphmill_models.graph.graphs import Graph, Variable
from graphmill_models.graph.nodes import Block, DType, Node, NonFinite, Ref
from graphmill_models.graph.signatures import Port, Signature, Size
from tests.mutations import damaged_bytes, damaged_json, seeded

X, W = Ref("x"), Ref("w")
WEIGHT = Variable("conv.weight", "float32", (2, 2, 1, 1), "parameter", True, True, ())
SIGNATURE = Signature(
    [Port("x", "float32", ("n", 2, 3, 3))],
    [Port("output", "float32", ("n", 2, 3, 3))],
    {"n": Size(2)},
    [call("!=", "n", 7)],
)


def node(op, name="y", **kwargs):
    return Node(name, op, kwargs=kwargs, layer="stem")


def graph_of(*nodes, **changes):
    body = Block(["w", "x"], list(nodes), [Ref(nodes[-1].name)])
    return replace(Graph(signature=SIGNATURE, variables=[WEIGHT], body=body), **changes)


def branch(*nodes):
    block = Block(["w", "x"], list(nodes), [Ref(nodes[-1].name)])
    return Node("y", "higher_order.cond", [True, block, Block(["w", "x"], [], [X]), [W, X]])


def nested(depth):
    return RELU if depth == 0 else branch(nested(depth - 1))


RELU = node("aten.relu.default", self=X)
CONVOLUTION = node("aten.conv2d.default", "c", input=X, weight=W)
RICH = graph_of(
    node("aten.full.default", "f", size=[2], fill_value=NonFinite("nan"), dtype=DType("float16")),
    node("aten.gelu.default", "g", self=X, approximate="tanh"),
    Node("n", "operator.add", [1, 2.5]),
    branch(CONVOLUTION),
    Node("first", "operator.getitem", [Ref("y"), 0]),
)


def test_a_graph_survives_its_encoding():
    assert validation.parse(graphs.encode(RICH)) == RICH


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (graph_of(node("aten.from_file.default")), "'stem' uses the operator aten.from_file"),
        (graph_of(branch(node("aten.from_file.default"))), "pass its result as an input"),
        (graph_of(node("mylib.foo.default")), "Install a package on the workers that allows mylib"),
        (graph_of(node("aten.relu", self=X)), "not a well-formed call"),
        (graph_of(node("aten.relu.default", self=Ref("y"))), "nothing before it defines"),
        (graph_of(node("aten.relu.default", **{"a=1,b": X})), "not a well-formed call"),
        (graph_of(node("aten.gelu.default", approximate='");')), "has the text"),
        (graph_of(node("aten.to.dtype", dtype=DType("load"))), "uses dtype 'load'"),
        (graph_of(node("aten.add.Tensor", other=2**64)), "more than 64 bits"),
        (graph_of(node("aten.relu.default", self=Block([], [], []))), "only control flow"),
        (graph_of(Node("y", "aten.dropout.default", [X, 0.5, True])), "not a well-formed call"),
        (graph_of(Node("y", "operator.mod", ["%s", X])), "not a well-formed call"),
        (graph_of(Node("y", "higher_order.cond", [True, RICH.body, RICH.body, []])), "well-formed"),
        (graph_of(RELU, RELU), "2 values are named 'y'"),
        (graph_of(RELU, version=2), "expected graph format 1; got 2"),
        (graph_of(RELU, variables=[]), "expected a body with 1 inputs; got 2"),
        (graph_of(RELU, variables=[replace(WEIGHT, aliases=("conv.weight",))]), "2 variables"),
        (graph_of(RELU, variables=[replace(WEIGHT, name="a\nb")]), "printable"),
        (graph_of(RELU, variables=[replace(WEIGHT, dtype="int8")]), "no gradient"),
        (graph_of(RELU, variables=[replace(WEIGHT, shape=(2**40,))]), "at most 64.0 GiB"),
        (graph_of(RELU, signature=replace(SIGNATURE, sizes={})), "size 'n'"),
        (graph_of(RELU, signature=replace(SIGNATURE, sizes={"n": Size(2, max=2**64)})), "bounds"),
        (graph_of(RELU, signature=replace(SIGNATURE, guards=["m"])), "the size 'm'"),
        (
            graph_of(RELU, signature=replace(SIGNATURE, guards=[call("eval", 1)])),
            "no such function",
        ),
        (graph_of(RELU, signature=replace(SIGNATURE, guards=[False])), "its own example"),
        (graph_of(nested(limits.GRAPH_NESTING + 1)), "nests at most 16 deep"),
    ],
)
def test_a_bad_graph_is_refused_with_the_reason(graph, message):
    with pytest.raises(InvalidGraph) as refusal:
        validation.parse(graphs.encode(graph))
    assert message in str(refusal.value)


def test_a_graph_at_the_limits_is_taken_and_one_past_them_is_not(monkeypatch):
    data = graphs.encode(graph_of(nested(limits.GRAPH_NESTING)))
    for limit, size in (("GRAPH_NODES", limits.GRAPH_NESTING + 1), ("GRAPH_BYTES", len(data))):
        monkeypatch.setattr(limits, limit, size)
        validation.parse(data)
        monkeypatch.setattr(limits, limit, size - 1)
        with pytest.raises(InvalidGraph, match="at most"):
            validation.parse(data)
        monkeypatch.undo()


@pytest.mark.parametrize("depth", [200, 100_000])
def test_a_deeply_nested_guard_is_refused(depth):
    guard = b'["not",[' * depth + b"true" + b"]]" * depth
    with pytest.raises(InvalidGraph, match="deep"):
        validation.parse(graphs.encode(RICH).replace(b'["!=",["n",7]]', guard))


def test_a_custom_operator_passes_only_where_it_is_allowed():
    graph = graph_of(node("mylib.foo.default", x=X))
    assert graphs.custom_operators(graph) == {"mylib.foo"}
    assert validation.parse(graphs.encode(graph), {"mylib.foo"}) == graph


@pytest.mark.parametrize(
    "name",
    [
        *("aten.from_file", "aten.save", "aten.manual_seed", "aten._print", "aten.set_"),
        *("aten.set_grad_enabled", "aten.empty", "aten.resize_", "aten._unsafe_index"),
        *("aten.add.Tensor.x", "aten.add.", "aten.add\n", "add", "operator.add", "prim.Print"),
    ],
)
def test_no_list_of_custom_operators_lets_in_one_of_torchs(name):
    assert not operators.is_allowed(name, {name})


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([CONVOLUTION], {"conv.weight"}),
        ([branch(CONVOLUTION)], {"conv.weight"}),
        (
            [
                node("aten.detach.default", "d", self=W),
                node("aten.conv2d.default", weight=Ref("d")),
            ],
            {"conv.weight"},
        ),
        ([CONVOLUTION, node("aten.sum.default", self=W)], set()),
        ([CONVOLUTION, branch(node("aten.sum.default", self=W))], set()),
        ([node("aten.conv2d.default", input=W, weight=W)], set()),
        ([RELU], set()),
    ],
)
def test_a_convolution_weight_has_no_other_use(nodes, expected):
    assert graphs.convolution_weights(graph_of(*nodes)) == expected


ON = node("aten.dropout.default", "on", input=X, p=0.1, train=True)
OFF = node("aten.dropout.default", "off", input=X, p=0.1, train=False)


@pytest.mark.parametrize(
    ("nodes", "random", "off"),
    [
        ([RELU], False, False),
        ([ON], True, False),
        ([OFF], False, True),
        ([ON, OFF], True, False),
        ([branch(ON)], True, False),
        ([node("aten.dropout.default", p=0.0, train=True)], False, False),
        ([node("aten.lstm.input", dropout=0.2, train=False)], False, True),
        ([node("aten.scaled_dot_product_attention.default")], False, False),
        ([node("aten.scaled_dot_product_attention.default", dropout_p=0.1)], True, False),
        ([node("aten.rrelu.default")], False, False),
        ([OFF, node("aten.randn_like.default")], True, True),
    ],
)
def test_randomness_and_dropout_follow_the_arguments(nodes, random, off):
    graph = graph_of(*nodes)
    assert (graphs.is_random(graph), graphs.dropout_is_off(graph)) == (random, off)


@seeded(1000)
@given(
    st.binary()
    | damaged_bytes(graphs.encode(RICH))
    | damaged_json(json.loads(graphs.encode(RICH))).map(lambda value: json.dumps(value).encode())
)
def test_any_bytes_give_a_usable_graph_or_a_refusal(data):
    with suppress(InvalidGraph):
        graph = validation.parse(data)
        assert validation.parse(graphs.encode(graph)) == graph
        assert graph.signature.accepts(graph.signature.example())
        assert graphs.convolution_weights(graph) <= {variable.name for variable in graph.variables}
        assert not graphs.is_random(graph)
        graph.signature.check_batchable()
