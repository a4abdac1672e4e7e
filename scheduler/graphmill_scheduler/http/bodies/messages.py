"""Any route's request and reply, in MessagePack, in JSON or in a query."""

from collections.abc import Mapping
from typing import Generic
from urllib.parse import parse_qs

import msgspec
from msgspec import inspect
from starlette.responses import Response

from graphmill_models.api.routes import MSGPACK, ReplyT, RequestT, Route
from graphmill_models.errors import InvalidInput
from graphmill_scheduler.commands import graphs
from graphmill_scheduler.http.bodies import json_tensors
from graphmill_scheduler.http.bodies.conversions import convert
from graphmill_scheduler.http.exchanges import Exchange

JSON = "application/json"

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""What msgspec raises on bytes from anyone."""


class RequestDecoder(Generic[RequestT]):
    """A body is JSON unless it says otherwise, so that `curl -d` needs no header."""

    def __init__(self, route: Route[RequestT, ReplyT]) -> None:
        shape = inspect.type_info(route.request)
        assert isinstance(shape, inspect.StructType)
        self._type, self._shape, self._in_query = route.request, shape, route.method == "GET"
        self._lists = {f.name for f in shape.fields if isinstance(f.type, inspect.ListType)}
        self._has_signature = route.method == "POST" and "{graph}" in route.path
        self._msgpack = msgspec.msgpack.Decoder(route.request)

    async def read(self, exchange: Exchange) -> RequestT:
        try:
            if self._in_query:
                return msgspec.convert(self._query(exchange), self._type, strict=False)
            body = await exchange.body()
            if body and exchange.header(b"content-type").startswith(MSGPACK):
                return self._msgpack.decode(body)
            return await self._json(exchange, body)
        except UNREADABLE as error:
            raise unreadable(error) from None

    async def _json(self, call: Exchange, body: bytes) -> RequestT:
        signature, stow = None, call.caller.role != "worker"
        if self._has_signature:
            graph = await call.read(graphs.describe, call.tenant, call.session, call.graph)
            signature = graph.signature
        request: RequestT
        request, loose = await convert(
            len(body), json_tensors.read, body, self._shape, signature, stow
        )
        for tensor in loose:
            await call.services.blobs.stow(call.tenant, tensor, always=True)
        return request

    def _query(self, exchange: Exchange) -> dict[str, str | list[str]]:
        return {
            name: values if name in self._lists or len(values) > 1 else values[0]
            for name, values in query(exchange).items()
        }


def query(exchange: Exchange) -> dict[str, list[str]]:
    return parse_qs(exchange.scope["query_string"].decode("latin-1"), keep_blank_values=True)


def unreadable(error: Exception) -> InvalidInput:
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    return InvalidInput(f"bad request: {reason[:1000]}")


def respond(
    exchange: Exchange, reply: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """For a reply that holds no tensor."""
    if MSGPACK in exchange.header(b"accept"):
        return Response(msgspec.msgpack.encode(reply), status, headers, MSGPACK)
    return Response(msgspec.json.encode(reply) + b"\n", status, headers, JSON)


async def respond_with_tensors(exchange: Exchange, reply: object) -> Response:
    if MSGPACK in exchange.header(b"accept"):
        return respond(exchange, reply)
    return Response(await json_tensors.write(reply), media_type=JSON)
