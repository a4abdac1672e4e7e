import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from graphmill_models.errors import Conflict, InvalidInput, JobFailed
from graphmill_models.jobs import Call, Dump
from graphmill_worker.data.tensors import dtype_name
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.ops import plugins
from graphmill_worker.ops.manager import SingleOps
from tests.worker.hardware import DEVICES, make_device, make_events

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8]
DTYPES += [torch.bool, torch.complex64]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return make_device(request.param)


def values(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(shape, generator=generator) * 4).to(dtype)


def run(manager, op, *args, budget=1 << 30, stream=None, inspection=None, **kwargs):
    inputs = {}

    def encode(value):
        if isinstance(value, torch.Tensor):
            inputs[name := f"t{len(inputs)}"] = value
            return {"tensor": name}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else value

    call = Call(op, *pytree.tree_map(encode, (list(args), kwargs)))
    outputs = manager.run(call, inputs, budget=budget, stream=stream, inspection=inspection)
    return {name: tensor.cpu() for name, tensor in outputs.items()}


def named(result):
    if isinstance(result, torch.Tensor):
        return {"output": result.cpu()}
    return {f"output_{at}": tensor.cpu() for at, tensor in enumerate(result)}


def on(device, tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device.target), tree)


UNARY = "abs neg exp log sqrt sigmoid tanh relu floor sign isnan logical_not sum mean prod argmax"
BINARY = "add sub mul div pow maximum remainder eq lt atan2 bitwise_and logical_or"


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_operators_match_torch_or_fail_as_it_does_over_dtypes_and_shapes(device, name):
    manager, compared = SingleOps(device), 0
    for dtype in DTYPES:
        for shape in [(), (0,), (5,), (2, 1, 5)]:
            args = [values(*shape, dtype=dtype)]
            if name in BINARY.split():
                args.append((values(*shape[-1:]) + 1).to(dtype))
            try:
                expected = named(getattr(torch, name)(*on(device, args)))
            except (RuntimeError, IndexError) as error:
                with pytest.raises(type(error)):
                    run(manager, name, *args)
                continue
            torch.testing.assert_close(run(manager, name, *args), expected, equal_nan=True)
            compared += 1
    assert compared >= 8


