"""A graph made ready for one device, and for one set of formats of its variables."""

import math
import traceback
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from msgspec.structs import replace

from graphmill_models.api.protocol import Format, Revision
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs, optimizers, precision
from graphmill_models.graph.graphs import Graph, Variable
from graphmill_models.graph.optimizers import Training
from graphmill_models.options import PRECISION_DTYPES, Layout
from graphmill_models.tensors import ITEM_BYTES, Tensors, TensorSpec, byte_size
from graphmill_worker.batching.guard import Guard
from graphmill_worker.batching.planner import BatchPlanner
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.builds.formats import VariableFormat, exact
from graphmill_worker.builds.tiers import Tiers
from graphmill_worker.devices.interface import Device
from graphmill_worker.graphs.modules import build_module, written_variables
from graphmill_worker.graphs.mutations import find_mutations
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
    ) -> None:
        options = revision.options
        self.revision, self.graph, self.signature = revision, graph, graph.signature
        self.names = [revision.bindings[variable.name] for variable in graph.variables]
        self.output_names = [port.name for port in self.signature.outputs]
        self.random = graphs.is_random(graph)
        self.training = _session_training(revision)
        self.mutated, self.trained = writes_of(revision, graph)
        self.written = self.mutated | self.trained

        self._lower = PRECISION_DTYPES.get(options.precision or "exact")
        self._lowered = precision.plan(graph).variables if self._lower else frozenset()
        self._convolved = graphs.convolution_weights(graph)
        self.precision: torch.dtype | None = getattr(torch, self._lower) if self._lower else None
        self.formats = self.formats_under(resident)
        """What the module computes with. A build is stale once these would be others."""
        self.needs = [
            VariableFormat(name, exact(variable.dtype) if name in self.written else wanted)
            for name, variable, wanted in zip(
                self.names, graph.variables, self.formats, strict=True
            )
        ]
        self.nbytes = self._scratch_bytes()

        self.module = build_module(graph, device.target, self.precision)
        self.planner = BatchPlanner(graph, options, writes=bool(self.written))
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
        )

    def formats_under(self, resident: Mapping[str, Format]) -> list[Format]:
        """The format of each argument, given those of the session's variables that have changed."""
        return [
            Format(
                self._layout(variable, resident.get(name)),
                self._lower if self._lower and variable.name in self._lowered else variable.dtype,
            )
            for name, variable in zip(self.names, self.graph.variables, strict=True)
        ]

    @cached_property
    def writes_inputs(self) -> bool:
        return find_mutations(self.graph).writes_inputs

    def output_bytes(self, shapes: Iterable[Sequence[int]]) -> int:
        """The least that inputs of these shapes give. A size that is no input's counts as 1."""
        sizes: dict[int | str, int] = {}
        for port, shape in zip(self.signature.inputs, shapes, strict=True):
            sizes.update(zip(port.shape, shape, strict=True))
        return sum(
            math.prod(n if isinstance(n, int) else sizes.get(n, 1) for n in port.shape)
            * ITEM_BYTES[port.dtype]
            for port in self.signature.outputs
        )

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
        code = type(self.module).forward.__code__
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code is code and (
                node := node_at_line(self.module, line - code.co_firstlineno)
            ):
                operator = (
                    str(node.target) if isinstance(node.target, OpOverload) else node.meta["name"]
                )
                return operator + (f" of layer {layer!r}" if (layer := node.meta["layer"]) else "")
        return ""

    def _layout(self, variable: Variable, resident: Format | None) -> Layout:
        requested = self.revision.options.layout
        if requested == "channels_last" and variable.name in self._convolved:
            return "channels_last"
        # A writer's bits must not depend on what other graphs have made resident.
        if (
            requested == "contiguous"
            or self.written
            or resident is None
            or len(variable.shape) != 4
        ):
            return "contiguous"
        return resident.layout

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
