"""Finding the endpoint that a method and a path name."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.responses import Response

from graphmill_models.api.routes import ReplyT, RequestT, Role, Route
from graphmill_models.errors import NotFound
from graphmill_scheduler.http import messages
from graphmill_scheduler.http.exchanges import Exchange, Malformed

Responder = Callable[[Exchange], Awaitable[Response]]
Handler = Callable[[Exchange, RequestT], Awaitable[ReplyT]]
ResponderT = TypeVar("ResponderT", bound=Responder)


@dataclass(frozen=True, slots=True)
class Endpoint:
    topic: str
    name: str
    method: str
    path: str
    respond: Responder
    roles: Collection[Role] | None
    """Who may call it, besides operators. None if it needs no token."""
    route: Route[Any, Any] | None = None
    operation: dict[str, Any] | None = None
    """Its OpenAPI operation, if it has no route to derive one from."""


class Endpoints(list[Endpoint]):
    """Collects the handlers of one topic."""

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def serve(
        self, route: Route[RequestT, ReplyT], also: Collection[Role] = ()
    ) -> Callable[[Handler[RequestT, ReplyT]], Handler[RequestT, ReplyT]]:
        """For a handler that takes the route's request and gives its reply."""

        def add(handler: Handler[RequestT, ReplyT]) -> Handler[RequestT, ReplyT]:
            reader = messages.Reader(route)

            async def respond(exchange: Exchange) -> Response:
                reply = await handler(exchange, await reader.read(exchange))
                return await messages.respond_with_tensors(exchange, reply)

            name, roles = handler.__name__, (route.role, *also)
            self.append(
                Endpoint(self._topic, name, route.method, route.path, respond, roles, route)
            )
            return handler

        return add

    def raw(
        self,
        method: str,
        path: str,
        roles: Collection[Role] | None,
        operation: dict[str, Any] | None = None,
    ) -> Callable[[ResponderT], ResponderT]:
        """For a handler that reads the request and forms the response itself."""

        def add(respond: ResponderT) -> ResponderT:
            name = respond.__name__
            self.append(Endpoint(self._topic, name, method, path, respond, roles, None, operation))
            return respond

        return add


@dataclass(slots=True)
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    parameter: tuple[str, "_Node"] | None = None
    endpoints: dict[str, Endpoint] = field(default_factory=dict)

    def child(self, segment: str) -> "_Node":
        if not segment.startswith("{"):
            return self.children.setdefault(segment, _Node())
        self.parameter = self.parameter or (segment.strip("{}"), _Node())
        return self.parameter[1]


class Router:
    """A tree of path segments, so that a look-up costs the same however many routes there are."""

    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        self._root = _Node()
        for endpoint in endpoints:
            node = self._root
            for segment in endpoint.path.split("/"):
                node = node.child(segment)
            node.endpoints[endpoint.method] = endpoint

    def find(self, method: str, path: str) -> tuple[Endpoint, dict[str, str]]:
        node, parameters = self._root, {}
        for segment in path.split("/"):
            if segment in node.children:
                node = node.children[segment]
            elif node.parameter and segment:
                name, node = node.parameter
                parameters[name] = segment
            else:
                raise _no_route(path)
        if endpoint := node.endpoints.get("GET" if method == "HEAD" else method):
            return endpoint, parameters
        if not node.endpoints:
            raise _no_route(path)
        allowed = ", ".join(sorted(node.endpoints))
        raise Malformed(405, f"{path!r} takes {allowed}; got {method}", {"Allow": allowed})


def _no_route(path: str) -> NotFound:
    return NotFound(f"no route has the path {path[:200]!r}; /openapi.json lists them")