X, Y, IDS = values(3, 4), values(4, 4) + torch.eye(4) * 9, torch.tensor([2, 0, 1])
CALLS = [
    ("add", torch.add, (X, 2), {}),
    ("add", torch.add, (X, X), {"alpha": 0.5}),
    ("add", torch.add, (IDS, 2.5), {}),
    ("aten.add.Scalar", torch.add, (X, 2), {}),
    ("mul", torch.mul, (X, 2j), {}),
    ("div", torch.div, (IDS, 2), {"rounding_mode": "floor"}),
    ("pow", torch.pow, (2, X), {}),
    ("pow", torch.pow, (X, 2), {}),
    ("clamp", torch.clamp, (X, None, 2.0), {}),
    ("where", torch.where, (X > 2, X, float("-inf")), {}),
    ("where", torch.where, (X > 2,), {}),
    ("matmul", torch.matmul, (X, Y), {}),
    ("aten.matmul", torch.matmul, (X[0], Y), {}),
    ("einsum", torch.einsum, ("ij,jk->ki", [X, Y]), {}),
    ("linear", F.linear, (X, Y, Y[0]), {}),
    ("linalg_solve", torch.linalg.solve, (Y, Y[0]), {}),
    ("fft_rfft", torch.fft.rfft, (X,), {}),
    ("aten.sum.dim_IntList", torch.sum, (X, [1]), {"keepdim": True}),
    ("sum.dim_IntList", torch.sum, (X, [0]), {}),
    ("sum", torch.sum, (X, 1), {}),
    ("sum", torch.sum, (X,), {"dtype": torch.float64}),
    ("mean", torch.mean, (X,), {"dim": [0, 1]}),
    ("std", torch.std, (X, 1), {}),
    ("var", torch.var, (X, False), {}),
    ("max", torch.max, (X,), {}),
    ("max", torch.max, (X, 1), {}),
    ("max", torch.max, (X, X * 2 - 2), {}),
    ("sort", torch.sort, (X,), {"descending": True}),
    ("topk", torch.topk, (X, 2), {}),
    ("softmax", torch.softmax, (X, -1), {}),
    ("cumsum", torch.cumsum, (X, 0), {}),
    ("nonzero", torch.nonzero, (IDS,), {}),
    ("cat", torch.cat, ([X, Y],), {}),
    ("split", torch.split, (X, 3, 1), {}),
    ("split", torch.split, (X, [1, 2]), {}),
    ("permute", torch.permute, (X, [1, 0]), {}),
    ("reshape", torch.reshape, (X, [2, -1]), {}),
    ("to", torch.Tensor.to, (X, torch.bfloat16), {}),
    ("index", lambda x, indices: x[:, indices[1]], (X, [None, IDS]), {}),
    ("embedding", torch.embedding, (Y, IDS), {}),
    ("conv2d", F.conv2d, (values(1, 2, 5, 5), values(3, 2, 3, 3)), {"padding": 1}),
    ("conv2d", F.conv2d, (values(1, 2, 5, 5), values(3, 2, 3, 3)), {"padding": "same"}),
    ("max_pool2d", F.max_pool2d, (values(1, 2, 4, 4), 2), {}),
    ("layer_norm", F.layer_norm, (X, [4]), {}),
    ("gelu", F.gelu, (X,), {"approximate": "tanh"}),
    ("cross_entropy_loss", F.cross_entropy, (X, IDS), {}),
    ("arange", torch.arange, (1, 7, 2), {}),
    ("zeros", torch.zeros, (3,), {}),
    ("full", torch.full, ([2, 2], 1.5), {"dtype": torch.float16}),
    ("equal", lambda a, b: torch.tensor(torch.equal(a, b)), (X, X), {}),
    ("item", lambda x: x, (torch.tensor(0.1, dtype=torch.float64),), {}),
]


@pytest.mark.parametrize(("op", "oracle", "args", "kwargs"), CALLS, ids=[c[0] for c in CALLS])
def test_overloads_resolve_as_in_torch(device, op, oracle, args, kwargs):
    expected = named(oracle(*on(device, args), **kwargs))
    torch.testing.assert_close(run(SingleOps(device), op, *args, **kwargs), expected)


def test_a_random_operator_draws_what_torch_draws_from_the_same_seed(device):
    torch.manual_seed(3)
    expected = torch.randn(4, device=device.target).cpu()
    torch.manual_seed(3)
    assert torch.equal(run(SingleOps(device), "randn", [4])["output"], expected)


def test_operators_that_write_leave_the_inputs_alone(device):
    manager, x, mean = SingleOps(device), device.copy_in(X.clone()), device.copy_in(torch.zeros(4))
    assert torch.equal(run(manager, "add_", x, 1)["output"], X + 1)
    run(manager, "batch_norm", x, None, None, mean, mean + 1, True, 0.1, 1e-5, False)
    assert torch.equal(x.cpu(), X)
    assert not mean.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("from_file", ["weights.bin"]), "aten.from_file is not allowed"),
        (Call("empty", [[4]]), "aten.empty is not allowed"),
        (Call("mylib.foo"), "mylib.foo is not allowed"),
        (Call("aten.sum.nope", [{"tensor": "x"}]), "no overload 'nope'"),
        (Call("aten.mul.left_t", [[1], 3]), "expected an overload on tensors"),
        (Call("neg", [{"tensor": "x"}], {"out": {"tensor": "x"}}), "cannot take"),
        (Call("matmul", [{"tensor": "x"}]), r"cannot take \(float32\[3, 4\]\); expected aten::mat"),
        (Call("aten.neg.default", [{"tensor": "x"}, 1]), "cannot take"),
        (Call("sum", [{"tensor": "x"}], {"dtype": 99}), "dtype=99"),
        (Call("neg", [{"tensor": "y"}]), "one of the job's tensors"),
        (Call("to", [{"tensor": "x"}, {"dtype": "load"}]), "got {'dtype': 'load'}"),
    ],
)
def test_a_call_that_cannot_run_is_refused_with_the_reason(call, message):
    with pytest.raises(InvalidInput, match=message):
        SingleOps(CpuDevice()).run(call, {"x": X}, budget=1 << 20)


