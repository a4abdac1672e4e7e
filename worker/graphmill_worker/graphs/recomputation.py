"""Activation checkpointing: parts of a graph that keep nothing, and run again for gradients.

It trades time for memory, and changes no result: not a random number, nor a running statistic.
"""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate, groupby
from typing import Any

import torch
from msgspec.structs import replace
from torch import fx, nn
from torch.fx.passes.split_module import split_module
from torch.utils.checkpoint import checkpoint

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph.graphs import Graph
from graphmill_worker.torch_internals import times_written


def marked(graph: Graph, globs: Sequence[str]) -> Graph:
    """Each layer that matches is recomputed whole, even if layers inside it match too."""
    numbers: dict[str, int] = {}
    last = max((node.recomputed for node in graph.body.nodes), default=0)
    nodes = []
    for node in graph.body.nodes:
        around = accumulate(node.layer.split("."), lambda outer, name: f"{outer}.{name}")
        layer = next((p for p in around if p and any(fnmatchcase(p, g) for g in globs)), None)
        if layer and not node.recomputed:
            node = replace(node, recomputed=numbers.setdefault(layer, last + len(numbers) + 1))
        nodes.append(node)
    return replace(graph, body=replace(graph.body, nodes=nodes))


def recomputing(module: fx.GraphModule, written: Collection[int]) -> fx.GraphModule:
    """The same computation. `written` are the positions of the arguments that it changes."""
    part_of, recomputed = _partition(module)
    split = split_module(module, module, part_of.__getitem__, keep_original_order=True)
    arguments = [node for node in split.graph.nodes if node.op == "placeholder"]
    changing = {arguments[at] for at in written}
    for call in split.graph.nodes:
        if call.op == "call_module" and int(call.target.rpartition("_")[2]) in recomputed:
            own = [at for at, argument in enumerate(call.args) if argument in changing]
            setattr(split, call.target, _Recomputed(getattr(split, call.target), own))
    return split


def _partition(module: fx.GraphModule) -> tuple[dict[fx.Node, int], set[int]]:
    """Numbers the stretches of nodes with one mark, and says which of them are recomputed.

    Casts, checks and arithmetic on sizes have no mark of their own, and stay with what is around.
    """
    nodes = list(module.graph.nodes)
    marks = [node.meta.get("recomputed", 0) for node in nodes]
    before, after = _carried_on(marks), _carried_on(marks[::-1])[::-1]
    around = {n: b if b == a else 0 for n, b, a in zip(nodes, before, after, strict=True)}
    stretches = [list(stretch) for _, stretch in groupby(nodes, around.get)]
    part_of = {node: part for part, stretch in enumerate(stretches) for node in stretch}
    return part_of, {part for node, part in part_of.items() if around[node]}


def _carried_on(marks: list[int]) -> list[int]:
    return list(accumulate(marks, lambda last, mark: mark or last, initial=0))[1:]


class _Recomputed(nn.Module):
    def __init__(self, inner: fx.GraphModule, written: list[int]) -> None:
        super().__init__()
        self.inner, self._written = inner, written

    def forward(self, *arguments: Any) -> Any:
        """The second run writes to copies of what the first one found."""
        before = {at: arguments[at].clone() for at in self._written}
        first_run = iter([arguments])

        def run(*_: torch.Tensor) -> Any:
            given = next(first_run, None) or [
                before[at].clone() if at in before else a for at, a in enumerate(arguments)
            ]
            return self.inner(*given)

        # torch raises if one of these is written before the second run, and learns their device.
        read = [a for at, a in enumerate(arguments) if torch.is_tensor(a) and at not in before]
        writes = list(map(times_written, read))
        outputs = checkpoint(run, *read, use_reentrant=False)
        if writes != list(map(times_written, read)):
            layer = self.inner.graph.find_nodes(op="placeholder")[-1].next.meta["layer"]
            raise InvalidGraph(
                f"the recomputed part that begins at layer {layer!r} changes its input in place, "
                "so it cannot run twice. Recompute a layer around it, or use inplace=False"
            )
        return outputs
