"""How a handler is declared: its method, its path and who may call it."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.responses import Response

from graphmill_models.api.routes import ReplyT, RequestT, Role, Route
from graphmill_scheduler.http.bodies import messages
from graphmill_scheduler.http.exchanges import Exchange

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
            decoder = messages.RequestDecoder(route)

            async def respond(exchange: Exchange) -> Response:
                return await messages.respond_with_tensors(
                    exchange, await handler(exchange, await decoder.read(exchange))
                )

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
