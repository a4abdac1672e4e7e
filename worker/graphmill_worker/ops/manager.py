"""The single-op manager: runs one operator without a graph, in tiles if it must."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import psutil
import torch

from graphmill_models.errors import JobFailed
from graphmill_models.graph import operators
from graphmill_models.jobs import Call
from graphmill_models.limits import size_text
from graphmill_models.tensors import ITEM_BYTES
from graphmill_worker.data.tensors import dtype_name
from graphmill_worker.debug.dumps import NodeSite
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices.events import Stopwatch
from graphmill_worker.devices.interface import Device
from graphmill_worker.graphs import guards
from graphmill_worker.graphs.schemas import bind
from graphmill_worker.graphs.substitutes import callable_for
from graphmill_worker.ops import plugins
from graphmill_worker.ops.overloads import by_name, decode, qualified, resolve
from graphmill_worker.ops.tiling import Tiler
from graphmill_worker.torch_internals import (
    OpOverload,
    schema_of,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

CACHE_ENTRIES = 256

_SMALLEST_TILE_BYTES = 4096
"""With no budget left, a tile of one element would fit no better, and take for ever."""

_META = torch.device("meta")
_UNDECLARED_WRITES = ("running_mean", "running_var")

Arguments = Mapping[str, Any]
Entry = TypeVar("Entry")


@dataclass(frozen=True)
class DynamicOp:
    """What holds for all arguments of the same types, dtypes and ranks."""

    overload: OpOverload
    written: frozenset[str]
    tiler: Tiler | None


@dataclass(frozen=True)
class StaticOp:
    """What holds for all arguments of the same dtypes, shapes and plain values."""

    dynamic: DynamicOp
    result: Any
    """Its outputs as meta tensors, or None if only a run can tell their sizes."""
    nbytes: int


class OpCache(Generic[Entry]):
    """Drops the entry that was used least recently."""

    def __init__(self, name: str, counters: Counter[str]) -> None:
        self.hits = 0
        self._name, self._counters = name, counters
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        if key in self._entries:
            self.hits += 1
            self._counters[f"{self._name}_op_hits"] += 1
            self._entries.move_to_end(key)
            return self._entries[key]
        self._counters[f"{self._name}_op_misses"] += 1
        entry = self._entries[key] = make()
        if len(self._entries) > CACHE_ENTRIES:
            self._entries.popitem(last=False)
        return entry


class StreamCaches:
    """One stream's caches."""

    def __init__(self, counters: Counter[str]) -> None:
        self.static = OpCache[StaticOp]("static", counters)
        self.dynamic = OpCache[DynamicOp]("dynamic", counters)

    def prepare(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> StaticOp:
        def key(exact: bool) -> Hashable:
            return name, tuple(kwargs), _key([*args, *kwargs.values()], exact)

        def specialise() -> StaticOp:
            dynamic = self.dynamic.get(key(False), lambda: _dynamic_op(name, args, kwargs))
            return _static_op(dynamic, by_name(dynamic.overload, args, kwargs))

        return self.static.get(key(True), specialise)


class SingleOps:
    def __init__(self, device: Device) -> None:
        self.counters: Counter[str] = Counter()
        self._device = device
        self._resources: dict[Hashable, StreamCaches] = {}

    def resources(self, stream: Hashable = None) -> StreamCaches:
        if stream not in self._resources:
            self._resources[stream] = StreamCaches(self.counters)
        return self._resources[stream]

    def release(self, stream: Hashable = None) -> None:
        self._resources.pop(stream, None)

    def close(self) -> None:
        self._resources.clear()

    def run(
        self,
        call: Call,
        inputs: Mapping[str, torch.Tensor],
        *,
        budget: int,
        stream: Hashable = None,
        clock: Stopwatch | None = None,
        inspection: Inspection | None = None,
    ) -> dict[str, torch.Tensor]:
        """Leaves `inputs` as they are. Outputs that were made in tiles are on the host."""
        args = [decode(value, inputs) for value in call.args]
        kwargs = {name: decode(value, inputs) for name, value in call.kwargs.items()}
        static = self.resources(stream).prepare(qualified(call.op), args, kwargs)
        op = static.dynamic
        arguments: Arguments = by_name(op.overload, args, kwargs)
        if static.nbytes <= budget:
            arguments = self._placed(op, arguments)
            compute = partial(apply, op.overload, arguments, self._device.target)
        else:
            compute = partial(self._in_tiles, static, arguments, budget)
        if clock:
            clock.lap("copy_in")
        if inspection:
            site = NodeSite(op.overload.overloadpacket.__name__, "", str(op.overload))
            result = inspection.observe(site, compute, list(arguments.values()))
        else:
            result = compute()
        if clock:
            clock.lap("compute")
        return _named(result)

    def _placed(self, op: DynamicOp, arguments: Arguments) -> Arguments:
        def place(name: str, tensor: torch.Tensor) -> torch.Tensor:
            placed = self._device.copy_in(tensor)
            # A chained input is another job's output, which others may still read.
            return placed.clone() if placed is tensor and name in op.written else placed

        return {
            name: tree_map_only(torch.Tensor, partial(place, name), value)
            for name, value in arguments.items()
        }

    def _in_tiles(self, static: StaticOp, arguments: Arguments, budget: int) -> Any:
        op = static.dynamic
        needs = f"{op.overload} needs {size_text(static.nbytes)} for its tensors"
        if op.tiler is None or static.result is None:
            why = "it has no tiling function" if op.tiler is None else "these shapes do not tile"
            raise JobFailed(f"{needs}, and the worker's budget is {size_text(budget)}: {why}")
        if _nbytes(static.result) > (free := psutil.virtual_memory().available):
            raise JobFailed(f"{needs}, and the worker's host has {size_text(free)} free")
        shapes, structure = tree_flatten(static.result)
        outputs = [torch.empty(meta.shape, dtype=meta.dtype) for meta in shapes]
        region = None
        totals: list[torch.Tensor] = []
        for tile in op.tiler(arguments, outputs, max(budget, _SMALLEST_TILE_BYTES)):
            self.counters["op_tiles"] += 1
            placed = self._placed(op, {**arguments, **tile.arguments})
            parts = tree_leaves(apply(op.overload, placed, self._device.target))
            parts = self._device.copy_out(parts)
            if tile.partial and tile.region == region:
                parts = [_widened(total) + part for total, part in zip(totals, parts, strict=True)]
            region, totals = tile.region, parts
            for output, part in zip(outputs, parts, strict=True):
                output[tile.region] = part
        return tree_unflatten(outputs, structure)


def _key(value: Any, exact: bool) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape if exact else value.dim()
    if isinstance(value, list):
        return tuple(_key(item, exact) for item in value)
    # By their text, because 1, 1.0 and True are equal and a NaN is equal to nothing.
    return repr(value) if exact else type(value).__name__


def _dynamic_op(name: str, args: list[Any], kwargs: dict[str, Any]) -> DynamicOp:
    overload = resolve(name, args, kwargs)
    written = [parameter.name for parameter in schema_of(overload).arguments if parameter.is_write]
    tiler = plugins.registry().tilers.get(operators.family(name))
    return DynamicOp(overload, frozenset([*written, *_UNDECLARED_WRITES]), tiler)


def _static_op(dynamic: DynamicOp, arguments: Arguments) -> StaticOp:
    shapes = tree_map_only(torch.Tensor, partial(torch.empty_like, device=_META), arguments)
    try:
        result = apply(dynamic.overload, shapes, _META)
    except Exception:
        # Either the sizes depend on values, or the real run will fail with a better message.
        result = None
    return StaticOp(dynamic, result, _nbytes(arguments) + _nbytes(result))


def apply(overload: OpOverload, arguments: Arguments, device: torch.device) -> Any:
    for check, taken in guards.checks_for(overload, arguments, device):
        check(*taken)
    args, kwargs = bind(overload, arguments, device)
    return callable_for(overload, device)(*args, **kwargs)


def _nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _widened(part: torch.Tensor) -> torch.Tensor:
    return part.float() if part.is_floating_point() and part.element_size() < 4 else part


def _named(result: Any) -> dict[str, torch.Tensor]:
    if isinstance(result, list | tuple):
        leaves = enumerate(tree_leaves(result))
        return {f"output_{at}": _as_tensor(leaf) for at, leaf in leaves if leaf is not None}
    return {} if result is None else {"output": _as_tensor(result)}


def _as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        wide = {float: torch.float64, complex: torch.complex128}
        return torch.tensor(value, dtype=wide.get(type(value)))
    if dtype_name(value.dtype) not in ITEM_BYTES:
        raise JobFailed(
            f"a result must have one of the dtypes {', '.join(ITEM_BYTES)}; "
            f"got {dtype_name(value.dtype)}"
        )
    return value
