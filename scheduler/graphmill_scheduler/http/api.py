"""The ASGI application: find the endpoint, check the caller, and put errors in its form."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from graphmill_models.api.blobs import PATH as BLOB
from graphmill_models.errors import (
    Error,
    InvalidInput,
    NotFound,
    Overloaded,
    Unauthorized,
    Unavailable,
)
from graphmill_scheduler.http import spools
from graphmill_scheduler.http.access import check_local
from graphmill_scheduler.http.admission import Claim
from graphmill_scheduler.http.bodies import messages
from graphmill_scheduler.http.exchanges import Exchange, HttpError, Services, Stalled
from graphmill_scheduler.http.handlers import NATIVE, Endpoint
from graphmill_scheduler.http.inference import models as inference

log = logging.getLogger(__name__)

_GROUP_NAME = re.compile(r"\?P<\w+>")


def application(services: Services, endpoints: Iterable[Endpoint]) -> ASGIApp:
    """Paths are tried in the order of `endpoints`."""
    by_path: defaultdict[str, dict[str, Endpoint]] = defaultdict(dict)
    for endpoint in endpoints:
        by_path[endpoint.path][endpoint.method] = endpoint
    resources = [_Resource(services, methods) for methods in by_path.values()]
    patterns = [compile_path(path)[0] for path in by_path]
    # One expression finds the path. Trying each in turn took a twelfth of a busy scheduler's time.
    any_path = re.compile("|".join(f"({_GROUP_NAME.sub('?:', p.pattern)})" for p in patterns))
    unknown = _Resource(services, {})

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        found = any_path.match(path := scope["path"])
        if not (found and found.lastindex and (own := patterns[found.lastindex - 1].match(path))):
            return unknown(scope, receive, send)
        scope["path_params"] = own.groupdict()
        return resources[found.lastindex - 1](scope, receive, send)

    return route


class _Resource:
    """The endpoints of one path, by method. An unknown path has none."""

    def __init__(self, services: Services, endpoints: Mapping[str, Endpoint]) -> None:
        self._services, self._endpoints = services, endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._services, scope, receive)
        try:
            await self._serve(exchange, receive, send)
        finally:
            if claim := getattr(exchange, "claim", None):
                claim.close()

    async def _serve(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        scope = exchange.scope
        try:
            response = await self._respond(exchange)
        except Error as error:
            response = self._refusal(exchange, error)
        except OverflowError as error:
            # JSON's integers have no bounds, and those of MessagePack and the database do.
            response = self._refusal(exchange, InvalidInput(f"a number is out of range: {error}"))
        except ClientDisconnect:
            return
        except Exception:
            log.exception("%s %r failed", scope["method"], scope["path"])
            response = self._refusal(exchange, Error("the scheduler failed; its log says why"))
        if claim := getattr(exchange, "claim", None):
            claim.give_back()  # A slow reader holds up nobody: a large reply is on disk by now.
        try:
            await response(scope, receive, send)
        except Error as error:
            # It is too late for a status. The connection closes short of the promised length.
            log.warning("%s %r was cut short: %s", scope["method"], scope["path"], error)

    async def _respond(self, exchange: Exchange) -> Response:
        authenticator, header = self._services.authenticator, exchange.header
        if authenticator.open:
            check_local(header(b"host"), header(b"origin"))
        endpoint = self._endpoint(exchange.scope["method"], exchange.scope["path"])
        if endpoint.roles is not None:
            caller = await authenticator.identify(header(b"authorization"))
            caller.require(endpoint.roles)
            named = header(b"graphmill-tenant")
            exchange.caller = caller.acting_in(named) if named else caller
            exchange.claim = await self._admit(exchange, endpoint)
        return await endpoint.respond(exchange)

    async def _admit(self, exchange: Exchange, endpoint: Endpoint) -> Claim:
        admission, dedicated_to = self._services.admission, exchange.caller.dedicated_to
        if _keeps_the_fleet_going(exchange, endpoint) and not dedicated_to:
            return admission.of_worker()
        size = spools.MEMORY_BYTES if exchange.header(b"transfer-encoding") else exchange.length
        return await admission.of_tenant(
            # A tenant's own workers hold up no others, and its clients do not hold them up.
            f"{dedicated_to}/workers" if dedicated_to else exchange.tenant,
            "blobs" if endpoint.path == BLOB else "messages",
            min(size or 0, spools.MEMORY_BYTES),
        )

    def _endpoint(self, method: str, path: str) -> Endpoint:
        if endpoint := self._endpoints.get("GET" if method == "HEAD" else method):
            return endpoint
        if not self._endpoints:
            raise NotFound(f"no route has the path {path[:200]!r}; /openapi.json lists them")
        allowed = ", ".join(sorted(self._endpoints))
        raise HttpError(405, f"{path!r} takes {allowed}; got {method}", {"Allow": allowed})

    def _refusal(self, exchange: Exchange, error: Error) -> Response:
        status = error.status if isinstance(error, HttpError) else error.http_status
        if self._endpoints:
            refusals = next(iter(self._endpoints.values())).refusals
        else:
            refusals = inference.REFUSALS if exchange.scope["path"].startswith("/v2") else NATIVE
        return messages.respond(exchange, refusals.of(error), status, _headers(error))


def _keeps_the_fleet_going(exchange: Exchange, endpoint: Endpoint) -> bool:
    """Whether it is a worker's, which may hold an operator's token, or one for operators alone."""
    if exchange.caller.role != "operator":
        return exchange.caller.role == "worker"
    if endpoint.path == BLOB:
        return "tenant" in messages.query(exchange)
    return list(endpoint.roles or ()) != ["client"]


def _headers(error: Error) -> Mapping[str, str] | None:
    match error:
        case Overloaded():
            return {"Retry-After": str(math.ceil(error.retry_after))}
        case Stalled():
            return {"Connection": "close"}
        case Unavailable():
            return {"Retry-After": "1"}
        case Unauthorized():
            return {"WWW-Authenticate": "Bearer"}
        case HttpError():
            return error.headers
    return None
