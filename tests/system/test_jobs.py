import json
import logging
import queue
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch

import graphmill
from graphmill_models.api.jobs import SUBMIT
from graphmill_models.http.transport import Transport
from tests.cluster import BAD_INDEX, wait_until
from tests.system import toys
from tests.system.toys import row


class Even(torch.nn.Module):
    def forward(self, x):
        return x.reshape(-1, 2).sum(1)


@pytest.fixture
def graph(session):
    return session.add_graph("g", toys.scale(), max_batch=8)


def test_another_client_collects_a_job_by_its_id(cluster, client, graph):
    job = graph.submit(row(21), tags="mine")
    with graphmill.connect(cluster.url) as other:
        found = other.job(job.id)
        assert found.result()["output"] == 42
        info = found.info()
    assert (found, job.status()) == (job, "succeeded")
    assert (info.attempts, info.batch_size, info.tags) == (1, 1, ("mine",))
    assert info.worker in [worker.id for worker in client.workers()]
    assert info.timings.compute > 0


@pytest.mark.parametrize("id", ["fffffffffff", "no-such-job", "", "../workers"])
def test_an_unknown_id_is_not_found(client, id):
    with pytest.raises(graphmill.NotFound, match="no job has the id"):
        client.job(id)


def test_a_timeout_leaves_the_job_alone(session, graph):
    session.pause()
    job = graph.submit(row(1))
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError, match=job.id):
            job.result(timeout)
    with pytest.raises(TimeoutError):
        graph.run(row(1), timeout=0.05)
    assert job.status() == "queued"
    session.resume()
    assert job.result()["output"] == 2


def test_a_cancelled_job_never_runs_and_can_be_retried(session, graph):
    session.pause()
    job = graph.submit(row(1))
    assert job.cancel() is True
    session.resume()
    with pytest.raises(graphmill.JobCancelled, match=job.id):
        job.result()
    assert job.inputs() == {"x": 1}
    again = job.retry()
    assert again.result()["output"] == 2
    with pytest.raises(graphmill.Conflict, match="is succeeded"):
        again.inputs()
    assert again.cancel() is False
    assert (job.info().attempts, graph.steps) == (0, 1)


def test_jobs_are_listed_cancelled_and_retried_in_bulk(client, session, graph):
    session.pause()
    kept = graph.submit(row(0), tags=["a"])
    doomed = graph.submit_many(toys.rows(1100), tags=["a", "b"])
    assert client.jobs(session.name, "g", "queued", "a") == [*reversed(doomed), kept]
    assert client.jobs(session, tags=["a", "b"], limit=2) == doomed[:-3:-1]
    assert client.cancel_jobs(session.name, tags="b") == 1100
    session.resume()
    assert toys.values(job.result() for job in client.retry_jobs(doomed[:3])) == [0, 2, 4]
    assert kept.wait() == "succeeded"


def test_one_bad_job_among_eight_in_a_batch_fails_alone_and_says_why(session):
    graph = session.add_graph("g", toys.lookup_program(), max_batch=8)
    ids = [np.full((1, 5), token) for token in range(8)]
    graph.run(ids[0])

    def together():
        session.pause()
        jobs = graph.submit_many(ids)
        session.resume()
        return jobs

    assert {job.wait() and job.info().batch_size for job in together()} == {8}
    ids[3] = np.full((1, 5), toys.VOCABULARY)
    jobs = together()
    with pytest.raises(graphmill.JobFailed, match=f"job {jobs[3].id} failed: .*{BAD_INDEX}"):
        jobs[3].result()
    for at in set(range(8)) - {3}:
        toys.assert_matches(jobs[at].result(), toys.lookup(), ids[at])


def test_a_job_larger_than_max_batch_is_split_and_whole_again(graph):
    x = np.arange(50, dtype=np.float32).reshape(50, 1)
    np.testing.assert_array_equal(graph.run(x)["output"], 2 * x)


def test_a_higher_priority_runs_first(session):
    graph = session.add_graph("g", toys.scale())
    graph.run(row(0))
    session.pause()
    low, high = graph.submit_many(toys.rows(3)), graph.submit(row(1), priority=5)
    session.resume()
    assert {job.wait() for job in [*low, high]} == {"succeeded"}
    assert high.info().started_at <= min(job.info().started_at for job in low)


