"""`/v1/batches`: a file of requests becomes a group, and its results become files.

Both take many commits, and no process owns a batch. So whoever asks for one first does what is left
to do, and each step is safe to repeat: on any scheduler, and after any crash.
"""

import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from graphmill_models import options
from graphmill_models.api.basics import Empty, Request
from graphmill_models.api.jobs import GroupInfo, ReadGroup, Result, Submit
from graphmill_models.api.routes import Route
from graphmill_models.errors import Conflict, Error, InvalidInput, NotFound, Overloaded, Unavailable
from graphmill_models.items.params import parse_params
from graphmill_models.options import JobOptions
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.http import items
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.openai import catalogue, lines
from graphmill_scheduler.http.openai.errors import OPENAI
from graphmill_scheduler.http.spools import Spool
from graphmill_scheduler.jobs import batches, cancellations, groups, queues, submissions
from graphmill_scheduler.jobs.batches import KEEP_SECONDS, BatchRecord, Conclusion
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import files

endpoints = Endpoints("openai", OPENAI)

MAX_LINES = 50_000
_JOBS_PER_COMMIT = 256

_Text = Annotated[str, Meta(max_length=512)]


class CreateBatch(Request):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
    completion_window: Literal["24h"] = "24h"
    """A batch that takes longer goes on all the same."""
    metadata: Annotated[dict[_Text, _Text], Meta(max_length=16)] | None = None


class BatchInfo(Struct, kw_only=True):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str
    input_file_id: str
    completion_window: str = "24h"
    status: str
    request_counts: dict[str, int]
    """If some request makes several jobs, it counts none as ended until the batch has."""
    metadata: dict[str, str] | None
    created_at: int
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: dict[str, Any] | None = None


class ListBatches(Request):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class BatchList(Struct):
    data: list[BatchInfo]
    has_more: bool
    object: Literal["list"] = "list"


_BATCH = "/v1/batches/{batch}"
CREATE_BATCH = Route("POST", "/v1/batches", CreateBatch, BatchInfo, "Queue a file of requests")
LIST_BATCHES = Route("GET", "/v1/batches", ListBatches, BatchList, "List batches, newest first")
GET_BATCH = Route("GET", _BATCH, Empty, BatchInfo, "Get a batch's progress, and then its files")
CANCEL_BATCH = Route("POST", _BATCH + "/cancel", Empty, BatchInfo, "Cancel what is left of a batch")


@endpoints.serve(CREATE_BATCH)
async def create_batch(call: Exchange, request: CreateBatch) -> BatchInfo:
    record = await call.write(batches.create, call.tenant, await _checked(call, request))
    try:
        await _fill(call, record, 0)
    except Error as error:
        # Its caller will make another, so this one must not run as well.
        with suppress(Unavailable):
            await _conclude(call, record, Conclusion("failed", reason=str(error)))
        raise
    return _info(record, None)


@endpoints.serve(GET_BATCH)
async def get_batch(call: Exchange, _: Empty) -> BatchInfo:
    return await _advanced(call, await call.read(batches.find, call.tenant, call.path["batch"]))


@endpoints.serve(LIST_BATCHES)
async def list_batches(call: Exchange, request: ListBatches) -> BatchList:
    before = files.number_in(request.after, "batch_") if request.after else queues.NEVER
    found = await call.read(batches.newest, call.tenant, before, request.limit + 1)
    listed = []
    for record in found[: request.limit]:
        try:
            listed.append(await _advanced(call, record))
        except Overloaded:  # Its files do not fit the quota yet, which retrieving it will say.
            listed.append(_info(record, None))
    return BatchList(listed, len(found) > request.limit)


@endpoints.serve(CANCEL_BATCH)
async def cancel_batch(call: Exchange, _: Empty) -> BatchInfo:
    record = await call.write(batches.mark_cancelled, call.tenant, call.path["batch"])
    return await _advanced(call, record)


async def _checked(call: Exchange, request: CreateBatch) -> BatchRecord:
    """Reads the whole file first, so that a bad line is refused before any job is made."""

    def describe(tx: Transaction, name: str) -> tuple[Any, ...]:
        model, graph, recipe = catalogue.find(tx, call, name, lines.task_of(request.endpoint))
        return *model[1:], recipe, definitions.of(tx, graph.revision).options.priority or 0

    file = await call.read(files.find, call.tenant, request.input_file_id)
    name, jobs, seen = "", 0, set[str]()
    async for line in lines.read_requests(call, file.digest, request.endpoint):
        if not seen:
            session, graph, recipe, priority = await call.read(describe, name := line.model)
        try:
            if line.model != name:
                raise InvalidInput(f"a batch has one model, {name!r}; got {line.model!r}")
            if line.custom_id in seen:
                raise InvalidInput(f"an earlier line has the custom_id {line.custom_id!r} too")
            if len(seen) == MAX_LINES:
                raise InvalidInput(f"a batch has at most {MAX_LINES:,} requests")
            parse_params(recipe, line.submit.options.params)
        except InvalidInput as error:
            raise InvalidInput(f"line {line.line}: {error}") from None
        seen.add(line.custom_id)
        jobs += len(line.submit.items)
    if not seen:
        raise InvalidInput("the file has no requests")
    return BatchRecord(
        *(name, session, graph, request.endpoint, request.input_file_id, file.digest),
        lines=len(seen),
        jobs=jobs,
        priority=max(priority - 1, -(2**31)),  # Whoever waits for an answer goes first.
        max_length=recipe.max_length,
        metadata=request.metadata,
    )


