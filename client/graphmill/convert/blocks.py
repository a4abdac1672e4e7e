"""From an export's nodes to Graphmill's."""

import math
import re
from typing import Any, Literal, NamedTuple

import msgspec

from graphmill.convert import exports
from graphmill.convert.autocasts import IdleAutocast, idle_autocast
from graphmill.convert.exports import Body, Choice, ExportedNode
from graphmill.convert.trees import Names
from graphmill_models import limits
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import operators, precision, validation
from graphmill_models.graph.nodes import (
    Argument,
    Block,
    Complex,
    Device,
    DType,
    MemoryFormat,
    Node,
    NonFinite,
    Ref,
    flattened,
)

_SET_GRAD = "higher_order.wrap_with_set_grad_enabled"
_AUTOCAST = "higher_order.wrap_with_autocast"

_DROPPED = {"aten._assert_tensor_metadata.default"}
"""It pins the exporter's device, dtypes and strides, which a worker is free to change."""

_EQUIVALENTS: dict[str, tuple[str, dict[str, str | None]]] = {
    "aten._unsafe_index.Tensor": ("aten.index.Tensor", {}),
    "aten._unsafe_index_put.default": ("aten.index_put.default", {}),
    "aten._unsafe_view.default": ("aten.view.default", {}),
    "aten.detach_.default": ("aten.detach.default", {}),
    "aten.empty.memory_format": ("aten.zeros.default", {"memory_format": None}),
    "aten.empty_like.default": ("aten.zeros_like.default", {}),
    "aten.empty_permuted.default": ("aten.zeros.default", {"physical_layout": None}),
    "aten.empty_strided.default": ("aten.zeros.default", {"stride": None}),
    "aten.new_empty.default": ("aten.new_zeros.default", {}),
    "aten.new_empty_strided.default": ("aten.new_zeros.default", {"stride": None}),
    "aten.unsafe_chunk.default": ("aten.chunk.default", {}),
    "aten.unsafe_split.Tensor": ("aten.split.Tensor", {}),
    "aten.unsafe_split_with_sizes.default": ("aten.split_with_sizes.default", {}),
    "builtins.abs": ("operator.abs", {}),
    "prims.convert_element_type.default": ("aten._to_copy.default", {"a": "self"}),
    "torch._sym_sqrt": ("torch.sym_sqrt", {}),
}
"""The allowed operator to call instead, and which arguments it renames or lacks."""

_MEMORY_FORMATS = {
    1: MemoryFormat("contiguous_format"),
    2: MemoryFormat("channels_last"),
    3: MemoryFormat("channels_last_3d"),
    4: MemoryFormat("preserve_format"),
}
_NON_FINITE: dict[str, Literal["inf", "-inf", "nan"]] = {
    "Infinity": "inf",
    "-Infinity": "-inf",
    "NaN": "nan",
}
_WRAPPERS = frozenset(
    f"as_{kind}"
    for kind in """
        bool bools int ints int_lists nested_tensors optional_tensor optional_tensors sym_bool
        sym_bools sym_float sym_floats sym_int sym_ints tensor tensors
    """.split()  # noqa: SIM905
)


class NodeContext(NamedTuple):
    device: str
    """The kind of device that the model was exported on."""
    warnings: list[str]
    """Those of the whole export, so far."""
    layer: str = ""
    depth: int = 0
    autocast: bool = False
    exact: bool = False
    """Inside `autocast(enabled=False)`, for whichever device."""
    idle: IdleAutocast | None = None


class Writer:
    """A block in the making."""

    def __init__(self) -> None:
        self._inputs: list[str] = []
        self._nodes: list[Node] = []
        self._names = Names()
        self.recomputed = 0
        """The mark for the nodes that are added next."""

    def input(self, name: str) -> Ref:
        self._inputs.append(self._names.claim(name))
        return Ref(self._inputs[-1])

    def add(self, node: Node) -> Ref:
        name = self._names.claim(node.name)
        self._nodes.append(msgspec.structs.replace(node, name=name, recomputed=self.recomputed))
        return Ref(name)

    def aten(self, operator: str, layer: str = "", /, **kwargs: Argument) -> Ref:
        name = operator.partition(".")[0]
        return self.add(Node(name, f"aten.{operator}", kwargs=kwargs, layer=layer))

    def block(self, outputs: list[Argument]) -> Block:
        return Block(self._inputs, self._nodes, outputs)


def value_name(choice: object) -> str | None:
    """The name of the value that an argument stands for, unless it is a literal or a list."""
    match choice:
        case {"name": str(name)} | {"as_name": str(name)}:
            return name
        case dict() if len(choice) == 1 and _WRAPPERS.issuperset(choice):
            return value_name(*choice.values())
    return None


