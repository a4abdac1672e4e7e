"""Which parts of a graph compute in a lower precision, when it asks for one.

Nearly all of a model's time and memory go to its matrix products, and little else gains from 16
bits. Positions, norms and softmaxes lose much: bf16 cannot tell 256 from 257. So only products are
lowered, and each gives float32 again. Even a product stays exact where the model shows that it
should, in one of three ways:

- A factor is made of integers, buffers and constants alone, as positions and `inv_freq` are.
- The model cast every factor to float32 itself, as in `q.float() @ k.float().mT`.
- The model turned autocast off around it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum

from msgspec.structs import replace

from graphmill_models.graph import operators
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.nodes import Argument, Block, DType, Node, Ref, control_flow, references


def _aten(names: str) -> list[str]:
    return [f"aten.{name}" for name in names.split()]


PRODUCTS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    **dict.fromkeys(operators.CONVOLUTIONS, (("input", "weight"), ("bias",))),
    **dict.fromkeys(_aten("mm bmm"), (("self", "mat2"), ())),
    **dict.fromkeys(_aten("gru lstm rnn_relu rnn_tanh"), (("input", "params"), ("hx",))),
    **dict.fromkeys(
        _aten("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell"),
        (("input", "w_ih", "w_hh"), ("hx", "b_ih", "b_hh")),
    ),
    **dict.fromkeys(
        _aten("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu"),
        (("query", "key", "value"), ()),
    ),
    operators.ATTENTION: (("query", "key", "value"), ("bias",)),
    "aten.addmm": (("mat1", "mat2"), ("self",)),
    "aten.bilinear": (("input1", "input2", "weight"), ("bias",)),
    "aten.einsum": (("tensors",), ()),
    "aten.linear": (("input", "weight"), ("bias",)),
    "aten.matmul": (("self", "other"), ()),
}
"""Each with its factors, and the other arguments that must share their dtype."""

_SELECTIONS = frozenset(
    _aten("""
        alias chunk contiguous detach embedding expand index index_select permute reshape select
        slice split split_with_sizes squeeze t transpose unbind unsqueeze view numpy_T mT
    """)
) | {operators.GETITEM}
"""These only pick or rearrange the values of their first argument."""

_COUNTS = frozenset(
    _aten("""
        argmax argmin argsort eq full_like ge gt le lt ne new_full new_ones new_zeros nonzero
        ones_like sym_numel sym_size zeros_like
    """)
)
"""These give sizes, indices, masks or constants, whatever they are given."""

_SHAPED_LIKE_ANOTHER = frozenset(_aten("expand_as reshape_as type_as view_as"))

_AUTOCAST = "higher_order.wrap_with_autocast"


class _Origin(IntEnum):
    """What a value is made from. A mixture counts as the greatest of its parts."""

    COUNTED = 0
    """Integers, buffers and constants."""
    CAST = 1
    """What the model has cast to float32."""
    LEARNED = 2
    """Parameters and float inputs."""


@dataclass
class Lowering:
    """For one block."""

    products: set[str] = field(default_factory=set)
    """The nodes whose arguments are lowered, and whose results are raised again."""
    lookups: set[str] = field(default_factory=set)
    """The embeddings of a lowered table, whose results are raised."""
    values: set[str] = field(default_factory=set)
    """The variables that are held lowered, and their views."""
    blocks: dict[tuple[str, int], "Lowering"] = field(default_factory=dict)
    """For the blocks of control flow, by node and position among its arguments."""
    variables: frozenset[str] = frozenset()
    """The same variables, by their own names."""


def plan(graph: Graph) -> Lowering:
    learned = [variable.kind == "parameter" for variable in graph.variables]
    learned += ["float" in port.dtype for port in graph.signature.inputs]
    found = _plan_block(graph.body, [_Origin.LEARNED if x else _Origin.COUNTED for x in learned])
    parameters = {
        value: variable.name
        for value, variable in zip(graph.body.inputs, graph.variables, strict=False)
        if (variable.kind, variable.dtype) == ("parameter", "float32")
    }
    _hold_lowered(graph.body, found, set(parameters))
    found.variables = frozenset(parameters[value] for value in found.values & parameters.keys())
    return found


def operands(node: Node) -> list[str]:
    """The arguments of a product that are lowered."""
    factors, others = PRODUCTS[operators.family(node.op)]
    return [name for name in (*factors, *others) if references(node.kwargs.get(name))]


def unmarked(block: Block) -> Block:
    """Without any node's `exact` or `recomputed`, as version 0.1 wrote it."""

    def plain(node: Node) -> Node:
        args = [unmarked(arg) if isinstance(arg, Block) else arg for arg in node.args]
        return replace(node, args=args, exact=False, recomputed=0)

    return replace(block, nodes=list(map(plain, block.nodes)))


