"""Compares a graph's gradients with its module's.

Export keeps only the forward pass, so it drops a custom `backward` and every hook on a gradient.
A graph can be given an optimiser long after it is added, so what is found here goes with the graph,
and the scheduler refuses to train the variables concerned.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphmill.convert.modules.calls import SKIP
from graphmill.convert.modules.closeness import close, folded, largest
from graphmill.convert.modules.examples import Arguments, tensors, varied
from graphmill.convert.modules.subjects import Candidate
from graphmill.convert.torch_internals import custom_function, gradient_hooks, has_backward_hook
from graphmill_models.graph.graphs import WrongGradients

_LOSS_SCALES = (1.0, 4096.0)
"""The larger one shows a hook that clips."""

_TOLERANCE = 1e-3

_UNPROVEN = (
    "an export drops {:.1000}. That changed no gradient for the example. If it can for other "
    "values, write it with detach before you train this graph"
)

Gradients = dict[tuple[str, float], dict[str, Tensor]]
"""For each loss and scale, every parameter's gradient, folded."""


def check_gradients(
    candidate: Candidate, example: Arguments
) -> tuple[list[WrongGradients], list[str]]:
    """Gives the faults that it found, and warnings of what it could not rule out."""
    graph = candidate.converted.graph
    losses = {port.name: at for at, port in enumerate(graph.signature.outputs) if port.is_number}
    floats = [v for v in graph.variables if v.kind == "parameter" and "float" in v.dtype]
    if not losses or not floats:
        return [], []
    few = candidate.cut(candidate.few_rows()) or example
    small = varied(few, 0)
    # `trainable=` may name frozen parameters, but a module need not run with those unfrozen.
    everything, unfrozen = [v.name for v in floats], [v.name for v in floats if v.requires_grad]
    eps = max(torch.finfo(getattr(torch, variable.dtype)).eps for variable in floats)
    for names, arguments in ((everything, small), (unfrozen, small), (unfrozen, example)):
        if (wrong := _compare(candidate, names, arguments, losses, eps)) is None:
            continue
        if wrong or not (suspects := _Suspects(candidate, names).find(arguments)):
            return wrong, []
        # A clamp with a straight-through gradient, say, differs only for larger values.
        if wrong := _compare(candidate, names, few, losses, eps):
            return wrong, []
        return [], [_UNPROVEN.format(" and ".join(suspects[:3]))]
    return [], []


def _compare(
    candidate: Candidate,
    names: list[str],
    arguments: Arguments,
    losses: Mapping[str, int],
    eps: float,
) -> list[WrongGradients] | None:
    """None if the module itself has no gradients for these arguments."""
    original = candidate.original
    try:
        with original.borrowed():
            leaves = {name: original.attribute(name) for name in names}
            expected = _gradients(partial(original, arguments, 0), leaves, losses)
    except Exception:
        return None
    try:
        with original.borrowed():
            variables = candidate.variables()
            run = partial(candidate.runner(variables), arguments, 0)
            got = _gradients(run, {name: variables[name] for name in names}, losses)
    except Exception as error:
        failure = f"its backward pass fails where the module's does not ({error!s:.200})"
        reason = _explained(_Suspects(candidate, names).find(arguments), failure)
        return [WrongGradients(loss, names, reason) for loss in losses]
    wrong = {loss: _differing(got, expected, loss, eps) for loss in losses}
    if not any(wrong.values()):
        return []
    reason = _explained(_Suspects(candidate, names).find(arguments))
    return [WrongGradients(loss, names, reason) for loss, names in wrong.items() if names]