class Scope:
    """Copies one of an export's bodies into a writer, given what its inputs are there."""

    def __init__(self, writer: Writer, body: Body, inputs: list[Any], context: NodeContext) -> None:
        if context.depth > limits.GRAPH_NESTING:
            raise InvalidGraph(validation.TOO_DEEP)
        if len(inputs) != len(body.inputs):
            raise InvalidGraph("the export passes a block the wrong inputs; export it again")
        self._writer, self._body, self._context = writer, body, context
        self._values: dict[str | None, Argument] = dict(
            zip(map(value_name, body.inputs), inputs, strict=True)
        )
        self._written_in_place: dict[Ref, Ref] = {}
        for call in body.nodes:
            writer.recomputed = _recomputed(call)
            self._translate(call)
        self.outputs: list[Argument] = [self._argument(output) for output in body.outputs]

    def _translate(self, call: ExportedNode) -> None:
        op = call.target.removeprefix("torch.ops.").replace("_operator.", "operator.", 1)
        if op in _DROPPED:
            return None
        op, renamed = _EQUIVALENTS.get(op, (op, {}))
        layer = _layer(call) or self._context.layer
        name = call.name or next(filter(None, map(value_name, call.outputs)), op.split(".")[-1])
        given = [argument.arg for argument in call.inputs]
        if op in (_SET_GRAD, _AUTOCAST):
            return self._wrapper(call, Node(name, op, layer=layer), given)
        if op in operators.CONTROL_FLOW:
            inner = self._context._replace(layer=layer, depth=self._context.depth + 1)
            args = [_block(a, inner) if "as_graph" in a else self._argument(a) for a in given]
            return self._unpack(self._writer.add(Node(name, op, args, layer=layer)), call, layer)
        if op == "torch.sym_sum":
            return self._sum(call, Node(name, "operator.add", layer=layer), given)
        if op in operators.ARITHMETIC:
            # `round(x)` is recorded as `round(x, None)`.
            args = [self._argument(argument) for argument in given if "as_none" not in argument]
            node = Node(name, op, args, layer=layer)
        elif operators.is_allowed(op) or operators.is_custom(op):
            kwargs = {
                key: self._argument(argument.arg)
                for argument in call.inputs
                if (key := renamed.get(argument.name, argument.name))
            }
            exact = operators.family(op) in precision.PRODUCTS and self._is_kept_exact(call)
            node = Node(name, op, [], kwargs, layer, self._gives_default_float(call), exact)
        else:
            where = f"layer {layer!r}" if layer else "the model"
            raise InvalidGraph(validation.refusal(op, where))
        return self._add(node, call)

    def _is_kept_exact(self, product: ExportedNode) -> bool:
        """Also warns of a lower precision that the model asks for here, and does not get."""
        context = self._context
        if context.idle is None:
            return context.exact
        warning = context.idle.warning(product, context.device)
        if warning and warning not in context.warnings:
            context.warnings.append(warning)
        return not context.idle.is_on(product)

    def _add(self, node: Node, call: ExportedNode) -> None:
        if isinstance(message := node.kwargs.get("assert_msg"), str):
            plain = validation.UNSAFE_CHARACTER.sub("", message)
            node.kwargs["assert_msg"] = plain[: validation.TEXT_LENGTH]
        result = self._writer.add(node)
        target = node.kwargs.get("self")
        if operators.writes_in_place(node.op) and isinstance(target, Ref):
            self._written_in_place[result] = self._written_in_place.get(target, target)
        match call.outputs:
            case [{"as_tensors": list(parts)}]:
                self._bind_parts(result, parts, node.layer)
            case [only]:
                self._values[value_name(only)] = result
            case parts:
                self._bind_parts(result, parts, node.layer)

    def _sum(self, call: ExportedNode, addition: Node, given: list[Choice]) -> None:
        total: Argument = 0
        for term in flattened(map(self._argument, given)):
            total = self._writer.add(msgspec.structs.replace(addition, args=[total, term]))
        for output in call.outputs:
            self._values[value_name(output)] = total

    def _wrapper(self, call: ExportedNode, node: Node, given: list[Choice]) -> None:
        """A `with` statement for gradients or autocast. Most become ordinary nodes."""
        inner = self._context._replace(layer=node.layer, depth=self._context.depth + 1)
        match given:
            case [{"as_bool": bool(enabled)}, graph, *operands] if node.op == _SET_GRAD:
                self._inline(call, graph, operands, inner, detach=not enabled)
            case [{"as_string": device}, dtype, {"as_bool": bool(enabled)}, _, graph, *operands]:
                idle = idle_autocast(device, self._argument(dtype), enabled)
                inner = inner._replace(
                    exact=not enabled, idle=idle if device != inner.device else None
                )
                if device != inner.device or not (enabled or inner.autocast):
                    return self._inline(call, graph, operands, inner, detach=False)
                block = _block(graph, inner._replace(autocast=enabled))
                values = [self._argument(operand) for operand in operands]
                args = [self._argument(dtype), enabled, block, values]
                result = self._writer.add(msgspec.structs.replace(node, args=args))
                self._unpack(result, call, node.layer)
            case _:
                raise InvalidGraph(f"the export has a malformed {node.op}; export it again")
        return None

    def _inline(
        self,
        call: ExportedNode,
        graph: Choice,
        operands: list[Choice],
        inner: NodeContext,
        detach: bool,
    ) -> None:
        """Detaching its operands is `no_grad`, and leaves each node in view of dumps."""
        inputs, originals = [], {}
        for operand in operands:
            value = self._argument(operand)
            if detach and "as_tensor" in operand:
                original, value = (
                    value,
                    self._writer.aten("detach.default", inner.layer, self=value),
                )
                originals[value] = original
            inputs.append(value)
        scope = Scope(self._writer, _body(graph), inputs, inner)
        for output, value in zip(_results(call), scope.outputs, strict=False):
            # A tensor that was changed in place is still the one that carries the gradient.
            if isinstance(value, Ref):
                value = originals.get(scope._written_in_place.get(value, value), value)
            self._values[value_name(output)] = value

    def _unpack(self, result: Ref, call: ExportedNode, layer: str) -> None:
        """Control flow always gives a flat tuple here, whatever it gave in the export."""
        self._bind_parts(result, _results(call), layer)

    def _bind_parts(self, whole: Ref, parts: list[Any], layer: str) -> None:
        for index, part in enumerate(parts):
            name = value_name(part)
            node = Node(name or "getitem", operators.GETITEM, [whole, index], layer=layer)
            match part:
                case {"as_tensors": list(inner)}:
                    self._bind_parts(self._writer.add(node), inner, layer)
                case _ if name and "_unused_" not in name:
                    self._values[name] = self._writer.add(node)

    def _gives_default_float(self, call: ExportedNode) -> bool:
        def dtypes(choices: list[Any]) -> list[str]:
            metas = (self._body.tensor_values.get(name) for name in _value_names(choices))
            return [exports.dtype_name(meta.dtype) for meta in metas if meta]

        return (
            any("as_tensor" in output for output in call.outputs)
            and dtypes(call.outputs) == ["float32"]
            and not any("as_scalar_type" in argument.arg for argument in call.inputs)
            and not any("float" in dtype for dtype in dtypes([a.arg for a in call.inputs]))
        )

    def _argument(self, choice: object) -> Any:
        match choice:
            case int():
                return choice
            case list():
                return [self._argument(item) for item in choice]
            case {"name": str(name)} | {"as_name": str(name)}:
                if name not in self._values:
                    raise InvalidGraph(f"the export uses {name!r} before defining it")
                return self._values[name]
            case dict() if len(choice) == 1 and _WRAPPERS.issuperset(choice):
                return self._argument(*choice.values())
        return _literal(choice)


