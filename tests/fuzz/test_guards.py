"""Calls that crash a kernel or take it outside its tensors, each beside a sound one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from graphmill.convert import convert
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph.nodes import Node, Ref
from graphmill_worker.graphs import guards
from graphmill_worker.graphs.modules import build_module
from graphmill_worker.graphs.schemas import resolve_operator
from tests.exported import Built, assert_matches
from tests.fuzz.arguments import LEAST, MOST, T
from tests.fuzz.calls import Call
from tests.fuzz.starts import floats, integers, start_of

TRUNCATED = {"self": integers(2, values=(LEAST, 7)), "rounding_mode": "trunc"}
DIVISION = TRUNCATED | {"other": integers(2, values=(2, -1))}
NARROW = {"self": T("int32", (2,), (LEAST,)), "other": 3, "rounding_mode": "trunc"}
NORM = {"training": False, "momentum": 0.1, "eps": 1.0}
LAYER = {"train": True}
POOL = {"padding": [1] * 3, "dilation": [2, 1, 1]}
RESIZE = {"self": floats(2, 2, 1, 2), "align_corners": False, "scales_h": 2.0}
AVERAGE = {"self": integers(1, 2, 2, values=(LEAST, 0, 0, 0)), "divisor_override": 2}
REPEAT = "repeat_interleave.Tensor"
FLASH = "_scaled_dot_product_flash_attention_for_cpu.default"

# The operator, what completes a sound call, what spoils it, and the error.
CASES = [
    ("div.Tensor_mode", DIVISION, {"other": integers(values=(-1,))}, "not fit in torch.int64"),
    ("div_.Tensor_mode", DIVISION, {"other": T("int8", (2,), (-1,))}, "not fit in torch.int64"),
    ("divide.Scalar_mode", NARROW, {"other": -1}, "not fit in torch.int32"),
    ("div.Scalar_mode", NARROW, {"other": 2**32 - 1}, "not fit in torch.int32"),
    ("native_batch_norm.default", NORM, {"weight": floats(1)}, "weight to have 2 elements; got 1"),
    ("native_batch_norm.default", NORM, {"running_var": None}, "since this is not training"),
    ("_native_batch_norm_legit.no_stats", NORM | {"training": True}, NORM, "is not training"),
    ("_native_batch_norm_legit_no_training.default", NORM, {"bias": floats()}, "bias to have 2"),
    ("_weight_norm.default", {}, {"g": floats(1)}, "g to have 2 elements"),
    ("_weight_norm_interface.default", {}, {"v": floats(0)}, "v to have elements"),
    ("scaled_dot_product_attention.default", {}, {"value": floats(2, 2, 5, 4)}, "each of 3 keys"),
    (FLASH, {}, {"value": floats(2, 0, 3, 4)}, "value of shape"),
    (FLASH, {}, {"query": floats(2, 1, 3, 4)}, "heads to divide"),
    ("_native_multi_head_attention.default", {}, {"num_head": 0}, "at least one head"),
    ("_native_multi_head_attention.default", {}, {"qkv_bias": T("int16", (12,))}, "qkv_bias to"),
    ("lstm.input", LAYER, {"batch_first": True}, r"hx of shape \[1, 3, 2\]"),
    ("lstm.input", LAYER, {"params": [floats(8, 2)] * 2}, "4 params; got 2"),
    ("gru.data", LAYER, {"batch_sizes": integers(0)}, "batch_sizes to have elements"),
    ("rnn_tanh.data", LAYER, {"batch_sizes": integers(0)}, "batch_sizes to have elements"),
    ("lstm_cell.default", {}, {"hx": [floats(2, 2, 2), floats(2, 2)]}, "hx to be 2-dimensional"),
    ("gru_cell.default", {}, {"w_ih": floats(2, 2)}, r"w_ih of shape \[6, 2\]"),
    ("embedding_bag.default", {}, {"offsets": integers(0)}, "at least one bag"),
    ("embedding_bag.default", {}, {"indices": integers(3, 2)}, "indices to be 1-dimensional"),
    ("embedding_bag.default", {}, {"offsets": integers(3, values=(0, -(2**30), 2))}, "0 to 4"),
    ("lcm.default", {"other": integers(2)}, {"other": integers(2, values=(MOST,))}, "not fit"),
    ("avg_pool2d.default", AVERAGE, {"divisor_override": -1}, "negate the sum"),
    (REPEAT, {"repeats": integers(3)}, {"repeats": integers(3, values=(MOST, MOST, 3))}, "add up"),
    (
        REPEAT,
        {"repeats": integers(3)},
        {"repeats": integers(2, values=(10**7, 1 - 10**7)), "output_size": 1},
        "at least 0",
    ),
    ("_fft_c2c.default", {"forward": True}, {"dim": [2**31]}, "axes from 0 to 1"),
    ("_fft_c2r.default", {"last_dim_size": 3}, {"last_dim_size": 64}, "2 frequencies cannot"),
    ("_pdist_forward.default", {"self": floats(3, 2)}, {"self": floats(2, 5, 0, 2)}, "2-dim"),
    ("_upsample_bilinear2d_aa.default", RESIZE, {"scales_h": 0.5}, "1 scaled by 0.5 is not 2"),
]


def call_of(name, way, *changes):
    op = resolve_operator(f"aten.{name}")
    return Call(str(op), start_of(op, *changes), way)


@pytest.mark.parametrize(("name", "sound", "spoilt", "error"), CASES, ids=[c[0] for c in CASES])
def test_a_call_that_would_crash_raises_and_a_sound_one_keeps_its_answer(
    name, sound, spoilt, error, monkeypatch
):
    for way in ("op", "graph", "backward"):
        with pytest.raises((ValueError, IndexError, OverflowError), match=error):
            call_of(name, way, sound, spoilt).run()
    # Torch has no gradient for the fused attention, or for running statistics.
    ways = ["op", "graph"] + ["backward"] * ("batch_norm" not in name and "multi_head" not in name)
    guarded = [call_of(name, way, sound).run() for way in ways]
    monkeypatch.setattr(guards, "checks_for", lambda *_: [])
    plain = [call_of(name, way, sound).run() for way in ways]
    torch.testing.assert_close(guarded, plain, rtol=0, atol=0, equal_nan=True)


def test_a_pooling_window_of_only_padding_has_a_value_but_no_gradient():
    empty = {"dilation": [5, 1, 1]}
    assert call_of("max_pool3d.default", "graph", POOL, empty).run()[0].isneginf().all()
    with pytest.raises(ValueError, match="only padding"):
        call_of("max_pool3d.default", "backward", POOL, empty).run()
    _, gradient = call_of("max_pool3d.default", "backward", POOL).run()
    assert gradient.any()


def test_no_rows_have_distances_but_no_gradient():
    assert Call("aten.pdist.default", {"self": floats(0, 2)}).run()[0].shape == (0,)
    with pytest.raises(ValueError, match="at least one row"):
        Call("aten.pdist.default", {"self": floats(0, 2)}, "backward").run()


def test_torchscripts_arithmetic_is_refused():
    with pytest.raises(InvalidGraph, match="TorchScript's"):
        Call("aten.remainder.int", {"a": 1, "b": 0}, "graph").run()


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3, batch_first=True),
        nn.GRU(4, 5, 2, bias=False),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 5, 2), dim=2),
    ],
    ids=["lstm", "gru", "weight_norm"],
)
def test_torchs_own_layers_pass(layer):
    x = torch.randn(2, 3, 4)
    assert_matches(Built(convert(torch.export.export(layer, (x,)))), layer, x)


def test_a_check_is_added_only_where_it_could_fail():
    def checks(device, **changes):
        graph = call_of("div.Tensor_mode", "graph", DIVISION, changes).graph()
        nodes = build_module(graph, torch.device(device)).graph.nodes
        return sum("guard" in node.meta for node in nodes)

    assert checks("cpu") == 1
    assert checks("cuda") == checks("cpu", other=2) == checks("cpu", rounding_mode=None) == 0


@pytest.mark.parametrize(
    ("overload", "repeats", "device", "survives"),
    [
        ("self_Tensor", Ref("n"), "cpu", False),
        ("self_Tensor", Ref("n"), "cuda", True),
        ("self_int", 2, "cpu", True),
    ],
)
def test_only_a_check_of_values_keeps_a_graph_from_compiling(overload, repeats, device, survives):
    node = Node(
        "y", f"aten.repeat_interleave.{overload}", kwargs={"self": Ref("x"), "repeats": repeats}
    )
    assert guards.survive_compiling(node, torch.device(device)) is survives


@pytest.mark.slow
def test_a_short_run_of_the_fuzzer_finds_no_crash():
    command = [sys.executable, "-m", "tests.fuzz", "--calls=10", r"--only=\.(div|gru|lstm)$"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.endswith(" 0 crashed\n")) == (0, True), ended
