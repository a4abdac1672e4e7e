import msgspec
import pytest

from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph.expressions import call, evaluate, text
from graphmill_models.graph.signatures import Port, Signature, Size
from graphmill_models.tensors import TensorSpec

SIGNATURE = Signature(
    inputs=[
        Port("x", "float32", ("rows", "length", 4)),
        Port("mask", "bool", ("rows", "length + 1")),
    ],
    outputs=[Port("output", "float32", ("rows", 2))],
    sizes={
        "rows": Size(2, max=64),
        "length": Size(8, min=4),
        "length + 1": Size(9, formula=call("+", "length", 1)),
    },
    guards=[call("==", call("%", "length", 2), 0)],
)


def specs(x, mask, dtype="float32"):
    return {"x": TensorSpec(x, dtype), "mask": TensorSpec(mask, "bool")}


@pytest.mark.parametrize("rows", [0, 1, 64])
def test_sizes_within_the_ranges_are_accepted(rows):
    assert SIGNATURE.accepts(specs((rows, 4, 4), (rows, 5)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"y": TensorSpec((), "bool")},
            "missing input 'x', missing input 'mask', unknown input 'y'",
        ),
        (specs((2, 4, 4), (2, 5), "int64"), "input 'x' must have dtype float32; got int64"),
        (specs((4, 4), (2, 5)), "input 'x' must have 3 axes, as float32[rows, length, 4]; got"),
        (specs((2, 4, 5), (2, 5)), "axis 2 of input 'x' must be 4; got float32[2, 4, 5]"),
        (specs((2, 4, 4), (3, 5)), "axis 0 of input 'mask' must be rows = 2; got bool[3, 5]"),
        (specs((65, 4, 4), (65, 5)), "axis 0 of input 'x' must be at most 64; got 65"),
        (specs((2, 2, 4), (2, 3)), "axis 1 of input 'x' must be at least 4; got 2"),
        (specs((2, 4, 4), (2, 4)), "axis 1 of input 'mask' must be length + 1 = 5; got 4"),
        (specs((2, 5, 4), (2, 6)), "inputs where length % 2 == 0; got length = 5"),
    ],
)
def test_a_refusal_names_the_input_what_was_expected_and_what_came(given, message):
    SIGNATURE.check(SIGNATURE.example())
    with pytest.raises(InvalidInput) as refusal:
        SIGNATURE.check(given)
    assert message in str(refusal.value)
    assert not SIGNATURE.accepts(given)


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_a_signature_keeps_its_guards_on_the_wire(codec):
    SIGNATURE.check(SIGNATURE.example())
    received = codec.decode(codec.encode(SIGNATURE), type=Signature)
    assert received == SIGNATURE
    assert not received.accepts(specs((2, 5, 4), (2, 6)))


def test_a_graph_with_rows_on_axis_0_is_batchable_up_to_its_bound():
    SIGNATURE.check_batchable()
    assert SIGNATURE.largest_batch == 64
    unbounded = msgspec.structs.replace(SIGNATURE, sizes=SIGNATURE.sizes | {"rows": Size(2)})
    assert unbounded.largest_batch is None


@pytest.mark.parametrize("shape", [(), (2,), ("?", 2), ("length", "rows"), ("rows", "rows")])
def test_an_output_without_one_row_for_each_input_row_is_not_batchable(shape):
    signature = msgspec.structs.replace(SIGNATURE, outputs=[Port("loss", "float32", shape)])
    with pytest.raises(InvalidGraph, match="output 'loss'"):
        signature.check_batchable()


@pytest.mark.parametrize(
    "expression",
    [
        call("//", 1, "n"),
        call("pow", 9, 10**9),
        call("pow", call("pow", 9, 80), 80),
        call("sqrt", -1),
    ],
)
def test_an_expression_without_a_sensible_value_has_none(expression):
    assert evaluate(expression, {"n": 0}) is None


def test_text_brackets_only_where_it_must():
    expression = call("-", call("*", call("+", "a", 1), 2), call("-", "b", call("max", "c", 3)))
    assert text(expression) == "(a + 1) * 2 - (b - max(c, 3))"
