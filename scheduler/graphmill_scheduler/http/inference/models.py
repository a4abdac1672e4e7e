"""The protocol's endpoints. A model is `SESSION.GRAPH`, or `GRAPH` in the session `default`."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version

from starlette.responses import Response

from graphmill_models import limits
from graphmill_models.api.jobs import Item, Result, Submit
from graphmill_models.api.sessions import GraphInfo
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.graph.signatures import Port
from graphmill_models.items.recipes import Recipe
from graphmill_models.tensors import Tensors
from graphmill_scheduler.commands import graphs
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.http import items, names
from graphmill_scheduler.http.bodies.messages import respond
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints, Refusals
from graphmill_scheduler.http.inference import answers, encodings, inputs, messages
from graphmill_scheduler.http.inference.answers import Described
from graphmill_scheduler.http.inference.messages import DATATYPES, ITEMS_VERSION, VERSION, Inference
from graphmill_scheduler.http.spools import Spool
from graphmill_scheduler.http.waits import Unanswered, Wait
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.monitoring.inference import Model

REFUSALS = Refusals(dict, lambda error: {"error": str(error)})
endpoints = Endpoints("inference", REFUSALS)

PLATFORM = "graphmill"
EXTENSIONS = ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"]
OUTPUT_BYTES = limits.GIB
JSON_OUTPUT_BYTES = limits.REQUEST_BYTES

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
    listed = map(names.name_of, await call.read(_all_models, call.tenant))
    return respond(call, [{"name": name, "version": VERSION, "state": "READY"} for name in listed])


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
    graph, recipe = await _describe(call)
    taken, given = _signature(call, graph, recipe)
    metadata = {
        "name": call.path["model"],
        "versions": [VERSION, ITEMS_VERSION] if recipe else [VERSION],
        "platform": PLATFORM,
        "inputs": [port._asdict() for port in taken],
        "outputs": [port._asdict() for port in given],
    }
    return respond(call, metadata)


@_of_model("GET", "/config")
async def model_config(call: Exchange) -> Response:
    graph, recipe = await _describe(call)
    taken, given = _signature(call, graph, recipe)
    max_batch = 0 if _asked(call) == ITEMS_VERSION else graph.options.max_batch or 0

    def described(port: Described) -> dict[str, object]:
        kind = "STRING" if port.datatype == messages.BYTES else port.datatype
        return {"name": port.name, "data_type": f"TYPE_{kind}", "dims": port.shape[max_batch > 0 :]}

    config = {
        "name": call.path["model"],
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": max_batch,
        "input": list(map(described, taken)),
        "output": list(map(described, given)),
    }
    return respond(call, config | ({"dynamic_batching": {}} if max_batch else {}))


@_of_model("POST", "/infer")
async def infer(call: Exchange) -> Response:
    model, statistics, start = _model(call), call.services.statistics, time.monotonic()
    request, jobs, rows = await _accept(call, model)
    call.claim.rest(len(jobs))
    try:
        # With no key to find them by, the jobs end with the wait.
        async with Wait(call, jobs, keep=request.parameters.key is not None) as wait:
            if rows is None:
                body, headers = await answers.response(call, request, jobs, wait)
            else:
                [result] = await wait.results()
                outputs = _outputs(request, result)
                body, headers = await messages.response(call, request, result.id, outputs)
    except Unanswered:
        statistics.failed(model, time.monotonic() - start)
        raise
    body, encoding = await encodings.compressed(body, call.header(b"accept-encoding"))
    seconds = time.monotonic() - start
    await statistics.succeeded(model, seconds, jobs[0], len(jobs) if rows is None else rows)
    return await body.response(headers | encoding)


async def _accept(call: Exchange, model: Model) -> tuple[Inference, list[str], int | None]:
    """The request without its data, its jobs, and its tensors' rows, or None for raw items."""
    encoding = call.header(b"content-encoding")
    body = await encodings.decompressed(call.claim, await call.body(), encoding)
    if (split := messages.header_length(call, body)) is None:
        request, params, data = messages.RAW_BINARY, None, await _whole(call, body)
    else:
        request, params = await messages.parse(call, body, split)
        read = inputs.raw_items if request.has_items else inputs.tensors
        data = await read(call, request.inputs, body, split)
    key, rows = request.parameters.key, None
    if isinstance(data, list):
        submit = Submit(data, items.with_params(request.options, params or None), key)
    else:
        submit = Submit([Item({**data}, key)], request.options)
        rows = next((tensor.shape[0] for tensor in data.values() if tensor.shape), 1)
    if _asked(call) not in (None, ITEMS_VERSION if rows is None else VERSION):
        await _describe(call)  # It may not have that version at all.
        raise InvalidInput(
            f"version {VERSION} takes a graph's tensors, and version {ITEMS_VERSION} takes BYTES"
        )

    def write(tx: Transaction) -> list[str]:
        if request.outputs and rows is not None:
            request.wanted([port.name for port in graphs.describe(tx, *model).signature.outputs])
        return submissions.submit(tx, *model, submit)

    with _as_triton_says(call):
        return request, await call.write(write), rows


