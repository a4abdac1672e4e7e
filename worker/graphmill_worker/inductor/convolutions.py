"""Folds batch norms into a CPU's convolutions, while the weights stay arguments.

Inductor does this only when it freezes the weights, and a frozen build would miss later writes.
So a weight that is not packed is folded on every call, which spares a pass over the activations.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from graphmill_worker import torch_internals

aten = torch.ops.aten

_BATCH_NORMS = (aten.native_batch_norm.default, torch_internals.inference_batch_norm())


def fuse_convolutions(module: fx.GraphModule) -> bool:
    """Rewrites a traced, functional graph. If it says that it did, the graph needs retracing."""
    graph = module.graph
    found = graph.find_nodes(op="call_function", target=aten.convolution.default)
    convolutions = [node for node in found if _suits_onednn(node)]
    for node in convolutions:
        source, weight, bias, stride, padding, dilation, _, _, groups = node.args
        last, statistics = _batch_norm_after(node) or (node, None)
        with graph.inserting_before(last):
            arguments = (source, weight, bias, statistics, padding, stride, dilation, groups)
            fused = graph.call_function(_convolve, arguments)
        last.replace_all_uses_with(fused)
    graph.eliminate_dead_code()
    module.recompile()
    return bool(convolutions)


def _suits_onednn(node: Any) -> bool:
    source, transposed = node.args[0].meta["val"], node.args[6]
    if not torch_internals.has_onednn_x86_kernels():
        return False
    if transposed or source.dim() != 4 or source.dtype != torch.float32:
        return False
    # With one channel or one pixel both layouts fit, and the kernel may not pick Inductor's.
    return _typical(source.shape[1:2]) > 1 and _typical(source.shape[2:]) > 1


def _batch_norm_after(node: Any) -> tuple[fx.Node, tuple[Any, ...]] | None:
    """The normalised result, with the norm's weight, bias, mean, variance and epsilon."""
    if len(node.users) != 1 or (norm := next(iter(node.users))).target not in _BATCH_NORMS:
        return None
    if norm.target is aten.native_batch_norm.default and norm.args[5]:
        return None
    used = [user for user in norm.users if user.users]
    if len(used) != 1 or used[0].target is not operator.getitem or used[0].args[1] != 0:
        return None
    # Folding is a pass over the weights, which pays only if it spares a longer one.
    if _typical(node.meta["val"].shape) < _typical(node.args[1].meta["val"].shape):
        return None
    return used[0], (*norm.args[1:5], norm.args[-1])


def _typical(sizes: Any) -> int:
    """How many elements the example has. Reading a hint adds no condition on the size."""
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in sizes)


def _convolve(
    source: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    statistics: tuple[Any, ...] | None,
    *geometry: Any,
) -> Any:
    if statistics is not None:
        gain, shift, mean, variance, epsilon = statistics
        scale = torch.rsqrt(variance + epsilon)
        scale = scale if gain is None else scale * gain
        weight = weight * scale.reshape(-1, 1, 1, 1)
        bias = (-mean if bias is None else bias - mean) * scale
        bias = bias if shift is None else bias + shift
    *pairs, groups = geometry
    pairs = [list(pair) * 2 if len(pair) == 1 else pair for pair in pairs]
    return torch_internals.onednn_convolution(source, weight, bias, *pairs, groups)
