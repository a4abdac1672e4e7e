"""The lines of a batch's files: a request's jobs, and those jobs' response."""

import codecs
from collections.abc import AsyncIterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from graphmill_models import limits
from graphmill_models.api.jobs import Item, Result, Submit
from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms
from graphmill_models.items.recipes import Task
from graphmill_models.jobs import Status
from graphmill_models.tensors import Digest
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.http.bodies.messages import UNREADABLE, unreadable
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.openai import embeddings
from graphmill_scheduler.http.openai.completions import CHAT, COMPLETE, Reply
from graphmill_scheduler.http.openai.embeddings import EMBED, Embed, Embeddings, Usage
from graphmill_scheduler.http.openai.errors import OPENAI
from graphmill_scheduler.http.openai.prompts import Generate

LINE_BYTES = limits.TEXT_BYTES
_ID_LENGTH = 512
_NOT_IN_BATCHES = {"keep_for", "lr", "profile", "stream"}

_REQUESTS = {route.path: route.request for route in (CHAT, COMPLETE, EMBED)}


class _Line(Struct, forbid_unknown_fields=True):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: msgspec.Raw


class Note(Struct, array_like=True):
    """Travels with a line's first job, so that its response needs no second look at the input."""

    custom_id: str
    jobs: int
    choices_per_prompt: int = 1
    as_text: bool = False
    may_cut: bool = False


class Request(Struct):
    line: int
    custom_id: str
    model: str
    submit: Submit


def task_of(endpoint: str) -> Task:
    return "sentence-embedding" if endpoint == EMBED.path else "text-generation"


async def read_requests(call: Exchange, blob: Digest, endpoint: str) -> AsyncIterator[Request]:
    number = 0
    async for line in _lines(call, blob):
        number += 1
        try:
            if line.strip():
                yield await call.claim.pace(_request, number, line, endpoint)
        except (InvalidInput, *UNREADABLE) as error:
            reason = error if isinstance(error, InvalidInput) else unreadable(error)
            raise InvalidInput(f"line {number}: {reason}") from None


async def _lines(call: Exchange, blob: Digest) -> AsyncIterator[bytes]:
    rest = b""
    async for piece in (await call.services.blobs.download(call.tenant, blob))[1]:
        *whole, rest = (rest + piece).split(b"\n")
        for line in whole:
            yield line
        if len(rest) > LINE_BYTES:
            raise InvalidInput(f"a line takes at most {limits.size_text(LINE_BYTES)}")
    yield rest


def _request(number: int, text: bytes, endpoint: str) -> Request:
    line = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=_Line)
    if line.url != endpoint:
        raise InvalidInput(f"its url is {line.url!r:.60}, and the batch's endpoint is {endpoint}")
    if len(line.custom_id) > _ID_LENGTH:
        raise InvalidInput(f"a custom_id has at most {_ID_LENGTH} characters")
    body: Embed | Generate = msgspec.json.decode(line.body, type=_REQUESTS[endpoint])
    if isinstance(body, Embed):
        jobs = [Item({**forms.pack_item(text)}) for text in body.texts()]
        submit, as_text = Submit(jobs, body.job_options()), body.encoding_format == "base64"
        note = Note(line.custom_id, len(jobs), as_text=as_text, may_cut=body.may_cut)
    elif body.stream:
        raise InvalidInput("a batch's requests cannot stream")
    else:
        submit = body.submit()
        note = Note(line.custom_id, len(submit.items), body.n or 1)
    if refused := sorted(submit.options.given().keys() & _NOT_IN_BATCHES):
        raise InvalidInput(f"a batch's requests take no {refused[0]} among their options")
    submit.items[0].note = pack(note)
    return Request(number, line.custom_id, body.model, submit)


def note_of(first: Result) -> Note:
    return unpack(Note, first.note)


def response(
    endpoint: str, model: str, max_length: int, results: list[Result], answers: list[Any]
) -> tuple[bool, bytes]:
    """Whether the request succeeded, and its line."""
    note, first = note_of(results[0]), results[0].id
    line: dict[str, Any] = {"id": f"batch_req_{first}", "custom_id": note.custom_id}
    line |= {"response": None, "error": None}
    if any(result.status is Status.CANCELLED for result in results):
        line["error"] = {"code": "batch_cancelled", "message": "the request was cancelled"}
        return False, msgspec.json.encode(line) + b"\n"
    try:
        if failure := next((result.error for result in results if result.error), None):
            raise InvalidInput(failure.error)
        if endpoint == EMBED.path:
            body: object = _embeddings(model, max_length, note, results, answers)
        else:
            reply = Reply(endpoint == CHAT.path, model, first, note.choices_per_prompt)
            body = reply.whole(answers)
        status = 200
    except InvalidInput as error:
        status, body = error.http_status, OPENAI.of(error)
    line["response"] = {"status_code": status, "request_id": first, "body": body}
    return status == 200, msgspec.json.encode(line) + b"\n"


def _embeddings(
    model: str, max_length: int, note: Note, results: list[Result], answers: list[Any]
) -> Embeddings:
    data, tokens = [], sum(result.tokens for result in results)
    for index, (result, answer) in enumerate(zip(results, answers, strict=True)):
        if result.truncated and not note.may_cut:
            raise embeddings.too_long(index, max_length)
        data.append(embeddings.entry(index, result, answer["embedding"], note.as_text))
    return Embeddings("list", data, model, Usage(tokens, tokens))
