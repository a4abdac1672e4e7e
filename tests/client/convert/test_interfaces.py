"""The names, sizes and variables that a converted model shows its users."""

import dataclasses
import math
import subprocess
import sys
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from graphmill.convert import convert
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph import graphs
from graphmill_models.graph.graphs import Variable
from tests.exported import Built, Function, assert_matches, load_variables

Pair = namedtuple("Pair", "left right")
pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


@dataclasses.dataclass
class Record:
    score: torch.Tensor
    unused: torch.Tensor | None = None


torch.export.register_dataclass(Record, serialized_type_name="tests.Record")


@pytest.fixture(params=["program", "file"])
def converted(request, tmp_path):
    def export_and_convert(model, *arguments, **options):
        program = torch.export.export(model, *arguments, **options)
        if request.param == "program":
            return convert(program)
        torch.export.save(program, tmp_path / "model.pt2")
        return convert(tmp_path / "model.pt2")

    return export_and_convert


def names(ports):
    return [port.name for port in ports]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x, ["output"]),
        (lambda x: (x, None, [x, x]), ["output_0", "output_2_0", "output_2_1"]),
        (lambda x: {"a": x, "b": {"c": (x,)}, "b_c_0": x}, ["a", "b_c_0", "b_c_0_1"]),
        (lambda x: OrderedDict({3: x}), ["3"]),
        (lambda x: Pair(x, x), ["left", "right"]),
        (lambda x: Record(x), ["score"]),
    ],
)
def test_outputs_are_named_by_keys_and_fields(converted, function, expected):
    graph = converted(Function(lambda _, x: function(x + 1)), (torch.ones(2),)).graph
    assert names(graph.signature.outputs) == expected


def test_an_operators_named_results_keep_their_names():
    program = torch.export.export(Function(lambda _, x: x.max(0)), (torch.ones(2),))
    assert names(convert(program).graph.signature.outputs) == ["values", "indices"]


def test_numbers_are_returned_as_scalars(converted):
    model = Function(lambda _, x: (x.shape[0], x.shape[0] / 2, 7, 0.1, True))
    built = Built(converted(model, (torch.ones(2),), dynamic_shapes=({0: Dim.DYNAMIC},)))
    assert [value.item() for value in built(torch.ones(5))] == [5, 2.5, 7, 0.1, True]


@pytest.mark.parametrize("strict", [False, True])
def test_nested_and_keyword_inputs_are_flat_and_keep_their_guards(converted, strict):
    class Model(nn.Module):
        def forward(self, batch, mode, *rest, scale, shift):
            assert mode == "sum"
            parts = (batch["image"], *batch["boxes"], *rest, scale, shift)
            return sum(part.sum() if part.shape[0] % 2 == 0 else part.mean() for part in parts)

    def arguments(sizes):
        a, b, c, d, e = map(torch.randn, sizes)
        return ({"image": a, "boxes": [b]}, "sum", c), {"scale": d, "shift": e}

    args, kwargs = arguments([4] * 5)
    shapes = torch.export.ShapesCollection()
    for leaf in (args[0]["image"], *args[0]["boxes"], args[2], *kwargs.values()):
        shapes[leaf] = {0: Dim.AUTO}
    built = Built(converted(Model(), args, kwargs, dynamic_shapes=shapes, strict=strict))
    inputs = names(built.graph.signature.inputs)
    assert inputs == ["batch_image", "batch_boxes_0", "rest_0", "scale", "shift"]
    args, kwargs = arguments([2, 4, 6, 8, 10])
    assert_matches(built, Model(), *args, **kwargs)
    for odd, name in enumerate(inputs):
        with pytest.raises(InvalidInput, match=rf"{name}.shape\[0\] % 2 == 0"):
            built(*(torch.ones(4 + (at == odd)) for at in range(5)))


def test_ranges_and_derived_sizes_are_checked(converted):
    model, rows = Function(lambda _, x, y: x + y[1:]), Dim("rows", min=3, max=9)
    shapes = ({0: rows}, {0: rows + 1})
    built = Built(converted(model, (torch.ones(4), torch.ones(5)), dynamic_shapes=shapes))
    signature = built.graph.signature
    assert list(map(str, signature.inputs)) == ["float32[x.shape[0]]", "float32[x.shape[0] + 1]"]
    assert signature.largest_batch == 9
    assert_matches(built, model, torch.randn(9), torch.randn(10))
    for x, y, message in ((2, 3, "at least 3"), (10, 11, "at most 9"), (4, 4, "= 5; got 4")):
        with pytest.raises(InvalidInput, match=message):
            built(torch.ones(x), torch.ones(y))


def test_sizes_that_are_multiples_of_an_unseen_one_are_checked(converted):
    model, unit = Function(lambda _, x, y: torch.cat([x, y])), Dim("unit", max=10)
    shapes = ({0: 2 * unit}, {0: 3 * unit + 1})
    built = Built(converted(model, (torch.ones(4), torch.ones(7)), dynamic_shapes=shapes))
    assert_matches(built, model, torch.randn(10), torch.randn(16))
    for x, y in ((5, 7), (4, 8), (22, 34)):
        with pytest.raises(InvalidInput):
            built(torch.ones(x), torch.ones(y))