def test_caches_hit_by_shape_and_by_rank_for_each_stream_until_released():
    manager = SingleOps(CpuDevice())
    for rows in (2, 2, 3):
        run(manager, "neg", values(rows, 4), stream="a")
    run(manager, "neg", values(2, 4))
    own, default = manager.resources("a"), manager.resources()
    assert (own.static.hits, len(own.static), own.dynamic.hits, len(own.dynamic)) == (1, 2, 1, 1)
    assert (default.static.hits, default.dynamic.hits) == (0, 0)
    manager.release("a")
    manager.release("a")
    assert (len(manager.resources("a").static), manager.resources()) == (0, default)
    assert (manager.counters["static_op_hits"], manager.counters["static_op_misses"]) == (1, 3)


def test_equal_numbers_of_other_types_are_not_taken_for_each_other():
    manager = SingleOps(CpuDevice())
    for number in (1, 1.0, True):
        got = run(manager, "mul", torch.ones(5000, dtype=torch.bool), number, budget=4096)
        assert got["output"].dtype == torch.tensor(number).dtype


def test_caches_are_bounded_and_keep_what_was_used_last(monkeypatch):
    monkeypatch.setattr("graphmill_worker.ops.manager.CACHE_ENTRIES", 2)
    manager = SingleOps(CpuDevice())
    for size in (1, 2, 1, 3, 1):
        run(manager, "neg", values(size))
    assert (len(manager.resources().static), manager.resources().static.hits) == (2, 2)


class Watched(CpuDevice):
    """Notes the most bytes that one call had on the device."""

    held = peak = 0

    def copy_in(self, tensor):
        self.held += tensor.nbytes
        return tensor

    def copy_out(self, tensors, snapshot=False):
        self.peak, self.held = max(self.peak, self.held + sum(t.nbytes for t in tensors)), 0
        return super().copy_out(tensors, snapshot)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    batches=st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), (None, (2,)), ((2,), None)]),
    sizes=st.tuples(*[st.sampled_from([1, 7, 45, 130])] * 3),
)
def test_a_matmul_of_any_ranks_matches_torch_within_the_budget(batches, sizes):
    (m, k, n), (left_batch, right_batch) = sizes, batches
    left = values(k) if left_batch is None else values(*left_batch, m, k)
    right = values(k) if right_batch is None else values(*right_batch, k, n)
    device = Watched()
    got = run(SingleOps(device), "matmul", left, right, budget=8192)
    torch.testing.assert_close(got["output"], left @ right, rtol=1e-5, atol=1e-5)
    assert device.peak <= 8192


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("mm", (values(90, 300), values(300, 70))),
        ("mm", (values(40, 300, dtype=torch.bfloat16), values(300, 30, dtype=torch.bfloat16))),
        ("dot", (values(9000), values(9000))),
        ("mm", (values(90, 0), values(0, 90))),
        ("add", (values(100, 1), values(1, 100))),
        ("add", (values(9000, dtype=torch.float16), torch.tensor(2.0, dtype=torch.float64))),
        ("where", (values(7, 1, 50) > 2, values(30, 50), 0.0)),
        ("frexp", (values(3, 3000),)),
        ("relu_", (values(9000) - 2,)),
    ],
)
def test_an_op_larger_than_the_budget_runs_in_tiles_and_matches(device, op, args):
    manager, originals = SingleOps(device), pytree.tree_map_only(torch.Tensor, torch.clone, args)
    got = run(manager, op, *args, budget=16384)
    torch.testing.assert_close(args, originals)
    torch.testing.assert_close(got, named(getattr(torch, op)(*originals)))
    assert manager.counters["op_tiles"] > 1


