"""Reads a graph, and checks everything that must hold of it before it is stored or built."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import msgspec
from msgspec import Struct

from graphmill_models import limits
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph import operators
from graphmill_models.graph.expressions import FUNCTIONS, Expression, FunctionCall, terms
from graphmill_models.graph.graphs import VERSION, Graph
from graphmill_models.graph.nodes import Argument, Block, DType, Node, Ref, control_flow, flattened
from graphmill_models.graph.signatures import Signature
from graphmill_models.patterns import in_words
from graphmill_models.tensors import ITEM_BYTES, Shape, byte_size

NAME_LENGTH = 1024
TEXT_LENGTH = 1024
GUARD_TERMS = 200_000
GUARD_DEPTH = 100

UNSAFE_CHARACTER = re.compile(r"[^A-Za-z0-9_ ,.:()\[\]<>=!+*/%&|-]")
"""Not allowed in an operator's text argument. Compilers quote such text in the code that they
generate, so it holds nothing that could end a string literal."""

TOO_DEEP = f"a graph's control flow nests at most {limits.GRAPH_NESTING} deep; this one is deeper"

_ARGUMENT_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_INTEGERS = range(-(1 << 63), 1 << 64)


class _FormatVersion(Struct):
    version: int


def parse(data: bytes, custom_operators: Collection[str] = ()) -> Graph:
    """Reads a graph from anyone. `custom_operators` are allowed too, named as `mylib.foo`."""
    if len(data) > limits.GRAPH_BYTES:
        raise InvalidGraph(
            f"a graph takes at most {limits.size_text(limits.GRAPH_BYTES)} without its weights; "
            f"got {limits.size_text(len(data))}"
        )
    try:
        if (version := msgspec.json.decode(data, type=_FormatVersion).version) != VERSION:
            raise InvalidGraph(
                f"expected graph format {VERSION}; got {version}. "
                "Use the same release of Graphmill on the client and the server"
            )
        graph = msgspec.json.decode(data, type=Graph)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        reason = in_words(error)
        raise InvalidGraph(f"not a Graphmill graph: {reason}. Add models with add_graph") from None
    except RecursionError:
        raise InvalidGraph(TOO_DEEP) from None
    check_graph(graph, custom_operators)
    return graph


def check_graph(graph: Graph, custom_operators: Collection[str]) -> None:
    _check_signature(graph.signature)
    _check_names("variable", (n for v in graph.variables for n in (v.name, *v.aliases)))
    for variable in graph.variables:
        _check_tensor(f"variable {variable.name!r}", variable.dtype, variable.shape)
        if variable.requires_grad and not (
            "float" in variable.dtype or "complex" in variable.dtype
        ):
            raise InvalidGraph(
                f"variable {variable.name!r} is {variable.dtype}: it has no gradient"
            )
    body, signature = graph.body, graph.signature
    if len(body.inputs) != (due := len(graph.variables) + len(signature.inputs)):
        raise InvalidGraph(f"expected a body with {due} inputs; got {len(body.inputs)}")
    if len(body.outputs) != (due := len(signature.outputs)):
        raise InvalidGraph(f"expected a body with {due} outputs; got {len(body.outputs)}")
    if not all(isinstance(output, Ref) for output in body.outputs):
        raise InvalidGraph("every output of a graph must be a tensor")
    _check_extent(body)
    _check_block(body, custom_operators)


def _check_names(role: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if not 0 < len(name) <= NAME_LENGTH or not name.isprintable():
            raise InvalidGraph(
                f"{role} names have 1 to {NAME_LENGTH} printable characters; got {name[:80]!r}"
            )
        if count > 1:
            raise InvalidGraph(f"{count} {role}s are named {name!r}; each needs a name of its own")


def _check_tensor(what: str, dtype: str, shape: Shape) -> None:
    try:
        byte_size(dtype, shape)
    except InvalidInput as error:
        raise InvalidGraph(f"{what}: {error}") from None


def _check_signature(signature: Signature) -> None:
    if not signature.outputs:
        raise InvalidGraph("the model returns no tensor; make it return at least one")
    for role, ports in (("input", signature.inputs), ("output", signature.outputs)):
        _check_names(role, (port.name for port in ports))
        for port in ports:
            least = tuple(1 if isinstance(size, str) else size for size in port.shape)
            _check_tensor(f"{role} {port.name!r}", port.dtype, least)
    dynamic = {size for port in signature.inputs for size in port.shape if isinstance(size, str)}
    if odd := dynamic.symmetric_difference(signature.sizes):
        raise InvalidGraph(f"size {min(odd)!r} must be both declared and used by an input")
    for name, size in signature.sizes.items():
        if not all(0 <= bound < 1 << 63 for bound in (size.min, size.max or 0)):
            raise InvalidGraph(f"the bounds of size {name[:80]!r} must be from 0 to 2**63 - 1")
    formulas = [size.formula for size in signature.sizes.values() if size.formula is not None]
    _check_expressions([*formulas, *signature.guards], dynamic)
    example = signature.example()
    for name, spec in example.items():
        _check_tensor(f"the example of input {name!r}", spec.dtype, spec.shape)
    try:
        signature.check(example)
    except InvalidInput as error:
        raise InvalidGraph(f"the graph refuses its own example: {error}") from None


def _check_expressions(expressions: list[Expression], sizes: set[str]) -> None:
    parts = (part for expression in expressions for part in terms(expression))
    for count, (term, depth) in enumerate(parts, 1):
        if count > GUARD_TERMS or depth > GUARD_DEPTH:
            raise InvalidGraph(
                f"a graph's conditions on sizes have at most {GUARD_TERMS} terms, nested "
                f"{GUARD_DEPTH} deep. Export with fewer dynamic axes"
            )
        if isinstance(term, str) and term not in sizes:
            raise InvalidGraph(f"a condition names the size {term[:80]!r}, which no input has")
        if isinstance(term, int) and term not in _INTEGERS:
            raise InvalidGraph("a condition holds an integer of more than 64 bits")
        if isinstance(term, FunctionCall):
            function = FUNCTIONS.get(term.function)
            if function is None or function.arity != len(term.args):
                raise InvalidGraph(
                    f"a condition calls {term.function[:80]!r} with {len(term.args)} arguments; "
                    "there is no such function"
                )


def _check_extent(body: Block) -> None:
    level, count = [body], 0
    for _ in range(limits.GRAPH_NESTING + 1):
        nodes = [node for block in level for node in block.nodes]
        if (count := count + len(nodes)) > limits.GRAPH_NODES:
            raise InvalidGraph(
                f"a graph has at most {limits.GRAPH_NODES} nodes; got at least {count}. "
                "Split the model, or use while_loop or scan in place of an unrolled loop"
            )
        level = [inner for node in nodes for inner in node.args if isinstance(inner, Block)]
    if level:
        raise InvalidGraph(TOO_DEEP)


def _check_block(block: Block, custom_operators: Collection[str]) -> None:
    _check_names("value", [*block.inputs, *(node.name for node in block.nodes)])
    known = set(block.inputs)
    for node in block.nodes:
        where = f"node {node.name!r}" + (f" of layer {node.layer[:200]!r}" if node.layer else "")
        if len(node.layer) > NAME_LENGTH or not node.layer.isprintable():
            raise InvalidGraph(f"{where}: a layer has at most {NAME_LENGTH} printable characters")
        _check_call(node, where, custom_operators)
        for argument in node.arguments():
            if isinstance(argument, Block) and node.op in operators.CONTROL_FLOW:
                _check_block(argument, custom_operators)
            else:
                _check_argument(argument, where, known)
        known.add(node.name)
    for output in flattened(block.outputs):
        _check_argument(output, "an output", known)


def _check_call(node: Node, where: str, custom_operators: Collection[str]) -> None:
    if node.op in operators.CONTROL_FLOW:
        blocks, operands = control_flow(node)
        well_formed = (
            not node.kwargs
            and "".join(map(_kind, node.args)) == operators.CONTROL_FLOW[node.op]
            and all(len(block.inputs) == len(operands) for block in blocks)
        )
    elif node.op in operators.ARITHMETIC:
        well_formed = (
            not node.kwargs
            and len(node.args) == operators.ARITHMETIC[node.op]
            and not any(isinstance(argument, str | list) for argument in node.args)
        )
    elif node.op == operators.GETITEM:
        well_formed = not node.kwargs and list(map(type, node.args)) == [Ref, int]
    elif operators.is_allowed(node.op, custom_operators):
        well_formed = (
            not node.args
            and node.op != operators.family(node.op)
            and all(map(_ARGUMENT_NAME.fullmatch, node.kwargs))
        )
    else:
        raise InvalidGraph(refusal(node.op, where))
    if not well_formed:
        raise InvalidGraph(f"{where} is not a well-formed call of {node.op}")


def refusal(operator: str, where: str) -> str:
    """Why an operator is not allowed, and what to do about it."""
    if operators.is_custom(operator):
        return (
            f"{where} uses the custom operator {operator}, which is not allowed here. Install a "
            f"package on the workers that allows {operators.family(operator)}, or write the layer "
            "with torch's own operators"
        )
    return (
        f"{where} uses the operator {operator[:200]}, which is not allowed. Graphs may only "
        "compute on tensors: do that step outside the model and pass its result as an input, "
        "write it with other operators, or try the export's run_decompositions()"
    )


def _kind(argument: Argument) -> str:
    return "b" if isinstance(argument, Block) else "l" if isinstance(argument, list) else "v"


def _check_argument(argument: Argument, where: str, known: set[str]) -> None:
    match argument:
        case Ref(name) if name not in known:
            raise InvalidGraph(f"{where} uses {name[:80]!r}, which nothing before it defines")
        case DType(name) if name not in ITEM_BYTES:
            raise InvalidGraph(f"{where} uses dtype {name[:80]!r}; expected one of {[*ITEM_BYTES]}")
        case str() if len(argument) > TEXT_LENGTH or UNSAFE_CHARACTER.search(argument):
            raise InvalidGraph(
                f"{where} has the text {argument[:80]!r}; expected at most {TEXT_LENGTH} letters, "
                "digits, spaces and arithmetic signs"
            )
        case int() if argument not in _INTEGERS:
            raise InvalidGraph(f"{where} has an integer of more than 64 bits")
        case Block():
            raise InvalidGraph(f"{where} has a block, which only control flow takes")
