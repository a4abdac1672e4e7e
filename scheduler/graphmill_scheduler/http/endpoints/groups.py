"""Named groups of jobs."""

from graphmill_models.api import jobs as api
from graphmill_models.api.basics import Changed, Empty
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.jobs import cancellations, groups

endpoints = Endpoints("groups")


def _group(call: Exchange) -> tuple[str, str, str]:
    return call.tenant, call.session, call.name("group")


@endpoints.serve(api.OPEN_GROUP)
async def open_group(call: Exchange, request: api.OpenGroup) -> api.GroupInfo:
    return await call.write(groups.open, *_group(call), request)


@endpoints.serve(api.LIST_GROUPS)
async def list_groups(call: Exchange, request: api.ListGroups) -> api.Groups:
    return await call.read(groups.listing, call.tenant, call.session, request)


@endpoints.serve(api.GET_GROUP)
async def get_group(call: Exchange, request: api.ReadProgress) -> api.GroupInfo:
    call.claim.rest()
    return await call.services.waiters.follow(
        "ended",
        call.tenant,
        call.session,
        request.wait,
        lambda: call.read(groups.describe, *_group(call)),
        lambda group: group.ended,
    )


@endpoints.serve(api.SEAL_GROUP)
async def seal_group(call: Exchange, request: api.SealGroup) -> api.GroupInfo:
    return await call.write(groups.seal, *_group(call), request.size)


@endpoints.serve(api.READ_GROUP)
async def read_group(call: Exchange, request: api.ReadGroup) -> api.GroupResults:
    call.claim.rest()
    return await call.services.waiters.follow(
        "ended",
        call.tenant,
        call.session,
        request.wait,
        lambda: call.read(groups.read, *_group(call), request),
        lambda page: page.results or page.done,
    )


@endpoints.serve(api.READ_FINGERPRINTS)
async def read_fingerprints(call: Exchange, request: api.ReadFingerprints) -> api.Fingerprints:
    return await call.read(groups.read_fingerprints, *_group(call), request.start)


@endpoints.serve(api.CANCEL_GROUP)
async def cancel_group(call: Exchange, _: Empty) -> Changed:
    group = _group(call)
    return await cancellations.in_commits(
        lambda before: call.write(cancellations.cancel_group, *group, before)
    )


@endpoints.serve(api.DELETE_GROUP)
async def delete_group(call: Exchange, _: Empty) -> Empty:
    group = _group(call)
    await cancellations.in_commits(
        lambda before: call.write(cancellations.delete_group, *group, before)
    )
    return Empty()
