"""From what a caller submits to the items of a request."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from graphmill.requests import raw
from graphmill.requests.arguments import checked, parse_options, plain
from graphmill.transport.blobs import Blobs, to_tensor
from graphmill.transport.values import to_array
from graphmill_models import limits
from graphmill_models.api import jobs as api
from graphmill_models.arrays import numpy_dtype
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Signature
from graphmill_models.items.recipes import Recipe
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Output, Shape, Tensor

_OWN_OPTIONS = ("key", "seed", "lr")
_ITEM_OVERHEAD = 128
_ERROR_CHARACTERS = 2000
_REFERENCE_BYTES = 256
"""About what it takes to name a blob and to record that a job needs it."""


@dataclass(frozen=True, slots=True)
class Item:
    """An element for `submit_all` that says more than its inputs.

    `note` comes back with the result, unread. An item with an `error` is recorded as a failed job,
    so that a row that could not be read still has its place. Inputs that are `reused`, as a batch
    is in every epoch, are stored once even if they are small.
    """

    inputs: Any = None
    note: bytes = b""
    error: str | None = None
    reused: bool = False


class Packed(Struct, gc=False):
    item: api.Item
    blobs: Blobs
    size: int
    """Bytes, its blobs included."""


class CallOptions:
    """The options of one call: those that its jobs share, and those with a value for each."""

    def __init__(self, given: Mapping[str, Any], *, many: bool) -> None:
        shared = dict(given)
        self._lists: dict[str, list[Any]] = {}
        for name in _OWN_OPTIONS:
            if many and isinstance(values := plain(shared.get(name)), list):
                self._lists[name] = values
                del shared[name]
        self._key = checked(api.Item, key=shared.pop("key")).key if "key" in shared else None
        self._many = many
        self.shared = parse_options(JobOptions, shared) if shared else JobOptions()
        self.keyed = self._key is not None or "key" in self._lists

    def check_count(self, count: int) -> None:
        for name, values in self._lists.items():
            if len(values) != count:
                raise InvalidInput(
                    f"{name} needs one value for each of {count} items; got {len(values)}"
                )

    def item(self, index: int) -> api.Item:
        """An item that has its own options, and no inputs yet."""
        if not (self._lists or self._key):
            return api.Item()
        own = {"key": f"{self._key}/{index}" if self._key and self._many else self._key}
        for name, values in self._lists.items():
            if index >= len(values):
                raise InvalidInput(f"{name} needs one value for each item; got only {len(values)}")
            own[name] = values[index]
        return checked(api.Item, **own)


class Packer:
    """Converts inputs to a graph's dtypes and checks them, before anything is uploaded."""

    def __init__(self, signature: Signature, recipe: Recipe | None = None) -> None:
        self.signature, self.recipe = signature, recipe
        self._ports = {
            port.name: (port.dtype, numpy_dtype(port.dtype)) for port in signature.inputs
        }
        self._names = list(self._ports)
        self._passed: list[Shape] | None = None

    def pack(self, element: Any, item: api.Item) -> Packed:
        """Completes `item` with `element`: inputs, a raw item, or an `Item`."""
        inline = limits.INLINE_BYTES
        if type(element) is Item:
            inline = _REFERENCE_BYTES if element.reused else inline
            item.note = _note(element)
            if element.error is not None:
                return failed(element, item, element.error)
            element = element.inputs
        if self.recipe and (self.recipe.generation or raw.is_raw(element, self._ports)):
            return _pack_raw(self.recipe, element, item)
        if type(element) is raw.EncodedInputs:
            item.codec = element.stamp
        inputs: dict[str, Tensor | Output] = {}
        blobs: Blobs = {}
        shapes, size = [], _ITEM_OVERHEAD + len(item.note)
        for name, value in zip(self._names, self.ordered(element), strict=True):
            dtype, numpy_type = self._ports[name]
            if type(value) is not np.ndarray or value.dtype is not numpy_type:
                if isinstance(value, Output):
                    inputs[name] = value
                    continue
                value = to_array(f"input {name!r}", value, dtype)
            inputs[name] = to_tensor(value, dtype, blobs, inline)
            shapes.append(value.shape)
            size += value.nbytes
        if shapes != self._passed and len(shapes) == len(inputs):
            self.signature.check({k: v.spec for k, v in inputs.items() if isinstance(v, Tensor)})
            self._passed = shapes
        item.inputs = inputs
        return Packed(item, blobs, size)

    def ordered(self, inputs: Any) -> list[Any]:
        """One value for each of the graph's inputs, from a mapping, a tuple or a lone tensor."""
        names = self._names
        if type(inputs) is np.ndarray:
            values = [inputs]
        elif type(inputs) is dict or isinstance(inputs, Mapping):
            named = inputs if inputs.keys() == self._ports.keys() else self._named(inputs)
            return [named[name] for name in names]
        elif isinstance(inputs, tuple) or (isinstance(inputs, list) and len(names) != 1):
            values = list(inputs)
        else:
            values = [] if inputs is None else [inputs]
        if len(values) != len(names):
            raise InvalidInput(f"expected the inputs {names}; got {len(values)} by position")
        return values

    def _named(self, inputs: Mapping[Any, Any]) -> dict[str, Any]:
        named = dict(
            leaf for key, value in inputs.items() for leaf in self._leaves(str(key), value)
        )
        faults = [f"missing input {name!r}" for name in self._names if name not in named]
        faults += [f"unknown input {name!r}" for name in named if name not in self._ports]
        if faults:
            raise InvalidInput(f"{', '.join(faults[:8])}; expected {self._names}")
        return named

    def _leaves(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """A model's nested argument is several inputs, named as `pair_0` or `batch_mask`."""
        nested = name not in self._ports and any(n.startswith(f"{name}_") for n in self._names)
        if nested and isinstance(value, Mapping | list | tuple):
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._leaves(f"{name}_{key}", child)
        else:
            yield name, value


def _pack_raw(recipe: Recipe, element: Any, item: api.Item) -> Packed:
    [(form, tensor)] = raw.pack(recipe, element).items()
    data, blobs = np.frombuffer(tensor.data or b"", np.uint8), Blobs()
    item.inputs = {form: to_tensor(data, "uint8", blobs)}
    return Packed(item, blobs, _ITEM_OVERHEAD + len(item.note) + data.size)


def pack_item(
    packer: Packer, call_options: CallOptions, index: int, element: Any, *, strict: bool
) -> Packed:
    """One of a call's many items. Bad inputs raise if `strict`, and else become a failed job."""
    item = call_options.item(index)
    try:
        return packer.pack(element, item)
    except InvalidInput as error:
        if strict:
            raise InvalidInput(f"item {index}: {error}") from None
        return failed(element, item, error)


def inputs_of(element: Any) -> Any:
    return element.inputs if type(element) is Item else element


def failed(element: Any, item: api.Item, reason: object) -> Packed:
    """Completes `item` as one that is to be recorded as a failed job."""
    item.note = _note(element) if type(element) is Item else b""
    item.error = str(reason)[:_ERROR_CHARACTERS].encode(errors="replace").decode()
    return Packed(item, {}, _ITEM_OVERHEAD + len(item.note) + len(item.error))


def _note(element: Item) -> bytes:
    if not isinstance(element.note, bytes):
        raise InvalidInput(f"an item's note must be bytes; got a {type(element.note).__name__}")
    return element.note
