"""The tensors inside a JSON message, which hold lists where MessagePack's hold bytes."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET, Struct, inspect

from graphmill_models import limits
from graphmill_models.api.jobs import Item
from graphmill_models.api.variables import Assign
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Signature
from graphmill_models.tensors import Digest, Output, Shape, Tensor, digest
from graphmill_scheduler.http.bodies import lists
from graphmill_scheduler.http.bodies.conversions import convert

_Place = tuple[type, dict[str, Any], dict[str, Any]]
"""A message's class, the message, and one of its mappings from names to tensors."""


class _Given(Struct, forbid_unknown_fields=True):
    data: Any = UNSET
    dtype: str | None = None
    shape: Shape | None = None
    blob: Digest | None = None


async def write(reply: object) -> bytes:
    """With `{dtype, shape, data}` or `{dtype, shape, blob}` for each tensor."""
    inline: list[dict[str, Any]] = []
    message = _shown(reply, inline)

    def encode() -> bytes:
        for tensor in inline:
            tensor["data"] = lists.from_bytes(**tensor)
        return msgspec.json.encode(message) + b"\n"

    return await convert(sum(len(tensor["data"]) for tensor in inline), encode)


def _shown(value: Any, inline: list[dict[str, Any]]) -> Any:
    match value:
        case Tensor(dtype, shape, None, blob):
            return {"dtype": dtype, "shape": shape, "blob": blob}
        case Tensor(dtype, shape, bytes(data)):
            inline.append({"dtype": dtype, "shape": shape, "data": data})
            return inline[-1]
        case Struct():
            return msgspec.structs.replace(value, **_shown(msgspec.structs.asdict(value), inline))
        case dict():
            return {name: _shown(item, inline) for name, item in value.items()}
        case list():
            return [_shown(item, inline) for item in value]
    return value


def read(
    body: bytes, shape: inspect.StructType, signature: Signature | None, stow: bool
) -> tuple[Any, list[Tensor]]:
    """The request, and with `stow` the tensors that it names as blobs, for the caller to store."""
    message, loose = msgspec.json.decode(body or b"{}"), []
    for kind, owner, tensors in _places(shape, message):
        try:
            tensors.update({name: _value(name, v, signature) for name, v in tensors.items()})
        except InvalidInput as error:
            if not (kind is Item and message.get("invalid") == "fail"):
                raise
            tensors.clear()
            owner["error"] = str(error)
        for name, tensor in tensors.items() if stow else ():
            data = tensor.data if isinstance(tensor, Tensor) else None
            if data is not None and (kind is Assign or len(data) > limits.INLINE_BYTES):
                loose.append(tensor)
                tensors[name] = Tensor(tensor.dtype, tensor.shape, blob=digest(data))
    return msgspec.convert(message, shape.cls), loose


def _value(name: str, value: object, signature: Signature | None) -> Any:
    if isinstance(value, dict) and "job" in value:
        return _convert(name, value, Output)
    given = _convert(name, value, _Given) if isinstance(value, dict) else _Given(value)
    return _tensor(name, given, given.dtype or _dtype(name, signature))


def _convert(name: str, value: object, kind: type[Any]) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"input {name!r} is not a tensor: {error}") from None


def _dtype(name: str, signature: Signature | None) -> str:
    if signature is None:
        raise InvalidInput(f'{name!r} needs a dtype, as in {{"dtype": "float32", "data": [1, 2]}}')
    for port in signature.inputs:
        if port.name == name:
            return port.dtype
    raise InvalidInput(f"unknown input {name!r}; expected {[p.name for p in signature.inputs]}")


def _tensor(name: str, given: _Given, dtype: str) -> Tensor:
    if given.data is not UNSET and given.blob is None:
        return lists.to_tensor(name, given.data, dtype, given.shape)
    if given.data is UNSET and given.blob and given.shape is not None:
        return Tensor(dtype, given.shape, blob=given.blob)
    raise InvalidInput(f"input {name!r} needs either data, or a shape and a blob")


def _places(
    shape: inspect.Type, value: Any, kind: type = dict, owner: Any = None
) -> Iterator[_Place]:
    match shape, value:
        case inspect.StructType(), dict():
            for field in shape.fields:
                if field.name in value:
                    yield from _places(field.type, value[field.name], shape.cls, value)
        case inspect.DictType(), dict() if _is_tensor(shape.value_type):
            yield kind, owner, value
        case inspect.DictType(), dict():
            for item in value.values():
                yield from _places(shape.value_type, item, kind, owner)
        case inspect.ListType(), list():
            for item in value:
                yield from _places(shape.item_type, item, kind, owner)
        case inspect.UnionType(), _:
            for member in shape.types:
                yield from _places(member, value, kind, owner)


def _is_tensor(shape: inspect.Type) -> bool:
    if isinstance(shape, inspect.UnionType):
        return any(map(_is_tensor, shape.types))
    return isinstance(shape, inspect.StructType) and shape.cls is Tensor
