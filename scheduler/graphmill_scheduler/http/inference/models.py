"""The protocol's endpoints. A model is `SESSION.GRAPH`, or `GRAPH` in the session `default`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version

from starlette.requests import ClientDisconnect
from starlette.responses import Response

from graphmill_models import limits
from graphmill_models.api.jobs import Item, Result, Submit
from graphmill_models.api.sessions import GraphInfo, ListSessions
from graphmill_models.errors import Error, InvalidInput, NotFound, Unavailable
from graphmill_models.graph.signatures import Port
from graphmill_models.ids import check_name, job_number
from graphmill_models.tensors import Tensors
from graphmill_scheduler.commands import graphs
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.http.bodies.messages import respond
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.inference import encodings, messages
from graphmill_scheduler.http.inference.messages import DATATYPES, VERSION, Inference
from graphmill_scheduler.jobs import cancellations, submissions
from graphmill_scheduler.monitoring.inference import Model
from graphmill_scheduler.sessions import sessions

endpoints = Endpoints("inference")

DEFAULT_SESSION = "default"
PLATFORM = "graphmill"
EXTENSIONS = ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"]
OUTPUT_BYTES = limits.GIB
JSON_OUTPUT_BYTES = limits.REQUEST_BYTES
_PATIENT_SECONDS = 0.5
"""Most jobs end sooner, and are spared the cost of watching for their caller to hang up."""

_OUTAGE_SECONDS = 0.5

_Responder = Callable[[Exchange], Awaitable[Response]]


def _of_model(method: str, suffix: str) -> Callable[[_Responder], _Responder]:
    def add(responder: _Responder) -> _Responder:
        for path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            endpoints.raw(method, path + suffix, ["client"])(responder)
        return responder

    return add


@endpoints.raw("GET", "/v2/health/live", None)
async def server_live(call: Exchange) -> Response:
    return respond(call, {"live": True})


@endpoints.raw("GET", "/v2/health/ready", None)
async def server_ready(call: Exchange) -> Response:
    await call.services.check_ready()
    return respond(call, {"ready": True})


@endpoints.raw("GET", "/v2", ["client"])
async def server_metadata(call: Exchange) -> Response:
    return respond(call, {"name": PLATFORM, "version": version(PLATFORM), "extensions": EXTENSIONS})


@endpoints.raw("POST", "/v2/repository/index", ["client"])
async def repository_index(call: Exchange) -> Response:
    names = map(_name, await call.read(_all_models, call.tenant))
    return respond(call, [{"name": name, "version": VERSION, "state": "READY"} for name in names])


@endpoints.raw("GET", "/v2/models/stats", ["client"])
async def all_statistics(call: Exchange) -> Response:
    return await _statistics(call, await call.read(_all_models, call.tenant))


@_of_model("GET", "/stats")
async def model_statistics(call: Exchange) -> Response:
    await _describe(call)
    return await _statistics(call, [_model(call)])


@_of_model("GET", "/ready")
async def model_ready(call: Exchange) -> Response:
    await _describe(call)
    return respond(call, {"name": call.path["model"], "ready": True})


@_of_model("GET", "")
async def model_metadata(call: Exchange) -> Response:
    def described(port: Port) -> dict[str, object]:
        return {"name": port.name, "datatype": DATATYPES[port.dtype], "shape": _dims(port)}

    signature = (await _describe(call)).signature
    metadata = {
        "name": call.path["model"],
        "versions": [VERSION],
        "platform": PLATFORM,
        "inputs": list(map(described, signature.inputs)),
        "outputs": list(map(described, signature.outputs)),
    }
    return respond(call, metadata)


@_of_model("GET", "/config")
async def model_config(call: Exchange) -> Response:
    graph = await _describe(call)
    max_batch = graph.options.max_batch or 0

    def described(port: Port) -> dict[str, object]:
        dims = _dims(port)[1:] if max_batch else _dims(port)
        return {"name": port.name, "data_type": f"TYPE_{DATATYPES[port.dtype]}", "dims": dims}

    config = {
        "name": call.path["model"],
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": max_batch,
        "input": list(map(described, graph.signature.inputs)),
        "output": list(map(described, graph.signature.outputs)),
    }
    return respond(call, config | ({"dynamic_batching": {}} if max_batch else {}))


@_of_model("POST", "/infer")
async def infer(call: Exchange) -> Response:
    model, statistics, start = _model(call), call.services.statistics, time.monotonic()
    request, job, rows = await _accept(call, model)
    call.claim.rest()
    result = await _outcome(call, job, keep=request.parameters.key is not None)
    if result.error:
        statistics.failed(model, time.monotonic() - start)
        raise InvalidInput(result.error.error)
    body, headers = await messages.response(call, request, job, _outputs(request, result))
    body, encoding = await encodings.compressed(body, call.header(b"accept-encoding"))
    await statistics.succeeded(model, time.monotonic() - start, job, rows)
    return await body.response(headers | encoding)


async def _accept(call: Exchange, model: Model) -> tuple[Inference, str, int]:
    """The request without its data, its job, and how many rows that has."""
    encoding = call.header(b"content-encoding")
    body = await encodings.decompressed(call.claim, await call.body(), encoding)
    request, inputs = await messages.parse(call, body)
    rows = next((tensor.shape[0] for tensor in inputs.values() if tensor.shape), 1)
    return request, await _submit(call, model, request, inputs), rows


async def _submit(call: Exchange, model: Model, request: Inference, inputs: Tensors) -> str:
    item = Item({**inputs}, request.parameters.key)

    def submit(tx: Transaction) -> list[str]:
        if request.outputs:
            request.wanted([port.name for port in graphs.describe(tx, *model).signature.outputs])
        return submissions.submit(tx, *model, Submit([item], request.options))

    with _as_triton_says(call):
        [job] = await call.write(submit)
    return job


async def _outcome(call: Exchange, job: str, keep: bool) -> Result:
    """Waits as long as the caller does. With no key to find it by, the job ends with the wait."""
    waiters, number = call.services.waiters, job_number(job)
    waiters.expect(call.tenant, [number])
    if result := await _wait(call, number, _PATIENT_SECONDS):
        return result
    hung_up = asyncio.create_task(call.hung_up())
    try:
        while not (hung_up.done() or waiters.closed):
            waiting = asyncio.create_task(_wait(call, number, limits.POLL_SECONDS))
            await asyncio.wait([waiting, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if not waiting.cancel() and (result := waiting.result()):
                return result
        if not keep:
            with suppress(Error):
                await call.write(cancellations.cancel, call.tenant, job)
        raise ClientDisconnect if hung_up.done() else Unavailable("the scheduler is stopping")
    finally:
        hung_up.cancel()


async def _wait(call: Exchange, number: int, seconds: float) -> Result | None:
    try:
        ended = await call.services.waiters.results(call.tenant, [number], seconds)
    except Unavailable:
        # The job is durable, so a refusal now would only tempt the caller to submit it again.
        await asyncio.sleep(_OUTAGE_SECONDS)
        return None
    return ended[0] if ended else None


def _outputs(request: Inference, result: Result) -> Tensors:
    wanted = request.wanted(result.outputs)
    held = {name: result.outputs[name] for name in wanted}
    as_json = sum(held[name].nbytes for name, binary in wanted.items() if not binary)
    if as_json > JSON_OUTPUT_BYTES or sum(t.nbytes for t in held.values()) > OUTPUT_BYTES:
        raise InvalidInput(
            f"a response holds at most {limits.size_text(OUTPUT_BYTES)} of outputs, and "
            f"{limits.size_text(JSON_OUTPUT_BYTES)} as JSON; fetch /v1/jobs/{result.id}/result"
        )
    return held


async def _statistics(call: Exchange, models: list[Model]) -> Response:
    report = call.services.statistics.report
    stats = [{"name": _name(model), "version": VERSION} | await report(model) for model in models]
    return respond(call, {"model_stats": stats})


async def _describe(call: Exchange) -> GraphInfo:
    model = _model(call)
    with _as_triton_says(call):
        return await call.read(graphs.describe, *model)


def _all_models(tx: Transaction, tenant: str) -> list[Model]:
    models: list[Model] = []
    request = ListSessions()
    while True:
        page = sessions.listing(tx, tenant, request)
        for session in page.sessions:
            held = graphs.listing(tx, tenant, session.name).graphs
            models += [(tenant, session.name, graph.name) for graph in held]
        if page.next is None:
            return models
        request = ListSessions(after=page.next)


def _model(call: Exchange) -> Model:
    name, asked = call.path["model"], call.path.get("version", VERSION)
    if asked != VERSION:
        raise NotFound(f"Request for unknown model: {name!r} version {asked} is not found")
    session, dot, graph = name.rpartition(".")
    try:
        session = check_name("session", session) if dot else DEFAULT_SESSION
        return call.tenant, session, check_name("graph", graph)
    except InvalidInput:
        raise _unknown(call) from None


def _name(model: Model) -> str:
    _, session, graph = model
    return graph if session == DEFAULT_SESSION else f"{session}.{graph}"


def _dims(port: Port) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in port.shape]


@contextmanager
def _as_triton_says(call: Exchange) -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise _unknown(call) from None


def _unknown(call: Exchange) -> NotFound:
    return NotFound(f"Request for unknown model: {call.path['model']!r} is not found")
