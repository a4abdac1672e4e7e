"""An export as torch serialises it: the parts of that schema which conversion reads."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from graphmill_models.errors import InvalidGraph
from graphmill_models.tensors import Shape

SCHEMA_MAJOR = 8
STRIDED = 7

_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    34: "uint32",
    35: "uint64",
}

Choice = dict[str, Any]
"""One of the schema's unions: a single key that says what its value is."""


def dtype_name(code: int) -> str:
    if code not in _DTYPES:
        raise InvalidGraph(
            f"the model uses a dtype that Graphmill does not have (number {code} in torch's "
            f"schema); cast it to one of {', '.join(_DTYPES.values())}"
        )
    return _DTYPES[code]


class Hint(Struct):
    as_int: int | None = None


class Symbolic(Struct):
    expr_str: str
    hint: Hint | None = None


class SymInt(Struct):
    as_int: int = 0
    as_expr: Symbolic | None = None


class Placement(Struct):
    type: str


class TensorMeta(Struct):
    dtype: int
    sizes: list[SymInt]
    strides: list[SymInt]
    storage_offset: SymInt
    requires_grad: bool
    device: Placement
    layout: int


class NamedArgument(Struct):
    name: str
    arg: Choice


RECOMPUTED = "graphmill_recomputed"
"""The annotation that numbers a call of `torch.utils.checkpoint`."""

AUTOCAST = "graphmill_autocast"
"""The annotation that says whether the model asked for the innermost autocast block to be on.

Torch records a block for CUDA as off on a box with no GPU, whatever was asked.
"""


class Metadata(Struct):
    nn_module_stack: str = ""
    custom: str = ""
    """Annotations, in JSON."""


class ExportedNode(Struct):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Choice]
    metadata: Metadata
    name: str | None = None


class Body(Struct):
    inputs: list[Choice]
    outputs: list[Choice]
    nodes: list[ExportedNode]
    tensor_values: dict[str, TensorMeta]
    sym_int_values: dict[str, SymInt]


class Roles(Struct):
    """What each of the body's inputs and outputs is for."""

    input_specs: list[Choice]
    output_specs: list[Choice]


class Range(Struct):
    min_val: int | None = None
    max_val: int | None = None


class Tree(Struct):
    """How flat values nest. A leaf has no children and no keys."""

    keys: list[str | int] | None
    children: "list[Tree]"
    named: bool = False
    """Whether the keys are a mapping's or a record's, and not positions."""


@dataclass(frozen=True)
class Weight:
    dtype: str
    shape: Shape
    requires_grad: bool
    place: Hashable
    """Equal for two weights only if they are the same elements of the same storage."""
    read: Callable[[], memoryview]


@dataclass(frozen=True)
class Export:
    """The same record, whether it came from a file or from a program in memory."""

    body: Body
    roles: Roles
    argument_names: list[str]
    inputs: Tree
    outputs: Tree
    ranges: Mapping[str, Range]
    guards: list[str]
    weights: Mapping[str, Weight]
