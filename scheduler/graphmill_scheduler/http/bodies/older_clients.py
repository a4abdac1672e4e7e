"""Replies as version 0.1's Python client can read them.

It refuses a whole reply over one option or layout that it does not know. So one session that uses
a newer feature would break `client.sessions()` for everyone who has not upgraded.
"""

from msgspec.structs import replace

from graphmill_models.api.routes import CLIENT_HEADER, MSGPACK
from graphmill_models.api.sessions import GraphInfo, Graphs, SessionInfo, Sessions
from graphmill_models.api.variables import VariableInfo, Variables
from graphmill_scheduler.http.exchanges import Exchange

_NEWER_OPTIONS = dict.fromkeys(("loss_scale", "recompute", "outputs", "stop_on_failure"))
_HEADER = CLIENT_HEADER.lower().encode()


def adapt(exchange: Exchange, reply: object) -> object:
    is_older = MSGPACK in exchange.header(b"accept") and not exchange.header(_HEADER)
    return _older(reply) if is_older else reply


def _older(reply: object) -> object:
    match reply:
        case SessionInfo():
            options = replace(reply.options, deterministic=None, **_NEWER_OPTIONS)
            return replace(reply, options=options)
        case GraphInfo():
            return replace(reply, options=replace(reply.options, **_NEWER_OPTIONS))
        case Sessions():
            return replace(reply, sessions=list(map(_older, reply.sessions)))
        case Graphs():
            return replace(reply, graphs=list(map(_older, reply.graphs)))
        case VariableInfo(layout="packed" | "packed_transposed"):
            return replace(reply, layout="contiguous")
        case Variables():
            return replace(reply, variables={n: _older(v) for n, v in reply.variables.items()})
    return reply
