"""Variables, checkpoints, commands and events."""

from graphmill_models.api import variables as api
from graphmill_models.api.basics import Empty
from graphmill_models.api.jobs import Accepted
from graphmill_models.api.sessions import SessionInfo
from graphmill_scheduler.commands import commands, forks
from graphmill_scheduler.http.endpoints.jobs import accepted
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.sessions import checkpoints, events, variables

endpoints = Endpoints("variables")


@endpoints.serve(api.LIST_VARIABLES)
async def list_variables(call: Exchange, _: Empty) -> api.Variables:
    return await call.read(variables.listing, call.tenant, call.session)


@endpoints.serve(api.LIST_CHECKPOINTS)
async def list_checkpoints(call: Exchange, _: Empty) -> api.Checkpoints:
    return await call.read(checkpoints.listing, call.tenant, call.session)


@endpoints.serve(api.READ_CHECKPOINT)
async def read_checkpoint(call: Exchange, _: Empty) -> api.Values:
    return await call.read(checkpoints.values, call.tenant, call.session, call.name("checkpoint"))


@endpoints.serve(api.EXPORT_CHECKPOINT)
async def export_checkpoint(call: Exchange, request: api.ChooseVariables) -> api.Values:
    checkpoint = call.name("checkpoint")
    return await call.read(checkpoints.state_dict, call.tenant, call.session, checkpoint, request)


@endpoints.serve(api.FORK_CHECKPOINT)
async def fork_checkpoint(call: Exchange, request: api.NewSession) -> SessionInfo:
    checkpoint = call.name("checkpoint")
    return await call.write(forks.fork_now, call.tenant, call.session, checkpoint, request.name)


@endpoints.serve(api.EVALUATIONS)
async def list_evaluations(call: Exchange, request: api.ReadEvaluations) -> api.Evaluations:
    return await call.read(events.evaluations, call.tenant, call.session, request.after)


@endpoints.serve(api.COMMAND)
async def submit_command(call: Exchange, request: api.SubmitCommand) -> Accepted:
    # This forgets the damaged ones, and the command then refuses to rely on them.
    if copied := await call.read(commands.copied_blobs, call.tenant, call.session, request.command):
        await call.services.blobs.check(call.tenant, copied)
    return await accepted(
        call, await call.write(commands.submit, call.tenant, call.session, request)
    )


@endpoints.serve(api.EVENTS)
async def follow_events(call: Exchange, request: api.ReadEvents) -> api.Events:
    call.claim.rest()
    return await call.services.waiters.follow(
        "events",
        call.tenant,
        call.session,
        request.wait,
        lambda: call.read(events.since, call.tenant, call.session, request.after),
        lambda page: page.events or request.after is None,
    )


@endpoints.serve(api.SUMMARIES)
async def read_summaries(call: Exchange, request: api.ReadSummaries) -> api.Events:
    return await call.read(events.summaries, call.tenant, call.session, call.graph, request)
