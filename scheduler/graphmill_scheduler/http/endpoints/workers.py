"""The workers' side of the protocol."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from graphmill_models.api import protocol
from graphmill_models.api.basics import Empty
from graphmill_models.api.blobs import Missing, Offer
from graphmill_models.errors import InvalidInput, NotFound, Unavailable
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import heartbeats, reports, tasks, workers
from graphmill_scheduler.fleet.heartbeats import Heard
from graphmill_scheduler.fleet.reports import Delivery
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.pipeline import generations
from graphmill_scheduler.pipeline.commits import Joinable
from graphmill_scheduler.sessions import checkpoints, definitions
from graphmill_scheduler.tenants import builds

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

endpoints = Endpoints("workers")


@endpoints.serve(protocol.REGISTER)
async def register(call: Exchange, request: protocol.Registration) -> protocol.Welcome:
    dedicated_to, operator = call.caller.dedicated_to, call.caller.role == "operator"
    await call.write(workers.register, call.worker, request, dedicated_to, operator)
    log.info("a worker joined", extra={"worker": call.worker, "device": request.device})
    settings = call.services.settings
    return protocol.Welcome(
        broker="" if dedicated_to else settings.worker_broker_url,
        prefix="" if dedicated_to else settings.broker_prefix,
        heartbeat_seconds=settings.heartbeat_seconds,
        lease_seconds=settings.lease_seconds,
    )


@endpoints.serve(protocol.HEARTBEAT)
async def heartbeat(call: Exchange, request: protocol.Heartbeat) -> protocol.Orders:
    pack(request)  # Refuses a number that cannot be stored, before other workers share its fate.
    pulses, heard = call.services.pulses, Heard(call.worker, call.caller.dedicated_to, request)
    if orders := await pulses.answer_if_quiet(heard):
        return orders
    return await call.write(_as_worker(call, heartbeats.accept), request, pulses.grace_seconds)


@endpoints.serve(protocol.FAREWELL)
async def farewell(call: Exchange, request: protocol.Farewell) -> Empty:
    await call.write(_as_worker(call, workers.farewell), request)
    level = logging.WARNING if request.crashed else logging.INFO
    log.log(level, "a worker ended: %s", request.reason, extra={"worker": call.worker})
    return Empty()


@endpoints.serve(protocol.POLL)
async def poll(call: Exchange, request: protocol.Poll) -> protocol.News:
    leased = _as_worker(call, tasks.leased_after)
    with call.services.polls.listening(call.worker) as news:
        if found := await call.read(leased, request.after):
            return protocol.News(found)
        call.claim.rest()
        try:
            await asyncio.wait_for(news.wait(), call.services.settings.heartbeat_seconds)
        except TimeoutError:
            return protocol.News()
    found = await call.read(leased, request.after)
    return protocol.News(found, nudged=not found)


@endpoints.serve(protocol.GET_TASK)
async def get_task(call: Exchange, _: Empty) -> protocol.Task:
    return await call.read(_as_worker(call, tasks.fetch), call.number("task"))


@endpoints.serve(protocol.GET_STATE)
async def get_state(call: Exchange, request: protocol.ReadState) -> protocol.State:
    return await call.read(_as_worker(call, tasks.state), call.number("task"), request.log)


@endpoints.serve(protocol.REPORT)
async def report(call: Exchange, request: protocol.Report) -> protocol.Verdict:
    await _check_damaged(call, request)
    delivery = Delivery(call.worker, call.caller.dedicated_to, call.number("task"), request)
    change = Joinable("reports", reports.accept, delivery)
    return protocol.Verdict(await call.services.commits.enqueue(change))


@endpoints.serve(protocol.PROGRESS)
async def progress(call: Exchange, request: protocol.Progress) -> protocol.Renewal:
    await _check_damaged(call, request.report)
    return await call.write(_as_worker(call, generations.accept), call.number("task"), request)


@endpoints.serve(protocol.SAVE)
async def save(call: Exchange, request: protocol.Save) -> protocol.Verdict:
    worker, dedicated_to = call.worker, call.caller.dedicated_to

    def checked(tx: Transaction) -> bool:
        is_own = workers.speaks_for(tx, worker, dedicated_to)
        return is_own and checkpoints.save(tx, worker, request)

    return protocol.Verdict(await call.write(checked))


@endpoints.serve(protocol.CHECK_BLOBS)
async def check_blobs(call: Exchange, request: Offer) -> Missing:
    tenant = call.caller.acting_in(request.tenant).tenant
    return await call.services.blobs.check(tenant, request.digests)


@endpoints.serve(protocol.GET_REVISION)
async def get_revision(call: Exchange, _: Empty) -> protocol.Revision:
    return await call.read(definitions.revision, call.number("revision"), call.caller.reaches)


@endpoints.serve(protocol.GET_BUILD)
async def find_build(call: Exchange, request: protocol.Compiled) -> protocol.Compiled:
    blob = await call.write(builds.find, *_build(call, request))
    return protocol.Compiled(request.tenant, blob)


@endpoints.serve(protocol.PUT_BUILD)
async def share_build(call: Exchange, request: protocol.Compiled) -> Empty:
    if request.blob is None:
        raise InvalidInput("a shared build needs the blob that holds it")
    await call.write(builds.share, *_build(call, request), request.blob)
    return Empty()


async def _check_damaged(call: Exchange, report: protocol.Report) -> None:
    """They may have been damaged only on their way, so the stored copies decide."""
    if report.damaged:
        with suppress(NotFound, Unavailable):
            tenant = (await call.read(_as_worker(call, tasks.fetch), call.number("task"))).tenant
            await call.services.blobs.check(tenant, report.damaged)


def _as_worker(
    call: Exchange, step: Callable[Concatenate[Transaction, str, P], T]
) -> Callable[Concatenate[Transaction, P], T]:
    """The step, for the worker that the path names, if the caller's token may speak for it."""
    worker, dedicated_to = call.worker, call.caller.dedicated_to

    def checked(tx: Transaction, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not workers.speaks_for(tx, worker, dedicated_to):
            raise workers.unknown(worker)
        return step(tx, worker, *args, **kwargs)

    return checked


def _build(call: Exchange, request: protocol.Compiled) -> tuple[str, str]:
    """Its tenant, and the key that it is filed under."""
    tenant, key = call.caller.acting_in(request.tenant).tenant, call.label("key")
    return tenant, builds.dedicated_key(key) if call.caller.dedicated_to else key
