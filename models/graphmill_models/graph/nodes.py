"""The body of a graph: blocks of nodes, and what a node's arguments can be."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct


class _Tagged(Struct, frozen=True, forbid_unknown_fields=True, tag_field="is"):
    pass


class Ref(_Tagged, frozen=True, tag="ref"):
    """An input of the enclosing block, or the result of an earlier node in it."""

    name: str


class NonFinite(_Tagged, frozen=True, tag="float"):
    """A float that JSON has no number for."""

    value: Literal["inf", "-inf", "nan"]


class Complex(_Tagged, frozen=True, tag="complex"):
    real: float | NonFinite
    imag: float | NonFinite


class DType(_Tagged, frozen=True, tag="dtype"):
    name: str


class Device(_Tagged, frozen=True, tag="device"):
    """Whichever device runs the graph."""


class MemoryFormat(_Tagged, frozen=True, tag="memory_format"):
    name: Literal["contiguous_format", "channels_last", "channels_last_3d", "preserve_format"]


class Node(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One call of an operator."""

    name: str
    op: str
    args: "list[Argument]" = []
    """For arithmetic on sizes and for control flow."""
    kwargs: "dict[str, Argument]" = {}
    """For every other operator, under the names in its schema."""
    layer: str = ""
    """The path of the module that made the call."""
    default_float: bool = False
    """Gives float32 without a float operand, as `ones(3)` and a division of integers do."""
    exact: bool = False
    """A product that the model computes with autocast turned off. No precision lowers it."""
    recomputed: int = 0
    """Nodes with the same number keep no activations in training, and run again for gradients."""

    def arguments(self) -> "Iterator[Argument]":
        """Every argument, with lists flattened."""
        return flattened([*self.args, *self.kwargs.values()])


class Block(_Tagged, frozen=True, tag="block"):
    """A graph's body, or that of a branch or a loop. It sees only its own inputs."""

    inputs: list[str]
    nodes: list[Node]
    outputs: "list[Argument]"

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested blocks included."""
        for node in self.nodes:
            yield node
            for argument in node.args:
                if isinstance(argument, Block):
                    yield from argument.walk()


_Scalar = (
    bool | int | float | str | NonFinite | Complex | DType | Device | MemoryFormat | Ref | None
)
Argument = _Scalar | Block | list[_Scalar | list[_Scalar]]


def flattened(arguments: Iterable[Argument | list[_Scalar]]) -> Iterator[Argument]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from flattened(argument)
        else:
            yield argument


def references(*arguments: Argument) -> list[str]:
    return [argument.name for argument in flattened(arguments) if isinstance(argument, Ref)]


def control_flow(node: Node) -> tuple[list[Block], list[Argument]]:
    """A node's blocks, and the operands that follow them: one for each input of each block."""
    blocks = [(at, block) for at, block in enumerate(node.args) if isinstance(block, Block)]
    if not blocks:
        return [], []
    return [block for _, block in blocks], list(flattened(node.args[blocks[-1][0] + 1 :]))
