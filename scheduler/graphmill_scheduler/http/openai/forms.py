"""Reads `multipart/form-data`, in which OpenAI's clients send a file with its fields."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import Digest
from graphmill_scheduler.http.bodies.messages import JSON, unreadable
from graphmill_scheduler.http.exchanges import Exchange, too_large

T = TypeVar("T")

_MOST_FIELDS = 32
_FIELD_BYTES = 64 * limits.KIB
_BLOCK_BYTES = 256 * limits.KIB
_FORM = "multipart/form-data"


@asynccontextmanager
async def read_form(call: Exchange, kind: type[T]) -> AsyncIterator[tuple[T, UploadFile]]:
    """Its fields, and its `file`, which waits on disk."""
    if not call.header(b"content-type").lower().startswith(_FORM):
        raise InvalidInput(f"this route takes {_FORM}, as curl sends with -F file=@PATH")
    headers = Headers(scope=call.scope)
    parser = MultiPartParser(
        headers, _chunks(call), max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES
    )
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidInput(f"bad form: {getattr(error, 'message', error)}") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise InvalidInput("the form has no file named `file`")
        fields = {
            name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name]
            for name in form.keys() - {"file"}
        }
        try:
            request = msgspec.convert(fields, kind, strict=False)
        except msgspec.ValidationError as error:
            raise unreadable(error) from None
        yield request, file
    finally:
        await form.close()


async def store(call: Exchange, file: UploadFile) -> tuple[Digest, int]:
    """Makes a blob of it."""

    async def blocks() -> AsyncIterator[bytes]:
        await file.seek(0)
        while block := await file.read(_BLOCK_BYTES):
            yield block

    readable: Any = file.file
    digest = (await asyncio.to_thread(hashlib.file_digest, readable, "sha256")).hexdigest()
    await call.services.blobs.store(call.tenant, digest, file.size or 0, blocks())
    return digest, file.size or 0


def operation(summary: str, kind: type) -> dict[str, Any]:
    """For OpenAPI."""
    [schema] = msgspec.json.schema_components([kind])[1].values()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    schema["required"].append("file")
    return {
        "summary": summary,
        "requestBody": {"required": True, "content": {_FORM: {"schema": schema}}},
        "responses": {"200": {"description": "Done", "content": {JSON: {}, "text/plain": {}}}},
    }


async def _chunks(call: Exchange) -> AsyncGenerator[bytes, None]:
    size = 0
    async for chunk in call.chunks():
        if max(size := size + len(chunk), call.length or 0) > limits.UPLOAD_BYTES:
            raise too_large("a form", limits.UPLOAD_BYTES)
        yield chunk
