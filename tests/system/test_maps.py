import itertools
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import graphmill
from graphmill.api import maps
from tests.cluster import BAD_INDEX, wait_until
from tests.system import toys
from tests.system.toys import row


@pytest.fixture
def graph(session):
    return session.add_graph("g", toys.scale(), max_batch=256)


def test_results_come_in_order_and_the_source_is_read_only_a_window_ahead(graph):
    read = lead = 0

    def source():
        nonlocal read
        for x in toys.rows(2 * maps.MAX_WINDOW):
            read += 1
            yield x

    for index, result in enumerate(graph.map(source())):
        assert result["output"] == 2 * index
        lead = max(lead, read - index)
    assert index == 2 * maps.MAX_WINDOW - 1
    assert lead <= maps.MAX_WINDOW + 1


def test_large_rows_are_bounded_by_bytes_and_may_reuse_one_buffer(session, monkeypatch):
    graph = session.add_graph("wide", toys.wide_scale())
    buffer, read = np.empty((1, 50_000), np.float32), []
    monkeypatch.setattr(maps, "WINDOW_BYTES", 4 * buffer.nbytes)

    def source():
        for index in range(20):
            buffer[:] = index
            read.append(index)
            yield buffer

    for index, result in enumerate(graph.map(source())):
        assert (result["output"] == 2 * index).all()
        assert len(read) <= index + 5
    assert index == 19


def test_nothing_maps_to_nothing(graph):
    assert list(graph.map([])) == []


def test_a_slow_source_gets_results_before_it_ends(graph):
    graph.run(row(0))
    results = []

    def source():
        for index in range(400):
            if results:
                return
            time.sleep(0.05)
            yield row(index)
        pytest.fail("no result came while the source was being read")

    for result in graph.map(source()):
        results.append(result)
    assert toys.values(results) == toys.doubled(len(results)) != []


def test_a_source_may_be_tied_to_the_callers_thread(graph):
    cursor = sqlite3.connect(":memory:").execute("VALUES (0), (1), (2)")
    assert toys.values(graph.map([[value]] for (value,) in cursor)) == toys.doubled(3)


def test_errors_are_returned_in_their_places(session):
    graph = session.add_graph("lookup", toys.lookup_program(), max_batch=8)
    good = np.ones((1, 5), np.int64)
    inputs = [good, good * toys.VOCABULARY, "text", good[:, :2], good]
    first, *errors, last = graph.map(inputs, errors="return")
    toys.assert_matches(first, toys.lookup(), good)
    toys.assert_matches(last, toys.lookup(), good)
    for error, why in zip(errors, (BAD_INDEX, "got a str", "must be 5"), strict=True):
        assert isinstance(error, graphmill.JobFailed)
        assert why in str(error)


def test_a_bad_item_raises_after_the_results_before_it(client, session, graph):
    results = graph.map([row(0), row(1), "text", row(3)])
    assert toys.values([next(results), next(results)]) == [0, 2]
    with pytest.raises(graphmill.InvalidInput, match="item 2: input 'x'"):
        next(results)
    assert len(client.jobs(session.name)) == 2


def test_the_sources_own_error_comes_after_the_results_before_it(graph):
    results = graph.map(row(1 // (1 - index)) for index in range(3))
    assert next(results)["output"] == 2
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("how", ["break", "interrupt"])
def test_leaving_early_cancels_what_is_outstanding(client, session, graph, how):
    def source():
        yield from toys.rows(50)
        wait_until(lambda: len(client.jobs(session)) == 50, "the jobs to be queued")
        if how == "interrupt":
            raise KeyboardInterrupt
        client.jobs(session)[-1].cancel()

    session.pause()
    with suppress(KeyboardInterrupt):
        for _ in graph.map(source(), errors="return"):
            break
    assert [job.snapshot.status for job in client.jobs(session)] == ["cancelled"] * 50


def test_a_map_with_a_key_is_picked_up_again(graph):
    next(graph.map(toys.rows(50), key="resumable"))
    assert toys.values(graph.map(toys.rows(50), key="resumable")) == toys.doubled(50)
    assert graph.steps == 50


def test_a_refused_submit_ends_the_map(session, graph):
    session.close()
    with pytest.raises(graphmill.Conflict, match="closed"):
        list(graph.map(itertools.repeat(row(1))))


def test_a_script_that_ends_in_the_middle_of_a_map_exits_cleanly(cluster, session, graph):
    script = f"""
import itertools, sys, graphmill
graph = graphmill.connect({cluster.url!r}).session({session.name!r}).graph("g")
results = graph.map(itertools.repeat([[4]]))
print(next(results)["output"].item(), "torch" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "8.0 False\n", "")


@pytest.mark.slow
def test_a_map_and_its_callbacks_ride_out_a_schedulers_restart(fleet):
    scheduler = fleet.start_scheduler()
    fleet.start_worker()
    session, summaries = fleet.client.session("s"), []
    graph = session.add_graph("g", toys.scale(), max_batch=64, summary="output")
    subscription = session.on("summary", lambda name, tensors: summaries.append(tensors))
    results = graph.map(toys.rows(1200))
    seen = [next(results)]
    with ThreadPoolExecutor(1) as pool:
        scheduler.kill()
        restart = pool.submit(scheduler.start)
        seen += results
        restart.result()
    subscription.catch_up()
    assert toys.values(seen) == sorted(toys.values(summaries)) == toys.doubled(1200)
    assert graph.steps == 1200


@pytest.fixture
def small_limit(client):
    [usual] = [tenant.max_waiting for tenant in client.tenants() if tenant.name == "default"]
    client.set_tenant("default", max_waiting=100)
    yield
    client.set_tenant("default", max_waiting=usual)


def test_map_and_submit_all_fit_themselves_to_a_small_limit(graph, small_limit):
    with pytest.raises(graphmill.Overloaded):
        graph.submit_many(toys.rows(200))
    assert toys.values(graph.map(toys.rows(400))) == toys.doubled(400)
    assert toys.values(graph.submit_all(toys.rows(400), "all").results()) == toys.doubled(400)
