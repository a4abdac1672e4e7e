"""`/v1/files`: the inputs and outputs of batches."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse

from graphmill_models.api.basics import Empty, Request
from graphmill_models.api.routes import Route
from graphmill_scheduler.db.rows import File
from graphmill_scheduler.http.bodies.messages import JSON
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.openai import forms
from graphmill_scheduler.http.openai.errors import OPENAI
from graphmill_scheduler.tenants import files

endpoints = Endpoints("openai", OPENAI)

_FILE = "/v1/files/{file}"
_BYTES = "application/octet-stream"


class UploadFile(Request):
    purpose: Literal["batch"]


class FileInfo(Struct):
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    status: Literal["processed"] = "processed"
    object: Literal["file"] = "file"


class ListFiles(Request):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=files.MAX_FILES)] = files.MAX_FILES
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class FileList(Struct):
    data: list[FileInfo]
    has_more: bool
    object: Literal["list"] = "list"


class DeletedFile(Struct):
    id: str
    deleted: bool = True
    object: Literal["file"] = "file"


LIST_FILES = Route("GET", "/v1/files", ListFiles, FileList, "List the files of batches")
GET_FILE = Route("GET", _FILE, Empty, FileInfo, "Describe a file")
DELETE_FILE = Route("DELETE", _FILE, Empty, DeletedFile, "Delete a file")
_UPLOAD = forms.operation("Upload the input of a batch", UploadFile)
_DOWNLOAD = {
    "summary": "Download a file",
    "responses": {"200": {"description": "Its bytes", "content": {_BYTES: {}}}},
}


@endpoints.raw("POST", "/v1/files", ["client"], _UPLOAD)
async def upload_file(call: Exchange) -> Response:
    async with forms.read_form(call, UploadFile) as (_, sent):
        blob = await forms.store(call, sent)
    file = await call.write(files.upload, call.tenant, sent.filename or "", *blob)
    return Response(msgspec.json.encode(_info(file)), media_type=JSON)


@endpoints.serve(LIST_FILES)
async def list_files(call: Exchange, request: ListFiles) -> FileList:
    found = [
        f for f in await call.read(files.every, call.tenant) if request.purpose in (None, f.purpose)
    ]
    sign = 1 if request.order == "asc" else -1
    if request.after:
        after = files.number_in(request.after, "file-")
        found = [file for file in found if sign * file.id > sign * after]
    return FileList(list(map(_info, found[::sign][: request.limit])), len(found) > request.limit)


@endpoints.serve(GET_FILE)
async def get_file(call: Exchange, _: Empty) -> FileInfo:
    return _info(await call.read(files.find, call.tenant, call.path["file"]))


@endpoints.raw("GET", _FILE + "/content", ["client"], _DOWNLOAD)
async def download_file(call: Exchange) -> Response:
    file = await call.read(files.find, call.tenant, call.path["file"])
    size, pieces = await call.services.blobs.download(call.tenant, file.digest)
    return StreamingResponse(pieces, headers={"Content-Length": str(size)}, media_type=_BYTES)


@endpoints.serve(DELETE_FILE)
async def delete_file(call: Exchange, _: Empty) -> DeletedFile:
    await call.write(files.delete, call.tenant, call.path["file"])
    return DeletedFile(call.path["file"])


def _info(file: File) -> FileInfo:
    created = file.id // 10**6  # Ids are microseconds.
    return FileInfo(files.public_id(file.id), file.name, file.purpose, file.size, created)