def test_a_missed_deadline_fails_the_job(session, graph):
    session.pause()
    with pytest.raises(graphmill.JobFailed, match="deadline"):
        graph.run(row(1), deadline=0.01)


def test_a_key_gives_the_same_job_or_a_conflict(graph):
    job = graph.submit(row(1), key="once")
    assert graph.submit(row(1), key="once") == job
    with pytest.raises(graphmill.Conflict, match="once"):
        graph.submit(row(2), key="once")
    for key in (["a", "b"], "shared"):
        first = graph.submit_many(toys.rows(2), key=key)
        assert len(set(first)) == 2
        assert graph.submit_many(toys.rows(2), key=key) == first


def test_a_submit_whose_reply_is_lost_makes_one_job(client, session, graph, monkeypatch):
    call, lost = Transport.call, []

    def lossy(self, route, request, **path):
        reply = call(self, route, request, **path)
        if route is SUBMIT and not lost:
            lost.append(reply)
            raise graphmill.Unavailable("the connection broke")
        return reply

    monkeypatch.setattr(Transport, "call", lossy)
    job = graph.submit(row(1))
    assert [job.id] == lost[0].ids == [job.id for job in client.jobs(session.name)]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"y": row(1)}, "missing input 'x', unknown input 'y'"),
        (np.ones((1, 1), np.int64), "must have dtype float32; got int64"),
        (np.ones(1, np.float32), "must have 2 axes"),
        (np.ones((1, 2), np.float32), "axis 1 of input 'x' must be 1"),
    ],
)
def test_wrong_inputs_are_refused_at_submit(client, session, graph, inputs, message):
    with pytest.raises(graphmill.InvalidInput, match=message):
        graph.submit(inputs)
    with pytest.raises(graphmill.InvalidInput, match=f"item 1: .*{message}"):
        graph.submit_many([row(1), inputs])
    assert client.jobs(session.name) == []


def test_the_exports_ranges_and_guards_are_checked_at_submit(session):
    half = torch.export.Dim("half", max=5)
    program = torch.export.export(Even(), (torch.ones(4),), dynamic_shapes=({0: 2 * half},))
    graph = session.add_graph("g", program)
    assert graph.run([1] * 6)["output"].tolist() == [2, 2, 2]
    for size in (5, 12):
        with pytest.raises(graphmill.InvalidInput, match=f"got.* {size}"):
            graph.submit([1] * size)


def test_each_item_takes_its_own_seed(session):
    program = torch.export.export(torch.nn.Dropout(0.5), (torch.ones(64),))
    jobs = session.add_graph("g", program).submit_many([[1] * 64] * 3, seed=np.array([7, 8, 7]))
    first, second, third = (job.result()["output"].tolist() for job in jobs)
    assert first == third != second


def test_done_callbacks_fire_once_each_whatever_others_raise(cluster, session, graph, caplog):
    done = queue.SimpleQueue()
    with caplog.at_level(logging.ERROR, "graphmill"), graphmill.connect(cluster.url) as other:
        session.pause()
        jobs = other.session(session.name).graph("g").submit_many(toys.rows(20))
        for job in jobs:
            job.add_done_callback(lambda job: 1 / 0)
            job.add_done_callback(done.put)
        jobs[0].cancel()
        assert done.get(timeout=60) is jobs[0]
        session.resume()
        assert {job.wait() for job in jobs[1:]} == {"succeeded"}
    assert sorted(done.get_nowait().id for _ in range(19)) == sorted(job.id for job in jobs[1:])
    assert done.empty()
    assert caplog.text.count("ZeroDivisionError") == 20


def test_a_deleted_jobs_callback_fires_and_holds_up_no_other(client, session, graph):
    doomed = client.session(f"{session.name}-doomed")
    doomed.pause()
    session.pause()
    lost, kept = doomed.add_graph("g", toys.scale()).submit(row(1)), graph.submit(row(1))
    done = queue.SimpleQueue()
    lost.add_done_callback(done.put)
    kept.add_done_callback(done.put)
    doomed.delete()
    assert done.get(timeout=60) is lost
    session.resume()
    assert done.get(timeout=60) is kept


