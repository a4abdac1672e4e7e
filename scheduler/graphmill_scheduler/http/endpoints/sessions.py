"""Sessions, and the graphs in them."""

import asyncio

from graphmill_models import limits
from graphmill_models.api import sessions as api
from graphmill_models.api.basics import Empty
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.graph import validation
from graphmill_models.graph.graphs import Graph
from graphmill_models.jobs import Dump
from graphmill_scheduler.commands import deletion, graphs
from graphmill_scheduler.http.bodies import large_graphs
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.policy.definitions import Upload
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs

endpoints = Endpoints("sessions")

_GRAPH_EXPANSION = 32
"""The most memory that a byte of a graph's text becomes."""


@endpoints.serve(api.LIST_SESSIONS)
async def list_sessions(call: Exchange, request: api.ListSessions) -> api.Sessions:
    page = await call.read(sessions.listing, call.tenant, request)
    if request.sizes:
        sizes = await call.services.meter.sizes(call.tenant, [info.name for info in page.sessions])
        for info in page.sessions:
            info.bytes = sizes.get(info.name, 0)
    return page


@endpoints.serve(api.OPEN_SESSION)
async def open_session(call: Exchange, request: api.OpenSession) -> api.SessionInfo:
    return await call.write(sessions.open, call.tenant, call.session, request)


@endpoints.serve(api.GET_SESSION)
async def get_session(call: Exchange, _: Empty) -> api.SessionInfo:
    return await call.read(sessions.describe, call.tenant, call.session)


@endpoints.serve(api.GET_SIZE)
async def get_session_size(call: Exchange, _: Empty) -> api.SessionSize:
    await call.read(sessions.find, call.tenant, call.session)
    sizes = await call.services.meter.sizes(call.tenant, [call.session])
    return api.SessionSize(sizes.get(call.session, 0))


@endpoints.serve(api.DELETE_SESSION)
async def delete_session(call: Exchange, _: Empty) -> Empty:
    await call.write(deletion.delete_session, call.tenant, call.session)
    return Empty()


@endpoints.serve(api.PAUSE_SESSION)
async def pause_session(call: Exchange, _: Empty) -> api.SessionInfo:
    return await call.write(sessions.pause, call.tenant, call.session, True)


@endpoints.serve(api.RESUME_SESSION)
async def resume_session(call: Exchange, _: Empty) -> api.SessionInfo:
    return await call.write(sessions.pause, call.tenant, call.session, False)


@endpoints.serve(api.SET_DUMP)
async def set_dump(call: Exchange, request: Dump) -> Empty:
    await call.write(sessions.set_dump, call.tenant, call.session, request)
    return Empty()


@endpoints.serve(api.CLEAR_DUMP)
async def clear_dump(call: Exchange, _: Empty) -> Empty:
    await call.write(sessions.set_dump, call.tenant, call.session, None)
    return Empty()


@endpoints.serve(api.OPEN_STREAM)
async def open_stream(call: Exchange, _: Empty) -> Empty:
    await call.write(sessions.open_stream, call.tenant, call.session, call.name("stream"))
    return Empty()


@endpoints.serve(api.CLOSE_STREAM)
async def close_stream(call: Exchange, _: Empty) -> Empty:
    await call.write(sessions.close_stream, call.tenant, call.session, call.name("stream"))
    return Empty()


@endpoints.serve(api.LIST_GRAPHS)
async def list_graphs(call: Exchange, _: Empty) -> api.Graphs:
    return await call.read(graphs.listing, call.tenant, call.session)


@endpoints.serve(api.ADD_GRAPH)
async def add_graph(call: Exchange, request: api.AddGraph) -> api.GraphInfo:
    session, name = call.session, call.graph
    try:
        graph = await _read_graph(call, request)
    except NotFound as error:
        raise InvalidInput(str(error)) from None
    return await call.write(graphs.add, call.tenant, session, name, request, graph)


async def _read_graph(call: Exchange, request: api.AddGraph) -> Graph | Upload:
    operators = await call.read(submissions.custom_operators, call.tenant)
    size = (await call.read(blobs.locate, call.tenant, request.graph)).size
    await call.claim.take(_GRAPH_EXPANSION * size)
    if large_graphs.LARGE_BYTES < size <= limits.GRAPH_BYTES and not await call.read(
        graphs.needs_nodes, call.tenant, call.session, call.graph, request
    ):
        _, text = await call.services.blobs.download(call.tenant, request.graph)
        return await large_graphs.read(text, request, operators)
    data = await call.services.blobs.load(call.tenant, request.graph, limits.GRAPH_BYTES)
    return await asyncio.to_thread(validation.parse, data, operators)


@endpoints.serve(api.GET_GRAPH)
async def get_graph(call: Exchange, _: Empty) -> api.GraphInfo:
    return await call.read(graphs.describe, call.tenant, call.session, call.graph)


@endpoints.serve(api.COPY_GRAPH)
async def copy_graph(call: Exchange, request: api.CopyGraph) -> api.GraphInfo:
    return await call.write(graphs.copy, call.tenant, call.session, call.graph, request)


@endpoints.serve(api.REMOVE_GRAPH)
async def remove_graph(call: Exchange, _: Empty) -> Empty:
    await call.write(graphs.remove, call.tenant, call.session, call.graph)
    return Empty()
