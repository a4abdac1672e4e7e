"""Metrics, and what the dashboard asks beyond the listings."""

from starlette.responses import Response

from graphmill_models.api import monitoring as api
from graphmill_models.api.basics import Empty
from graphmill_models.api.jobs import Jobs, ListJobs, Selection
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.monitoring.metrics import CONTENT_TYPE
from graphmill_scheduler.queries import curves, jobs, searches, surveys, workers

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


@endpoints.serve(api.GET_OUTAGES)
async def get_outages(call: Exchange, _: Empty) -> api.Outages:
    services = await call.services.monitor.outages()
    if call.caller.role != "operator":
        services = [api.Outage(outage.part, None) for outage in services]
    limits = (call.services.pulses.grace_seconds, call.services.settings.lease_seconds)
    return api.Outages(services, *await call.read(workers.out_of_touch, _scope(call), *limits))


@endpoints.serve(api.SEARCH_JOBS)
async def search_jobs(call: Exchange, request: ListJobs) -> Jobs:
    return await call.read(searches.page, call.tenant, request)


@endpoints.serve(api.COUNT_UNENDED)
async def count_unended(call: Exchange, request: Selection) -> api.Unended:
    return await call.read(searches.unended, call.tenant, request)


@endpoints.serve(api.GET_OWNER)
async def get_owner(call: Exchange, _: Empty) -> api.Owner:
    return api.Owner(await call.read(jobs.tenant_of, call.path["job"]))


@endpoints.serve(api.GET_CURVES)
async def get_curves(call: Exchange, _: Empty) -> api.Curves:
    return await call.read(curves.read, call.tenant, call.session, call.graph)


def _scope(call: Exchange) -> str | None:
    return None if call.caller.role == "operator" else call.tenant
