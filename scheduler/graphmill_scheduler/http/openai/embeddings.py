"""`POST /v1/embeddings`: a job for each text."""

import binascii
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from starlette.responses import Response

from graphmill_models import limits
from graphmill_models.api.basics import Request
from graphmill_models.api.jobs import Result, Submit
from graphmill_models.api.routes import Route
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput
from graphmill_models.options import Count, JobOptions
from graphmill_scheduler.http import items
from graphmill_scheduler.http.bodies.messages import JSON
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.openai import catalogue
from graphmill_scheduler.http.openai.errors import OPENAI, TooLong
from graphmill_scheduler.http.spools import Spool
from graphmill_scheduler.http.waits import Wait

endpoints = Endpoints("openai", OPENAI)

_Input = Annotated[
    str | Annotated[list[Any], Meta(min_length=1, max_length=limits.JOBS_PER_REQUEST)],
    Meta(description="A text, or a list of texts. Token ids are refused."),
]


class Embed(Request):
    model: Annotated[str, Meta(max_length=256)]
    input: _Input
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    """Keeps the first so many numbers, and scales them to length 1."""
    user: Annotated[str, Meta(max_length=1024)] | None = None
    """It changes no answer, and is not kept."""
    truncate: bool = False
    """Graphmill's own, like the fields below: whether to embed the start of too long a text."""
    params: dict[str, Any] | None = None
    options: JobOptions = JobOptions()

    @property
    def may_cut(self) -> bool:
        """Whoever sets a max_length has asked for the cut."""
        return self.truncate or bool((self.params or self.options.params or {}).get("max_length"))

    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        for index, text in enumerate(texts):
            if isinstance(text, int | list):
                raise InvalidInput(
                    "input takes texts, and no token ids: those of another tokenizer would give a "
                    "wrong answer. In LangChain, set check_embedding_ctx_length=False"
                )
            if not isinstance(text, str):
                raise InvalidInput(f"input {index} must be a text; got {type(text).__name__}")
        return texts

    def job_options(self) -> JobOptions:
        options = items.with_params(self.options, self.params)
        if self.dimensions is None:
            return options
        if "dimensions" in (params := options.params or {}):
            raise InvalidInput("give dimensions as a field or among the params; got both")
        params = {"normalize": True, **params, "dimensions": self.dimensions}
        return items.with_params(msgspec.structs.replace(options, params=None), params)


class Embedding(Struct, omit_defaults=True):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    """As text, it is little-endian float32 in base64."""
    truncated: bool = False


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Struct):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


EMBED = Route("POST", "/v1/embeddings", Embed, Embeddings, "Embed texts, as OpenAI does")


@endpoints.stream(EMBED)
async def embed(call: Exchange, request: Embed) -> Response:
    options = request.job_options()
    submit = Submit(await items.to_items(call, request.texts(), "input"), options)
    jobs, recipe = await catalogue.submit(call, request.model, "sentence-embedding", submit)
    request.input, submit.items = "", []  # The wait may be long.
    call.claim.rest(len(jobs))
    as_text, body, tokens = request.encoding_format == "base64", Spool(), 0
    await body.write(b'{"object":"list","data":[')
    async with Wait(call, jobs) as wait:
        async for index, result, answer in wait.answers("input"):
            if result.truncated and not request.may_cut:
                raise too_long(index, recipe.max_length)
            vector, tokens = answer["embedding"], tokens + result.tokens
            size = vector.nbytes * len(jobs)
            await body.write(
                await call.claim.convert(size, _listed, index, result, vector, as_text)
            )
    rest = msgspec.json.encode({"model": request.model, "usage": Usage(tokens, tokens)})
    await body.write(b"]," + rest[1:])
    return await body.response({"Content-Type": JSON})


def too_long(index: int, limit: int) -> TooLong:
    return TooLong(
        f"input {index} is longer than the model's {limit} tokens. Split it, or send "
        '"truncate": true to embed as much as fits'
    )


def entry(index: int, result: Result, vector: Array, as_text: bool) -> Embedding:
    vector = np.asarray(vector, "<f4")
    numbers = (
        binascii.b2a_base64(vector.data, newline=False).decode() if as_text else vector.tolist()
    )
    return Embedding("embedding", index, numbers, result.truncated)


def _listed(index: int, result: Result, vector: Array, as_text: bool) -> bytes:
    return b"," * (index > 0) + msgspec.json.encode(entry(index, result, vector, as_text))