async def _advanced(call: Exchange, record: BatchRecord) -> BatchInfo:
    if record.conclusion:
        return _info(record, None)
    where = (call.tenant, record.session, record.public_id)
    try:
        if record.cancelled_at:
            await _in_commits(call, cancellations.cancel_group, record)
        elif not (progress := await call.read(groups.describe, *where)).sealed:
            await _fill(call, record, progress.submitted)
        if not (progress := await call.read(groups.describe, *where)).ended:
            return _info(record, progress)
        conclusion, written = await _write_files(call, record)
    except (NotFound, Conflict, InvalidInput) as error:
        conclusion, written = Conclusion("failed", reason=str(error)), {}
    return _info(await _conclude(call, record, conclusion, written), None)


async def _fill(call: Exchange, record: BatchRecord, submitted: int) -> None:
    """Submits the jobs past the first so many. Neighbours with equal options share a submit."""
    usual = JobOptions(priority=record.priority, keep_for=KEEP_SECONDS, deadline=KEEP_SECONDS)
    pending: list[Submit] = []
    place = sent = 0

    async def send() -> None:
        def write(tx: Transaction) -> None:
            for submit in pending:
                submissions.submit(tx, call.tenant, record.session, record.graph, submit)

        await call.write(lambda tx: tx.acting_as(record.actor, write))
        pending.clear()

    async for line in lines.read_requests(call, record.input_blob, record.endpoint):
        start, place = place, place + len(line.submit.items)
        if place <= submitted:
            continue
        await items.stow(call, line.submit.items)
        chosen = options.resolve(line.submit.options, usual)
        if pending and pending[-1].options == chosen:
            pending[-1].items += line.submit.items
        else:
            pending.append(
                replace(line.submit, options=chosen, group=record.public_id, start=start)
            )
        if place - sent >= _JOBS_PER_COMMIT:
            await send()
            sent = place
    await send()
    await call.write(groups.seal, call.tenant, record.session, record.public_id, place)


async def _write_files(
    call: Exchange, record: BatchRecord
) -> tuple[Conclusion, dict[str, tuple[str, int]]]:
    spools = {kind: (Spool(), hashlib.sha256()) for kind in ("output", "error")}
    counts, wording = Counter[str](), (record.endpoint, record.model, record.max_length)
    async for results in _by_line(call, record):
        answers = [await items.answer_of(call, result) for result in results]
        succeeded, text = await call.claim.pace(lines.response, *wording, results, answers)
        spool, digest = spools[kind := "output" if succeeded else "error"]
        await spool.write(text)
        digest.update(text)
        counts[kind] += 1
        call.claim.give_back()
    written = {
        kind: (d.hexdigest(), spool.size) for kind, (spool, d) in spools.items() if spool.size
    }
    for kind, blob in written.items():
        await call.services.blobs.store(call.tenant, *blob, spools[kind][0].pieces())
    is_whole = counts.total() == record.lines and not record.cancelled_at
    status: Any = "completed" if is_whole else "cancelled"
    return Conclusion(status, completed=counts["output"], failed=counts["error"]), written


async def _by_line(call: Exchange, record: BatchRecord) -> AsyncIterator[list[Result]]:
    request, line, is_done = ReadGroup(), [], False
    while not is_done:
        page = await call.read(groups.read, call.tenant, record.session, record.public_id, request)
        request.start, is_done = request.start + len(page.results), page.done
        for result in page.results:
            if result.error and result.error.type == NotFound.__name__:
                raise NotFound("its results expired before anybody asked for the batch")
            line.append(result)
            if len(line) == lines.note_of(line[0]).jobs:
                yield line
                line = []


async def _conclude(
    call: Exchange,
    record: BatchRecord,
    conclusion: Conclusion,
    written: dict[str, tuple[str, int]] | None = None,
) -> BatchRecord:
    name = record.public_id
    record = await call.write(batches.conclude, call.tenant, name, conclusion, written or {})
    with suppress(NotFound):
        await _in_commits(call, cancellations.delete_group, record)
    return record


def _in_commits(call: Exchange, step: Callable[..., Any], record: BatchRecord) -> Awaitable[object]:
    """Whoever asks for the batch does this for it, so it is not audited as theirs."""
    where, write = (call.tenant, record.session, record.public_id), call.services.commits.write
    return cancellations.in_commits(lambda before: write(step, *where, before))


def _info(record: BatchRecord, progress: GroupInfo | None) -> BatchInfo:
    counts = {"total": record.lines, "completed": 0, "failed": 0}
    ended = record.conclusion
    info = BatchInfo(
        id=record.public_id,
        endpoint=record.endpoint,
        model=record.model,
        input_file_id=record.input_file,
        status=ended.status if ended else "cancelling" if record.cancelled_at else "in_progress",
        request_counts=counts,
        metadata=record.metadata,
        created_at=record.id // 10**6,  # Ids are microseconds.
        cancelling_at=int(record.cancelled_at) if record.cancelled_at else None,
    )
    if ended:
        counts.update(completed=ended.completed, failed=ended.failed)
        setattr(info, f"{ended.status}_at", int(ended.at))
        info.output_file_id, info.error_file_id = map(ended.files.get, ("output", "error"))
        if ended.reason:
            info.errors = {"object": "list", "data": [{"code": "failed", "message": ended.reason}]}
    elif progress and record.jobs == record.lines:
        counts.update(completed=progress.succeeded, failed=progress.failed + progress.cancelled)
    return info
