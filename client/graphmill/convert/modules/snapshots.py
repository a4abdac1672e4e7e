"""All that a module holds, saved so that running it leaves no trace and its changes can be named.

A deep copy would not do. Hooks and lambdas that close over the module would go on using the
original, and many modules hold something that cannot be copied.
"""

import argparse
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.convert import torch_internals

MISSING = object()

_MOST_ITEMS = 10_000
_MOST_ARRAY_BYTES = 64 << 20
"""Anything larger is a data set that the module refers to, and is not searched or copied."""


class Change(NamedTuple):
    """An attribute or an item that is no longer what it was."""

    name: str
    container: Any
    key: Any
    old: Any
    new: Any


class _Generator(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    state: Any


class _SavedTensor:
    """A tensor apart from its values, which are saved once for all views of a storage."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._version = None if tensor.is_inference() else torch_internals.version_of(tensor)
        self._hooks = [dict(table or {}) for table in torch_internals.gradient_hooks(tensor)]

    @property
    def moved(self) -> bool:
        return self.data.numel() > 0 and not self.tensor.is_set_to(self.data)

    def restore(self) -> None:
        tensor = self.tensor
        if self.moved or tensor.shape != self.data.shape:
            tensor.data = self.data
        if self._is_leaf and not tensor.is_leaf and not torch_internals.is_view(tensor):
            tensor.detach_()
        if self._is_leaf and tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            tensor.grad = self._grad
        for table, hooks in zip(torch_internals.gradient_hooks(tensor), self._hooks, strict=True):
            if table is not None:
                _refill(table, hooks)
        if self._version is not None:
            # Or a backward pass that the caller has yet to run would find its inputs changed.
            torch_internals.set_version(tensor, self._version)


class ModuleSnapshot:
    """Of a module, what it refers to, and the random state of torch, NumPy and Python."""

    def __init__(self, module: nn.Module) -> None:
        self._containers: list[tuple[str, Any, dict[Any, Any]]] = []
        self._tensors: dict[int, _SavedTensor] = {}
        self._storages: dict[int, tuple[Tensor, Tensor]] = {}
        self._arrays: list[tuple[str, np.ndarray[Any, Any], bytes]] = []
        self._generators: list[_Generator] = []
        self._seen: dict[int, object] = {}
        self._waiting = deque[tuple[str, Any, bool]]()
        self._waiting += [(path, layer, False) for path, layer in module.named_modules()]
        while self._waiting:
            self._save(*self._waiting.popleft())
        self._keep("Python's random numbers", random.getstate, random.setstate)
        self._keep("NumPy's random numbers", np.random.get_state, np.random.set_state)
        gpus = {saved.data.device for saved in self._tensors.values() if saved.data.is_cuda}
        self.torch_generators = [
            torch.default_generator,
            *(torch.cuda.default_generators[gpu.index] for gpu in gpus),
        ]
        self._torch_states = [generator.get_state() for generator in self.torch_generators]

    def restore(self) -> None:
        for _, container, entries in self._containers:
            if any(_differences(entries, _entries(container))):
                _refill(container, entries)
        for live, saved in self._storages.values():
            if not torch.equal(live.cpu(), saved):
                live.copy_(saved)
        for tensor in self._tensors.values():
            tensor.restore()
        for _, array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
        for own in self._generators:
            own.write(own.state)
        for generator, state in zip(self.torch_generators, self._torch_states, strict=True):
            generator.set_state(state)

    def changes(self) -> list[Change]:
        """What has been assigned, added or removed since. Tensors written in place are not here."""
        found = [
            Change(_name(path, container, key), container, key, old, new)
            for path, container, entries in self._containers
            for key, old, new in _differences(entries, _entries(container))
        ]
        arrays = [(name, array) for name, array, data in self._arrays if array.tobytes() != data]
        return found + [Change(name, None, None, None, array) for name, array in arrays]

    def draws(self) -> list[str]:
        """The sources of random numbers that have been used since, other than torch's usual one."""
        return [own.name for own in self._generators if not _same(own.read(), own.state)]

    def written(self, tensor: Tensor) -> bool:
        """Whether it is new, or its values may be other than they were."""
        if (saved := self._tensors.get(id(tensor))) is None or saved.moved:
            return True
        live, values = self._storages[torch_internals.storage_id(tensor)]
        return not torch.equal(live.cpu(), values)

    def _save(self, path: str, value: Any, remote: bool) -> None:
        """`remote` is for the parts of an object that is no module, where the search stops."""
        if isinstance(value, str | int | float | None) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        match value:
            case Tensor():
                self._save_tensor(value)
            case nn.Module():
                for table in (*torch_internals.member_tables(value), vars(value)):
                    self._save_container(f"{path}." if path else ".", table, False)
            case dict() | list() | set() | deque() | tuple() | CellType():
                self._save_container(path, value, remote)
            case np.ndarray() if value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
                self._arrays.append((path, value, value.tobytes()))
            case FunctionType():
                cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                self._waiting += [(name, cell, remote) for name, cell in cells]
            case MethodType():
                self._waiting.append((path, value.__self__, remote))
            case partial():
                self._waiting.append((path, (value.func, value.args, value.keywords), remote))
            case _ if access := _state_access(value):
                self._keep(f"the generator {path!r}", *access)
            case _ if not remote and _is_record(value):
                self._save_container(f"{path}.", vars(value), True)

    def _save_container(self, path: str, container: Any, remote: bool) -> None:
        self._seen[id(container)] = container
        entries = _entries(container)
        self._containers.append((path, container, entries))
        if len(entries) <= _MOST_ITEMS:
            self._waiting += [
                (_name(path, container, key), item, remote) for key, item in entries.items()
            ]

    def _save_tensor(self, tensor: Tensor) -> None:
        if not is_plain(tensor):
            return
        self._tensors[id(tensor)] = _SavedTensor(tensor)
        storage, key = tensor.untyped_storage(), torch_internals.storage_id(tensor)
        if key not in self._storages:
            # As integers, so that NaN equals NaN, and as wide ones, which compare faster.
            dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
            live = torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)
            self._storages[key] = live, live.to("cpu", copy=True)

    def _keep(self, name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._generators.append(_Generator(name, read, write, read()))


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense and has values. Conversion refuses any other that the model uses."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, nn.Parameter) and dense and not tensor.is_meta


def put(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, CellType):
        container.cell_contents = value
    else:
        container[key] = value


def _is_record(value: object) -> bool:
    """Loggers, queues and clients are shared with other threads, so they are never rewound."""
    package = type(value).__module__.partition(".")[0]
    shared = package in sys.stdlib_module_names or package.startswith("graphmill")
    return isinstance(value, SimpleNamespace | argparse.Namespace) or (
        not shared and not isinstance(value, type) and hasattr(value, "__dict__")
    )


def _state_access(value: object) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    match value:
        case torch.Generator() | np.random.RandomState():
            return value.get_state, value.set_state
        case np.random.Generator():
            bits = value.bit_generator
            return partial(getattr, bits, "state"), partial(setattr, bits, "state")
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate, value.setstate
    return None


def _same(first: Any, second: Any) -> bool:
    """For generators' states, which nest arrays in tuples and mappings."""
    if isinstance(first, dict):
        return all(_same(value, second[key]) for key, value in first.items())
    if isinstance(first, tuple) and any(isinstance(part, np.ndarray) for part in first):
        return all(map(_same, first, second))
    return bool((first == second).all() if hasattr(first, "shape") else first == second)


def _entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, CellType):
        with suppress(ValueError):
            return {None: container.cell_contents}
        return {}
    if isinstance(container, set):
        return {item: item for item in container}
    # A traced layer's tables have items, but are no dicts.
    return dict(container.items() if hasattr(container, "items") else enumerate(container))


def _refill(container: Any, entries: dict[Any, Any]) -> None:
    if not isinstance(container, CellType):
        container.clear()
    if isinstance(container, set):
        container.update(entries)
    elif isinstance(container, list | deque):
        container.extend(entries.values())
    else:
        for key, value in entries.items():
            put(container, key, value)


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    for key in old | new:
        if (before := old.get(key, MISSING)) is not (after := new.get(key, MISSING)):
            yield key, before, after


def _name(path: str, container: Any, key: Any) -> str:
    """A path that ends in a dot is that of an object's attributes."""
    if path.endswith("."):
        return f"{path}{key}".removeprefix(".")
    return f"{path}[{key!r}]" if isinstance(container, dict) else path
