"""Runs the parts of a batch side by side, so that short rows need no padding to join long ones.

Each part is an ordinary batch, of about one length, and goes through every node by itself. Only a
node that treats each position alone, as a linear layer does, takes all their positions at once.
That is where a large batch gains, and it holds for any graph that changes no tensor.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.packing import linear_values
from graphmill_models.padding import WHEN_RUNNING, Allowance
from graphmill_worker.devices.interface import Device, Outputs
from graphmill_worker.graphs import casts, kernels

aten = torch.ops.aten

_PRODUCTS: dict[Any, tuple[int, int]] = {
    kernels.linear: (0, 1),
    aten.linear.default: (0, 1),
    aten.addmm.default: (1, 2),
}
"""Where each takes its input, and its weight."""
_BY_POSITION = {
    *(casts.lowered, casts.raised, aten.dropout.default),
    *(aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor),
    *(aten.gelu.default, aten.relu.default, aten.silu.default, aten.tanh.default),
}


def part_allowance(graph: Graph, device: Device) -> Allowance | None:
    """The padding that costs as much as another part. None if parts would not pay."""
    if device.weights_per_call is None or not (weights := linear_values(graph)):
        return None
    free = device.weights_per_call * len(graph.body.nodes) // weights
    return Allowance(free, 0) if free < WHEN_RUNNING.free // 2 else None


class _Parts:
    """A value of each part's. Tensors may be held `joined`, as one matrix of all positions."""

    __slots__ = ("_each", "joined", "leading")

    def __init__(
        self,
        each: list[Any] | None,
        joined: torch.Tensor | None = None,
        leading: Sequence[torch.Size] = (),
    ) -> None:
        self._each, self.joined, self.leading = each, joined, leading

    def each(self) -> list[Any]:
        if self._each is None:
            assert self.joined is not None
            pieces = self.joined.split_with_sizes(list(map(math.prod, self.leading)))
            pairs = zip(pieces, self.leading, strict=True)
            self._each = [piece.view(*shape, piece.size(1)) for piece, shape in pairs]
        return self._each

    def join(self) -> bool:
        if self.joined is not None:
            return True
        each = self.each()
        if not all(isinstance(value, torch.Tensor) and value.dim() > 1 for value in each):
            return False
        if len({(value.size(-1), value.dtype) for value in each}) > 1:
            return False
        self.joined = torch.cat([value.flatten(0, -2) for value in each])
        self.leading = [value.shape[:-1] for value in each]
        return True


class Lockstep:
    """For a module that writes no tensor, reads no strides and draws no random numbers."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, nodes = module, list(module.graph.nodes)
        self._arguments = [node for node in nodes if node.op == "placeholder"]
        self._nodes, self._result = nodes[len(self._arguments) : -1], nodes[-1].args[0]
        last_user = {read: node for node in nodes for read in node.all_input_nodes}
        self._freed = {n: [v for v in n.all_input_nodes if last_user[v] is n] for n in self._nodes}

    def __call__(
        self, variables: Sequence[torch.Tensor], parts: Sequence[Sequence[torch.Tensor]]
    ) -> list[Outputs]:
        """Takes each part's inputs, and gives its outputs."""
        inputs = [_Parts(list(each)) for each in zip(*parts, strict=True)]
        values: dict[fx.Node, Any] = dict(zip(self._arguments, [*variables, *inputs], strict=True))
        for node in self._nodes:
            values[node] = self._run(node, {read: values[read] for read in node.all_input_nodes})
            for read in self._freed[node]:
                del values[read]
        return [tuple(map_arg(self._result, own.__getitem__)) for own in _split(values, len(parts))]

    def _run(self, node: fx.Node, given: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return getattr(self._module, str(node.target))
        varying = [value for value in given.values() if isinstance(value, _Parts)]
        if not varying:
            return _call(node, given)
        if _can_join(node, given, varying):
            joined = {k: v.joined if isinstance(v, _Parts) else v for k, v in given.items()}
            return _Parts(None, _call(node, joined), varying[0].leading)
        return _Parts([_call(node, own) for own in _split(given, len(varying[0].each()))])


def _can_join(node: fx.Node, given: dict[fx.Node, Any], varying: list[_Parts]) -> bool:
    """Joining is a copy, which only a product repays. Other nodes take what is joined already."""
    arguments: Any = map_arg((*node.args, *node.kwargs.values()), given.__getitem__)
    if node.target in _PRODUCTS:
        rows, weight = (arguments[at] for at in _PRODUCTS[node.target])
        if not isinstance(weight, torch.Tensor) or weight.dim() != 2:
            return False
    elif _is_by_position(node) and any(value.joined is not None for value in varying):
        rows, weight = arguments[0], None
    else:
        return False
    # Any other matrix might differ by position, as a table of positions does.
    matrices = sum(isinstance(value, torch.Tensor) and value.dim() > 1 for value in arguments)
    if not isinstance(rows, _Parts) or matrices > (weight is not None):
        return False
    return all(value.join() and value.leading == varying[0].leading for value in varying)


def _is_by_position(node: fx.Node) -> bool:
    if node.target is aten.layer_norm.default:
        return isinstance(axes := node.args[1], list) and len(axes) == 1
    return node.target in _BY_POSITION


def _split(values: dict[fx.Node, Any], count: int) -> list[dict[fx.Node, Any]]:
    split = [dict(values) for _ in range(count)]
    for node, value in values.items():
        if isinstance(value, _Parts):
            for own, part in zip(split, value.each(), strict=True):
                own[node] = part
    return split


def _call(node: fx.Node, given: dict[fx.Node, Any]) -> Any:
    target: Any = node.target
    find = given.__getitem__
    return target(*map_arg(node.args, find), **map_arg(node.kwargs, find))