def test_lengths_that_the_model_found_equal_must_stay_equal(converted):
    model = Function(lambda _, x, y: x.sum() + y.sum() if x.shape[0] == y.shape[0] else x.sum())
    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    built = Built(converted(model, (torch.ones(4), torch.ones(4)), dynamic_shapes=shapes))
    for size in (0, 1, 5):
        assert_matches(built, model, torch.randn(size), torch.randn(size))
    with pytest.raises(InvalidInput):
        built(torch.ones(3), torch.ones(4))


def test_a_dynamic_integer_is_a_scalar_input_whose_guards_hold_at_run_time(converted):
    model = Function(lambda _, x, n: x * n if n % 2 else x)
    built = Built(converted(model, (torch.ones(2), 3), dynamic_shapes=(None, Dim.DYNAMIC)))
    assert str(built.graph.signature.inputs[1]) == "int64[]"
    assert built(torch.ones(2), torch.tensor(5))[0].tolist() == [5, 5]
    with pytest.raises(RuntimeError, match="exported for inputs where y % 2"):
        built(torch.ones(2), torch.tensor(4))


def test_sizes_can_be_rounded_though_torch_could_not_save_that():
    def scaled(_, x):
        n = x.shape[0]
        terms = [math.ceil(n / 2), math.floor(n / 3), round(n / 4), abs(n - 9), 1]
        return x * torch.sym_sum(terms)

    model = Function(scaled)
    built = Built(convert(model, example=torch.ones(3)))
    for size in (1, 7, 20):
        assert_matches(built, model, torch.randn(size))


def test_one_example_tensor_for_two_inputs_is_warned_of():
    program = torch.export.export(Function(lambda _, x, y: x - y), (torch.ones(2),) * 2)
    with pytest.warns(UserWarning, match="one tensor for two inputs"):
        convert(program)


def test_tied_weights_are_one_variable_and_equal_ones_are_not(converted):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(model[0].weight.detach().clone(), requires_grad=False)
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    result = converted(model, (torch.ones(1, 2),))
    assert result.graph.variables == [
        Variable("0.weight", "float32", (2, 2), "parameter", True, True, ("1.weight",)),
        Variable("2.weight", "float32", (2, 2), "parameter", False, True, ()),
        Variable("scratch", "float32", (1,), "buffer", False, False, ()),
    ]
    assert_matches(Built(result), model, torch.randn(1, 2))


def test_weights_of_any_layout_and_dtype_are_read_row_major(converted):
    whole = torch.randn(4, 6)
    buffers = {
        "whole": whole,
        "transposed": whole.t(),
        "strided": whole[1:, ::2],
        "element": whole[2, 3],
        "expanded": torch.randn(1).expand(3),
        "channels_last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "nothing": torch.zeros(0, 3),
        "nothing_else": torch.zeros(0, 3),
        "low": torch.randn(3).bfloat16(),
        "flags": torch.tensor([True, False]),
    }
    result = converted(Function(lambda _, x: x + 1, buffers), (torch.ones(1),))
    torch.testing.assert_close(load_variables(result), buffers, rtol=0, atol=0)


def test_literal_tensors_share_a_name_only_if_they_are_equal():
    def variables(value):
        model = Function(lambda _, x: x + torch.tensor([value]) + torch.tensor([value]))
        return names(convert(torch.export.export(model, (torch.ones(1),))).graph.variables)

    assert len(variables(1.0)) == 1
    assert variables(1.0) == variables(1.0) != variables(2.0)


def test_nodes_know_their_layer():
    model = nn.Sequential(OrderedDict(stem=nn.Sequential(nn.Linear(2, 2), nn.ReLU())))
    graph = convert(torch.export.export(model, (torch.ones(2),))).graph
    layers = [(node.name, node.layer) for node in graph.body.nodes]
    assert layers == [("linear", "stem.0"), ("relu", "stem.1")]


@pytest.mark.slow
def test_two_processes_give_the_same_bytes():
    script = (
        "import torch; from graphmill.convert import convert\n"
        "from graphmill_models.graph import graphs\n"
        "model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 3, 2), torch.nn.Flatten())\n"
        "data = graphs.encode(convert(model, example=torch.ones(2, 2, 9)).graph)\n"
    )
    command = [sys.executable, "-c", script + "print(data.decode(), end='')"]
    model = nn.Sequential(nn.Conv1d(2, 2, 3, 2), nn.Flatten())
    ours = graphs.encode(convert(model, example=torch.ones(2, 2, 9)).graph)
    assert subprocess.run(command, capture_output=True, check=True).stdout == ours


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.ops.aten._print("hello") or x, "aten._print.default"),
        (lambda x: x.to_sparse(), "aten.to_sparse"),
        (lambda x: (x, "cat"), "output 'output_1' is 'cat'"),
        (lambda x: None, "returns no tensor"),
    ],
)
def test_a_model_that_cannot_be_taken_is_refused_with_the_feature_named(function, message):
    program = torch.export.export(Function(lambda _, x: function(x)), (torch.ones(2),))
    with pytest.raises(InvalidGraph, match=message):
        convert(program)


def test_a_model_without_values_is_refused(converted):
    with pytest.raises(InvalidGraph, match="not on the meta device"):
        converted(nn.Linear(2, 2, device="meta"), (torch.ones(2, device="meta"),))
