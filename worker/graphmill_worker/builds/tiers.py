"""Runs a graph that writes nothing in the fastest way that has proved to give eager's answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import fx

from graphmill_models.graph import graphs, operators
from graphmill_models.graph.graphs import Graph
from graphmill_models.tensors import Shape, TensorSpec
from graphmill_worker.builds.artefacts import Artefact, CompileRequest, InputForm, strides_of
from graphmill_worker.builds.compiler import Compiler, PendingCompile
from graphmill_worker.builds.recordings import Recordings
from graphmill_worker.builds.trials import Trial, timed
from graphmill_worker.devices.interface import Outputs, Runner
from graphmill_worker.graphs import guards
from graphmill_worker.torch_internals import packed_layout, untested_release

HOT_SECONDS = 20.0
"""A graph that has computed for about as long as a compile takes is likely to repay one."""

SHORTEST_BATCH_SECONDS = 0.002
"""Below this on average, a batch's time goes to the queue around it and not to its kernels."""

MOST_FORMS = 4
"""The most compiled builds of one graph: enough for a batch and a length that can each be 1."""

_TYPICAL_ROWS = 16
_REMEMBERED_SHAPES = 256

_CHECKING_VALUES = frozenset({"aten._assert_async", "aten.binary_cross_entropy", "aten.one_hot"})
"""Compiled, their checks are either dropped or abort the process."""


@dataclass
class _Variant:
    """What is known about one form of the inputs."""

    batches: int = 0
    seconds: float = 0.0
    cache_checked: bool = False
    ordered: bool = False
    order: PendingCompile | None = None
    artefact: Artefact | None = None
    trial: Trial | None = None


