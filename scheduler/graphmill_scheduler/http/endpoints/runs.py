"""One job at a time, with its outputs in the reply: the routes for curl."""

from typing import Any

import numpy as np
from msgspec import Struct, field

from graphmill_models import limits
from graphmill_models.api.basics import Request, Wait
from graphmill_models.api.jobs import JOB, Item, Result, Submit
from graphmill_models.api.routes import Route
from graphmill_models.api.sessions import GRAPH
from graphmill_models.errors import Failure, Unavailable
from graphmill_models.ids import Text, job_number
from graphmill_models.jobs import Status
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Output, Tensor, Tensors
from graphmill_scheduler.http import items
from graphmill_scheduler.http.endpoints.jobs import accepted
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.queries import jobs

endpoints = Endpoints("runs")

INLINED_BYTES = 16 * limits.MIB
"""As text they take several times as much. Outputs past this stay blobs, to be downloaded."""


class RunJob(Request):
    inputs: dict[str, Tensor | Output] = field(default_factory=dict)
    options: JobOptions = JobOptions()
    key: Text | None = None
    wait: Wait = limits.POLL_SECONDS
    item: Any = None
    """In place of `inputs`, on an `hf:` graph: a text, a pair of texts or an image."""
    params: dict[str, Any] | None = None
    """Short for `options.params`."""


class ReadAnswer(Request):
    wait: Wait = 0


class Answer(Struct, omit_defaults=True):
    """A job that is still queued or running has neither outputs nor an error."""

    id: str
    status: Status
    outputs: Tensors
    error: Failure | None
    answer: dict[str, Any] | None = None
    """A raw item's columns. It has no `outputs`."""
    tokens: int = 0
    """How many the model read of a raw item."""
    truncated: bool = False


RUN = Route("POST", GRAPH + "/run", RunJob, Answer, "Submit one job, and wait for its outputs")
GET_ANSWER = Route("GET", JOB + "/result", ReadAnswer, Answer, "Get a job's outputs, or wait")


@endpoints.serve(RUN)
async def run(call: Exchange, request: RunJob) -> Answer:
    item = Item(request.inputs, request.key, item=request.item)
    submit = Submit([item], items.with_params(request.options, request.params))
    await items.unfold(call, submit.items)
    [job] = await call.write(submissions.submit, call.tenant, call.session, call.graph, submit)
    item.inputs.clear()  # The wait may be long.
    request.item = None
    ended = (await accepted(call, [job], request.wait)).results
    try:
        return await _answer(call, job, ended)
    except Unavailable:
        # The job is durable, so its caller is told what is known, and not to submit it again.
        if not ended:
            return Answer(job, Status.QUEUED, {}, None)
        return Answer(job, ended[0].status, ended[0].outputs, ended[0].error)


@endpoints.serve(GET_ANSWER)
async def get_answer(call: Exchange, request: ReadAnswer) -> Answer:
    return await _answer(call, call.path["job"], await _ended(call, call.path["job"], request.wait))


async def _ended(call: Exchange, job: str, wait: float) -> list[Result]:
    call.claim.rest()
    return await call.services.waiters.results(call.tenant, [job_number(job)], wait)


async def _answer(call: Exchange, job: str, ended: list[Result]) -> Answer:
    if not ended:
        status = (await call.read(jobs.describe, call.tenant, job)).status
        if not status.ended:
            return Answer(job, status, {}, None)
    [result] = ended or await _ended(call, job, 0)
    if (answer := await items.answer_of(call, result)) is not None:
        plain = {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in answer.items()}
        return Answer(job, result.status, {}, None, plain, result.tokens, result.truncated)
    in_blobs = sum(tensor.nbytes for tensor in result.outputs.values() if tensor.blob)
    await call.claim.take(3 * min(in_blobs, INLINED_BYTES))
    outputs = await call.services.blobs.inline(call.tenant, result.outputs, INLINED_BYTES)
    return Answer(job, result.status, outputs, result.error)
