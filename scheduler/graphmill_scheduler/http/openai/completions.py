"""`POST /v1/chat/completions` and `/v1/completions`: a job for each choice."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from graphmill_models.api.routes import Route
from graphmill_models.errors import Error
from graphmill_models.ids import job_number
from graphmill_scheduler.http import items
from graphmill_scheduler.http.bodies.messages import JSON
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.openai import catalogue
from graphmill_scheduler.http.openai.errors import OPENAI
from graphmill_scheduler.http.openai.prompts import Complete, Converse, Generate
from graphmill_scheduler.http.waits import Wait

endpoints = Endpoints("openai", OPENAI)

Answer = dict[str, Any]


class Completion(Struct, omit_defaults=True):
    """With `stream`, the reply is server-sent events, each of which holds a part of one."""

    id: str
    """Ends in the id of its first job."""
    object: str
    created: int
    model: str
    choices: list[dict[str, Any]]
    usage: dict[str, int] | None = None


class Reply(Struct, frozen=True):
    """How to word the answers to one request."""

    is_chat: bool
    model: str
    first_job: str
    choices_per_prompt: int = 1

    def whole(self, answers: Sequence[Answer]) -> Completion:
        choices = [self._choice(i, a["text"], a, "message") for i, a in enumerate(answers)]
        return self._completion("", choices, self._usage(answers))

    def part(self, index: int, text: str, answer: Answer | None, is_first: bool) -> Completion:
        choice = self._choice(index, text, answer, "delta")
        if self.is_chat and not is_first:
            del choice["delta"]["role"]
        return self._completion(".chunk", [choice])

    def last_part(self, answers: Sequence[Answer]) -> Completion:
        return self._completion(".chunk", [], self._usage(answers))

    def _completion(
        self, suffix: str, choices: list[dict[str, Any]], usage: dict[str, int] | None = None
    ) -> Completion:
        prefix = "chatcmpl" if self.is_chat else "cmpl"
        kind = "chat.completion" + suffix if self.is_chat else "text_completion"
        created = job_number(self.first_job) // 10**6  # Ids are microseconds.
        return Completion(f"{prefix}-{self.first_job}", kind, created, self.model, choices, usage)

    def _choice(self, index: int, text: str, answer: Answer | None, key: str) -> dict[str, Any]:
        said = {key: {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        entries, reason = map((answer or {}).get, ("logprobs", "finish_reason"))
        worded = _chat_logprobs if self.is_chat else _text_logprobs
        logprobs = None if entries is None else worded(entries)
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self, answers: Sequence[Answer]) -> dict[str, int]:
        read = sum(a["usage"]["prompt_tokens"] for a in answers[:: self.choices_per_prompt])
        drawn = sum(answer["usage"]["completion_tokens"] for answer in answers)
        return {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn}


def _chat_logprobs(entries: list[Any]) -> dict[str, Any]:
    def with_bytes(entry: dict[str, Any]) -> dict[str, Any]:
        is_whole = "\N{REPLACEMENT CHARACTER}" not in entry["token"]
        return entry | {"bytes": list(entry["token"].encode()) if is_whole else None}

    tops = ({"top_logprobs": list(map(with_bytes, e["top_logprobs"]))} for e in entries)
    return {"content": [with_bytes(entry) | top for entry, top in zip(entries, tops, strict=True)]}


def _text_logprobs(entries: list[Any]) -> dict[str, Any]:
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{t["token"]: t["logprob"] for t in e["top_logprobs"]} for e in entries],
        "text_offset": list(accumulate((len(e["token"]) for e in entries), initial=0))[:-1],
    }


CHAT = Route("POST", "/v1/chat/completions", Converse, Completion, "Answer a chat, as OpenAI does")
COMPLETE = Route("POST", "/v1/completions", Complete, Completion, "Continue texts, as OpenAI does")


@endpoints.stream(CHAT)
async def chat(call: Exchange, request: Converse) -> Response:
    return await _generate(call, request)


@endpoints.stream(COMPLETE)
async def complete(call: Exchange, request: Complete) -> Response:
    return await _generate(call, request)


async def _generate(call: Exchange, request: Generate) -> Response:
    submit = await call.claim.convert(call.length or float("inf"), request.submit)
    await items.stow(call, submit.items)
    jobs, _ = await catalogue.submit(call, request.model, "text-generation", submit)
    call.claim.rest(len(jobs), kept=call.length or 0)
    reply = Reply(isinstance(request, Converse), request.model, jobs[0], request.n or 1)
    if not request.stream:
        async with Wait(call, jobs) as wait:
            answers = [answer async for _, _, answer in wait.answers("choice")]
        size = sum(len(answer.get("logprobs", ())) for answer in answers) * 1000
        body = await call.claim.convert(size, lambda: msgspec.json.encode(reply.whole(answers)))
        return Response(body, media_type=JSON)
    with_usage = bool(request.stream_options and request.stream_options.include_usage)
    parts = _parts(call, jobs, reply, with_usage)
    first = await anext(parts)  # Until then a failure, as of too long a prompt, can be a status.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(first, parts), headers=headers, media_type="text/event-stream")


async def _parts(
    call: Exchange, jobs: list[str], reply: Reply, with_usage: bool
) -> AsyncGenerator[Completion, None]:
    begun: set[int] = set()
    answers: dict[int, Answer] = {}
    async with Wait(call, jobs) as wait, aclosing(wait.texts()) as texts:
        async for index, text, answer in texts:
            yield reply.part(index, text, answer, is_first=index not in begun)
            begun.add(index)
            if answer:
                answers[index] = {"usage": answer["usage"]}
    if with_usage:
        yield reply.last_part([answers[index] for index in sorted(answers)])


async def _events(
    first: Completion, parts: AsyncGenerator[Completion, None]
) -> AsyncIterator[bytes]:
    def event(data: object) -> bytes:
        return b"data: " + msgspec.json.encode(data) + b"\n\n"

    async with aclosing(parts):
        try:
            yield event(first)
            async for part in parts:
                yield event(part)
        except ClientDisconnect:
            return
        except Error as error:
            yield event(OPENAI.of(error))
    yield b"data: [DONE]\n\n"
