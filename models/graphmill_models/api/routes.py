"""A route of the HTTP API, declared once for the side that calls it and the side that serves it."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Role = Literal["client", "worker", "operator"]
"""An operator's token may also do all that a client's or a worker's may."""

MSGPACK = "application/msgpack"
CLIENT_HEADER = "Graphmill-Client"
"""Says which replies a client can read. Version 0.1 did not send it."""

RequestT = TypeVar("RequestT")
ReplyT = TypeVar("ReplyT")


@dataclass(frozen=True, eq=False)
class Route(Generic[RequestT, ReplyT]):
    """A GET carries its request's fields in the query; any other method, in the body.

    Bodies are MessagePack or JSON, as `Content-Type` says, and replies as `Accept` says. A
    refusal is a `Failure`. A caller may retry any route, and one that makes jobs takes a key.
    """

    method: Literal["GET", "PUT", "POST", "DELETE"]
    path: str
    request: type[RequestT]
    reply: type[ReplyT]
    summary: str
    role: Role = "client"
