"""Submitting jobs, and learning how they end."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from graphmill_models.api import jobs as api
from graphmill_models.api.basics import Changed, Empty
from graphmill_models.errors import Error, NotFound, Unavailable
from graphmill_models.ids import job_number
from graphmill_scheduler.http import items
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.jobs import cancellations, drafts, results, submissions
from graphmill_scheduler.pipeline import sweeps
from graphmill_scheduler.queries import jobs

endpoints = Endpoints("jobs")


async def accepted(call: Exchange, ids: list[str], wait: float = 0) -> api.Accepted:
    numbers = [int(public_id, 16) for public_id in ids]
    call.services.waiters.expect(call.tenant, numbers)
    if wait:
        call.claim.rest(len(ids))
        # The jobs are durable, so a refusal now would only tempt the caller to submit them again.
        with suppress(NotFound, Unavailable):
            return api.Accepted(
                ids, await call.services.waiters.results(call.tenant, numbers, wait)
            )
    return api.Accepted(ids)


async def cancel_all(step: Callable[[int | None], Awaitable[tuple[int, int | None]]]) -> Changed:
    """Takes as many commits as it needs, so that others' requests fit in between."""
    total, before = await step(None)
    while before is not None:
        count, before = await step(before)
        total += count
    return Changed(total)


@endpoints.serve(api.SUBMIT)
async def submit(call: Exchange, request: api.Submit) -> api.Accepted:
    try:
        request.options = items.with_params(request.options, request.params)
        await items.unfold(call, request.items, lenient=request.invalid == "fail")
        ids = await _submit(call, request)
    except Error as error:
        await _discard_refused(call, request.draft, error)
        raise
    request.items.clear()  # The wait may be long.
    return await accepted(call, ids, request.wait)


async def _submit(call: Exchange, request: api.Submit) -> list[str]:
    tenant, session, graph = call.tenant, call.session, call.graph
    if not request.draft:
        return await call.write(submissions.submit, tenant, session, graph, request)
    done: drafts.Rehearsal | None = drafts.Rehearsal()
    while done is not None:
        done = await call.write(drafts.submit, tenant, session, graph, request, done)
    # The sweeper would get there too, but it pauses between commits.
    while (ids := await call.read(drafts.jobs, tenant, session, request.draft)) is None:
        await call.write(sweeps.carry_on, tenant)
    return ids


@endpoints.serve(api.EXTEND_DRAFT)
async def extend_draft(call: Exchange, request: api.ExtendDraft) -> Empty:
    draft = call.name("draft")
    try:
        await items.unfold(call, request.items)
        await call.write(drafts.extend, call.tenant, call.session, call.graph, draft, request)
    except Error as error:
        await _discard_refused(call, draft, error)
        raise
    return Empty()


async def _discard_refused(call: Exchange, draft: str | None, error: Error) -> None:
    """A client starts a new draft after a refusal, but repeats its request after an outage."""
    if draft and not isinstance(error, Unavailable):
        with suppress(NotFound, Unavailable):
            while await call.write(drafts.discard, call.tenant, call.session, draft):
                pass


@endpoints.serve(api.BUILD)
async def build(call: Exchange, request: api.SubmitBuild) -> api.Accepted:
    ids = await call.write(submissions.build, call.tenant, call.session, call.graph, request)
    return await accepted(call, ids)


@endpoints.serve(api.SUBMIT_OP)
async def submit_op(call: Exchange, request: api.SubmitOp) -> api.Accepted:
    ids = await call.write(submissions.op, call.tenant, call.session, request)
    request.item.inputs.clear()  # The wait may be long.
    return await accepted(call, ids, request.wait)


@endpoints.serve(api.RETRY)
async def retry(call: Exchange, request: api.Retry) -> api.Accepted:
    return await accepted(call, await call.write(submissions.retry, call.tenant, request))


@endpoints.serve(api.AWAIT)
async def await_results(call: Exchange, request: api.Await) -> api.Results:
    waiters, numbers = call.services.waiters, list(map(job_number, request.ids))
    call.claim.rest(len(numbers))
    return api.Results(await waiters.results(call.tenant, numbers, request.wait, request.until))


@endpoints.serve(api.FEED)
async def follow_finished(call: Exchange, request: api.ReadFeed) -> api.Jobs:
    async def read() -> api.Jobs:
        page = await call.read(jobs.feed, call.tenant, request)
        request.after = page.next
        return page

    call.claim.rest()
    waiters = call.services.waiters
    return await waiters.follow(
        "ended", call.tenant, request.session, request.wait, read, lambda page: page.jobs
    )


@endpoints.serve(api.LIST_JOBS)
async def list_jobs(call: Exchange, request: api.ListJobs) -> api.Jobs:
    return await call.read(jobs.listing, call.tenant, request)


@endpoints.serve(api.GET_JOB)
async def get_job(call: Exchange, _: Empty) -> api.JobInfo:
    return await call.read(jobs.describe, call.tenant, call.path["job"])


@endpoints.serve(api.GET_INSIGHTS)
async def get_insights(call: Exchange, _: Empty) -> api.Insights:
    return await call.read(results.insights, call.tenant, call.path["job"])


@endpoints.serve(api.GET_INPUTS)
async def get_inputs(call: Exchange, _: Empty) -> api.JobInputs:
    return await call.read(results.inputs, call.tenant, call.path["job"])


@endpoints.serve(api.CANCEL)
async def cancel(call: Exchange, _: Empty) -> api.Cancelled:
    return api.Cancelled(await call.write(cancellations.cancel, call.tenant, call.path["job"]))


@endpoints.serve(api.CANCEL_MANY)
async def cancel_many(call: Exchange, request: api.Selection) -> Changed:
    return await cancel_all(
        lambda before: call.write(cancellations.cancel_some, call.tenant, request, before)
    )
