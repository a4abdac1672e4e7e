import asyncio
import inspect
import itertools
import threading
from contextlib import aclosing

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphmill
from graphmill_models.tensors import digest
from tests.services import spare_port
from tests.system import toys
from tests.system.toys import row


@pytest.fixture
def run(cluster, session):
    """Runs `work(client, session, graph)` on the asyncio client, which must leave no task."""

    async def main(work):
        async with graphmill.connect_async(cluster.url) as client:
            twin = await client.session(session.name)
            graph = await twin.add_graph("g", toys.wide_scale(), max_batch=64)
            value = await work(client, twin, graph)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return value

    return lambda work: asyncio.run(main(work))


@pytest.mark.parametrize("name", ["Client", "Session", "Graph", "Job", "Group"])
def test_both_clients_have_the_same_calls(name):
    def calls(kind):
        members = inspect.getmembers(kind, lambda m: callable(m) or isinstance(m, property))
        return {name for name, _ in members if not name.startswith("_")}

    blocking, twin = getattr(graphmill, name), getattr(graphmill, f"Async{name}")
    assert calls(blocking) <= calls(twin) <= set(dir(blocking))


def test_a_job_is_submitted_found_and_awaited(run):
    async def work(client, session, graph):
        assert await graph.needs_rebuild
        job = await client.job((await graph.submit(row(2))).id)
        assert (await job.result())["output"] == 4
        assert (await job.status(), await graph.steps) == ("succeeded", 1)
        async with aclosing(client.finished(session.name)) as feed:
            assert await anext(feed) == job
        with pytest.raises(graphmill.NotFound, match="'other'"):
            await session.graph("other")

    run(work)


def test_tasks_share_one_client(run):
    async def work(client, session, graph):
        return await asyncio.gather(*(graph.run(x) for x in toys.rows(150)))

    assert toys.values(run(work)) == toys.doubled(150)


def test_map_and_submit_all_take_plain_and_async_iterables(run):
    async def source():
        for x in toys.rows(700):
            yield x

    async def work(client, session, graph):
        group = await graph.submit_all(source(), "run")
        assert await session.groups() == [group]
        assert (await group.wait()).succeeded == 700
        streams = [graph.map(source()), graph.map(toys.rows(700)), group.results()]
        return [toys.values([result async for result in stream]) for stream in streams]

    assert run(work) == [toys.doubled(700)] * 3


def test_cancelling_a_task_cancels_its_maps_jobs(run):
    async def work(client, session, graph):
        await graph.run(row(0))
        await session.pause()
        task = asyncio.ensure_future(anext(graph.map(itertools.repeat(row(1)))))
        while not (await session.info()).queued:
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await session.info()).queued == 0

    run(work)


def test_large_tensors_and_files_pass_both_ways(run, tmp_path):
    x = np.random.default_rng(0).random((3, 400_000), np.float32)

    async def work(client, session, graph):
        await session.set_variable("factor", [3])
        queued = await session.save_variables(tmp_path / "w.safetensors", wait=False)
        async with session.stream() as stream:
            return await graph.run(x, stream=stream), await queued.result()

    result, path = run(work)
    np.testing.assert_array_equal(result["output"], 3 * x)
    assert load_file(path) == {"factor": 3}


def test_large_inputs_are_not_hashed_on_the_event_loop(run, monkeypatch):
    x, threads = np.zeros((1, 100_000), np.float32), []

    def noted(data):
        threads.append(threading.current_thread())
        return digest(data)

    async def work(client, session, graph):
        monkeypatch.setattr("graphmill.transport.blobs.digest", noted)
        await graph.run({"x": x})
        await graph.submit_many([(x,)])
        await graph.submit_all([graphmill.Item(x)])
        assert len([result async for result in graph.map([x])]) == 1
        await session.run_op("neg", x)

    run(work)
    assert len(threads) == 5
    assert threading.current_thread() not in threads


def test_callbacks_may_be_coroutines(run):
    seen = []

    async def done(job):
        seen.append((await job.result())["output"].item())

    async def work(client, session, graph):
        await session.on("save", lambda name, tensors: seen.append((name, tensors["factor"])))
        job = await graph.submit(row(4))
        job.add_done_callback(done)
        while not seen:
            await asyncio.sleep(0.01)
        await session.checkpoint("one")

    run(work)
    assert seen == [8, ("one", 2)]


def test_the_blocking_client_works_inside_a_running_loop_as_in_a_notebook(session):
    async def cell():
        graph = session.add_graph("g", toys.scale())
        return toys.values([graph.run(row(5)), *graph.map(toys.rows(3))])

    assert asyncio.run(cell()) == [10, 0, 2, 4]


def test_an_absent_scheduler_and_a_closed_client_are_unavailable():
    url = f"http://127.0.0.1:{spare_port()}"

    async def main():
        client = await graphmill.connect_async(url, patience=0.05)
        with pytest.raises(graphmill.Unavailable, match=url):
            await client.workers()
        await client.close()
        with pytest.raises(graphmill.Unavailable, match="closed"):
            await client.workers()

    asyncio.run(main())
