"""Uploading and downloading blobs."""

import msgspec
from starlette.responses import RedirectResponse, Response, StreamingResponse

from graphmill_models import limits
from graphmill_models.api import blobs as api
from graphmill_models.api.basics import Empty
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import Name
from graphmill_models.tensors import Digest
from graphmill_scheduler.http.bodies import messages
from graphmill_scheduler.http.exchanges import Exchange, HttpError, too_large
from graphmill_scheduler.http.handlers import Endpoints

endpoints = Endpoints("blobs")

_BINARY = "application/octet-stream"
_CONTENT = {_BINARY: {"schema": {"type": "string", "format": "binary"}}}
_TENANT = {
    "name": "tenant",
    "in": "query",
    "description": "For workers, which may serve several tenants.",
    "schema": msgspec.json.schema(Name),
}
_DIRECT = {
    "name": "direct",
    "in": "query",
    "description": "Accept a redirect to the bucket, to be followed without the token.",
    "schema": {"type": "boolean"},
}
_UPLOAD = {
    "summary": "Upload bytes under their SHA-256",
    "parameters": [_TENANT],
    "requestBody": {"content": _CONTENT},
    "responses": {
        "200": {
            "description": "Durable",
            "content": {messages.JSON: {"schema": {"type": "object"}}},
        },
        "411": {"description": "Content-Length is missing"},
    },
}
_DOWNLOAD = {
    "summary": "Download a blob",
    "parameters": [_TENANT, _DIRECT],
    "responses": {
        "200": {"description": "Its bytes", "content": _CONTENT},
        "307": {"description": "A presigned URL"},
    },
}


@endpoints.serve(api.OFFER, also=["worker"])
async def offer_blobs(call: Exchange, request: api.Offer) -> api.Missing:
    tenant = call.caller.acting_in(request.tenant).tenant
    return await call.services.blobs.offer(tenant, request.digests)


@endpoints.raw("PUT", api.PATH, ["client", "worker"], _UPLOAD)
async def upload_blob(call: Exchange) -> Response:
    tenant, digest, named = _blob(call)
    if call.header(b"transfer-encoding"):
        raise HttpError(411, "a blob's upload needs a Content-Length")
    if (size := call.length or 0) > limits.TENSOR_BYTES:
        raise too_large("a blob", limits.TENSOR_BYTES)
    await call.services.blobs.upload(tenant, digest, size, call.chunks(), _is_metered(call, named))
    return messages.respond(call, Empty())


@endpoints.serve(api.BEGIN_UPLOAD, also=["worker"])
async def begin_upload(call: Exchange, request: api.BeginUpload) -> api.Ticket:
    tenant = call.caller.acting_in(request.tenant).tenant
    metered = _is_metered(call, bool(request.tenant))
    return await call.services.tickets.begin_upload(tenant, _digest(call), request.size, metered)


@endpoints.serve(api.END_UPLOAD, also=["worker"])
async def end_upload(call: Exchange, request: api.EndUpload) -> api.Receipt:
    tenant = call.caller.acting_in(request.tenant).tenant
    state = await call.services.tickets.end_upload(tenant, _digest(call), request.upload)
    return api.Receipt(state)


@endpoints.raw("GET", api.PATH, ["client", "worker"], _DOWNLOAD)
async def download_blob(call: Exchange) -> Response:
    tenant, digest, _ = _blob(call)
    direct = messages.query(call).get("direct") == ["true"]
    if direct and (url := await call.services.tickets.download(tenant, digest)):
        return RedirectResponse(url, headers={"Cache-Control": "no-store"})
    size, chunks = await call.services.blobs.download(tenant, digest)
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chunks, headers=headers, media_type=_BINARY)


def _blob(call: Exchange) -> tuple[str, Digest, bool]:
    """Its tenant, its hash, and whether the query named that tenant."""
    digest, named = _digest(call), messages.query(call).get("tenant", [""])[0]
    return call.caller.acting_in(named).tenant, digest, bool(named)


def _digest(call: Exchange) -> Digest:
    try:
        digest: Digest = msgspec.convert(call.path["digest"], Digest)
    except msgspec.ValidationError:
        raise InvalidInput(
            f"a blob's name is its SHA-256, in lower-case hex; got {call.path['digest'][:200]!r}"
        ) from None
    return digest


def _is_metered(call: Exchange, names_tenant: bool) -> bool:
    """Only workers name a tenant, and some of them hold an operator's token."""
    return call.caller.is_tenants_own or not names_tenant
