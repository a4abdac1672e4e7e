"""The tensors inside a JSON message, which hold lists where MessagePack's hold bytes."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET, Struct, inspect

from graphmill_models import limits
from graphmill_models.api import stacks
from graphmill_models.api.jobs import Item, Result
from graphmill_models.api.protocol import Work
from graphmill_models.api.variables import Assign
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Signature
from graphmill_models.items.forms import ANSWER, unpack_answer
from graphmill_models.patterns import in_words
from graphmill_models.tensors import Digest, Output, Shape, Tensor
from graphmill_scheduler.http.admission import Claim
from graphmill_scheduler.http.bodies import lists, outlines
from graphmill_scheduler.http.bodies.intake import TensorIntake
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.spools import Spool

GAP = msgspec.Raw(b"\0")
"""Stands for a tensor's lists. JSON holds this byte nowhere else."""
_STRETCH_BYTES = 8 * limits.KIB
_RAW_KEYS = {"image", "blob", "question", "context", "query", "documents"}

_Place = tuple[type, dict[str, Any], dict[str, Any]]
"""A message's class, the message, and one of its mappings from names to tensors."""


class _Given(Struct, forbid_unknown_fields=True):
    data: Any = UNSET
    dtype: str | None = None
    shape: Shape | None = None
    blob: Digest | None = None


async def write(claim: Claim, reply: object, size: int) -> Spool:
    """With `{dtype, shape, data}` or `{dtype, shape, blob}` for each tensor."""
    return await fill(claim, *await claim.convert(size, _frame, reply))


def _frame(reply: object) -> tuple[bytes, list[Tensor]]:
    inline: list[Tensor] = []
    return msgspec.json.encode(_shown(reply, inline)) + b"\n", inline


async def fill(claim: Claim, frame: bytes, tensors: list[Tensor]) -> Spool:
    """The text, with each tensor's lists in place of the next `GAP`."""

    def pieces() -> Iterator[bytes]:
        first, *rest = frame.split(bytes(GAP))
        yield first
        for tensor, after in zip(tensors, rest, strict=True):
            yield from lists.from_bytes(tensor.data or b"", tensor.dtype, tensor.shape)
            yield after

    text, rest = Spool(), pieces()
    size = len(frame) + sum(len(tensor.data or b"") for tensor in tensors)
    while piece := await claim.convert(size, _next_stretch, rest):
        await text.write(piece)
    return text


def _next_stretch(pieces: Iterator[bytes]) -> bytes:
    stretch = bytearray()
    while len(stretch) < _STRETCH_BYTES and (piece := next(pieces, None)) is not None:
        stretch += piece
    return bytes(stretch)


def _shown(value: Any, inline: list[Tensor]) -> Any:
    match value:
        case Tensor(dtype, shape, None, blob):
            return {"dtype": dtype, "shape": shape, "blob": blob}
        case Tensor(dtype, shape, bytes()):
            inline.append(value)
            return {"dtype": dtype, "shape": shape, "data": GAP}
        case Result(outputs=held) if ANSWER in held and not any(t.blob for t in held.values()):
            answer = unpack_answer(held[ANSWER].data or b"", held)
            for name, cell in answer.items():
                if isinstance(cell, Tensor):
                    answer[name] = _shown(cell, inline)["data"]
            return msgspec.structs.replace(value, outputs={}, answer=answer)
        case Struct(answer=dict()):  # type: ignore[misc]
            return value  # It is plain already, and an embedding is long to walk through.
        case Struct():
            return msgspec.structs.replace(value, **_shown(msgspec.structs.asdict(value), inline))
        case dict():
            return {name: _shown(item, inline) for name, item in value.items()}
        case [Work() | Result(), *_]:
            return [_shown(record, inline) for record in stacks.spread(value)]
        case list():
            return [_shown(item, inline) for item in value]
    return value


async def read(
    call: Exchange, body: Spool, shape: inspect.StructType, signature: Signature | None
) -> Any:
    """The request. Its large tensors are stored, and it names them as blobs."""

    def slots(message: Any) -> Iterator[tuple[dict[str, Any], str]]:
        for *_, tensors in _places(shape, message):
            for name, value in tensors.items():
                yield (value, "data") if isinstance(value, dict) else (tensors, name)

    claim, intake = call.claim, TensorIntake(call, stow=call.caller.role != "worker")
    message = await outlines.decode(claim, body, body.size, _loads, slots)
    if isinstance(message, dict) and isinstance(items := message.get("items"), list):
        message["items"] = [_as_item(item, message.get("invalid") == "fail") for item in items]
    for kind, owner, tensors in await claim.convert(body.size, list, _places(shape, message)):
        try:
            for name, value in tensors.items():
                tensors[name] = await _value(intake, name, value, signature, kind is Assign)
        except InvalidInput as error:
            if not (kind is Item and message.get("invalid") == "fail"):
                raise
            tensors.clear()
            owner["error"] = str(error)
    return await claim.convert(body.size, msgspec.convert, message, shape.cls)


def _as_item(value: Any, fails_alone: bool) -> Any:
    """A raw item may stand for `{"item": …}`."""
    if value is None:
        return {"error": "expected an item; got null"} if fails_alone else None
    is_raw = not isinstance(value, dict) or (value and value.keys() <= _RAW_KEYS)
    return {"item": value} if is_raw else value


def _loads(text: bytes) -> Any:
    return msgspec.json.decode(text or b"{}")


async def _value(
    intake: TensorIntake, name: str, value: object, signature: Signature | None, as_blob: bool
) -> Any:
    if isinstance(value, dict) and "job" in value:
        return _convert(name, value, Output)
    given = _convert(name, value, _Given) if isinstance(value, dict) else _Given(value)
    dtype = given.dtype or _dtype(name, signature)
    if given.data is not UNSET and given.blob is None:
        return await intake.from_lists(name, given.data, dtype, given.shape, as_blob)
    if given.data is UNSET and given.blob and given.shape is not None:
        return Tensor(dtype, given.shape, blob=given.blob)
    raise InvalidInput(f"input {name!r} needs either data, or a shape and a blob")


def _convert(name: str, value: object, kind: type[Any]) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"input {name!r} is not a tensor: {in_words(error)}") from None


def _dtype(name: str, signature: Signature | None) -> str:
    if signature is None:
        raise InvalidInput(f'{name!r} needs a dtype, as in {{"dtype": "float32", "data": [1, 2]}}')
    for port in signature.inputs:
        if port.name == name:
            return port.dtype
    raise InvalidInput(f"unknown input {name!r}; expected {[p.name for p in signature.inputs]}")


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
        # A list that is too long will be refused, so it is not worth the walk.
        case inspect.ListType(), list() if len(value) <= limits.JOBS_PER_REQUEST:
            for item in value:
                yield from _places(shape.item_type, item, kind, owner)
        case inspect.UnionType(), _:
            for member in shape.types:
                yield from _places(member, value, kind, owner)


def _is_tensor(shape: inspect.Type) -> bool:
    if isinstance(shape, inspect.UnionType):
        return any(map(_is_tensor, shape.types))
    return isinstance(shape, inspect.StructType) and shape.cls is Tensor
