"""Which of a graph's weights can be held packed, as a processor's fastest kernels read them.

The plain kernels rearrange a weight at every call. A packed one serves no other operator.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

from graphmill_models.graph.graphs import Graph, Variable
from graphmill_models.graph.nodes import Argument, Block, Node, Ref, references

PackedLayout = Literal["packed", "packed_transposed"]

FEWEST_VALUES = 2**17
"""In one linear layer, or in all of a graph's convolutions. Below it, a call costs more."""
NARROWEST = 64
"""A packed matrix is filled up to blocks of this width, so a narrower one would be mostly fill."""


class Product(NamedTuple):
    """What an operator calls the arguments of a linear layer."""

    input: str
    weight: str
    bias: str
    layout: PackedLayout


PRODUCTS = {
    "aten.linear.default": Product("input", "weight", "bias", "packed"),
    "aten.addmm.default": Product("mat1", "mat2", "self", "packed_transposed"),
}
CONVOLUTIONS = ("aten.conv2d.default", "aten.convolution.default")


class Geometry(NamedTuple):
    """Of a convolution over two axes."""

    padding: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def packable(graph: Graph) -> dict[str, PackedLayout]:
    """The variables that are worth packing, and that would then need no plain copy."""
    held, used_by = variables_by_value(graph), users(graph.body)
    linear: dict[str, PackedLayout] = {}
    convolved: dict[str, int] = {}
    for value, weight in held.items():
        nodes, size = used_by[value], math.prod(weight.shape)
        products = [PRODUCTS[n.op] for n in nodes if n and linear_weight(n, held) == value]
        if len(set(products)) == 1 and len(products) == len(nodes):
            once_each = len({node.name for node in nodes if node}) == len(nodes)
            is_large = size >= FEWEST_VALUES and min(weight.shape) >= NARROWEST
            if once_each and is_large and weight.dtype in ("float32", "bfloat16"):
                linear[weight.name] = products[0].layout
        elif len(nodes) == 1 and nodes[0] and _convolution_weight(nodes[0], held) == value:
            convolved[weight.name] = size
    if sum(convolved.values()) < FEWEST_VALUES:
        return linear
    return linear | dict.fromkeys(convolved, "packed")


def linear_values(graph: Graph) -> int:
    """How many weights a position is multiplied by, if it goes through every linear layer."""
    held = variables_by_value(graph)
    weights = filter(None, (linear_weight(node, held) for node in graph.body.nodes))
    return sum(math.prod(held[weight].shape) for weight in weights)


def variables_by_value(graph: Graph) -> dict[str, Variable]:
    return dict(zip(graph.body.inputs, graph.variables, strict=False))


def users(block: Block) -> defaultdict[str, list[Node | None]]:
    """For each value, a node for each time that it is read, and None for each output that it is."""
    found = defaultdict[str, list[Node | None]](list)
    for node in block.nodes:
        for value in references(*node.arguments()):
            found[value].append(node)
    for value in references(*block.outputs):
        found[value].append(None)
    return found


def linear_weight(node: Node, held: Mapping[str, Variable]) -> str | None:
    """If the node is a plain linear layer, whose weight and bias are variables."""
    if (product := PRODUCTS.get(node.op)) is None or not node.kwargs.keys() <= set(product[:3]):
        return None
    weight, bias = node.kwargs.get(product.weight), node.kwargs.get(product.bias)
    if not isinstance(weight, Ref) or weight.name not in held:
        return None
    if len(shape := held[weight.name].shape) != 2 or 0 in shape:
        return None
    width = shape[product.layout == "packed_transposed"]
    fits = bias is None or is_vector(bias, held, width, held[weight.name].dtype)
    return weight.name if fits else None


def geometry(node: Node) -> Geometry | None:
    """If the node is a plain convolution over two axes, with constant settings."""
    given = node.kwargs
    known = {"input", "weight", "bias", "transposed", "output_padding", *Geometry._fields}
    if node.op not in CONVOLUTIONS or given.get("transposed") or not given.keys() <= known:
        return None
    padding, groups = _pair(given.get("padding", 0), least=0), given.get("groups", 1)
    stride, dilation = (_pair(given.get(name, 1), least=1) for name in ("stride", "dilation"))
    if padding and stride and dilation and type(groups) is int and groups > 0:
        return Geometry(padding, stride, dilation, groups)
    return None


def is_vector(argument: Argument, held: Mapping[str, Variable], size: int, dtype: str) -> bool:
    variable = held.get(argument.name) if isinstance(argument, Ref) else None
    return variable is not None and (variable.shape, variable.dtype) == ((size,), dtype)


def _convolution_weight(node: Node, held: Mapping[str, Variable]) -> str | None:
    weight, bias = node.kwargs.get("weight"), node.kwargs.get("bias")
    if not (found := geometry(node)) or not isinstance(weight, Ref) or weight.name not in held:
        return None
    shape, dtype = held[weight.name].shape, held[weight.name].dtype
    if len(shape) != 4 or 0 in shape or shape[0] % found.groups or dtype != "float32":
        return None
    return weight.name if bias is None or is_vector(bias, held, shape[0], dtype) else None


def _pair(argument: Argument, least: int) -> tuple[int, int] | None:
    given = argument if isinstance(argument, list) else [argument]
    sizes = [size for size in given if type(size) is int and least <= size < 2**15]
    return (sizes[0], sizes[-1]) if len(sizes) == len(given) in (1, 2) else None