def _plan_block(block: Block, inputs: list[_Origin]) -> Lowering:
    found, sources = Lowering(), dict(zip(block.inputs, inputs, strict=True))

    def sources_of(*arguments: Argument) -> list[_Origin]:
        return [sources[name] for name in references(*arguments)]

    for node in block.nodes:
        family = operators.family(node.op)
        if family in PRODUCTS and not node.exact:
            factors = sources_of(*map(node.kwargs.get, PRODUCTS[family][0]))
            if factors and min(factors) > _Origin.COUNTED and max(factors) == _Origin.LEARNED:
                found.products.add(node.name)
        # Under its own autocast, a model has chosen every precision already.
        if node.op in operators.CONTROL_FLOW and node.op != _AUTOCAST:
            _, given = control_flow(node)
            passed = [max(sources_of(operand), default=_Origin.COUNTED) for operand in given]
            for at, inner in enumerate(node.args):
                if isinstance(inner, Block):
                    found.blocks[node.name, at] = _plan_block(inner, passed)
        only_self = family in _SHAPED_LIKE_ANOTHER or family == "aten.to"
        parts = sources_of(node.kwargs.get("self")) if only_self else sources_of(*node.arguments())
        sources[node.name] = _source(node, max(parts, default=_Origin.COUNTED))
    return found


def _source(node: Node, made_from: _Origin) -> _Origin:
    dtype = node.kwargs.get("dtype")
    whole = isinstance(dtype, DType) and ("int" in dtype.name or dtype.name == "bool")
    if whole or node.default_float or operators.family(node.op) in _COUNTS:
        return _Origin.COUNTED
    return min(made_from, _Origin.CAST) if dtype == DType("float32") else made_from


def _hold_lowered(body: Block, found: Lowering, parameters: set[str]) -> None:
    """A parameter is held lowered if nothing reads it but lowered products and embeddings."""
    origins = {value: value for value in parameters}
    lookups: dict[str, list[str]] = defaultdict(list)
    exact = set(references(*body.outputs))
    for node in body.nodes:
        family = operators.family(node.op)
        first = next(node.arguments(), None) if node.args else _selected(node)
        if family in _SELECTIONS and isinstance(first, Ref) and first.name in origins:
            if family == "aten.embedding":
                lookups[origins[first.name]].append(node.name)
            else:
                origins[node.name] = origins[first.name]
        # Only a run shows whether masked attention is lowered, since that goes by the mask's dtype.
        elif node.name in found.products and not node.kwargs.get("attn_mask"):
            lowered = operands(node)
            exact.update(references(*(v for k, v in node.kwargs.items() if k not in lowered)))
        else:
            exact.update(references(*node.arguments()))
    kept = {origins[value] for value in exact if value in origins}
    found.values = {value for value, origin in origins.items() if origin not in kept}
    found.lookups = {node for table in lookups.keys() - kept for node in lookups[table]}


def _selected(node: Node) -> Argument:
    return node.kwargs.get("self", node.kwargs.get("weight"))
