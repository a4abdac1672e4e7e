"""What a graph writes, found by following aliases through its operators' schemas.

Nothing runs, so this holds for every input size and both sides of a branch. Where only a run could
tell a view from a copy, as with `reshape` or `to`, it assumes the view.
"""

from dataclasses import dataclass, field

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import operators
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.nodes import Argument, Block, Node, control_flow, references
from graphmill_worker.graphs.schemas import resolve_operator
from graphmill_worker.torch_internals import schema_of

Storages = frozenset[str | int]
"""What a value may share memory with: variables by name, and other tensors by number."""


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


_UNDECLARED_VIEWS = _aten("""
    alpha_dropout atleast_1d atleast_2d atleast_3d broadcast_tensors cartesian_prod conj_physical
    dropout einsum feature_alpha_dropout feature_dropout meshgrid sum_to_size type_as
""")
"""These can return their input, or a view of it, though their schemas do not say so."""

_STATISTICS_SWITCHES = {
    "aten._native_batch_norm_legit": "training",
    "aten.batch_norm": "training",
    "aten.instance_norm": "use_input_stats",
    "aten.native_batch_norm": "training",
}
"""These update their running statistics when the switch is on, whatever their schemas say."""

_VIEWS_IF_STRIDES_ALLOW = _aten("contiguous flatten ravel reshape reshape_as to view view_as")
_READ_STRIDES = _aten("""
    as_strided as_strided_copy as_strided_scatter sym_storage_offset sym_stride view_as_complex
""")


@dataclass
class Mutations:
    written: set[str] = field(default_factory=set)
    """The variables that a run may change."""
    writers: set[str] = field(default_factory=set)
    """The nodes that may change any tensor."""
    writes_inputs: bool = False
    needs_exported_strides: bool = False
    """Whether the answer could change with the memory layout of a tensor."""


def find_mutations(graph: Graph) -> Mutations:
    tracer = _AliasTracer()
    variables = [frozenset[str | int]([variable.name]) for variable in graph.variables]
    inputs = [tracer.fresh() for _ in graph.signature.inputs]
    tracer.follow(graph.body, variables + inputs)
    tracer.mutations.writes_inputs = any(tracer.written & storages for storages in inputs)
    return tracer.mutations


class _AliasTracer:
    def __init__(self) -> None:
        self.mutations = Mutations()
        self.written: set[str | int] = set()
        self._count = 0
        self._maybe_copied: set[str | int] = set()

    def fresh(self) -> Storages:
        self._count += 1
        return frozenset([self._count])

    def follow(self, block: Block, inputs: list[Storages]) -> Storages:
        """Returns what the block's outputs may share memory with."""
        values = dict(zip(block.inputs, inputs, strict=True))
        for node in block.nodes:
            values[node.name] = self._result(node, values) or self.fresh()
        return _shared(values, *block.outputs)

    def _result(self, node: Node, values: dict[str, Storages]) -> Storages:
        if node.op in operators.CONTROL_FLOW:
            blocks, operands = control_flow(node)
            inputs = [_shared(values, operand) for operand in operands]
            return frozenset().union(*[self.follow(block, inputs) for block in blocks])
        if node.op == operators.GETITEM or node.op in operators.ARITHMETIC:
            return _shared(values, *node.args)
        family = operators.family(node.op)
        schema = schema_of(resolve_operator(node.op))
        aliased = [parameter for parameter in schema.arguments if parameter.alias_info]
        written = [parameter.name for parameter in aliased if parameter.alias_info.is_write]
        if switch := _STATISTICS_SWITCHES.get(family):
            written = [] if node.kwargs.get(switch) is False else ["running_mean", "running_var"]
            aliased = []
        if family in operators.DROPOUTS and node.kwargs.get("train") is False:
            written = []
        self._write(node, _shared(values, *map(node.kwargs.get, written)))
        if family in _UNDECLARED_VIEWS:
            return _shared(values, *node.kwargs.values())
        result = _shared(values, *(node.kwargs.get(parameter.name) for parameter in aliased))
        if family in _READ_STRIDES or node.op == "aten.view.dtype":
            self.mutations.needs_exported_strides = True
        if family in _VIEWS_IF_STRIDES_ALLOW:
            self._maybe_copied |= result
        return result

    def _write(self, node: Node, storages: Storages) -> None:
        variables = {storage for storage in storages if isinstance(storage, str)}
        if variables and operators.family(node.op) in operators.RESHAPING_IN_PLACE:
            raise InvalidGraph(
                f"node {node.name!r} changes the shape of variable {min(variables)!r} with "
                f"{node.op}. A variable keeps its shape: use the form without the underscore"
            )
        self.mutations.written |= variables
        self.written |= storages
        if storages:
            self.mutations.writers.add(node.name)
        if not storages.isdisjoint(self._maybe_copied):
            self.mutations.needs_exported_strides = True


def _shared(values: dict[str, Storages], *arguments: Argument) -> Storages:
    return frozenset().union(*(values[name] for name in references(*arguments)))
