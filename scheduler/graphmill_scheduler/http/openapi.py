"""The OpenAPI document, derived from the same declarations that serve the requests."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.responses import Response

from graphmill_models.api.routes import MSGPACK, Route
from graphmill_models.ids import Name
from graphmill_models.tensors import ITEM_BYTES, Digest
from graphmill_scheduler.http.bodies import lists
from graphmill_scheduler.http.bodies.messages import JSON
from graphmill_scheduler.http.exchanges import LABEL, Exchange
from graphmill_scheduler.http.handlers import Endpoint

Schema = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_DESCRIPTION = (
    "Graphmill's native API, as JSON. Every route that takes or gives JSON also takes "
    f"`Content-Type: {MSGPACK}` and `Accept: {MSGPACK}`, in which a tensor's `data` is its raw "
    "bytes. Times are Unix seconds. The routes tagged `openai` and `cohere` are in those APIs' "
    "forms, and always reply in JSON. The Open Inference Protocol is served too, under `/v2`."
)
_REFUSALS = {
    "400": "The request, or a name in its path, is not valid",
    "401": "The token is missing, unknown, expired, revoked or has the wrong role",
    "404": "No such thing, or none that this token may see",
    "409": "The request disagrees with what is stored",
    "413": "The body is too large",
    "429": "A limit was reached; try again after `Retry-After` seconds",
    "503": "The scheduler cannot reach something that it needs; try again",
}


def _ref(name: str) -> Schema:
    return {"$ref": _SCHEMAS + name}


def _object(required: list[str], **properties: Schema) -> Schema:
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required} | closed


_DTYPE = {"enum": list(ITEM_BYTES)}
_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_DIGEST = msgspec.json.schema(Digest)
_TEXT = {"type": "string"}
_PARAMETERS: dict[str, Schema] = {
    "digest": _DIGEST,
    "job": _TEXT,
    **dict.fromkeys(("model", "file", "batch"), _TEXT),
    **dict.fromkeys(("worker", "token", "key"), _TEXT | {"pattern": f"^{LABEL}$"}),
    "task": {"type": "integer", "minimum": 0},
    "revision": {"type": "integer", "minimum": 0},
}
_NAME = msgspec.json.schema(Name)
_TENSORS: dict[str, Schema] = {
    "TensorData": {
        "description": "Nested lists, or one value. A complex number is [real, imaginary].",
        "anyOf": [
            {"type": ["number", "boolean"]},
            {"enum": list(lists.WORDS)},
            {"type": "array", "items": _ref("TensorData")},
        ],
    },
    "Tensor": {
        "oneOf": [
            _object(
                ["dtype", "shape", "data"], dtype=_DTYPE, shape=_SHAPE, data=_ref("TensorData")
            ),
            _object(["dtype", "shape", "blob"], dtype=_DTYPE, shape=_SHAPE, blob=_DIGEST),
        ]
    },
    "TensorInput": {
        "description": "A graph's signature supplies a missing dtype. With a shape, data may be "
        "flat. A job's input may also be an earlier job's named output.",
        "anyOf": [
            _ref("TensorData"),
            _object(
                ["data"],
                dtype={"enum": [*ITEM_BYTES, None]},
                shape={"anyOf": [_SHAPE, {"type": "null"}]},
                data=_ref("TensorData"),
            ),
            _object(["shape", "blob"], dtype=_DTYPE, shape=_SHAPE, blob=_DIGEST),
            {"type": "object", "properties": {"job": _TEXT, "name": _TEXT}, "required": ["job"]},
        ],
    },
}


def published(endpoints: Sequence[Endpoint]) -> Endpoint:
    """The endpoint that describes these."""
    body = cache(lambda: msgspec.json.encode(document(endpoints)))

    async def respond(_: Exchange) -> Response:
        return Response(body(), media_type=JSON)

    return Endpoint("probes", "openapi", "GET", "/openapi.json", respond, roles=None)


def document(endpoints: Sequence[Endpoint]) -> Schema:
    routes = [endpoint.route for endpoint in endpoints if endpoint.route]
    requests, taken = _components([route.request for route in routes])
    refusals = [endpoint.refusals.body for endpoint in endpoints if endpoint.route]
    replies, given = _components([*dict.fromkeys(refusals), *(route.reply for route in routes)])
    paths: dict[str, Schema] = {}
    for endpoint in endpoints:
        operation = endpoint.operation
        if route := endpoint.route:
            operation = _operation(route, requests[route.request], replies[route.reply], taken)
        if operation:
            methods = paths.setdefault(endpoint.path, {})
            methods[endpoint.method.lower()] = _complete(endpoint, operation)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Graphmill",
            "version": version("graphmill"),
            "description": _DESCRIPTION,
        },
        "paths": paths,
        "components": {
            "schemas": _with_inputs(taken) | given | _TENSORS,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _components(types: list[type]) -> tuple[dict[type, Schema], dict[str, Schema]]:
    refs, schemas = msgspec.json.schema_components(types, ref_template=_SCHEMAS + "{name}")
    schemas.pop("Output", None)
    return dict(zip(types, refs, strict=True)), schemas


def _with_inputs(schema: Any) -> Any:
    """A request's tensors may take more forms than a reply's."""
    if isinstance(schema, list):
        return [_with_inputs(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if _ref("Tensor") in (schema, *schema.get("anyOf", ())):
        return _ref("TensorInput")
    return {key: _with_inputs(value) for key, value in schema.items()}


def _operation(route: Route[Any, Any], request: Schema, reply: Schema, taken: Schema) -> Schema:
    operation: Schema = {
        "summary": route.summary,
        "responses": {"200": {"description": "Done", "content": {JSON: {"schema": reply}}}},
    }
    fields = taken[request["$ref"].removeprefix(_SCHEMAS)]
    required = fields.get("required", [])
    if route.method == "GET":
        operation["parameters"] = [
            {"name": name, "in": "query", "required": name in required, "schema": _given(field)}
            for name, field in fields["properties"].items()
        ]
    elif fields["properties"]:
        content = {JSON: {"schema": request}}
        operation["requestBody"] = {"required": bool(required), "content": content}
    return operation


def _given(field: Schema) -> Schema:
    """A query has no null: a field is given, or left out."""
    choices = [choice for choice in field.get("anyOf", [field]) if choice != {"type": "null"}]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}


def _complete(endpoint: Endpoint, operation: Schema) -> Schema:
    """Adds what follows from the path and the roles."""
    identity = {"operationId": endpoint.name, "tags": [endpoint.topic]}
    if endpoint.roles is None:
        return identity | operation
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": _PARAMETERS.get(name, _NAME)}
        for name in re.findall(r"{(\w+)}", endpoint.path)
    ]
    failure = {JSON: {"schema": _ref(endpoint.refusals.body.__name__)}}
    refusals = {code: {"description": text, "content": failure} for code, text in _REFUSALS.items()}
    return (
        identity
        | operation
        | {
            "description": f"Roles: {', '.join(dict.fromkeys([*endpoint.roles, 'operator']))}.",
            "security": [{"token": []}],
            "parameters": in_path + operation.get("parameters", []),
            "responses": operation["responses"] | refusals,
        }
    )
