"""Polls, with the slow re-reads out of reach, so that only a wake-up can end one."""

import asyncio
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial

import pytest

from graphmill_models import tensors
from graphmill_models.api.jobs import Item, ReadFeed, Submit
from graphmill_models.api.protocol import Outcome
from graphmill_models.api.sessions import AddGraph, OpenSession
from graphmill_models.errors import Conflict, NotFound
from graphmill_models.graph import graphs
from graphmill_models.ids import job_number
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Tensor
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.commands import graphs as stored_graphs
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.rows import Ending
from graphmill_scheduler.jobs import cancellations, endings, results, retention, submissions
from graphmill_scheduler.pipeline import waiters as waiters_module
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.notices import Notices
from graphmill_scheduler.pipeline.waiters import Waiters
from graphmill_scheduler.queries import jobs
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs, tenants
from tests.scheduler.http.scripted import echo_graph
from tests.scheduler.store.stage import plain

FOREVER = 3600


@pytest.fixture(autouse=True)
def no_rereads(monkeypatch):
    monkeypatch.setattr(waiters_module, "REREAD_SECONDS", FOREVER)
    monkeypatch.setattr(waiters_module, "IDLE_REREAD_SECONDS", FOREVER)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'graphmill.db'}"


class Counted(Database):
    reads = 0

    def read(self, operation):
        try:
            return super().read(operation)
        finally:
            self.reads += 1


@asynccontextmanager
async def scheduler(url, hears_of_admissions=False):
    """By default, as if every job had been admitted before it started."""
    with (
        closing(Counted(url)) as database,
        closing(Commits(database, lambda effects: None)) as commits,
    ):
        waiters = Waiters(commits)
        unheard = {} if hears_of_admissions else {"admitted": []}
        commits.listeners.append(lambda effects: waiters.on_commit(replace(effects, **unheard)))
        with closing(Notices(database, waiters.on_notice)):
            async with asyncio.timeout(60):
                yield database, commits, waiters


def submit(tx, count, tenant="t", session="s", **options):
    data = graphs.encode(graph := echo_graph())
    blobs.confirm(tx, blobs.reserve(tx, tenant, tensors.digest(data), len(data)))
    sessions.open(tx, tenant, session, OpenSession())
    stored_graphs.add(tx, tenant, session, "g", AddGraph(tensors.digest(data), {}), graph)
    items = [Item({"x": Tensor("float32", (1,), bytes(4))})] * count
    return submissions.submit(tx, tenant, session, "g", Submit(items, JobOptions(**options)))


async def asleep(database, poll):
    """Starts a poll, and returns once it has read and found nothing."""
    reads, task = database.reads, asyncio.create_task(poll)
    while database.reads == reads:
        await asyncio.sleep(0.001)
    return task


def test_writes_that_arrive_together_share_a_commit_and_fail_apart(url):
    def write(tx, number):
        tenant = tenants.ensure(tx, f"t{number}")
        if number == 7:
            raise Conflict("this one")
        if number == 199:
            tenant.waiting = 2**70  # Fails only as the commit stores the row.
        return tx.now

    async def scenario():
        async with scheduler(url) as (_, commits, _):

            def together(numbers):
                writes = [commits.write(write, number) for number in numbers]
                return asyncio.gather(*writes, return_exceptions=True)

            times = await together(range(190))
            assert isinstance(times.pop(7), Conflict)
            assert len(set(times)) < 100
            assert list(map(type, await together(range(190, 200)))) == [float] * 9 + [OverflowError]
            names = {tenant.name for tenant in await commits.read(tenants.listing)}
            assert names >= {"t6", "t8"}
            assert "t7" not in names

    asyncio.run(scenario())


def test_jobs_just_accepted_are_awaited_with_no_read(url):
    async def scenario():
        async with scheduler(url, hears_of_admissions=True) as (database, commits, waiters):
            ids = await commits.write(submit, 3)
            numbers, reads = list(map(job_number, ids)), database.reads
            await commits.write(cancellations.cancel, "t", ids[2])
            every = asyncio.create_task(waiters.results("t", numbers, FOREVER))
            first = asyncio.create_task(waiters.results("t", numbers[:2], FOREVER, "any"))
            await commits.write(cancellations.cancel, "t", ids[1])
            assert [result.id for result in await first] == [ids[1]]
            assert not every.done()
            await commits.write(cancellations.cancel, "t", ids[0])
            assert [result.id for result in await every] == ids
            assert database.reads == reads

    asyncio.run(scenario())


