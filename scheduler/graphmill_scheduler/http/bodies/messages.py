"""Any route's request and reply, in MessagePack, in JSON or in a query."""

from collections.abc import Mapping
from typing import Generic
from urllib.parse import parse_qs

import msgspec
from msgspec import inspect
from starlette.responses import Response

from graphmill_models import limits
from graphmill_models.api.routes import MSGPACK, ReplyT, RequestT, Route
from graphmill_models.errors import InvalidInput
from graphmill_models.patterns import in_words
from graphmill_scheduler.commands import graphs
from graphmill_scheduler.http.bodies import json_tensors, packed
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.spools import MEMORY_BYTES, Spool

JSON = "application/json"

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""What msgspec raises on bytes from anyone."""

_UNCOUNTED_BYTES = 64 * limits.KIB
_PACKED_TRIFLE = 16
"""MessagePack is decoded so many times faster than JSON's tensors are."""
COPIES = 4
"""Of a body's bytes: as they came, decoded, in their jobs' rows, and in the database's driver."""


class RequestDecoder(Generic[RequestT]):
    """A body is JSON unless it says otherwise, so that `curl -d` needs no header."""

    def __init__(self, route: Route[RequestT, ReplyT]) -> None:
        shape = inspect.type_info(route.request)
        assert isinstance(shape, inspect.StructType)
        self._type, self._shape, self._in_query = route.request, shape, route.method == "GET"
        self._lists = {f.name for f in shape.fields if isinstance(f.type, inspect.ListType)}
        self._has_signature = route.method == "POST" and "{graph}" in route.path
        self._from_worker = route.role == "worker"
        self._msgpack = msgspec.msgpack.Decoder(route.request)

    async def read(self, exchange: Exchange) -> RequestT:
        try:
            if self._in_query:
                return msgspec.convert(self._query(exchange), self._type, strict=False)
            body = await exchange.body()
            if body.size and exchange.header(b"content-type").startswith(MSGPACK):
                return await self._packed(exchange, body)
            return await self._json(exchange, body)
        except UNREADABLE as error:
            raise unreadable(error) from None

    async def _packed(self, call: Exchange, body: Spool) -> RequestT:
        claim, trusted = call.claim, self._from_worker and not call.caller.dedicated_to
        if body.size > _UNCOUNTED_BYTES:
            values = 0 if trusted else await packed.count_values(claim, body)
            await claim.take(COPIES * body.size + packed.VALUE_BYTES * values)
        data = await body.read()
        if trusted:
            return self._msgpack.decode(data)
        return await claim.convert(body.size / _PACKED_TRIFLE, self._msgpack.decode, data)

    async def _json(self, call: Exchange, body: Spool) -> RequestT:
        signature = None
        if self._has_signature and not await _is_raw(body):
            graph = await call.read(graphs.describe, call.tenant, call.session, call.graph)
            signature = graph.signature
        request: RequestT = await json_tensors.read(call, body, self._shape, signature)
        return request

    def _query(self, exchange: Exchange) -> dict[str, str | list[str]]:
        return {
            name: values if name in self._lists or len(values) > 1 else values[0]
            for name, values in query(exchange).items()
        }


async def _is_raw(body: Spool) -> bool:
    """Only `inputs` need their graph's signature, and reading that costs a transaction."""
    text = await body.read() if body.size <= _UNCOUNTED_BYTES else b""
    return b'"item' in text and b'"inputs"' not in text


def query(exchange: Exchange) -> dict[str, list[str]]:
    return parse_qs(exchange.scope["query_string"].decode("latin-1"), keep_blank_values=True)


def unreadable(error: Exception) -> InvalidInput:
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else in_words(error)
    return InvalidInput(f"bad request: {reason[:1000]}")


def respond(
    exchange: Exchange, reply: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """For a reply that holds no tensor."""
    if MSGPACK in exchange.header(b"accept"):
        return Response(msgspec.msgpack.encode(reply), status, headers, MSGPACK)
    return Response(msgspec.json.encode(reply) + b"\n", status, headers, JSON)


async def respond_with_tensors(exchange: Exchange, reply: object) -> Response:
    data, wants_json = msgspec.msgpack.encode(reply), MSGPACK not in exchange.header(b"accept")
    if (size := len(data)) <= MEMORY_BYTES and not wants_json:
        return Response(data, media_type=MSGPACK)
    body, claim = Spool(), exchange.claim
    if size > MEMORY_BYTES:
        # It waits on disk for its reader, or for the memory in which to become JSON.
        kind, reply = type(reply), None
        await body.write(data)
        del data
        claim.give_back()
        if not wants_json:
            return await body.response({"Content-Type": MSGPACK})
        await claim.take(COPIES * size)
        reply = await claim.pace(msgspec.msgpack.Decoder(kind).decode, await body.read())
    text = await json_tensors.write(claim, reply, size)
    return await text.response({"Content-Type": JSON})
