"""Runs one job node by node, for its dump, its overflow check and its profile."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx

from graphmill_models.errors import JobFailed
from graphmill_models.graph import operators
from graphmill_models.jobs import Dump, NodeTime
from graphmill_worker.debug.dumps import Dumper, NodeSite, Parts
from graphmill_worker.debug.overflows import find_fault, is_finite
from graphmill_worker.debug.profiles import Profiler
from graphmill_worker.devices.events import EventManager
from graphmill_worker.devices.interface import Device, Outputs
from graphmill_worker.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    tree_leaves,
)


class Inspection:
    """It only looks: answers, gradients and random numbers are those of a plain run."""

    def __init__(
        self, device: Device, events: EventManager, dump: Dump | None, profile: bool
    ) -> None:
        self._dumper = None if dump is None else Dumper(device, dump)
        self._profiler = Profiler(events) if profile else None
        self._overflow = dump is not None and dump.overflow

    @property
    def dumped(self) -> dict[str, torch.Tensor] | None:
        return None if self._dumper is None else self._dumper.tensors

    @property
    def profile(self) -> list[NodeTime] | None:
        """Read it before the next job starts, which reuses the events."""
        return None if self._profiler is None else self._profiler.read()

    def run(self, module: fx.GraphModule, *arguments: torch.Tensor) -> Outputs:
        return tuple(_Interpreter(module, self).run(*arguments))

    def observe(self, site: NodeSite, compute: Callable[[], Any], arguments: Any) -> Any:
        """Runs one node. `arguments` are what `compute` passes to its operator, in any nesting."""
        leaves = tree_leaves(arguments)
        if self._dumper and self._dumper.wants(site, "input"):
            self._dumper.keep(site, _inputs(leaves))
        in_place = site.operator.startswith("aten.") and operators.writes_in_place(site.operator)
        if self._overflow and in_place:
            leaves[0] = leaves[0].detach().clone()
        with self._profiler.timing(site) if self._profiler else nullcontext():
            result = compute()
        if self._dumper and self._dumper.wants(site, "output"):
            self._dumper.keep(site, _outputs(result))
        if self._dumper and self._overflow:
            _check(self._dumper, site, leaves, _outputs(result))
        return result


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, inspection: Inspection) -> None:
        super().__init__(module)
        # An error should read the same with a dump as without.
        self.extra_traceback = False
        self._inspection = inspection

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function" or "guard" in node.meta:
            return super().run_node(node)
        target: Any = node.target
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        operator = node.meta.get("operator") or _operator_name(target)
        site = NodeSite(node.meta["name"], node.meta["layer"], operator)
        return self._inspection.observe(site, partial(target, *args, **kwargs), (args, kwargs))


def _operator_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    module = "higher_order" if isinstance(target, HigherOrderOperator) else target.__module__
    return f"{module.removeprefix('_')}.{target.__name__}"


def _inputs(leaves: list[Any]) -> Parts:
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return {f"input_{position}": tensor for position, tensor in enumerate(tensors)}


def _outputs(result: Any) -> Parts:
    if isinstance(result, torch.Tensor):
        return {"output": result}
    leaves = enumerate(tree_leaves(result))
    return {f"output_{at}": leaf for at, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _check(dumper: Dumper, site: NodeSite, leaves: list[Any], outputs: Parts) -> None:
    faults = (find_fault(site.operator, leaves, output) for output in outputs.values())
    if (fault := next(filter(None, faults), None)) is None:
        return
    inputs = _inputs(leaves)
    dumper.keep(site, {**inputs, **outputs})
    place = f"in layer {site.layer!r}" if site.layer else "outside any layer"
    tainted = [part for part, tensor in inputs.items() if not is_finite(tensor)]
    origin = f"from {', '.join(tainted)}, already not finite" if tainted else "from finite inputs"
    raise JobFailed(
        f"overflow: node {site.node!r} ({site.operator}) {place} made {fault} {origin}. "
        "The job's dump has that node's inputs and outputs"
    )
