"""Metrics, and the figures behind the dashboard's charts."""

from starlette.responses import Response

from graphmill_models.api import monitoring as api
from graphmill_models.api.basics import Empty
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.monitoring.metrics import CONTENT_TYPE
from graphmill_scheduler.queries import curves, surveys

endpoints = Endpoints("monitoring")

_TEXT = {"description": "Prometheus's text format", "content": {"text/plain": {"schema": {}}}}
_METRICS = {"summary": "Get the metrics", "responses": {"200": _TEXT}}


@endpoints.raw("GET", "/metrics", ["operator"], _METRICS)
async def metrics(call: Exchange) -> Response:
    return Response(await call.services.monitor.metrics(), media_type=CONTENT_TYPE)


@endpoints.serve(api.GET_IDENTITY)
async def get_identity(call: Exchange, _: Empty) -> api.Identity:
    return api.Identity(call.caller.role, call.tenant, tokens=not call.services.authenticator.open)


@endpoints.serve(api.GET_HISTORY)
async def get_history(call: Exchange, _: Empty) -> api.History:
    return call.services.monitor.recorder.history(_scope(call))


@endpoints.serve(api.GET_WORKLOAD)
async def get_workload(call: Exchange, _: Empty) -> api.Workload:
    return await call.read(surveys.workload, _scope(call))


@endpoints.serve(api.GET_CURVES)
async def get_curves(call: Exchange, _: Empty) -> api.Curves:
    return await call.read(curves.read, call.tenant, call.session, call.graph)


def _scope(call: Exchange) -> str | None:
    return None if call.caller.role == "operator" else call.tenant
