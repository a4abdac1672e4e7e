"""Operators that torch runs only on a CPU give the CPU's answers on another device."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from graphmill.convert import convert
from graphmill_models.graph import operators
from graphmill_worker.devices.determinism import deterministic_kernels
from graphmill_worker.graphs import substitutes
from graphmill_worker.graphs.modules import build_module
from graphmill_worker.ops.manager import apply
from graphmill_worker.ops.overloads import by_name
from tests.exported import Function, load_variables
from tests.worker.elsewhere import ELSEWHERE, Elsewhere, lacks_cuda_kernel, registrations
from tests.worker.hardware import make_device, needs_gpu

aten = torch.ops.aten
cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu.default

_random = torch.Generator().manual_seed(0)
X, HEADS = torch.randn(6, 6, generator=_random), torch.randn(2, 4, 6, 8, generator=_random)
WHOLE = (X * 2**20).long()
"""Its products are past what a float32 holds exactly."""
STATE, WEIGHTS = torch.randn(1, 2, 6, generator=_random), [X, X.T]


@pytest.fixture(params=[pytest.param(None, id="elsewhere"), pytest.param("cuda", marks=needs_gpu)])
def device(request):
    with nullcontext() if request.param else Elsewhere():
        yield make_device(request.param).target if request.param else ELSEWHERE


def moved(values, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), values)


def tensors_of(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def test_every_allowed_operator_with_no_cuda_kernel_has_a_substitute():
    lacking = {
        f"aten.{name.partition('.')[0]}" for name in filter(lacks_cuda_kernel, registrations())
    }
    assert "aten.histogram" in lacking
    assert lacking & operators.ATEN <= substitutes.SUBSTITUTES.keys() | substitutes.INCOMPLETE


def test_only_allowed_operators_are_listed():
    assert substitutes.SUBSTITUTES.keys() | substitutes.INCOMPLETE <= operators.ATEN


REFUSED = {
    "histogram": (aten.histogram.bin_ct, X, 4),
    "histogram with edges": (aten.histogram.bins_tensor, X, torch.tensor([-1.0, 0.0, 2.0])),
    "histc in fp16": (aten.histc.default, X.half(), 4),
    "histc in bf16": (aten.histc.default, X.bfloat16(), 4),
    "tensor_split": (aten.tensor_split.tensor_indices_or_sections, X, torch.tensor([1, 4])),
    "randint_like": (aten.randint_like.Tensor, X, torch.tensor(1)),
    "attention and its logsumexp": (cpu_attention, HEADS, HEADS, HEADS),
    "into a tensor": (aten.narrow_copy.out, X, 0, 0, 6, X.T),
    "integer product": (aten.matmul.default, WHOLE[None], WHOLE),
    "integer einsum": (aten.einsum.default, "ij,jk", [WHOLE, WHOLE]),
    "integer product in place": (aten.addmm_.default, WHOLE, WHOLE.T, WHOLE.T),
    "integer convolution": (aten.conv2d.default, WHOLE[None, None], WHOLE[None, None, :2, :2]),
    "integer pooling": (aten.max_pool2d.default, WHOLE[None], [2, 2]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_torch_refuses_on_the_device_gives_the_cpus_answer(device, name):
    op, *args = REFUSED[name]
    ours, theirs = (by_name(op, moved(args, place), {}) for place in (device, "cpu"))
    with pytest.raises(RuntimeError):
        op(**moved(ours, device))
    got = apply(op, ours, device)
    assert {tensor.device for tensor in tree_leaves(got)} == {device}
    assert_close(moved(got, "cpu"), op(**theirs))
    assert_close(moved(tensors_of(ours), "cpu"), tensors_of(theirs))


def test_least_squares_without_full_rank_gives_the_cpus_solution_and_rank(device):
    op, args = aten.linalg_lstsq.default, [X[:, [0, 1, 1]].double(), X[:, 3:].double()]
    kwargs = {"driver": "gelsd"}
    assert_close(
        moved(apply(op, by_name(op, moved(args, device), kwargs), device), "cpu"),
        op(*args, **kwargs),
    )


def test_a_mistake_keeps_its_error(device):
    for x in (X, WHOLE):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            apply(aten.mm.default, moved({"self": x, "mat2": x[:2]}, device), device)


def outputs_and_gradients(converted, device, x):
    arguments = moved([*load_variables(converted).values(), x], device)
    outputs = build_module(converted.graph, device)(*(a.requires_grad_() for a in arguments))
    sum(output.square().sum() for output in outputs).backward()
    return moved([*outputs, *(argument.grad for argument in arguments)], "cpu")


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.made = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.made[function] = {**(kwargs or {}), "cudnn": torch.backends.cudnn.enabled}
        return function(*args, **(kwargs or {}))


ATTENTIONS = {
    "plain": lambda _, x: cpu_attention(x, x * 2, x + 1, scale=0.1)[0],
    "shared keys": lambda _, x: cpu_attention(x, x[:, :2], x[:, 2:], is_causal=True)[0],
    "masked": lambda m, x: cpu_attention(x, x, x, attn_mask=m.mask.detach())[0],
    "masked and causal": lambda m, x: cpu_attention(x, x, x, 0.0, True, attn_mask=m.mask.detach())[
        0
    ],
}


@pytest.fixture(scope="module")
def attentions():
    models = {name: Function(forward, {"mask": X}) for name, forward in ATTENTIONS.items()}
    return {name: convert(torch.export.export(model, (HEADS,))) for name, model in models.items()}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_the_cpus_attention_in_a_graph_stays_on_the_device(attentions, device, name):
    with Calls() as calls:
        got = outputs_and_gradients(attentions[name], device, HEADS)
    assert cpu_attention not in calls.made
    expected = outputs_and_gradients(attentions[name], torch.device("cpu"), HEADS)
    assert_close(got, expected, atol=1e-3, rtol=1e-4)


def test_a_graph_that_reads_the_logsumexp_gets_it(device):
    with _disable_current_modes():
        model = Function(lambda _, x: cpu_attention(x, x, x)[1] + 1)
        graph, expected = convert(torch.export.export(model, (HEADS,))).graph, model(HEADS)
    assert_close(build_module(graph, device)(moved(HEADS, device))[0].cpu(), expected)


@pytest.fixture(scope="module", params=[nn.LSTM, nn.GRU, nn.RNN])
def recurrent(request):
    """In `eval()` with a dropout, and with a first state that is not contiguous."""

    def forward(m, x):
        state = m.first.expand(2, x.shape[1], 6)
        return m.layer(x, (state, state) if request.param is nn.LSTM else state)[0]

    layer, first = request.param(8, 6, num_layers=2, dropout=0.5), nn.Parameter(X[0].clone())
    return convert(Function(forward, layer=layer, first=first).eval(), example=HEADS[0])


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_recurrent_layer_in_eval_is_called_as_cudnn_needs_for_its_gradients(
    recurrent, device, deterministic
):
    with deterministic_kernels() if deterministic else nullcontext(), Calls() as calls:
        got = outputs_and_gradients(recurrent, device, HEADS[0])
    [call] = [arguments for arguments in calls.made.values() if "hx" in arguments]
    assert (call["train"], call["dropout"], call["cudnn"]) == (True, 0, not deterministic)
    assert all(state.is_contiguous() for state in tree_leaves(call["hx"]))
    expected = outputs_and_gradients(recurrent, torch.device("cpu"), HEADS[0])
    assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_a_packed_sequences_batch_sizes_are_read_on_the_host(device):
    op, args = (
        aten.rnn_tanh.data,
        [X[:3], torch.tensor([2, 1]), STATE, WEIGHTS, False, 1, 0.0, False, False],
    )
    got = apply(op, by_name(op, moved(args, device), {}), device)
    assert_close(moved(got, "cpu"), op(*args), atol=1e-4, rtol=1e-4)