async def _whole(call: Exchange, body: Spool) -> list[Item] | Tensors:
    graph, recipe = await _describe(call)
    if recipe is None or _asked(call) == VERSION:
        return await inputs.whole_tensor(call, graph, body)
    if len(answers.signature(recipe)[0]) > 1:
        raise InvalidInput("a raw binary request needs a model of one input; this one takes a pair")
    return await inputs.whole_item(call, recipe.form, body)


def _outputs(request: Inference, result: Result) -> Tensors:
    if result.error:
        raise Unanswered(result.error.error)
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
    stats = [{"name": names.name_of(m), "version": VERSION} | await report(m) for m in models]
    return respond(call, {"model_stats": stats})


async def _describe(call: Exchange) -> tuple[GraphInfo, Recipe | None]:
    """With its recipe, if it takes raw items."""

    def read(tx: Transaction, model: Model) -> tuple[GraphInfo, Recipe | None]:
        graph = graphs.describe(tx, *model)
        with suppress(InvalidInput):
            return graph, names.recipe(tx, names.find(tx, model))
        return graph, None

    model = _model(call)
    with _as_triton_says(call):
        graph, recipe = await call.read(read, model)
    if _asked(call) == ITEMS_VERSION and recipe is None:
        raise _unknown_version(call)
    return graph, recipe


def _signature(
    call: Exchange, graph: GraphInfo, recipe: Recipe | None
) -> tuple[list[Described], list[Described]]:
    """With no version it is the tensors', by which programs choose what to send."""

    def described(port: Port) -> Described:
        dims = [size if isinstance(size, int) else -1 for size in port.shape]
        return Described(port.name, DATATYPES[port.dtype], dims)

    if recipe and _asked(call) == ITEMS_VERSION:
        return answers.signature(recipe)
    signature = graph.signature
    return list(map(described, signature.inputs)), list(map(described, signature.outputs))


def _all_models(tx: Transaction, tenant: str) -> list[Model]:
    return [model for model, _ in names.every(tx, tenant)]


def _asked(call: Exchange) -> str | None:
    return call.path.get("version")


def _model(call: Exchange) -> Model:
    if _asked(call) not in (None, VERSION, ITEMS_VERSION):
        raise _unknown_version(call)
    with _as_triton_says(call):
        return names.model_named(call.tenant, call.path["model"])


@contextmanager
def _as_triton_says(call: Exchange) -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise NotFound(f"Request for unknown model: {call.path['model']!r} is not found") from None


def _unknown_version(call: Exchange) -> NotFound:
    name, asked = call.path["model"], _asked(call)
    return NotFound(f"Request for unknown model: {name!r} version {asked} is not found")
