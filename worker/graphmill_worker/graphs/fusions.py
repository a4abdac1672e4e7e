"""Which nodes become one call of a kernel: a product with a packed weight, and what follows it.

The order is product, batch norm, sum, ReLU, and each but the first may be missing. A node
joins only if nothing else reads the result before it, and nothing is written in between.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from graphmill_models.graph import operators, packing
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.nodes import Argument, Node, Ref, flattened, references
from graphmill_worker.graphs import kernels
from graphmill_worker.graphs.mutations import Mutations

_RELUS = ("aten.relu.default", "aten.relu_.default")
_SUMS = ("aten.add.Tensor", "aten.add_.Tensor")
_KEEPING_AXES = frozenset(
    f"aten.{name}"
    for name in """
        adaptive_avg_pool2d avg_pool2d batch_norm cat clone contiguous conv2d
        conv_transpose2d convolution dropout group_norm layer_norm max_pool2d pad permute slice to
        transpose upsample_bilinear2d upsample_nearest2d
    """.split()  # noqa: SIM905
)


class Derivation(NamedTuple):
    """A kernel's argument that is `make(variable, *others, *settings)`."""

    make: Callable[..., torch.Tensor]
    others: tuple[str | None, ...]
    """Further variables."""
    settings: tuple[Any, ...]


@dataclass
class Fusion:
    nodes: list[Node]
    """The product comes first. The call takes the place of the last."""
    bias: Argument
    added: Argument = None
    in_place: bool = False
    """Whether the sum keeps the product's shape and dtype, as `+=` does."""
    relu: bool = False
    derived: dict[str, Derivation] = field(default_factory=dict)
    """The arguments that are passed in place of these variables, all by their values' names."""


def find_fusions(
    graph: Graph, packed: Collection[str], mutations: Mutations, lowered: Collection[str]
) -> list[Fusion]:
    """One for each product with a weight in `packed`. One in `lowered` takes in no other node."""
    if not packed:
        return []
    finder, found = _Finder(graph, mutations), []
    for node in graph.body.nodes:
        if any(value in packed for value in references(*node.arguments())):
            found.append(finder.fusion_from(node, alone=node.name in lowered))
    return found


class _Finder:
    def __init__(self, graph: Graph, mutations: Mutations) -> None:
        self._nodes, self._mutations = graph.body.nodes, mutations
        self._held, self._users = packing.variables_by_value(graph), packing.users(graph.body)
        self._positions = {node.name: at for at, node in enumerate(self._nodes)}
        self._taken: set[str] = set()
        self._batched = _with_four_axes(graph)

    def fusion_from(self, node: Node, alone: bool) -> Fusion:
        product = packing.PRODUCTS.get(node.op)
        fusion = Fusion([node], node.kwargs.get(product.bias if product else "bias"))
        if not product:
            self._fold_norm(fusion)
        if not alone:
            self._take_sum(fusion)
            self._take_relu(fusion)
        self._taken.update(node.name for node in fusion.nodes)
        return fusion

    def _next(self, fusion: Fusion) -> list[Node]:
        """The one node that reads the result, after any dropout that is off. Or else nothing."""
        path = [fusion.nodes[-1]]
        while len(path) == 1 or _is_idle_dropout(path[-1]):
            user, *others = self._users[path[-1].name] or [None]
            if user is None or others or user.name in self._taken:
                return []
            path.append(user)
        start, stop = self._positions[path[0].name], self._positions[path[-1].name]
        for node in self._nodes[start + 1 : stop]:
            if node.name in self._mutations.writers or node.op in operators.CONTROL_FLOW:
                return []
        return path[1:]

    def _fold_norm(self, fusion: Fusion) -> None:
        """The folded bias is passed in place of the norm's mean, which has the same shape."""
        convolution, path = fusion.nodes[0], self._next(fusion)
        [weight] = references(convolution.kwargs["weight"])
        geometry = packing.geometry(convolution)
        # Without an axis of rows, a norm's channels are not the convolution's.
        follows = path and convolution.name in self._batched
        if not follows or not self._is_foldable(path[-1], self._held[weight].shape[0]):
            settings = (0.0, geometry)
            fusion.derived[weight] = Derivation(kernels.folded_weight, (None, None), settings)
            return
        norm = path[-1].kwargs
        gain, shift, variance = (_name(norm.get(key)) for key in ("weight", "bias", "running_var"))
        [mean], epsilon = references(norm["running_mean"]), norm["eps"]
        others = (_name(fusion.bias), gain, shift, variance)
        fusion.derived = {
            weight: Derivation(kernels.folded_weight, (gain, variance), (epsilon, geometry)),
            mean: Derivation(kernels.folded_bias, others, (epsilon,)),
        }
        fusion.nodes, fusion.bias = fusion.nodes + path, Ref(mean)

    def _is_foldable(self, node: Node, channels: int) -> bool:
        given = node.kwargs
        if node.op != "aten.batch_norm.default" or given.get("training") is not False:
            return False
        vectors = [given.get("running_mean"), given.get("running_var")]
        vectors += filter(None, [given.get("weight"), given.get("bias")])
        return (
            isinstance(epsilon := given.get("eps"), float)
            and epsilon > 0
            and all(packing.is_vector(each, self._held, channels, "float32") for each in vectors)
            and len(self._users[references(given["running_mean"])[0]]) == 1
        )

    def _take_sum(self, fusion: Fusion) -> None:
        path = self._next(fusion)
        if not path or path[-1].op not in _SUMS or path[-1].kwargs.keys() != {"self", "other"}:
            return
        result = Ref([*fusion.nodes, *path][-2].name)
        first, second = path[-1].kwargs["self"], path[-1].kwargs["other"]
        if operators.writes_in_place(path[-1].op):
            if first != result:
                return
            fusion.in_place = True
        fusion.nodes, fusion.added = fusion.nodes + path, second if first == result else first

    def _take_relu(self, fusion: Fusion) -> None:
        if (path := self._next(fusion)) and path[-1].op in _RELUS:
            fusion.nodes, fusion.relu = fusion.nodes + path, True


def _is_idle_dropout(node: Node) -> bool:
    if node.op != "aten.dropout.default" or node.kwargs.get("train") is not False:
        return False
    return isinstance(chance := node.kwargs.get("p"), int | float) and 0 <= chance <= 1


def _with_four_axes(graph: Graph) -> set[str]:
    """The values that are sure to have at least four."""
    axes = [len(v.shape) for v in graph.variables] + [len(p.shape) for p in graph.signature.inputs]
    found = {value for value, count in zip(graph.body.inputs, axes, strict=True) if count >= 4}
    for node in graph.body.nodes:
        family, given = operators.family(node.op), node.kwargs
        if family in operators.ELEMENTWISE:
            sources = references(*given.values())
        elif family in _KEEPING_AXES:
            sources = references(*map(given.get, ("input", "self", "tensors")))
        else:
            sources = []
        size = given.get("size", given.get("shape"))
        is_reshaped = family in ("aten.view", "aten.reshape") and isinstance(size, list)
        if found.intersection(sources) or (is_reshaped and len(list(flattened([size]))) >= 4):
            found.add(node.name)
    return found


def _name(argument: Argument) -> str | None:
    return argument.name if isinstance(argument, Ref) else None
