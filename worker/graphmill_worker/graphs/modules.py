"""Builds a graph into an `fx.GraphModule` that takes its variables as arguments.

fx generates Python source from its nodes, so no string from the graph goes into one: names are
generated, keywords come from torch's schemas, and text arguments are attributes of the module.
"""

import keyword
import linecache
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import nodes, operators, packing
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.nodes import Argument, Block, Node
from graphmill_models.graph.precision import Lowering, operands, plan
from graphmill_worker.graphs import casts, guards, kernels
from graphmill_worker.graphs.fusions import Fusion, find_fusions
from graphmill_worker.graphs.mutations import find_mutations
from graphmill_worker.graphs.schemas import bind, resolve_arithmetic, resolve_operator
from graphmill_worker.graphs.substitutes import CPU_ATTENTION, callable_for
from graphmill_worker.torch_internals import OpOverload, forget_generated_source, is_script_builtin

aten = torch.ops.aten

_FOR_ANY_STRIDES = {
    aten.view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
"""A view that worked for the exporter can fail in another layout, or on another device."""


def build_module(
    graph: Graph,
    device: torch.device,
    precision: torch.dtype | None = None,
    packed: Collection[str] = (),
) -> fx.GraphModule:
    """Call it as `module(*variables, *inputs)` for a tuple of the signature's outputs.

    With a `precision`, pass the variables that its plan names in that dtype. Inputs and outputs
    keep the signature's dtypes. Each of the graph's nodes has its `name` and `layer` in `meta`.
    A check before one has `guard` there, and the operator as its name, for its errors to cite.
    `packed` names the values of the weights that are passed packed. Pass also what their fusions
    derive. A kernel's call goes by its product's name and layer, and has its `operator` in `meta`,
    as has a substitute's.
    """
    mutations = find_mutations(graph)
    lowering = plan(graph) if precision else Lowering()
    builder = _Builder(graph.body, device, precision, lowering)
    write_backs = []
    if mutations.needs_exported_strides:
        for value, variable in zip(graph.body.inputs, graph.variables, strict=False):
            if len(variable.shape) == 4:
                resident, written = builder.values[value], variable.name in mutations.written
                copy = builder.make_contiguous(value, always_copy=written)
                write_backs += [(resident, copy)] if written else []
        for value in graph.body.inputs[len(graph.variables) :]:
            builder.make_contiguous(value, always_copy=True)
    outputs = builder.add_nodes(find_fusions(graph, packed, mutations, lowering.products))
    for pair in write_backs:
        builder.call(aten.copy_.default, *(builder.call(aten.detach.default, t) for t in pair))
    return builder.module(tuple(outputs))


def release_module(module: fx.GraphModule) -> None:
    """Frees its generated source, which fx keeps for as long as the process lives."""
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        filename = type(part).forward.__code__.co_filename
        forget_generated_source(filename)
        linecache.cache.pop(filename, None)


def written_variables(graph: Graph) -> set[str]:
    """The variables that a run may change: in place, through a view, or as running statistics."""
    return find_mutations(graph).written


class _Builder:
    def __init__(
        self, block: Block, device: torch.device, precision: torch.dtype | None, lowering: Lowering
    ) -> None:
        self._block, self._device = block, device
        self._precision, self._lowering = precision, lowering
        self._graph = fx.Graph()
        self._attributes: dict[str, Any] = {}
        self.values: dict[str, fx.Node] = {}
        for position, name in enumerate(block.inputs):
            self.values[name] = self._graph.placeholder(f"arg{position}")
            self.values[name].meta.update(name=name, layer="")

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(target, args, kwargs)

    def make_contiguous(self, name: str, always_copy: bool) -> fx.Node:
        op = aten.clone.default if always_copy else aten.contiguous.default
        self.values[name] = self.call(op, self.values[name], memory_format=torch.contiguous_format)
        return self.values[name]

    def add_nodes(self, fusions: Collection[Fusion] = ()) -> list[Any]:
        """Returns the block's outputs."""
        fused = {node.name: fusion for fusion in fusions for node in fusion.nodes}
        for last in self._block.nodes:
            if (fusion := fused.get(last.name)) is None:
                node, made = last, self._node(last)
            elif last is fusion.nodes[-1]:
                node, made = fusion.nodes[0], self._kernel(fusion)
            else:
                continue
            made.meta.update(name=node.name, layer=node.layer, recomputed=node.recomputed)
            if node.name in self._lowering.products or node.name in self._lowering.lookups:
                made = self._cast(node, casts.raised, made, self._unlowered_operand(node))
            self.values[last.name] = made
        return [self._argument(output) for output in self._block.outputs]

    def module(self, result: Any) -> fx.GraphModule:
        self._graph.output(result)
        # What the builder added itself, such as a cast, is named too: meta is never missing.
        for node in self._graph.nodes:
            node.meta.setdefault("name", node.name)
            node.meta.setdefault("layer", "")
        return fx.GraphModule(self._attributes, self._graph)

    def _node(self, node: Node) -> fx.Node:
        if node.op in operators.CONTROL_FLOW:
            return self._control_flow(node)
        if node.op == operators.GETITEM or node.op in operators.ARITHMETIC:
            function, args = resolve_arithmetic(node.op), [*map(self._argument, node.args)]
            if function is operator.pow and isinstance(args[0], int | float):
                # fx writes `-1 ** n`, which Python reads as `-(1 ** n)`.
                args[0] = self.call(operator.pos, args[0])
            return self.call(function, *args)
        if any(map(keyword.iskeyword, node.op.split("."))):
            raise InvalidGraph(f"fx cannot write a call of {node.op}; for random_, use randint")
        op = resolve_operator(node.op)
        if is_script_builtin(op):
            # Some crash, as `remainder.int` does on 0. An export writes `operator.mod`.
            raise InvalidGraph(f"{op} is TorchScript's, and not an operator on tensors")
        given = self._given(node)
        positional, keywords = bind(op, given, self._device)
        for check, arguments in guards.checks_for(op, given, self._device):
            self.call(check, *arguments).meta.update(name=str(op), layer=node.layer, guard=True)
        first_only = operators.family(node.op) == CPU_ATTENTION and self._reads_first_only(node)
        target = callable_for(_FOR_ANY_STRIDES.get(op, op), self._device, first_only)
        made = self._graph.call_function(target, positional, keywords)
        if not isinstance(target, OpOverload):
            made.meta["operator"] = node.op
        return made

    def _reads_first_only(self, node: Node) -> bool:
        """Whether the block reads no result of this node but the first."""
        read = set(nodes.references(*self._block.outputs))
        for user in reversed(self._block.nodes):
            is_unpacking = user.op == operators.GETITEM and user.args[0] == nodes.Ref(node.name)
            if not is_unpacking or (user.args[1] != 0 and user.name in read):
                read.update(nodes.references(*user.arguments()))
        return node.name not in read

    def _kernel(self, fusion: Fusion) -> fx.Node:
        node = fusion.nodes[0]
        given = self._given(node)
        after = self._argument(fusion.added), fusion.in_place, fusion.relu
        if product := packing.PRODUCTS.get(node.op):
            made = self.call(kernels.linear, *map(given.get, product[:3]), *after)
        else:
            bias, geometry = self._argument(fusion.bias), tuple(packing.geometry(node) or ())
            arguments = given.get("input"), given["weight"], bias, geometry
            made = self.call(kernels.convolution, *arguments, *after)
        made.meta["operator"] = node.op
        return made

    def _given(self, node: Node) -> dict[str, Any]:
        given = {name: self._argument(argument) for name, argument in node.kwargs.items()}
        if node.name in self._lowering.products:
            for name in operands(node):
                if not self._lowering.values.issuperset(nodes.references(node.kwargs[name])):
                    lowering = given[name], self._precision, given.get("attn_mask")
                    given[name] = self._cast(node, casts.lowered, *lowering)
        return given

    def _unlowered_operand(self, node: Node) -> fx.Node | None:
        if node.name in self._lowering.lookups:
            return None
        used = nodes.references(*(node.kwargs[name] for name in operands(node)))
        return next((self.values[name] for name in used if name not in self._lowering.values), None)

    def _cast(self, node: Node, cast: Callable[..., Any], *args: Any) -> fx.Node:
        made = self.call(cast, *args)
        made.meta["layer"] = node.layer
        return made

    def _control_flow(self, node: Node) -> fx.Node:
        name = node.op.partition(".")[2]
        args: list[Any] = [
            self._subgraph(
                argument,
                self._lowering.blocks.get((node.name, position), Lowering()),
                is_predicate=name == "while_loop" and position == 0,
            )
            if isinstance(argument, Block)
            else self._argument(argument)
            for position, argument in enumerate(node.args)
        ]
        if name == "wrap_with_autocast":
            dtype, enabled, body, passed = args
            args = [self._device.type, dtype, enabled, False, body, *passed]
        elif name in ("cond", "while_loop"):
            args = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
        elif name == "scan":
            args[-1] = tuple(args[-1])
        return self.call(getattr(torch.ops.higher_order, name), *args)

    def _subgraph(self, block: Block, lowering: Lowering, is_predicate: bool) -> fx.Node:
        builder = _Builder(block, self._device, self._precision, lowering)
        outputs = builder.add_nodes()
        return self._attribute(
            builder.module(outputs[0] if is_predicate and outputs else tuple(outputs))
        )

    def _attribute(self, value: str | fx.GraphModule) -> fx.Node:
        name = f"attribute{len(self._attributes)}"
        self._attributes[name] = value
        return self._graph.get_attr(name)

    def _argument(self, argument: Argument | list[Any]) -> Any:
        match argument:
            case nodes.Ref(name):
                return self.values[name]
            case list():
                return [self._argument(item) for item in argument]
            case str():
                return self._attribute(argument)
            case nodes.NonFinite(value):
                return float(value)
            case nodes.Complex(real, imag):
                return complex(self._argument(real), self._argument(imag))
            case nodes.DType(name) | nodes.MemoryFormat(name):
                return getattr(torch, name)
            case nodes.Device():
                return self._device
        return argument