def test_an_op_that_neither_fits_nor_tiles_names_both_sizes():
    with pytest.raises(JobFailed, match=r"needs 4\.0 GiB .* budget is 1\.0 MiB: it has no tiling"):
        run(SingleOps(CpuDevice()), "zeros", [1 << 30], budget=1 << 20)


def test_a_result_too_large_for_the_host_is_refused_before_any_tile():
    column = torch.zeros(1 << 22, 1)
    with pytest.raises(JobFailed, match="the worker's host has"):
        run(SingleOps(CpuDevice()), "add", column, column.T, budget=1 << 20)


@pytest.mark.parametrize("budget", [1 << 20, 4096])
def test_dumps_overflow_and_profiles_apply_to_single_ops(device, budget):
    x, events = values(2000) + 1, make_events(device)
    inspection = Inspection(device, events, Dump(mode="all", overflow=True), profile=True)
    run(SingleOps(device), "log", x, budget=budget, inspection=inspection)
    torch.testing.assert_close(inspection.dumped, {"/log/input_0": x, "/log/output": x.log()})
    assert [time.operator for time in inspection.profile] == ["aten.log.default"]
    with pytest.raises(JobFailed, match=r"node 'log' .* made a NaN"):
        run(SingleOps(device), "log", -x, budget=budget, inspection=inspection)


_PLUGIN = """
import torch
from graphmill_worker.runtime.tiling import elementwise

@torch.library.custom_op("millplug::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(lambda x: torch.empty_like(x))

def register(registry):
    registry.allow("millplug.twice")
    registry.tile("millplug.twice", elementwise)
"""


def test_an_installed_package_adds_an_operator_and_a_tiler_beside_a_broken_one(
    tmp_path, monkeypatch, request, caplog
):
    (tmp_path / "millplug.py").write_text(_PLUGIN)
    (info := tmp_path / "millplug-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: millplug\nVersion: 1.0\n")
    entries = "[graphmill.plugins]\nbroken = millplug:missing\ngood = millplug:register\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    plugins.registry.cache_clear()
    request.addfinalizer(plugins.registry.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop("millplug"))

    manager, x = SingleOps(CpuDevice()), values(5000)
    assert plugins.operators() == ["millplug.twice"]
    assert torch.equal(run(manager, "millplug.twice", x, budget=8192)["output"], x * 2)
    assert manager.counters["op_tiles"] > 1
    assert "the plug-in broken" in caplog.text


def test_a_plugin_cannot_allow_torchs_own_operators_or_replace_a_tiler():
    registry = plugins.PluginRegistry()
    with pytest.raises(InvalidInput, match="expected a custom operator"):
        registry.allow("aten.from_file")
    with pytest.raises(Conflict, match="already has a tiling function"):
        registry.tile("aten.matmul", lambda *_: iter(()))


@pytest.mark.parametrize("shape", [(2, 2), (4,)])
def test_a_ctc_label_out_of_range_is_an_error_unless_it_is_padding(device, shape):
    manager, scores = SingleOps(device), values(5, 2, 4).log_softmax(2)
    labels = torch.tensor([1, 2, 3, 9_000_000]).view(shape)
    with pytest.raises(IndexError, match="from 0 to 3; got 9000000"):
        run(manager, "ctc_loss", scores, labels, [5, 5], [2, 2])
    labels = labels if labels.dim() == 2 else labels[:3]
    got = run(manager, "ctc_loss", scores, labels, [5, 5], [2, 1])["output"]
    torch.testing.assert_close(got, torch.nn.functional.ctc_loss(scores, labels, [5, 5], [2, 1]))
