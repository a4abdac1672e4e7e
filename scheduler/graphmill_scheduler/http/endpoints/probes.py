"""Liveness and readiness, for anyone."""

from starlette.responses import Response

from graphmill_scheduler.http.bodies import messages
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints

endpoints = Endpoints("probes")

_OK = {"description": "Yes", "content": {messages.JSON: {"schema": {"type": "object"}}}}
_LIVE = {"summary": "Ask whether the process answers", "responses": {"200": _OK}}
_READY = {
    "summary": "Ask whether it can take requests",
    "responses": {"200": _OK, "503": {"description": "No"}},
}


@endpoints.raw("GET", "/healthz", None, _LIVE)
async def live(call: Exchange) -> Response:
    return messages.respond(call, {"live": True})


@endpoints.raw("GET", "/readyz", None, _READY)
async def ready(call: Exchange) -> Response:
    await call.services.check_ready()
    return messages.respond(call, {"ready": True})
