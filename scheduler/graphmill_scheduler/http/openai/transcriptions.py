"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`: one job."""

import html
from typing import Any, Literal

import msgspec
from starlette.responses import PlainTextResponse, Response

from graphmill_models.api.basics import Request
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.errors import InvalidInput
from graphmill_models.items.forms import AUDIO
from graphmill_models.options import JobOptions, Priority
from graphmill_models.tensors import Tensor
from graphmill_scheduler.http.bodies.messages import JSON
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.openai import catalogue, forms
from graphmill_scheduler.http.openai.errors import OPENAI
from graphmill_scheduler.http.waits import Wait

endpoints = Endpoints("openai", OPENAI)


class Transcribe(Request):
    model: str
    language: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float | None = None
    timestamp_granularities: list[Literal["segment"]] = []
    stream: bool = False
    """Only false."""
    priority: Priority | None = None
    """Graphmill's own."""


_TRANSCRIBE = forms.operation("Transcribe a recording, as OpenAI does", Transcribe)
_TRANSLATE = forms.operation("Translate a recording into English, as OpenAI does", Transcribe)


@endpoints.raw("POST", "/v1/audio/transcriptions", ["client"], _TRANSCRIBE)
async def transcribe(call: Exchange) -> Response:
    return await _listen(call, "transcribe")


@endpoints.raw("POST", "/v1/audio/translations", ["client"], _TRANSLATE)
async def translate(call: Exchange) -> Response:
    return await _listen(call, "translate")


async def _listen(call: Exchange, task: str) -> Response:
    async with forms.read_form(call, Transcribe) as (request, file):
        if request.stream:
            raise InvalidInput("stream is not supported here; submit a job, and follow its text")
        blob, size = await forms.store(call, file)
    style = request.response_format
    given = {"language": request.language, "temperature": request.temperature}
    params = {"task": task, "timestamps": style not in ("json", "text")}
    params |= {name: value for name, value in given.items() if value}
    item = Item({AUDIO: Tensor("uint8", (size,), blob=blob)})
    submit = Submit([item], JobOptions(priority=request.priority, params=params))
    jobs, _ = await catalogue.submit(call, request.model, "speech-recognition", submit)
    call.claim.rest(1)
    async with Wait(call, jobs) as wait:
        [answer] = [answer async for _, _, answer in wait.answers("file")]
    if style == "text":
        return PlainTextResponse(answer["text"] + "\n")
    if style in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(answer["segments"], style))
    reply = {"text": answer["text"], "finish_reason": answer["finish_reason"]}
    if style == "verbose_json":
        segments = [{"id": number} | segment for number, segment in enumerate(answer["segments"])]
        reply |= {"task": task, "language": answer["language"], "duration": answer["seconds"]}
        reply["segments"] = segments
    return Response(msgspec.json.encode(reply), media_type=JSON)


def _subtitles(segments: list[dict[str, Any]], style: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        time = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return time.replace(".", ",") if style == "srt" else time

    cues = ["WEBVTT\n"] * (style == "vtt")
    for number, segment in enumerate(segments, 1):
        # A blank line would end the cue, and WebVTT reads markup.
        text = " ".join(segment["text"].split())
        text = html.escape(text, quote=False) if style == "vtt" else text
        cues.append(f"{number}\n{clock(segment['start'])} --> {clock(segment['end'])}\n{text}\n")
    return "\n".join(cues)