class Tiers:
    def __init__(
        self,
        module: fx.GraphModule,
        compiler: Compiler,
        *,
        tenant: str,
        graph: Graph,
        precision: torch.dtype | None,
        mode: Literal["auto", "never", "always"],
        max_batch: int | None,
        room: Callable[[], int],
    ) -> None:
        """`room` says how many more bytes its recordings may take."""
        self.module = module
        self._compiler, self._device = compiler, compiler.device
        self._tenant, self._graph, self._precision = tenant, graph, precision
        self._always, self._max_batch = mode == "always", max_batch
        self._variants: dict[InputForm, _Variant] = {}
        self._blocks: dict[tuple[torch.Size, ...], list[bytes]] = {}
        self._notice: str | None = None
        reason = _why_not_compiled(graph, self._device.target)
        self._eager_only = mode == "never" or reason is not None
        if self._always and reason:
            self._notice = f"the graph runs eagerly: {reason}"
        self._recordings: Recordings | None = None
        self._untested = untested_release()
        if (recorder := self._device.recorder) and not self._untested:
            self._recordings = Recordings(self._device, recorder, compiler.counters, room)

    def __call__(
        self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        if self._eager_only:
            return self._eager(variables, inputs)
        if (form := self._form([x.dtype for x in inputs], [x.shape for x in inputs])) is None:
            return self._eager(variables, inputs)
        variant = self._variants.get(form) or self._variants.setdefault(form, _Variant())
        if variant.order is not None and variant.order.done.is_set():
            self._receive(variant, variant.order)
        artefact = variant.artefact
        if artefact is None or not artefact.accepts(variables, inputs):
            return self._run_uncompiled(variant, form, variables, inputs)
        if variant.trial is None:
            if not self._is_packed_for(variables, inputs):
                return self._eager_to_repack(variables, inputs)
            return self._compiled(artefact, variables, inputs)
        outputs = variant.trial.run(self._eager, variables, inputs)
        self._apply_verdict(variant, variant.trial)
        return outputs

    def precompile(self, variables: Sequence[torch.Tensor], specs: Sequence[TensorSpec]) -> None:
        """Under `always`, orders the build for inputs like these without waiting for a batch."""
        if self._eager_only or not self._always:
            return
        dtypes = [getattr(torch, spec.dtype) for spec in specs]
        shapes = [spec.shape for spec in specs]
        if (form := self._form(dtypes, shapes)) is not None:
            variant = self._variants.setdefault(form, _Variant())
            if not variant.ordered:
                self._order(variant, form, variables, shapes, hot=True)

    @property
    def nbytes(self) -> int:
        return self._recordings.nbytes if self._recordings else 0

    def free_recordings(self) -> None:
        if self._recordings is not None:
            self._recordings.free()

    def take_notice(self) -> str | None:
        """Why a compile was not kept, if that has not been said yet."""
        notice, self._notice = self._notice, None
        return notice

    def close(self) -> None:
        for variant in self._variants.values():
            if variant.order is not None:
                variant.order.cancelled.set()
        self._eager_only, self._variants, self._recordings = True, {}, None

    def _eager(self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Outputs:
        return tuple(self.module(*variables, *inputs))

    def _is_packed_for(
        self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> bool:
        """Only an eager run puts a convolution's weight in the blocks that a shape wants."""
        blocks = _blocks_of(variables)
        return not blocks or blocks == self._blocks.get(tuple(x.shape for x in inputs))

    def _eager_to_repack(
        self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        shapes, outputs = tuple(x.shape for x in inputs), self._eager(variables, inputs)
        if len(self._blocks) >= _REMEMBERED_SHAPES:
            self._blocks.clear()
        self._blocks[shapes] = _blocks_of(variables)
        return outputs

    def _compiled(
        self, artefact: Artefact, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        try:
            return self._run(artefact, variables, inputs)
        except RuntimeError as error:
            # Not inside the runner, where this would wait for a stream that is being captured.
            self._device.check(error)
        # Compiled code says only that a call failed. Eager says why, or else gives the answer.
        return self._eager(variables, inputs)

    def _run(
        self, runner: Runner, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        if self._recordings is None:
            return runner(variables, inputs)
        return self._recordings.run(runner, variables, inputs)

    def _form(self, dtypes: Sequence[torch.dtype], shapes: Sequence[Shape]) -> InputForm | None:
        """Torch compiles a dynamic size for 2 and up, so 1 is another form, and 0 stays eager."""
        form = []
        for port, dtype, shape in zip(self._graph.signature.inputs, dtypes, shapes, strict=True):
            if 0 in shape:
                return None
            axes = zip(port.shape, shape, strict=True)
            sizes = [None if isinstance(name, str) and size > 1 else size for name, size in axes]
            form.append((str(dtype), tuple(sizes)))
        return tuple(form)

    def _run_uncompiled(
        self,
        variant: _Variant,
        form: InputForm,
        variables: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
    ) -> Outputs:
        """Runs eagerly, and orders a build once that is worth it."""
        if variant.ordered or variant.order is not None:
            return self._run(self._eager, variables, inputs)
        shapes = [tuple(tensor.shape) for tensor in inputs]
        outputs, seconds = timed(self._device, partial(self._run, self._eager), variables, inputs)
        # The first batch pays for lazy set-up, which says nothing about the graph.
        variant.seconds += seconds if variant.batches else 0.0
        variant.batches += 1
        worthwhile = variant.seconds >= variant.batches * SHORTEST_BATCH_SECONDS
        hot = self._always or (worthwhile and variant.seconds >= HOT_SECONDS)
        # Another worker's build costs little to load, so it is looked for long before that.
        if hot or (worthwhile and not variant.cache_checked):
            self._order(variant, form, variables, shapes, hot=hot)
        return outputs

    def _order(
        self,
        variant: _Variant,
        form: InputForm,
        variables: Sequence[torch.Tensor],
        shapes: list[Shape],
        *,
        hot: bool,
    ) -> None:
        if self._untested:
            # Said only once a compile is due, since until then the graph loses nothing.
            if hot:
                self._eager_only, self._notice = True, f"the graph runs eagerly: {self._untested}"
        elif sum(other.ordered for other in self._variants.values()) < MOST_FORMS:
            request = self._request(form, variables, shapes)
            variant.order = self._compiler.order(self._tenant, request, only_cached=not hot)
            variant.cache_checked, variant.ordered = True, hot

    def _request(
        self, form: InputForm, variables: Sequence[torch.Tensor], shapes: list[Shape]
    ) -> CompileRequest:
        return CompileRequest(
            graph=self._graph,
            device=self._device.target.type,
            precision=str(self._precision) if self._precision else None,
            threads=torch.get_num_threads(),
            formats=strides_of(variables),
            form=form,
            example=self._typical(shapes),
        )

    def _typical(self, shapes: list[Shape]) -> list[Shape]:
        """Code tuned for a first batch of two rows would serve the full ones badly."""
        if not self._max_batch or shapes[0][0] == 1:
            return shapes
        rows = max(shapes[0][0], min(self._max_batch, _TYPICAL_ROWS))
        signature = self._graph.signature
        fuller = {
            port.name: TensorSpec((rows, *shape[1:]), port.dtype)
            for port, shape in zip(signature.inputs, shapes, strict=True)
        }
        return [spec.shape for spec in fuller.values()] if signature.accepts(fuller) else shapes

    def _receive(self, variant: _Variant, order: PendingCompile) -> None:
        variant.order = None
        if order.artefact is not None:
            variant.artefact, variant.ordered = order.artefact, True
            variant.trial = Trial(self._device, order.artefact, must_gain=not self._always)
        elif order.failure is not None:
            self._notice = f"the graph runs eagerly, since its compile failed: {order.failure}"

    def _apply_verdict(self, variant: _Variant, trial: Trial) -> None:
        if trial.won:
            self._compiler.counters["tier_swaps"] += 1
            variant.trial = None
            if self._recordings is not None:
                self._recordings.clear()
        elif trial.rejection:
            self._compiler.counters["tier_rejections"] += 1
            variant.trial = variant.artefact = None
            self._notice = f"the graph's compiled build was not kept: {trial.rejection}"


def _blocks_of(variables: Sequence[torch.Tensor]) -> list[bytes]:
    return [packed_layout(each) for each in variables if each.is_mkldnn and each.dim() == 4]


def _why_not_compiled(graph: Graph, device: torch.device) -> str | None:
    if graphs.is_random(graph):
        return "compiled code would draw other random numbers from the same seed"
    checks = {
        family
        for node in graph.body.walk()
        if (family := operators.family(node.op)) in _CHECKING_VALUES
        or not guards.survive_compiling(node, device)
    }
    return f"compiled code would not report a failed check in {min(checks)}" if checks else None
