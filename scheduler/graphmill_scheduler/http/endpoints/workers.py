"""The workers' side of the protocol."""

import logging
from contextlib import suppress

from graphmill_models.api import protocol
from graphmill_models.api.basics import Empty
from graphmill_models.api.blobs import Missing, Offer
from graphmill_models.errors import InvalidInput, NotFound, Unavailable
from graphmill_scheduler.fleet import reports, tasks, workers
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.sessions import checkpoints, definitions
from graphmill_scheduler.tenants import builds

log = logging.getLogger(__name__)

endpoints = Endpoints("workers")

GRACE_HEARTBEATS = 2
"""A task that its worker does not list after this many was lost on the way."""


@endpoints.serve(protocol.REGISTER)
async def register(call: Exchange, request: protocol.Registration) -> protocol.Welcome:
    await call.write(workers.register, call.worker, request)
    log.info("a worker joined", extra={"worker": call.worker, "device": request.device})
    settings = call.services.settings
    return protocol.Welcome(
        broker=settings.worker_broker_url,
        prefix=settings.broker_prefix,
        heartbeat_seconds=settings.heartbeat_seconds,
        lease_seconds=settings.lease_seconds,
    )


@endpoints.serve(protocol.HEARTBEAT)
async def heartbeat(call: Exchange, request: protocol.Heartbeat) -> protocol.Orders:
    grace = GRACE_HEARTBEATS * call.services.settings.heartbeat_seconds
    return await call.write(workers.heartbeat, call.worker, request, grace)


@endpoints.serve(protocol.FAREWELL)
async def farewell(call: Exchange, request: protocol.Farewell) -> Empty:
    await call.write(workers.farewell, call.worker, request)
    level = logging.WARNING if request.crashed else logging.INFO
    log.log(level, "a worker ended: %s", request.reason, extra={"worker": call.worker})
    return Empty()


@endpoints.serve(protocol.GET_TASK)
async def get_task(call: Exchange, _: Empty) -> protocol.Task:
    return await call.read(tasks.fetch, call.worker, call.number("task"))


@endpoints.serve(protocol.GET_STATE)
async def get_state(call: Exchange, request: protocol.ReadState) -> protocol.State:
    return await call.read(tasks.state, call.worker, call.number("task"), request.log)


@endpoints.serve(protocol.REPORT)
async def report(call: Exchange, request: protocol.Report) -> protocol.Verdict:
    worker, task = call.worker, call.number("task")
    if request.damaged:
        # They may have been damaged only on their way, so the stored copies decide.
        with suppress(NotFound, Unavailable):
            tenant = (await call.read(tasks.fetch, worker, task)).tenant
            await call.services.blobs.check(tenant, request.damaged)
    return protocol.Verdict(await call.write(reports.accept, worker, task, request))


@endpoints.serve(protocol.SAVE)
async def save(call: Exchange, request: protocol.Save) -> protocol.Verdict:
    return protocol.Verdict(await call.write(checkpoints.save, call.worker, request))


@endpoints.serve(protocol.CHECK_BLOBS)
async def check_blobs(call: Exchange, request: Offer) -> Missing:
    tenant = call.caller.acting_in(request.tenant).tenant
    return await call.services.blobs.check(tenant, request.digests)


@endpoints.serve(protocol.GET_REVISION)
async def get_revision(call: Exchange, _: Empty) -> protocol.Revision:
    return await call.read(definitions.revision, call.number("revision"))


@endpoints.serve(protocol.GET_BUILD)
async def find_build(call: Exchange, request: protocol.Compiled) -> protocol.Compiled:
    blob = await call.write(builds.find, request.tenant, call.label("key"))
    return protocol.Compiled(request.tenant, blob)


@endpoints.serve(protocol.PUT_BUILD)
async def share_build(call: Exchange, request: protocol.Compiled) -> Empty:
    if request.blob is None:
        raise InvalidInput("a shared build needs the blob that holds it")
    await call.write(builds.share, request.tenant, call.label("key"), request.blob)
    return Empty()