def _gradients(
    run: Callable[[], list[Tensor]], leaves: Mapping[str, Tensor], losses: Mapping[str, int]
) -> Gradients:
    """Each is folded as soon as it is known, so that they never take the model's size again."""
    found: dict[str, Tensor] = {}

    def take(name: str, leaf: Tensor) -> None:
        if leaf.grad is not None:
            found[name] = folded(leaf.grad) + found.get(name, 0)
        leaf.grad = None

    generator = torch.Generator().manual_seed(0)
    for name, leaf in leaves.items():
        # A layer that starts at zero hides the gradients behind it, until it has been trained.
        if not leaf.any():
            leaf.detach().copy_(torch.randn(leaf.shape, generator=generator) / 50)
        leaf.grad = None
        hook = partial(take, name)
        leaf.requires_grad_().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    outputs, gradients = run(), Gradients()
    for loss, at in losses.items():
        for scale in _LOSS_SCALES:
            if outputs[at].requires_grad:
                torch.autograd.backward(outputs[at] * scale, retain_graph=True)
            gradients[loss, scale] = found.copy()
            found.clear()
    return gradients


def _differing(got: Gradients, expected: Gradients, loss: str, eps: float) -> list[str]:
    wrong = []
    for scale in _LOSS_SCALES:
        ours, theirs = got[loss, scale], expected[loss, scale]
        # Some gradients are zero but for rounding, such as that of a bias before a BatchNorm.
        floor = min(100 * eps, 0.02) * max(map(largest, theirs.values()), default=0.0)
        for name, either in (ours | theirs).items():
            pair = [side.get(name, torch.zeros_like(either)) for side in (ours, theirs)]
            # Half precision may overflow at the larger scale.
            overflowed = scale != 1 and not all(side.isfinite().all() for side in pair)
            if not overflowed and not close(pair[0], pair[1], max(_TOLERANCE, 8 * eps), floor):
                wrong.append(name)
    return list(dict.fromkeys(wrong))


def _explained(suspects: list[str], otherwise: str = "") -> str:
    if suspects:
        return (
            f"an export drops {' and '.join(suspects[:3]):.1000}. Write that gradient with detach: "
            "f(x).detach() + g(x) - g(x).detach() has f's value and g's gradient. To clip, use "
            f"clip_norm=. {SKIP}"
        )
    cause = otherwise or "the backward pass depends on something that an export does not record"
    return f"{cause}. Write the model with plain operators, no_grad and detach. {SKIP}"


class _Suspects(TorchFunctionMode):
    """Runs the module, and notes where it leaves Python code for its backward pass."""

    def __init__(self, candidate: Candidate, trained: list[str]) -> None:
        super().__init__()
        self._original, self._trained = candidate.original, set(trained)
        self._layers: list[str] = []
        self._visited: set[Any] = set()
        self._found: list[str] = []

    def find(self, arguments: Arguments) -> list[str]:
        module = self._original.module
        with self._original.borrowed():
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(parameter.requires_grad or name in self._trained)
                if any(gradient_hooks(parameter)):
                    self._found.append(f"the hook on {name!r}")
            for path, layer in module.named_modules():
                layer.register_forward_pre_hook(partial(self._enter, path), prepend=True)
                layer.register_forward_hook(self._leave)
            with self:
                self._original(arguments, 0)
        return list(dict.fromkeys(self._found))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook:
            self._note("the hook on a tensor")
        return func(*args, **(kwargs or {}))

    def _enter(self, path: str, layer: torch.nn.Module, inputs: Any) -> None:
        self._search(inputs)
        self._layers.append(path)
        if has_backward_hook(layer):
            self._note("the backward hook")

    def _leave(self, layer: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        self._search(outputs)
        self._layers.pop()

    def _search(self, values: Any) -> None:
        """What autograd has recorded since the last search is the work of the current layer."""
        waiting = [tensor.grad_fn for tensor in tensors(values)]
        while waiting:
            if (step := waiting.pop()) is None or step in self._visited:
                continue
            self._visited.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            function = custom_function(step)
            if function and not function.__module__.startswith("torch."):
                self._note(f"the backward of {function.__name__}")

    def _note(self, what: str) -> None:
        layer = self._layers[-1] if self._layers else ""
        self._found.append(f"{what} in " + (f"layer {layer!r}" if layer else self._original.name))
