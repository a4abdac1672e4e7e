"""A user's example as a module's arguments, and the variants of it that a module is tried on."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from graphmill.convert.torch_internals import tree_leaves, tree_map, tree_map_only
from graphmill_models import arrays
from graphmill_models.errors import InvalidGraph

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_WIDENED_SIZE = 3
"""Export fixes any size of 1, and a 2 that the model slices or halves becomes one."""


def arguments_of(module: torch.nn.Module, example: Any) -> Arguments:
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

    arguments: Arguments = tree_map(tensor, (args, kwargs))
    return arguments


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def mapped(change: Callable[[torch.Tensor], torch.Tensor], arguments: Arguments) -> Arguments:
    changed: Arguments = tree_map_only(torch.Tensor, change, arguments)
    return changed


def widenings(arguments: Arguments) -> Iterator[Arguments]:
    """The example with every axis of size 1 repeated, and then with only the first."""
    seen = [[tensor.shape for tensor in tensors(arguments)]]
    for axes in (None, 1):

        def widen(tensor: torch.Tensor, axes: int | None = axes) -> torch.Tensor:
            head = [_WIDENED_SIZE if size == 1 else size for size in tensor.shape[:axes]]
            wide = tensor.expand([*head, *tensor.shape[len(head) :]])
            return wide.clone(memory_format=torch.contiguous_format)

        widened = mapped(widen, arguments)
        if (shapes := [tensor.shape for tensor in tensors(widened)]) not in seen:
            seen.append(shapes)
            yield widened


def varied(arguments: Arguments, seed: int) -> Arguments:
    """Other floats, which stay between 0 and 1 if they were. Integers may be ids, so they stay."""
    generator = torch.Generator().manual_seed(seed)

    def vary(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            return tensor
        return tensor / 2 + (torch.rand(tensor.shape, generator=generator) / 2).to(tensor)

    return mapped(vary, arguments)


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
