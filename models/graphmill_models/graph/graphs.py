"""Graphmill's graph format: versioned JSON that holds no code and no weights."""

from collections.abc import Collection
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from graphmill_models.graph import operators
from graphmill_models.graph.nodes import Block, Node, Ref, control_flow, references
from graphmill_models.graph.signatures import Signature
from graphmill_models.tensors import Shape, byte_size

VERSION = 1


class Variable(Struct, frozen=True, forbid_unknown_fields=True):
    """A tensor that a graph holds between jobs."""

    name: str
    dtype: str
    shape: Shape
    kind: Literal["parameter", "buffer", "constant"]
    requires_grad: bool
    persistent: bool
    """Whether the model's `state_dict` has it."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.shape)


class Graph(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`body` takes the variables and then the signature's inputs, and gives its outputs."""

    version: int = VERSION
    signature: Signature
    variables: list[Variable]
    body: Block


class WrongGradients(Struct, frozen=True, forbid_unknown_fields=True):
    """Variables whose gradients of one output are not the module's, as the client found."""

    loss: str
    variables: list[str]
    reason: str


def encode(graph: Graph) -> bytes:
    """Equal graphs give equal bytes, so a graph is known by their digest."""
    return msgspec.json.encode(graph, order="deterministic")


def keeping(graph: Graph, outputs: Collection[str] | None) -> Graph:
    """With only these outputs, if any are named."""
    if outputs is None:
        return graph
    pairs = zip(graph.signature.outputs, graph.body.outputs, strict=True)
    body = replace(graph.body, outputs=[value for port, value in pairs if port.name in outputs])
    return replace(graph, signature=graph.signature.keeping(outputs), body=body)


def custom_operators(graph: Graph) -> set[str]:
    """The operators from outside torch that a graph uses, named as `mylib.foo`."""
    return {operators.family(n.op) for n in graph.body.walk() if operators.is_custom(n.op)}


def convolution_weights(graph: Graph) -> set[str]:
    """The 4-D variables whose every use is as a convolution's weight."""
    held = {
        value: variable.name
        for value, variable in zip(graph.body.inputs, graph.variables, strict=False)
        if len(variable.shape) == 4
    }
    as_weight: set[str] = set()
    otherwise: set[str] = set()
    _note_uses(graph.body, held, as_weight, otherwise)
    return as_weight - otherwise


def _note_uses(block: Block, held: dict[str, str], as_weight: set[str], other: set[str]) -> None:
    """`held` maps those of the block's values that are variables to the variables' names."""

    def variables(values: list[str]) -> list[str]:
        return [held[value] for value in values if value in held]

    for node in block.nodes:
        blocks, operands = control_flow(node)
        for inner in blocks:
            passed = {
                name: held[operand.name]
                for name, operand in zip(inner.inputs, operands, strict=True)
                if isinstance(operand, Ref) and operand.name in held
            }
            _note_uses(inner, passed, as_weight, other)
        if node.op == "aten.detach.default":
            held.update((node.name, name) for name in variables(references(*node.arguments())))
        elif not blocks:
            convolves = operators.family(node.op) in operators.CONVOLUTIONS
            other.update(variables(references(*node.args)))
            for key, argument in node.kwargs.items():
                uses = as_weight if convolves and key == "weight" else other
                uses.update(variables(references(argument)))
    other.update(variables(references(*block.outputs)))


def is_random(graph: Graph) -> bool:
    """Whether a run may draw random numbers, so that its answer depends on the seed."""
    return any(map(_draws, graph.body.walk()))


def dropout_is_off(graph: Graph) -> bool:
    """Whether the model has dropout, and was exported with all of it in evaluation mode."""
    dropouts = list(filter(_is_dropout, graph.body.walk()))
    return bool(dropouts) and not any(map(_draws, dropouts))


def left_in_training(graph: Graph) -> list[str]:
    """The dropout and BatchNorm layers that were exported in training mode, described."""
    found = []
    for node in graph.body.walk():
        where = f" in layer {node.layer!r}" if node.layer else ""
        if _is_dropout(node) and _draws(node):
            found.append(f"dropout{where}")
        # Without running statistics, a BatchNorm is the same in either mode.
        elif (
            "batch_norm" in node.op
            and node.kwargs.get("training")
            and node.kwargs.get("running_mean")
        ):
            found.append(f"BatchNorm{where}")
    return list(dict.fromkeys(found))


def _is_dropout(node: Node) -> bool:
    probability = operators.DROPOUTS.get(operators.family(node.op))
    return probability is not None and node.kwargs.get(probability, 0) != 0


def _draws(node: Node) -> bool:
    family = operators.family(node.op)
    if family in operators.DROPOUTS:
        return _is_dropout(node) and node.kwargs.get("train") is not False
    if family in operators.RANDOM_IN_TRAINING:
        return node.kwargs.get("training", False) is not False
    return family in operators.RANDOM
