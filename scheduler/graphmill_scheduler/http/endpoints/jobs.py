"""Submitting jobs, and learning how they end."""

from contextlib import suppress

from graphmill_models.api import jobs as api
from graphmill_models.api.basics import Changed, Empty
from graphmill_models.errors import Error, InvalidInput, NotFound, Unavailable
from graphmill_models.ids import job_numbers
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.http import items, waits
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.jobs import cancellations, drafts, results, retention, submissions
from graphmill_scheduler.pipeline import sweeps
from graphmill_scheduler.pipeline.commits import Joinable
from graphmill_scheduler.queries import jobs

endpoints = Endpoints("jobs")


async def accepted(call: Exchange, ids: list[str], wait: float = 0) -> api.Accepted:
    if wait:
        call.claim.rest(len(ids))
        # The jobs are durable, so a refusal now would only tempt the caller to submit them again.
        with suppress(NotFound, Unavailable):
            return api.Accepted(
                ids, await call.services.waiters.results(call.tenant, job_numbers(ids), wait)
            )
    return api.Accepted(ids)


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
    if request.count > 1 and (len(request.items) > 1 or request.draft or request.group):
        raise InvalidInput("a stack is its request's only item, and goes in no draft or group")
    if len(request.items) == request.count == 1 and not (request.draft or request.group):
        actor = call.caller.actor

        def change(tx: Transaction, alike: list[api.Submit]) -> list[list[str]]:
            return tx.acting_as(actor, submissions.submit_singles, tenant, session, graph, alike)

        key = (actor, tenant, session, graph, request.invalid, pack(request.options))
        accepted: list[str] = await call.services.commits.enqueue(Joinable(key, change, request))
        return accepted
    if not request.draft:
        return await call.write(submissions.submit, tenant, session, graph, request)
    done: drafts.Rehearsal | None = drafts.Rehearsal()
    while done is not None:
        done = await call.write(drafts.submit, tenant, session, graph, request, done)
    # The sweeper would get there too, but it pauses between commits. Other chores may be ahead,
    # and are not this caller's acts.
    while (ids := await call.read(drafts.jobs, tenant, session, request.draft)) is None:
        await call.services.commits.write(sweeps.carry_on, tenant)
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
    waiters, numbers = call.services.waiters, job_numbers(request.ids)
    call.claim.rest(len(numbers))
    find = waiters.stacks if request.stacks else waiters.results
    return api.Results(await find(call.tenant, numbers, request.wait, request.until))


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


@endpoints.serve(api.FOLLOW)
async def follow_text(call: Exchange, request: api.ReadText) -> api.NewText:
    call.claim.rest()
    await waits.start_following(call, job := call.path["job"])
    return await waits.new_text(call, job, request.after, request.wait)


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
    return await cancellations.in_commits(
        lambda before: call.write(cancellations.cancel_some, call.tenant, request, before)
    )


@endpoints.serve(api.DELETE_RESULTS)
async def delete_results(call: Exchange, request: api.Selection) -> Changed:
    return await cancellations.in_commits(
        lambda before: call.write(retention.delete_results, call.tenant, request, before)
    )
