"""Exports an `nn.Module` from one example, and checks that the graph does what the module does."""

import threading
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from graphmill.convert.modules import ones
from graphmill.convert.modules.calls import check_calls
from graphmill.convert.modules.examples import Arguments, arguments_of, widenings
from graphmill.convert.modules.gradients import check_gradients
from graphmill.convert.modules.subjects import Candidate, Original
from graphmill.convert.modules.tracing import trace
from graphmill.convert.torch_internals import uncompiled
from graphmill.convert.translation import Converted
from graphmill_models.errors import InvalidGraph

_ONE_AT_A_TIME = threading.RLock()
"""Export and the random state belong to the whole process."""


def convert_module(
    module: torch.nn.Module, example: Any, dynamic_shapes: Any, check: bool
) -> Converted:
    if isinstance(module, torch.jit.ScriptModule):
        raise InvalidGraph("the model is TorchScript; pass the nn.Module that it was made from")
    if example is None:
        raise InvalidGraph(
            "an nn.Module needs example=: a tensor, a tuple of arguments, or a mapping by name"
        )
    module = uncompiled(module)
    with _ONE_AT_A_TIME, torch.inference_mode(False):
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            if torch.nn.parameter.is_lazy(tensor):
                raise InvalidGraph(f"{name!r} has no values yet. Run the module once, then add it")
        arguments, original = arguments_of(module, example), Original(module)
        candidate, notes = _export_with_state(original, arguments, dynamic_shapes)
        notes += candidate.converted.warnings
        ones.refuse_ones_that_differ(candidate)
        if not check:
            return replace(candidate.converted, warnings=notes)
        tried = arguments if candidate.accepts(arguments) else candidate.arguments
        notes += check_calls(candidate, tried)
        wrong, doubts = check_gradients(candidate, tried)
        return replace(candidate.converted, warnings=notes + doubts, wrong_gradients=wrong)


def _export_with_state(
    original: Original, arguments: Arguments, dynamic_shapes: Any
) -> tuple[Candidate, list[str]]:
    """A plain tensor attribute that `forward` both reads and changes is exported as a buffer."""
    changed = original.rehearse(arguments)
    candidate = _export(original, arguments, dynamic_shapes, [])
    read = {name for v in candidate.converted.graph.variables for name in (v.name, *v.aliases)}
    if not (state := sorted(changed & read)):
        return candidate, []
    note = (
        f"{original.name}'s forward changes the plain attribute {state[0]!r}, so the graph keeps "
        "it as a variable. A graph that only reads it gets a constant, and will not see those "
        "changes. To share it, use register_buffer"
    )
    return _export(original, arguments, dynamic_shapes, state), [note]


def _export(
    original: Original, arguments: Arguments, dynamic_shapes: Any, buffers: list[str]
) -> Candidate:
    """With as many axes dynamic as the module allows, even those that are 1 in the example."""

    def attempt(traced: Arguments) -> Candidate:
        with original.borrowed():
            original.make_buffers(buffers)
            program = trace(original.module, traced, dynamic_shapes)
        return Candidate(original, program, traced)

    for widened in widenings(arguments):
        if not original.takes(widened):
            continue
        with suppress(InvalidGraph):
            wide = attempt(widened)
            # BatchNorm in training takes several rows, and refuses an example of one.
            if (wide.accepts(arguments) and ones.agrees(wide, arguments)) or not original.takes(
                arguments
            ):
                return wide
    return attempt(arguments)
