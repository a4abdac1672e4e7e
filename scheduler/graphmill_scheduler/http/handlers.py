"""How a handler is declared: its method, its path and who may call it."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from starlette.responses import Response

from graphmill_models.api.routes import ReplyT, RequestT, Role, Route
from graphmill_models.errors import Error, Failure
from graphmill_scheduler.http.bodies import messages, older_clients
from graphmill_scheduler.http.exchanges import Exchange

Responder = Callable[[Exchange], Awaitable[Response]]
Handler = Callable[[Exchange, RequestT], Awaitable[ReplyT]]
ResponderT = TypeVar("ResponderT", bound=Responder)


class Refusals(NamedTuple):
    """The form in which a protocol's clients read an error."""

    body: type
    of: Callable[[Error], object]


NATIVE = Refusals(Failure, lambda error: error.failure())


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
    refusals: Refusals = NATIVE


class Endpoints(list[Endpoint]):
    """Collects the handlers of one topic."""

    def __init__(self, topic: str, refusals: Refusals = NATIVE) -> None:
        self._topic, self._refusals = topic, refusals

    def serve(
        self, route: Route[RequestT, ReplyT], also: Collection[Role] = ()
    ) -> Callable[[Handler[RequestT, ReplyT]], Handler[RequestT, ReplyT]]:
        """For a handler that takes the route's request and gives its reply."""

        def add(handler: Handler[RequestT, ReplyT]) -> Handler[RequestT, ReplyT]:
            decoder = messages.RequestDecoder(route)

            async def respond(exchange: Exchange) -> Response:
                # Unnamed, so that a large reply can be dropped while it is being sent.
                return await messages.respond_with_tensors(
                    exchange,
                    older_clients.adapt(
                        exchange, await handler(exchange, await decoder.read(exchange))
                    ),
                )

            self._add(handler.__name__, route, respond, also)
            return handler

        return add

    def stream(
        self, route: Route[RequestT, ReplyT]
    ) -> Callable[[Handler[RequestT, Response]], Handler[RequestT, Response]]:
        """For a handler that takes the route's request, and writes its reply piece by piece."""

        def add(handler: Handler[RequestT, Response]) -> Handler[RequestT, Response]:
            decoder = messages.RequestDecoder(route)

            async def respond(exchange: Exchange) -> Response:
                return await handler(exchange, await decoder.read(exchange))

            self._add(handler.__name__, route, respond)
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
            where = (self._topic, respond.__name__, method, path)
            self.append(Endpoint(*where, respond, roles, None, operation, self._refusals))
            return respond

        return add

    def _add(
        self, name: str, route: Route[Any, Any], respond: Responder, also: Collection[Role] = ()
    ) -> None:
        where = (self._topic, name, route.method, route.path)
        self.append(Endpoint(*where, respond, (route.role, *also), route, None, self._refusals))
