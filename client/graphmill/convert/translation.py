"""From an export to a graph and its weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec

from graphmill.convert import exports, trees
from graphmill.convert.blocks import NodeContext, Scope, Writer, value_name
from graphmill.convert.exports import Choice, Export, TensorMeta, Weight
from graphmill.convert.shapes import ExportedInput, Shapes
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs, validation
from graphmill_models.graph.expressions import Expression, FunctionCall, text
from graphmill_models.graph.graphs import Graph, Variable, WrongGradients
from graphmill_models.graph.nodes import Argument, DType, Node, Ref
from graphmill_models.graph.signatures import Port
from graphmill_models.tensors import digest

_INCONSISTENT = "the export's signature does not match its graph; export the model again"

_CHECKABLE_IN_A_RUN = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "==": "eq",
    "!=": "ne",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
    "and": "and_",
    "or": "or_",
}


@dataclass(frozen=True)
class Converted:
    graph: Graph
    weights: dict[str, Callable[[], memoryview]]
    """For each variable, a function that reads its row-major bytes."""
    warnings: list[str] = field(default_factory=list)
    wrong_gradients: list[WrongGradients] = field(default_factory=list)


def translate(export: Export) -> Converted:
    try:
        converted = _Translation(export).converted()
        data = graphs.encode(converted.graph)
    except (msgspec.ValidationError, RecursionError, OverflowError, ValueError) as error:
        raise InvalidGraph(f"the export is malformed ({error}); export it again") from None
    # Which custom operators may run is for the server to say.
    graph = validation.parse(data, graphs.custom_operators(converted.graph))
    return replace(converted, graph=graph)


class _Translation:
    def __init__(self, export: Export) -> None:
        self.export = export
        self.writer = Writer()
        self.variables: dict[Ref, Variable] = {}
        self.weights: dict[str, Callable[[], memoryview]] = {}
        self.by_name: dict[str, Ref] = {}
        self.by_place: dict[object, Ref] = {}

    def converted(self) -> Converted:
        body, specs = self.export.body, self.export.roles.input_specs
        if len(specs) != len(body.inputs):
            raise InvalidGraph(_INCONSISTENT)
        values: list[Argument] = [self._variable(spec) for spec in specs]
        arguments = [at for at, value in enumerate(values) if value is None]
        leaves = trees.input_leaves(self.export)
        if len(leaves) != len(arguments):
            raise InvalidGraph(_INCONSISTENT)
        inputs = {
            at: given
            for at, leaf in zip(arguments, leaves, strict=True)
            if (given := self._input(body.inputs[at], leaf))
        }
        shapes = Shapes(self.export, list(inputs.values()))
        received = self._receive(shapes)
        for at, given in inputs.items():
            values[at] = received[given.leaf.name]
        devices = {meta.device.type for meta in body.tensor_values.values()} - {"cpu"}
        context = NodeContext(min(devices, default="cpu"), [])
        scope = Scope(self.writer, body, values, context)
        outputs = self._outputs(scope.outputs, shapes)
        graph = Graph(
            signature=shapes.signature([port for port, _ in outputs]),
            variables=list(self.variables.values()),
            body=self.writer.block([value for _, value in outputs]),
        )
        return Converted(graph, self.weights, context.warnings)

    def _variable(self, spec: Choice) -> Ref | None:
        """The variable that an input of the export is, or None for a caller's argument."""
        match spec:
            case {"user_input": _} | {"constant_input": _}:
                return None
            case {"parameter": {"parameter_name": str(name)}}:
                weight = self._weight(name)
                facts = Variable(
                    name, weight.dtype, weight.shape, "parameter", weight.requires_grad, True
                )
            case {"buffer": {"buffer_name": str(name), "persistent": bool(persistent)}}:
                weight = self._weight(name)
                facts = Variable(name, weight.dtype, weight.shape, "buffer", False, persistent)
            case {"tensor_constant": {"tensor_constant_name": str(name)}}:
                weight = self._weight(name)
                name = _constant_name(name, weight)
                facts = Variable(name, weight.dtype, weight.shape, "constant", False, False)
            case _:
                raise InvalidGraph(
                    f"the model holds a custom object or has side effects ({str(spec)[:120]}). "
                    "Export one that holds only tensors, and prints nothing"
                )
        if name not in self.by_name:
            self.by_name[name] = self._hold(facts, weight)
        return self.by_name[name]

    def _weight(self, name: str) -> Weight:
        if name not in self.export.weights:
            raise InvalidGraph(f"the export has no values for {name!r}; export the model again")
        return self.export.weights[name]

    def _hold(self, variable: Variable, weight: Weight) -> Ref:
        if 0 not in weight.shape and (tied := self.by_place.get(weight.place)):
            first = self.variables[tied]
            if variable.persistent == first.persistent:
                aliases = (*first.aliases, variable.name)
                self.variables[tied] = msgspec.structs.replace(first, aliases=aliases)
            if variable.persistent <= first.persistent:
                return tied
        value = self.by_place[weight.place] = self.writer.input(variable.name)
        self.variables[value] = variable
        self.weights[variable.name] = weight.read
        return value

    def _input(self, choice: Choice, leaf: trees.Leaf) -> ExportedInput | None:
        """None for an argument whose value the export has baked in."""
        if (name := value_name(choice)) is None:
            return None
        if "as_sym_int" in choice and name in self.export.body.sym_int_values:
            return ExportedInput(leaf, self.export.body.sym_int_values[name])
        return ExportedInput(leaf, self._meta(name, f"input {leaf.name!r}"))

    def _meta(self, name: str | None, what: str) -> TensorMeta:
        if name is None or (meta := self.export.body.tensor_values.get(name)) is None:
            raise InvalidGraph(_INCONSISTENT)
        if meta.layout != exports.STRIDED:
            raise InvalidGraph(f"{what} is sparse; make it dense with to_dense()")
        return meta

    def _receive(self, shapes: Shapes) -> dict[str, Ref]:
        """Declares the inputs. Integers arrive as tensors, and are checked as the graph runs."""
        values = {port.name: self.writer.input(port.name) for port in shapes.inputs}
        for name in shapes.integers:
            values[name] = self.writer.aten("item.default", self=values[name])

        def computed(term: Expression) -> Argument:
            if isinstance(term, FunctionCall) and term.function in _CHECKABLE_IN_A_RUN:
                name = _CHECKABLE_IN_A_RUN[term.function]
                return self.writer.add(Node(name, f"operator.{name}", [*map(computed, term.args)]))
            if isinstance(term, FunctionCall):
                raise InvalidGraph(
                    f"the export depends on {text(term)}, which Graphmill cannot check. "
                    "Export with that integer static, or pass it as a tensor"
                )
            if not isinstance(term, str):
                return term
            if term in shapes.integers:
                return values[term]
            port = next(port for port in shapes.inputs if term in port.shape)
            axis = port.shape.index(term)
            return self.writer.aten("sym_size.int", self=values[port.name], dim=axis)

        for condition in shapes.conditions_on_values():
            message = f"the graph was exported for inputs where {text(condition)}"
            message = validation.UNSAFE_CHARACTER.sub("", message)[: validation.TEXT_LENGTH]
            self.writer.aten("_assert_scalar.default", self=computed(condition), assert_msg=message)
        return values

    def _outputs(self, values: list[Argument], shapes: Shapes) -> list[tuple[Port, Argument]]:
        body, specs = self.export.body, self.export.roles.output_specs
        if len(specs) != len(values):
            raise InvalidGraph(_INCONSISTENT)
        returned = []
        for spec, choice, value in zip(specs, body.outputs, values, strict=True):
            match spec:
                case {"user_output": _} | {"loss_output": _}:
                    returned.append((choice, value))
                case {"buffer_mutation": {"buffer_name": str(name)}} | {
                    "parameter_mutation": {"parameter_name": str(name)}
                } if name in self.by_name:
                    target = self.writer.aten("detach.default", self=self.by_name[name])
                    source = self.writer.aten("detach.default", self=value)
                    self.writer.aten("copy_.default", self=target, src=source)
                case {"user_input_mutation": _}:
                    pass
                case _:
                    raise InvalidGraph(
                        f"the export returns gradients or side effects ({str(spec)[:120]}). "
                        "Export only the forward pass, and train it with optimizer="
                    )
        names = trees.output_names(self.export.outputs)
        if len(names) != len(returned):
            raise InvalidGraph(_INCONSISTENT)
        return [
            self._output(name, choice, value, shapes)
            for name, (choice, value) in zip(names, returned, strict=True)
            if value is not None
        ]

    def _output(
        self, name: str, choice: Choice, value: Argument, shapes: Shapes
    ) -> tuple[Port, Argument]:
        match list(choice):
            case ["as_tensor"]:
                meta = self._meta(value_name(choice), f"output {name!r}")
                return shapes.output(name, meta), value
            case ["as_int" | "as_sym_int"]:
                dtype = "int64"
            case ["as_float" | "as_sym_float"]:
                dtype = "float64"
            case ["as_bool" | "as_sym_bool"]:
                dtype = "bool"
            case _:
                raise InvalidGraph(
                    f"output {name!r} is {str(value)[:80]!r}; return only tensors and numbers"
                )
        tensor = self.writer.aten("scalar_tensor.default", s=value, dtype=DType(dtype))
        return Port(name, dtype, ()), tensor


def _constant_name(name: str, weight: Weight) -> str:
    """Export numbers a model's literal tensors from 0, so unrelated graphs' would collide."""
    if not re.search(r"(^|\.)lifted_tensor_\d+$", name):
        return name
    content = f"{weight.dtype}{weight.shape}{digest(weight.read())}"
    return f"constant_{digest(content.encode())[:16]}"
