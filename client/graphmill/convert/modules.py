"""Exports an `nn.Module` from one example, with as many axes dynamic as it allows."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from inspect import Parameter
from itertools import chain
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from graphmill.convert.programs import read_program
from graphmill.convert.translation import Converted, translate
from graphmill_models import arrays
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs
from graphmill_models.tensors import TensorSpec

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_WIDENED_SIZE = 3
"""Export fixes any size of 1, and a 2 that the model slices or halves becomes one."""


def convert_module(module: torch.nn.Module, example: Any, dynamic_shapes: Any) -> Converted:
    if isinstance(module, torch.jit.ScriptModule):
        raise InvalidGraph("the model is TorchScript; pass the nn.Module that it was made from")
    if example is None:
        raise InvalidGraph(
            "an nn.Module needs example=: a tensor, a tuple of arguments, or a mapping by name"
        )
    module = getattr(module, "_orig_mod", module)  # What torch.compile wrapped.
    arguments = _arguments(module, example)
    for widened in _widenings(arguments):
        if _trial(module, widened) is None:
            continue
        with suppress(InvalidGraph):
            attempt = _Attempt(module, widened, dynamic_shapes)
            if attempt.accepts(arguments) and attempt.agrees(arguments):
                return attempt.converted
    attempt = _Attempt(module, arguments, dynamic_shapes)
    attempt.refuse_one_row_if_it_differs(arguments)
    return attempt.converted


class _Attempt:
    """One export. It assumes that no dynamic size is 1, so it is tried on any that is."""

    def __init__(self, module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any) -> None:
        self._module = module
        self._program = _export(module, arguments, dynamic_shapes)
        self.converted = translate(read_program(self._program))
        self._signature = self.converted.graph.signature
        self._ports = [port for port in self._signature.inputs if port.shape]

    def accepts(self, arguments: Arguments) -> bool:
        specs = {
            port.name: TensorSpec(tuple(tensor.shape), port.dtype)
            for port, tensor in zip(self._ports, _with_axes(arguments), strict=True)
        }
        return self._signature.accepts(self._signature.example() | specs)

    def agrees(self, arguments: Arguments) -> bool:
        """Whether these arguments take the path through the model that was exported."""
        if (expected := _trial(self._module, arguments)) is None:
            return True  # As for BatchNorm in training, which takes several rows but not one.
        got = _trial(self._program.module(check_guards=False), arguments)
        if got is None or [t.shape for t in got] != [t.shape for t in expected]:
            return False
        return graphs.is_random(self.converted.graph) or all(map(_close, got, expected))

    def refuse_one_row_if_it_differs(self, arguments: Arguments) -> None:
        batches = {
            id(tensor): port.shape[0]
            for port, tensor in zip(self._ports, _with_axes(arguments), strict=True)
            if isinstance(port.shape[0], str)
        }
        one_row = _mapped(lambda tensor: tensor[:1] if id(tensor) in batches else tensor, arguments)
        if batches and self.accepts(one_row) and not self.agrees(one_row):
            for name in batches.values():
                self._signature.sizes[name] = replace(self._signature.sizes[name], min=2)
            # A fresh signature, because the old one remembers the shapes that it has passed.
            graph = replace(self.converted.graph, signature=replace(self._signature))
            self.converted = Converted(graph, self.converted.weights)


def _arguments(module: torch.nn.Module, example: Any) -> Arguments:
    forward = inspect.signature(module.forward)
    args, kwargs = example if isinstance(example, tuple) else (example,), {}
    if isinstance(example, Mapping):
        in_order = [name for name in forward.parameters if name in example]
        args, kwargs = (), {name: example[name] for name in [*in_order, *example]}
        if not in_order and _mismatch(forward, ((), kwargs)):
            args, kwargs = (kwargs,), {}
    if problem := _mismatch(forward, (args, kwargs)):
        raise InvalidGraph(
            f"example does not fit {type(module).__name__}.forward, which takes "
            f"{list(forward.parameters)}: {problem}"
        )
    if "use_cache" in forward.parameters.keys() - forward.bind(*args, **kwargs).arguments.keys():
        kwargs["use_cache"] = False  # A Hugging Face decoder's cache cannot be exported.
    held = list(chain(module.parameters(), module.buffers()))
    device = held[0].device if held else torch.device("cpu")
    floats = [tensor.dtype for tensor in held if tensor.is_floating_point()]

    def tensor(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = _from_numpy(value)
            # NumPy's float64 is a default and seldom a choice.
            if value.dtype == torch.float64 and floats and torch.float64 not in floats:
                value = value.to(floats[0])
        if not isinstance(value, torch.Tensor):
            return value
        # A copy, because export takes one tensor that is given twice for one input.
        return value.detach().to(device, copy=True, memory_format=torch.contiguous_format)

    arguments: Arguments = pytree.tree_map(tensor, (args, kwargs))
    return arguments


def _mismatch(forward: inspect.Signature, arguments: Arguments) -> str | None:
    try:
        forward.bind(*arguments[0], **arguments[1])
    except TypeError as error:
        return str(error)
    return None


def _from_numpy(array: arrays.Array) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidGraph(f"example holds an array of {array.dtype}; expected numbers")
    if not array.size:
        return torch.zeros(array.shape, dtype=dtype)
    return torch.frombuffer(bytearray(arrays.raw(array)), dtype=dtype).reshape(array.shape)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _with_axes(arguments: Arguments) -> list[torch.Tensor]:
    return [tensor for tensor in _tensors(arguments) if tensor.dim()]


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], arguments: Arguments) -> Arguments:
    changed: Arguments = pytree.tree_map_only(torch.Tensor, change, arguments)
    return changed


def _widenings(arguments: Arguments) -> Iterator[Arguments]:
    """The example with every axis of size 1 repeated, and then with only the first."""
    seen = [[tensor.shape for tensor in _tensors(arguments)]]
    for axes in (None, 1):

        def widen(tensor: torch.Tensor, axes: int | None = axes) -> torch.Tensor:
            head = [_WIDENED_SIZE if size == 1 else size for size in tensor.shape[:axes]]
            wide = tensor.expand([*head, *tensor.shape[len(head) :]])
            return wide.clone(memory_format=torch.contiguous_format)

        widened = _mapped(widen, arguments)
        if (shapes := [tensor.shape for tensor in _tensors(widened)]) not in seen:
            seen.append(shapes)
            yield widened


def _export(module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any) -> ExportedProgram:
    if dynamic_shapes is None:
        dynamic_shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor in _tensors(arguments):
            sizes = enumerate(tensor.shape)
            dynamic_shapes[tensor] = {axis: Dim.AUTO for axis, size in sizes if size > 1}
    try:
        # With gradients on, the export records where the model turns them off.
        with torch.enable_grad(), _keywords_spelled_out(module, arguments[1]):
            return torch.export.export(module, *arguments, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        reason = " ".join(str(error).split())[:600]
        raise InvalidGraph(
            f"torch.export cannot export {type(module).__name__} with this example: {reason}. "
            "Check that the model runs on it. Write branches on values with torch.cond, and "
            "return only tensors"
        ) from error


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


def _trial(module: torch.nn.Module, arguments: Arguments) -> list[torch.Tensor] | None:
    """The outputs, or None if the model fails. Leaves it and the random state as they were."""
    state = chain(module.named_parameters(), module.named_buffers())
    gpus = {tensor.device for tensor in _tensors(arguments) if tensor.is_cuda}
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad():
            args, kwargs = _mapped(torch.clone, arguments)
            copies = {
                name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
                for name, tensor in state
            }
            outputs = torch.func.functional_call(module, copies, args, kwargs)
            return [tensor.detach() for tensor in _tensors(outputs)]
    except Exception:
        return None


def _close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Equal but for rounding: a model may pick other kernels while it is being exported."""
    if not theirs.is_floating_point() or not theirs.numel():
        return torch.allclose(ours, theirs, rtol=1e-3, equal_nan=True)
    scale = theirs.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = max(1e-4, 8 * torch.finfo(theirs.dtype).eps) * scale
    return torch.allclose(ours, theirs, atol=tolerance, equal_nan=True)
