"""`POST /v1/rerank` and `/v2/rerank`, in Cohere's form: a job for each document, with the query."""

import math
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from graphmill_models import limits
from graphmill_models.api.basics import Request
from graphmill_models.api.jobs import Submit
from graphmill_models.api.routes import Route
from graphmill_models.errors import InvalidInput
from graphmill_models.items.recipes import Recipe
from graphmill_models.options import Count, JobOptions
from graphmill_scheduler.http import items
from graphmill_scheduler.http.bodies.messages import COPIES, JSON
from graphmill_scheduler.http.exchanges import Exchange, too_large
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.openai import catalogue
from graphmill_scheduler.http.openai.errors import COHERE
from graphmill_scheduler.http.spools import MEMORY_BYTES, Spool
from graphmill_scheduler.http.waits import Wait

endpoints = Endpoints("cohere", COHERE)


class Rerank(Request):
    model: Annotated[str, Meta(max_length=256)]
    query: str
    documents: Annotated[
        list[str | dict[str, Any]], Meta(min_length=1, max_length=limits.JOBS_PER_REQUEST)
    ]
    """Of an object, the `text` is read."""
    top_n: Count | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_chunks_per_doc: Count | None = None
    max_tokens_per_doc: Count | None = None
    """These three are taken only with a value that changes nothing."""
    raw_scores: bool = False
    """Graphmill's own, like the fields below: whether to leave a score that is a logit as it is."""
    params: dict[str, Any] | None = None
    options: JobOptions = JobOptions()

    def check(self, recipe: Recipe) -> None:
        if self.rank_fields not in (None, [], ["text"]):
            raise InvalidInput("rank_fields is not supported; join the fields into one text")
        if (self.max_chunks_per_doc or 1) > 1:
            raise InvalidInput("max_chunks_per_doc is not supported; split the document yourself")
        if self.max_tokens_per_doc and self.max_tokens_per_doc < recipe.max_length:
            raise InvalidInput(
                f"max_tokens_per_doc is not supported below the model's {recipe.max_length}. "
                'To bound query and document together, send "params": {"max_length": N}'
            )


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    truncated: bool = False
    document: dict[str, Any] | None = None


class RankingTokens(Struct):
    input_tokens: int


class RankingMeta(Struct, omit_defaults=True):
    tokens: RankingTokens
    warnings: list[str] = []


class Ranking(Struct):
    results: list[Ranked]
    """The most relevant first."""
    id: str
    """The first document's job."""
    meta: RankingMeta


class _Documents(NamedTuple):
    """Those to return, as JSON. They wait on disk if they are long."""

    text: Spool
    edges: list[int]


_SUMMARY = "Rank documents for a query, as Cohere does"


@endpoints.stream(Route("POST", "/v1/rerank", Rerank, Ranking, _SUMMARY))
async def rerank(call: Exchange, request: Rerank) -> Response:
    documents = await _set_aside(call, request)
    jobs, recipe = await _accept(call, request)
    call.claim.rest(len(jobs), min(documents.text.size, MEMORY_BYTES))
    ranking, tokens = [], 0
    async with Wait(call, jobs) as wait:
        async for index, result, answer in wait.answers("document"):
            if answer["score"] is None:
                raise InvalidInput(f"document {index}: the model's score is infinite")
            ranking.append(Ranked(index, answer["score"], result.truncated))
            tokens += result.tokens
    meta = RankingMeta(RankingTokens(tokens), _warnings(ranking))
    # Before any sigmoid, which would make ties of the best scores.
    ranking.sort(key=lambda ranked: -ranked.relevance_score)
    del ranking[request.top_n or len(ranking) :]
    if recipe.activation == "identity" and not request.raw_scores:
        for ranked in ranking:
            ranked.relevance_score = _sigmoid(ranked.relevance_score)
    body = await _results(ranking, documents)
    await body.write(b"," + msgspec.json.encode({"id": jobs[0], "meta": meta})[1:])
    return await body.response({"Content-Type": JSON})


@endpoints.stream(Route("POST", "/v2/rerank", Rerank, Ranking, _SUMMARY))
async def rerank_v2(call: Exchange, request: Rerank) -> Response:
    return await rerank(call, request)


async def _set_aside(call: Exchange, request: Rerank) -> _Documents:
    kept = _Documents(Spool(), [0])
    for document in request.documents if request.return_documents else ():
        whole = {"text": document} if isinstance(document, str) else document
        await kept.text.write(await call.claim.pace(msgspec.json.encode, whole))
        kept.edges.append(kept.text.size)
    return kept


async def _accept(call: Exchange, request: Rerank) -> tuple[list[str], Recipe]:
    pairs = [(request.query, _text(*numbered)) for numbered in enumerate(request.documents)]
    # Each job holds the query, so a short request could stand for a great deal.
    repeated = len(request.query.encode()) * len(pairs)
    if repeated > limits.REQUEST_BYTES:
        raise too_large("the query, counted once for each document,", limits.REQUEST_BYTES)
    await call.claim.take(COPIES * repeated)
    request.query, request.documents = "", []  # The wait may be long.
    options = items.with_params(request.options, request.params)
    submit = Submit(await items.to_items(call, pairs, "document"), options)
    return await catalogue.submit(call, request.model, "reranking", submit, request.check)


def _text(index: int, document: str | dict[str, Any]) -> str:
    text = document if isinstance(document, str) else document.get("text")
    if not isinstance(text, str):
        raise InvalidInput(f'document {index} must be a text, or an object with one as its "text"')
    return text


def _warnings(ranking: list[Ranked]) -> list[str]:
    if not (cut := [ranked.index for ranked in ranking if ranked.truncated]):
        return []
    return [f"the model did not read the whole of the query with each of the documents {cut}"]


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
    return (1 if logit >= 0 else small) / (1 + small)


async def _results(ranking: list[Ranked], documents: _Documents) -> Spool:
    """The reply, as far as the end of its `results`."""
    body = Spool()
    for place, ranked in enumerate(ranking):
        await body.write((b"," if place else b'{"results":[') + msgspec.json.encode(ranked)[:-1])
        if documents.text.size:
            await body.write(b',"document":')
            async for piece in documents.text.pieces(
                *documents.edges[ranked.index : ranked.index + 2]
            ):
                await body.write(piece)
        await body.write(b"}")
    await body.write(b"]")
    return body
