"""Calls `torch.export` on a module, around what it would stumble on or needlessly fix."""

import inspect
import itertools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx.traceback import annotate, preserve_node_meta

from graphmill.convert.exports import AUTOCAST, RECOMPUTED
from graphmill.convert.modules.examples import Arguments, tensors
from graphmill.convert.torch_internals import (
    autocasts_watched,
    checkpoints_replaced,
    decomposition_of,
    set_decompositions,
)
from graphmill_models.errors import InvalidGraph

aten = torch.ops.aten

_RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_relu.input, aten.rnn_tanh.input)


def trace(module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any) -> ExportedProgram:
    if dynamic_shapes is None:
        dynamic_shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor in tensors(arguments):
            sizes = enumerate(tensor.shape)
            dynamic_shapes[tensor] = {axis: Dim.AUTO for axis, size in sizes if size > 1}
    try:
        with (
            torch.enable_grad(),  # So that the export records where the model turns them off.
            _keywords_spelled_out(module, arguments[1]),
            _any_sequence_length(),
            _checkpoints_marked(),
            autocasts_watched(_autocast_marked),
            warnings.catch_warnings(),
        ):
            # Torch says this of every LSTM. The comparison finds the attributes that matter.
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            return torch.export.export(module, *arguments, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        reason = " ".join(str(error).split())[:600]
        raise InvalidGraph(
            f"torch.export cannot export {_failing_part(module, error)} with this example: "
            f"{reason}. Check that the model runs on it. Write branches on values with "
            "torch.cond, use .detach() in place of .data, and return only tensors"
        ) from error


def _failing_part(module: torch.nn.Module, error: Exception) -> str:
    paths = {id(layer): path for path, layer in module.named_modules() if path}
    frames = traceback.walk_tb(error.__traceback__)
    layers = list(filter(None, (paths.get(id(frame.f_locals.get("self"))) for frame, _ in frames)))
    return (f"layer {layers[-1]!r} of " if layers else "") + type(module).__name__


@contextmanager
def _any_sequence_length() -> Iterator[None]:
    """Export records a recurrent layer as one node, but unrolls it to learn its outputs' shapes.

    That fixes the length, so while this thread exports, torch is simply told the shapes.
    """
    exporter = threading.get_ident()
    usual = {operator: decomposition_of(operator) for operator in _RECURRENT}

    def kernel(unrolled: Callable[..., Any], *args: Any) -> Any:
        return (_recurrent_outputs if threading.get_ident() == exporter else unrolled)(*args)

    set_decompositions(
        {operator: partial(kernel, unrolled) for operator, unrolled in usual.items()}
    )
    try:
        yield
    finally:
        set_decompositions(usual)


def _checkpoints_marked() -> AbstractContextManager[None]:
    """Export would trace through `torch.utils.checkpoint`, and leave no sign of it."""
    numbers, is_inside = itertools.count(1), False

    @contextmanager
    def marking() -> Iterator[None]:
        nonlocal is_inside
        was_inside, is_inside = is_inside, True
        try:
            with preserve_node_meta(), annotate({} if was_inside else {RECOMPUTED: next(numbers)}):
                yield
        finally:
            is_inside = was_inside

    return checkpoints_replaced(marking)


@contextmanager
def _autocast_marked(asked_on: bool | None) -> Iterator[None]:
    with preserve_node_meta(), annotate({AUTOCAST: asked_on}):
        yield


def _recurrent_outputs(x: Tensor, state: Tensor | list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = rest
    states = [state] if isinstance(state, Tensor) else state
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*steps.shape[:2], states[0].shape[2] * (2 if bidirectional else 1))
    return output.transpose(0, 1) if batch_first else output, *(
        x.new_empty(s.shape) for s in states
    )


@contextmanager
def _keywords_spelled_out(module: torch.nn.Module, kwargs: dict[str, Any]) -> Iterator[None]:
    """Export cannot make an axis dynamic in what `forward` takes as `**kwargs`."""
    parameters = inspect.signature(module.forward).parameters
    extra = [Parameter(name, Parameter.KEYWORD_ONLY) for name in kwargs if name not in parameters]
    if not extra:
        yield
        return
    original = module.forward
    forward: Any = wraps(original)(lambda *args, **keywords: original(*args, **keywords))
    named = [given for given in parameters.values() if given.kind != Parameter.VAR_KEYWORD]
    forward.__signature__ = inspect.Signature(named + extra)
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
