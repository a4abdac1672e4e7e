import ml_dtypes
import numpy as np
import pytest
import torch

import graphmill
from graphmill.api.ops import Arguments
from graphmill.api.profiles import Profile
from graphmill.requests.items import CallOptions, Packer
from graphmill.transport.values import to_array
from graphmill_models import limits
from graphmill_models.api.jobs import Item
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Port, Signature, Size
from graphmill_models.jobs import NodeTime
from graphmill_models.tensors import Output, digest

PAIR = Signature(
    [Port("a", "float32", ("n",)), Port("b", "int64", ("n",))], [], {"n": Size(2, max=100_000)}
)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2]], "float32"),
        ([True, False], "bool"),
        ([], "int64"),
        ([1j], "complex64"),
        ([2**64 - 1], "uint64"),
        (np.array([0.5, np.inf, np.nan]), "bfloat16"),
        (np.float64(2), "float16"),
        (np.array([0, 255]), "uint8"),
        (np.array([1, 2], np.int32), "int64"),
        (np.array([1, 2], ">f4"), "float32"),
        (torch.tensor([1.5], dtype=torch.float64), "float32"),
        (torch.tensor([1.5], requires_grad=True), "float32"),
    ],
)
def test_a_value_of_the_same_kind_that_fits_is_converted(value, dtype):
    array = to_array("x", value, dtype)
    assert (array.dtype.name, array.dtype.isnative) == (dtype, True)
    expected = value.tolist() if hasattr(value, "tolist") else value
    np.testing.assert_equal(array.tolist(), expected)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([1.0], "int64", "must have dtype int64; got float64"),
        ([1], "bool", "must have dtype bool"),
        (np.array([1]), "float32", "must have dtype float32; got int64"),
        (np.ones(1, np.float32), "float16", "must have dtype float16; got float32"),
        (np.array([1, 256]), "uint8", "must fit in uint8; got the value 256"),
        (np.array([-1]), "uint64", "must fit in uint64; got the value -1"),
        (np.array([2**63], np.uint64), "int64", "must fit in int64"),
        (np.array([1e39]), "float32", "must fit in float32"),
        ([70000], "float16", "must fit in float16"),
        ([1000.0], "float8_e4m3fn", "must fit in float8_e4m3fn"),
        ([10**30], "int64", "got a list that holds object"),
        ([[1], [1, 2]], "int64", "dense tensor of numbers"),
        ("1.5", "float32", "got a str"),
        (None, "float32", "got a NoneType"),
        (torch.eye(2).to_sparse(), "float32", "dense tensor of numbers"),
        (torch.ones(2, device="meta"), "float32", "dense tensor of numbers"),
    ],
)
def test_any_other_value_is_refused_by_name(value, dtype, message):
    with pytest.raises(InvalidInput, match=f"^input 'x' .*{message}"):
        to_array("input 'x'", value, dtype)


def test_lazy_torch_views_give_their_true_values():
    assert to_array("x", torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]
    halves = to_array("x", torch.arange(6, dtype=torch.bfloat16)[::2])
    assert (halves.dtype, halves.tolist()) == (ml_dtypes.bfloat16, [0, 2, 4])
    assert to_array("x", torch.tensor(3, dtype=torch.bfloat16)).shape == ()


def test_names_and_positions_pack_alike():
    ways = [{"b": [3], "a": [1.0]}, ([1.0], [3]), [[1.0], [3]], graphmill.Item(([1], [3]))]
    first, *others = (Packer(PAIR).pack(inputs, Item()).item for inputs in ways)
    assert first.inputs["b"].data == np.int64(3).tobytes()
    assert others == [first] * 3


def test_shapes_are_checked_again_whenever_they_change():
    packer = Packer(PAIR)
    packer.pack(([1], [1]), Item())
    for _ in range(2):
        with pytest.raises(InvalidInput, match="axis 0 of input 'b' must be n = 1"):
            packer.pack(([1], [1, 2]), Item())
    with pytest.raises(InvalidInput, match=r"expected the inputs \['a', 'b'\]; got 1 by position"):
        packer.pack(np.ones(1), Item())


def test_only_a_tensor_past_the_inline_limit_becomes_a_blob():
    count = limits.INLINE_BYTES // 4
    b = np.arange(count)
    packed = Packer(PAIR).pack((np.ones(count, np.float32), b), Item())
    assert packed.item.inputs["a"].blob is None
    assert packed.item.inputs["b"].blob == digest(b.tobytes())
    assert {name: bytes(data) for name, data in packed.blobs.items()} == {
        digest(b.tobytes()): b.tobytes()
    }
    assert packed.size > 12 * count


def test_a_list_gives_each_item_its_own_option():
    call_options = CallOptions({"seed": range(2), "lr": 0.1, "key": "run", "tags": "a"}, many=True)
    assert call_options.item(1) == Item(key="run/1", seed=1)
    assert (call_options.shared.lr, call_options.shared.seed, call_options.shared.tags) == (
        0.1,
        None,
        ("a",),
    )
    with pytest.raises(InvalidInput, match="seed needs one value for each of 3 items; got 2"):
        call_options.check_count(3)
    with pytest.raises(InvalidInput, match="seed needs one value for each item; got only 2"):
        call_options.item(2)


@pytest.mark.parametrize("options", [{"seed": [1]}, {"key": ["a"]}, {"key": ""}, {"lr": -1}])
def test_a_lone_job_refuses_lists_and_bad_values(options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        CallOptions(options, many=False)


def test_an_ops_arguments_become_plain_data_and_inputs():
    arguments, reference = Arguments(), Output("1f", "output")
    encoded = arguments.encode(
        [(torch.ones(1), reference), np.int32(2), 1j, None, "tanh", torch.bfloat16, np.float16]
    )
    assert encoded == [
        [{"tensor": "input_0"}, {"tensor": "input_1"}],
        *(2, {"complex": [0, 1]}, None, "tanh", {"dtype": "bfloat16"}, {"dtype": "float16"}),
    ]
    assert arguments.inputs["input_1"] == reference
    for bad in ({"tensor": "input_0"}, 2**70):
        with pytest.raises(InvalidInput, match="an op's"):
            arguments.encode(bad)


def test_a_profile_sums_by_layer_and_traces_in_microseconds():
    profile = Profile(
        [
            NodeTime("a", "", "aten.add", 0.0, 0.25),
            NodeTime("b", "head", "aten.mm", 0.25, 0.25),
            NodeTime("c", "head", "aten.relu", 0.5, 0.5),
        ]
    )
    assert list(profile.by_layer().items()) == [("head", 0.75), ("", 0.25)]
    assert str(profile).splitlines()[1].split() == ["head", "2", "750.000", "75.0%"]
    spans = {e["name"]: (e["ts"], e["dur"]) for e in profile.trace()["traceEvents"] if "ts" in e}
    assert (spans["head"], spans["aten.relu"]) == ((250_000, 750_000), (500_000, 500_000))


def test_the_package_exports_exactly_its_public_names():
    assert [name for name in dir(graphmill) if not name.startswith("_")] == graphmill.__all__
    assert all(getattr(graphmill, name).__name__ == name for name in graphmill.__all__)
    assert not hasattr(graphmill, "Packer")
