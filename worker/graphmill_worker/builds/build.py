"""A graph made ready for one device, and for one set of formats of its variables."""

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from msgspec.structs import replace

from graphmill_models.api.protocol import Format, Revision
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs, optimizers, packing, precision, steps
from graphmill_models.graph.graphs import Graph, Variable
from graphmill_models.graph.nodes import Node
from graphmill_models.graph.optimizers import Training
from graphmill_models.graph.packing import PackedLayout
from graphmill_models.options import PRECISION_DTYPES, HeldLayout
from graphmill_models.tensors import Tensors, TensorSpec, byte_size
from graphmill_worker.batching.guard import Guard
from graphmill_worker.batching.lockstep import Lockstep, part_allowance
from graphmill_worker.batching.planner import BatchPlanner
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.builds.formats import VariableFormat, exact
from graphmill_worker.builds.tiers import Tiers
from graphmill_worker.devices.interface import Device
from graphmill_worker.graphs import recomputation
from graphmill_worker.graphs.fusions import Derivation, find_fusions
from graphmill_worker.graphs.modules import build_module, written_variables
from graphmill_worker.graphs.mutations import find_mutations
from graphmill_worker.graphs.packing import with_packed_weights
from graphmill_worker.torch_internals import OpOverload, node_at_line


class Build:
    """Variables go by the session's names here, in the order that the module takes them."""

    def __init__(
        self,
        tenant: str,
        revision: Revision,
        graph: Graph,
        resident: Mapping[str, Format],
        device: Device,
        compiler: Compiler,
        room_for_recordings: Callable[[], int] = lambda: 0,
    ) -> None:
        options = revision.options
        graph = graphs.keeping(graph, options.outputs)
        if revision.training and options.recompute:
            graph = recomputation.marked(graph, options.recompute)
        self._lower = PRECISION_DTYPES.get(options.precision or "exact")
        self.is_step = steps.is_step(graph)
        self._always_packed: Mapping[str, PackedLayout] = {}
        if self.is_step:
            graph, self._always_packed = _with_packed_weights(graph, device, self._lower)
        self.revision, self.graph, self.signature = revision, graph, graph.signature
        self.names = [revision.bindings[variable.name] for variable in graph.variables]
        self.output_names = [port.name for port in self.signature.outputs]
        self.random = graphs.is_random(graph)
        self.training = _session_training(revision)
        self.mutated, self.trained = writes_of(revision, graph)
        self.written = self.mutated | self.trained

        self._device, self._mutations = device, find_mutations(graph)
        self.writes_inputs = self._mutations.writes_inputs
        self._lowering = precision.plan(graph) if self._lower else precision.Lowering()
        self._convolved = graphs.convolution_weights(graph)
        # A writer's bits must be a plain loop's, and a packed kernel chooses its own strides.
        stays_plain = self.written or self.is_step or self._mutations.needs_exported_strides
        self._packable = {} if stays_plain else packing.packable(graph)
        self.precision: torch.dtype | None = getattr(torch, self._lower) if self._lower else None
        self.formats = self.formats_under(resident)
        """What the module computes with. A build is stale once these would be others."""
        by_value = dict(zip(graph.body.inputs, self.formats, strict=False))
        packed = {value for value, wanted in by_value.items() if "packed" in wanted.layout}
        derived = self._derivations(packed)
        self.needs = [
            VariableFormat(
                name, exact(variable.dtype) if name in self.written else wanted, derived.get(value)
            )
            for name, variable, (value, wanted) in zip(
                self.names, graph.variables, by_value.items(), strict=True
            )
        ]
        self.nbytes = self._scratch_bytes()

        parts = steps.parts(graph) if self.is_step else [graph]
        self.modules = [build_module(g, device.target, self.precision, packed) for g in parts]
        """A second is an encoder-decoder's encoder, or the one that recomputes in training."""
        self.module = self.for_steps = self.for_dumps = self.modules[0]
        if packed and not self.is_step:
            self.for_dumps = build_module(graph, device.target, self.precision)
            self.modules.append(self.for_dumps)
        if self.training and any(node.recomputed for node in graph.body.nodes):
            written = {at for at, name in enumerate(self.names) if name in self.mutated}
            self.for_steps = recomputation.recomputing(self.module, written)
            self.modules.append(self.for_steps)
        self.planner = BatchPlanner(graph, options, runs_alone=bool(self.written) or self.is_step)
        self.lockstep = Lockstep(self.module)
        # Compiled code takes a batch only whole.
        is_whole = options.compile == "always" or self.planner.outputs.squeezes
        if not (is_whole or self._mutations.writers or self._mutations.needs_exported_strides):
            self.planner.part_allowance = part_allowance(graph, device)
        self._reported_notice: str | None = None
        self.guard = Guard(self.planner, self.signature, self._dtypes(), device)
        self.tiers = Tiers(
            self.module,
            compiler,
            tenant=tenant,
            graph=graph,
            precision=self.precision,
            mode="never" if self.written else options.compile or "auto",
            max_batch=self.planner.limit or None,
            room=room_for_recordings,
        )

    def formats_under(self, resident: Mapping[str, Format]) -> list[Format]:
        """The format of each argument, given those of the session's variables that have changed."""
        return [
            Format(
                self._always_packed.get(value) or self._layout(value, variable, resident.get(name)),
                self._lower if self._lower and value in self._lowering.values else variable.dtype,
            )
            for name, variable, value in zip(
                self.names, self.graph.variables, self.graph.body.inputs, strict=False
            )
        ]

    def needs_for_dumps(self) -> list[VariableFormat]:
        """A dump shows every node's tensors, so nothing is packed or fused for it."""
        return [
            VariableFormat(name, exact(held.dtype) if "packed" in held.layout else held)
            for name, held, _ in self.needs
        ]

    def training_bytes(self) -> int:
        sizes = {name: v.nbytes for name, v in zip(self.names, self.graph.variables, strict=True)}
        return optimizers.footprint(self.training, sizes) if self.training else 0

    def check_variables(self, stored: Tensors) -> None:
        for name, variable in zip(self.names, self.graph.variables, strict=True):
            expected = TensorSpec(variable.shape, variable.dtype)
            if (found := stored[name].spec if name in stored else None) != expected:
                raise InvalidGraph(
                    f"graph {self.revision.name!r} needs the variable {name!r} as {expected}; "
                    f"the session has {found or 'none'}"
                )

    def take_notice(self) -> str | None:
        """Why the graph runs slower than was asked for, if there is news of that."""
        batching, news = self.planner.notice, self.tiers.take_notice()
        if batching == self._reported_notice and news is None:
            return None
        self._reported_notice = batching
        return "; ".join(filter(None, [batching, news]))

    def named(self, outputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        return dict(zip(self.output_names, outputs, strict=True))

    def place_of(self, error: BaseException) -> str:
        """The operator and layer at which an eager run raised this, if it did."""
        modules = (self.module, self.for_dumps, *self.for_steps.modules())
        parts = [module for module in modules if isinstance(module, torch.fx.GraphModule)]
        by_code = {type(part).forward.__code__: part for part in parts}
        for frame, line in traceback.walk_tb(error.__traceback__):
            part = by_code.get(frame.f_code)
            node = None if part is None else node_at_line(part, line - frame.f_code.co_firstlineno)
            if node and "layer" in node.meta:  # A call of a recomputed part has none.
                operator = node.meta.get("operator", node.meta["name"])
                operator = str(node.target if isinstance(node.target, OpOverload) else operator)
                return operator + (f" of layer {layer!r}" if (layer := node.meta["layer"]) else "")
        return ""

    def _layout(self, value: str, variable: Variable, resident: Format | None) -> HeldLayout:
        requested = self.revision.options.layout
        if requested == "channels_last" and variable.name in self._convolved:
            return "channels_last"
        # A writer's bits must not depend on what other graphs have made resident.
        if requested == "contiguous" or self.written or resident is None:
            return "contiguous"
        if resident.layout == self._packable.get(variable.name) and self._packs(value, variable):
            return resident.layout
        is_laid_out = len(variable.shape) == 4 and resident.layout != "contiguous"
        return "channels_last" if is_laid_out else "contiguous"

    def _packs(self, value: str, weight: Variable) -> bool:
        """Under a lower precision, only a linear layer's weight that is held lowered."""
        if len(weight.shape) == 4:
            return not self._lower and self._device.packs("convolution", weight.dtype)
        if self._lower and value not in self._lowering.values:
            return False
        return self._device.packs("linear", self._lower or weight.dtype)

    def _derivations(self, packed: Collection[str]) -> dict[str, Derivation]:
        """By their variables' values, and with the other variables under the session's names."""
        names = dict(zip(self.graph.body.inputs, self.names, strict=False))
        return {
            value: Derivation(make, tuple(other and names[other] for other in others), settings)
            for fusion in find_fusions(self.graph, packed, self._mutations, self._lowering.products)
            for value, (make, others, settings) in fusion.derived.items()
        }

    def _scratch_bytes(self) -> int:
        """A step copies the variables that it may have to restore, and those that it casts."""
        total = 0
        for variable, need, wanted in zip(
            self.graph.variables, self.needs, self.formats, strict=True
        ):
            total += variable.nbytes if need.name in self.mutated else 0
            total += byte_size(wanted.dtype, variable.shape) if wanted != need.format else 0
        return total

    def _dtypes(self) -> set[str]:
        ports = [*self.signature.inputs, *self.signature.outputs]
        names = {port.dtype for port in ports} | {wanted.dtype for wanted in self.formats}
        return names | {self._lower} if self._lower else names


def writes_of(revision: Revision, graph: Graph) -> tuple[set[str], set[str]]:
    """The session's variables that the graph itself changes, and those that its optimiser does."""
    groups = revision.training.groups if revision.training else []
    return (
        {revision.bindings[name] for name in written_variables(graph)},
        {revision.bindings[name] for group in groups for name in group.variables},
    )


def _with_packed_weights(
    graph: Graph, device: Device, lower: str | None
) -> tuple[Graph, Mapping[str, PackedLayout]]:
    """Under a lower precision, a product that stays exact keeps its plain weight."""
    lowered = precision.plan(graph).products if lower else None

    def packs(node: Node, weight: Variable) -> bool:
        if lowered is None:
            return device.packs("step", weight.dtype)
        is_held_lowered = (weight.kind, weight.dtype) == ("parameter", "float32")
        return is_held_lowered and node.name in lowered and device.packs("step", lower or "")

    return with_packed_weights(graph, packs)


def _session_training(revision: Revision) -> Training | None:
    """A revision's training, with its groups under the session's names."""
    if (training := revision.training) is None:
        return None
    groups = [
        replace(group, variables=[revision.bindings[name] for name in group.variables])
        for group in training.groups
        if group.variables
    ]
    return replace(training, groups=groups)
