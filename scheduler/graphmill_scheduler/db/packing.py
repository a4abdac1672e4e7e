"""How values that SQL has no type for are kept in a column."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar, cast

import msgspec

T = TypeVar("T")

pack = msgspec.msgpack.encode


def unpack(kind: type[T], data: bytes) -> T:
    return cast(T, _decoder(cast(Any, kind)).decode(data))


def pack_tags(tags: Sequence[str] | None) -> str | None:
    """One JSON string a line, so that the text of one tag is found only as that whole tag."""
    return "\n" + "".join(json.dumps(tag) + "\n" for tag in tags) if tags else None


def unpack_tags(text: str | None) -> tuple[str, ...]:
    return tuple(json.loads(line) for line in (text or "").split("\n") if line)


def storable(words: str) -> str:
    """Text from a worker, for a column. PostgreSQL's cannot hold a NUL."""
    return words.replace("\0", " ")


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