def _literal(choice: object) -> Any:
    match choice:
        case {"as_none": _} | {"as_layout": exports.STRIDED}:
            return None
        case {"as_float": value} | {"as_floats": value} | {"as_float_lists": value}:
            return _float(value)
        case {"as_string": str() as value} | {"as_strings": list() as value}:
            return value
        case {"as_complex": {"real": real, "imag": imag}}:
            return Complex(_float(real), _float(imag))
        case {"as_scalar_type": int(code)}:
            return DType(exports.dtype_name(code))
        case {"as_memory_format": int(code)} if code in _MEMORY_FORMATS:
            return _MEMORY_FORMATS[code]
        case {"as_device": _}:
            return Device()
        case {"as_layout": _}:
            raise InvalidGraph("the model makes a sparse tensor; write it with dense tensors")
    raise InvalidGraph(
        f"the model passes an operator {str(choice)[:80]}; expected tensors, numbers, text or "
        "lists of them"
    )


def _float(value: object) -> Any:
    match value:
        case list():
            return [_float(item) for item in value]
        case str() if value in _NON_FINITE:
            return NonFinite(_NON_FINITE[value])
        case int() | float() if abs(value) < math.inf:
            return value
    raise InvalidGraph(f"the export has {str(value)[:80]} where a number belongs; export it again")


def _value_names(choices: list[Any]) -> list[str]:
    found = []
    for choice in choices:
        match choice:
            case {"as_tensors": list(items)} | {"as_optional_tensors": list(items)}:
                found += _value_names(items)
            case _ if name := value_name(choice):
                found.append(name)
    return found


def _results(call: ExportedNode) -> list[Any]:
    flat: list[Any] = []
    for output in call.outputs:
        parts = output.get("as_tensors")
        flat += parts if isinstance(parts, list) else [output]
    return flat


def _layer(call: ExportedNode) -> str:
    """The stack reads `key,path,class;key,path,class`, innermost last."""
    entry = call.metadata.nn_module_stack.rpartition(";")[2].split(",")
    path = entry[1] if len(entry) > 2 else ""
    # Export gives this made-up path to the nodes that its own passes add.
    return "" if path == "_empty_nn_module_stack_from_metadata_hook" else path


def _recomputed(call: ExportedNode) -> int:
    found = re.search(rf'"{exports.RECOMPUTED}": (\d{{1,9}})', call.metadata.custom)
    return int(found[1]) if found else 0


def _body(choice: Choice) -> Body:
    match choice:
        case {"as_graph": {"graph": graph}}:
            return msgspec.convert(graph, Body)
    raise InvalidGraph("the export has a malformed block; export it again")


def _block(choice: Choice, context: NodeContext) -> Block:
    body, writer = _body(choice), Writer()
    inputs = [writer.input(value_name(given) or "constant") for given in body.inputs]
    return writer.block(Scope(writer, body, inputs, context).outputs)