def test_the_finished_feed_resumes_from_a_cursor_and_misses_nothing(client, session, graph):
    jobs = graph.submit_many(toys.rows(6))
    first = list(islice(client.finished(session.name), 4))
    jobs.append(graph.submit(row(6)))
    rest = list(islice(client.finished(session.name, after=first[-1].cursor), 3))
    assert sorted(toys.values(job.result() for job in first + rest)) == toys.doubled(7)
    assert set(first + rest) == set(jobs)


def test_an_expired_result_says_so(client, graph):
    job = graph.submit(row(1), keep_for=0.001)

    def refusal():
        try:
            client.job(job.id).result()
        except graphmill.NotFound as error:
            return error

    assert "expired" in str(wait_until(refusal, "the result to expire"))


def test_threads_share_one_client(graph):
    def work(thread):
        results = [graph.run(row(thread)), *graph.map([row(thread)] * 40)]
        return set(toys.values(results))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{2.0 * thread} for thread in range(8)]


def test_outputs_chain_through_graphs_and_ops_on_a_stream(session, graph):
    with session.stream() as stream:
        first = graph.submit(row(1), stream=stream)
        middle = session.submit_op("add", first.output(), 3, alpha=2, stream=stream)
        last = graph.submit({"x": middle.output("output")}, stream=stream)
    assert last.result()["output"] == 16
    with pytest.raises(graphmill.NotFound, match="stream"):
        graph.submit(row(1), stream=stream)


def test_an_op_takes_tensors_lists_dtypes_and_gives_arrays_or_tuples(session):
    x = torch.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(session.run_op("matmul", x, x.T.numpy()), x @ x.T)
    np.testing.assert_array_equal(session.run_op("cat", [x, x], dim=np.int64(1)), x.repeat(1, 2))
    assert session.run_op("aten.sum.dim_IntList", x, (0,), dtype=torch.float64).dtype == np.float64
    top, at = session.run_op("topk", x, 1)
    assert (top.tolist(), at.tolist()) == ([[2], [5]], [[2], [2]])
    assert len(session.run_op("split", torch.arange(12), 1)) == 12
    attention = session.run_op("scaled_dot_product_attention", query=x, key=x, value=x)
    np.testing.assert_allclose(attention, torch.softmax(x @ x.T / 3**0.5, -1) @ x, rtol=1e-5)


def test_a_dump_is_by_layer_and_node(session):
    graph, x = session.add_graph("g", toys.mlp_program()), torch.ones(1, 4)
    session.set_dump(steps=1, layers="0")
    plain, dumped = graph.submit_many([x, x])
    [(layer, nodes)] = dumped.dump().items()
    [parts] = nodes.values()
    assert layer == "0"
    toys.assert_matches(parts, toys.mlp()[0], x)
    with pytest.raises(graphmill.NotFound, match="set_dump"):
        plain.dump()


def test_a_profile_is_a_table_by_layer_and_a_trace(session, tmp_path):
    graph = session.add_graph("g", toys.mlp_program())
    profile = graph.submit(torch.ones(1, 4), profile=True).profile()
    assert set(profile.by_layer()) == {"0", "1", "2"}
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum("linear" in event["name"] for event in events) == 2


def test_handles_on_the_same_thing_are_equal(client, session, graph):
    group, other = graph.submit_all([], "g"), session.copy_graph("g", "other")
    handles = [session, graph, group, other]
    again = [client.session(session.name), session.graph("g"), session.group("g"), other]
    assert handles == again
    assert len({*handles, *again}) == 4


def test_a_wrong_choice_lists_the_right_ones(client, session, graph):
    with pytest.raises(graphmill.InvalidInput, match=r"status is one of 'queued', .*; got 'done'"):
        client.jobs(status="done")
    with pytest.raises(graphmill.InvalidInput, match="precision is one of 'exact', 'bf16', 'fp16'"):
        session.copy_graph("g", "half", precision="float16")
    with pytest.raises(graphmill.InvalidInput, match="mode is one of 'input', 'output', 'all'"):
        session.set_dump(mode="both")