def test_deleting_a_session_ends_its_polls_and_its_remembered_results(url):
    async def scenario():
        async with scheduler(url) as (database, commits, waiters):
            ended, waiting = await commits.write(submit, 2)
            await commits.write(cancellations.cancel, "t", ended)
            poll = await asleep(database, waiters.results("t", [job_number(waiting)], FOREVER))
            await commits.write(deletion.delete_session, "t", "s")
            with pytest.raises(NotFound):
                await poll
            with pytest.raises(NotFound):
                await waiters.results("t", [job_number(ended)], 0)

    asyncio.run(scenario())


def test_a_commit_on_one_scheduler_wakes_polls_on_another(postgres_url):
    def listeners(tx):
        here = "datname = current_database() AND query = 'LISTEN graphmill'"
        return tx.value(plain(f"SELECT count(*) FROM pg_stat_activity WHERE {here}"))

    async def scenario():
        async with (
            scheduler(postgres_url) as (_, elsewhere, _),
            scheduler(postgres_url) as (database, commits, waiters),
        ):
            while await commits.read(listeners) < 2:
                await asyncio.sleep(0.01)
            [job] = await commits.write(submit, 1)
            request = ReadFeed(after=(await commits.read(jobs.feed, "t", ReadFeed())).next)
            following = waiters.follow(
                "ended",
                "t",
                None,
                FOREVER,
                lambda: commits.read(jobs.feed, "t", request),
                lambda p: p.jobs,
            )
            feed = await asleep(database, following)
            poll = await asleep(database, waiters.results("t", [job_number(job)], FOREVER))
            await elsewhere.write(cancellations.cancel, "t", job)
            assert [result.status for result in await poll] == ["cancelled"]
            assert [info.id for info in (await feed).jobs] == [job]

    asyncio.run(scenario())


def test_ends_expiries_and_deletions_elsewhere_cost_a_poll_no_read(url):
    async def scenario():
        async with scheduler(url) as (database, commits, waiters):
            ended, waiting = await commits.write(submit, 2)
            await commits.write(cancellations.cancel, "t", ended)
            request = ReadFeed("s", after=(await commits.read(jobs.feed, "t", ReadFeed())).next)
            read = partial(commits.read, jobs.feed, "t", request)
            feed = await asleep(
                database, waiters.follow("ended", "t", "s", FOREVER, read, lambda page: page.jobs)
            )
            poll = await asleep(database, waiters.results("t", [job_number(waiting)], FOREVER))
            reads = database.reads

            [neighbour] = await commits.write(submit, 1, "t", "other")
            await commits.write(cancellations.cancel, "t", neighbour)
            [brief] = await commits.write(submit, 1, "stranger", keep_for=1e-6)
            await commits.write(cancellations.cancel, "stranger", brief)
            assert await commits.write(retention.expire, 10) == 1
            [expired] = await waiters.results("stranger", [job_number(brief)], 0)
            assert expired.error.type == "NotFound"
            await commits.write(deletion.delete_session, "stranger", "s")
            await asyncio.sleep(3 * waiters_module.PACE_SECONDS)
            assert len(await waiters.results("t", [job_number(ended)], 0)) == 1
            assert database.reads == reads + 1

            await commits.write(cancellations.cancel, "t", waiting)
            assert [job.id for job in (await feed).jobs] == [r.id for r in await poll] == [waiting]

    asyncio.run(scenario())


def test_any_part_of_a_stack_is_served_from_memory_in_the_order_asked(url):
    def end_as_a_stack(tx, first):
        outputs = {"y": Tensor("uint8", (1,), bytes(range(6)))}
        outcome = Outcome(first, "succeeded", outputs, count=6)
        endings.end(tx, [Ending(results.job(tx, first), outcome)])

    async def scenario():
        async with scheduler(url, hears_of_admissions=True) as (database, commits, waiters):
            numbers = list(map(job_number, await commits.write(submit, 6)))
            waiting = asyncio.create_task(waiters.stacks("t", numbers[1:5], FOREVER))
            await commits.write(end_as_a_stack, numbers[0])
            reads, [stack] = database.reads, await waiting
            assert (job_number(stack.id), stack.outputs["y"].data) == (numbers[1], b"\1\2\3\4")
            found = await waiters.results("t", [numbers[at] for at in (5, 0, 0, 1)], 0)
            assert [one.outputs["y"].data for one in found] == [b"\5", b"\0", b"\0", b"\1"]
            assert database.reads == reads
            assert await commits.read(results.fetch, "t", [one.id for one in found]) == found

    asyncio.run(scenario())
