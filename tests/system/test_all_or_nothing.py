"""`submit_many` and `retry_jobs` queue every job or none, however many requests they need."""

import numpy as np
import pytest

import graphmill
from graphmill_models import limits
from graphmill_models.api.jobs import EXTEND_DRAFT, SUBMIT
from graphmill_models.http.transport import Transport
from graphmill_models.tensors import Output
from tests.system import toys
from tests.system.toys import row

SEVERAL_REQUESTS = 2 * limits.JOBS_PER_REQUEST + 10


@pytest.fixture
def graph(session):
    return session.add_graph("g", toys.scale(), max_batch=4096)


@pytest.fixture
def set_quota(client):
    [usual] = [tenant.max_waiting for tenant in client.tenants() if tenant.name == "default"]
    yield lambda jobs: client.set_tenant("default", max_waiting=jobs)
    client.set_tenant("default", max_waiting=usual)


@pytest.mark.parametrize(("count", "quota"), [(2000, 1500), (9000, 8500), (9000, 5000)])
def test_more_than_the_quota_leaves_nothing(client, session, graph, set_quota, count, quota):
    set_quota(quota)
    with pytest.raises(graphmill.Overloaded, match=f"may have {quota} jobs waiting"):
        graph.submit_many(toys.rows(count))
    assert client.jobs(session) == []


def test_a_late_item_that_only_the_scheduler_can_refuse_leaves_nothing(client, session, graph):
    inputs = [*toys.rows(SEVERAL_REQUESTS), Output("1", "output")]
    with pytest.raises(graphmill.NotFound, match=f"item {SEVERAL_REQUESTS}:"):
        graph.submit_many(inputs, key="all")
    assert client.jobs(session) == []
    assert toys.values([graph.run(row(5), key="all/0")]) == [10]


def test_a_late_key_that_is_taken_leaves_nothing(client, session, graph):
    taken = graph.submit(row(-1), key=f"all/{SEVERAL_REQUESTS - 1}")
    with pytest.raises(graphmill.Conflict, match="already used"):
        graph.submit_many(toys.rows(SEVERAL_REQUESTS), key="all")
    assert client.jobs(session) == [taken]


def test_a_client_that_stops_half_way_leaves_nothing(client, session, graph, monkeypatch):
    call = Transport.call

    def dying(transport, route, request, **path):
        if route is SUBMIT:
            raise KeyboardInterrupt
        return call(transport, route, request, **path)

    with monkeypatch.context() as patch:
        patch.setattr(Transport, "call", dying)
        with pytest.raises(KeyboardInterrupt):
            graph.submit_many(toys.rows(SEVERAL_REQUESTS))
    assert client.jobs(session) == []
    assert toys.values([graph.run(row(1))]) == [2]


def test_a_long_list_runs_once_and_in_order_though_every_reply_is_lost(graph, monkeypatch):
    call = Transport.call

    def twice(transport, route, request, **path):
        if route in (SUBMIT, EXTEND_DRAFT):
            call(transport, route, request, **path)
        return call(transport, route, request, **path)

    monkeypatch.setattr(Transport, "call", twice)
    large = np.arange(20_000, dtype=np.float32)[:, None]
    first, *jobs = graph.submit_many([large, *toys.rows(SEVERAL_REQUESTS)])
    np.testing.assert_array_equal(first.result()["output"], 2 * large)
    sample = [*range(0, SEVERAL_REQUESTS, 1024), SEVERAL_REQUESTS - 1]
    assert toys.values(jobs[at].result() for at in sample) == [2 * at for at in sample]
    assert [job.id for job in jobs] == sorted({job.id for job in jobs})
    assert graph.steps == SEVERAL_REQUESTS + 1


def test_retries_past_the_quota_or_with_a_late_refusal_leave_nothing(
    client, session, graph, set_quota
):
    done = graph.submit(row(0))
    done.wait()
    session.pause()
    jobs = graph.submit_many(toys.rows(1200))
    client.cancel_jobs(session)
    with pytest.raises(graphmill.Conflict, match="only a failed or cancelled"):
        client.retry_jobs([*jobs, done])
    set_quota(1100)
    with pytest.raises(graphmill.Overloaded):
        client.retry_jobs(jobs)
    assert session.info().queued == 0
    set_quota(1200)
    again = client.retry_jobs(jobs)
    session.resume()
    assert toys.values(again[at].result() for at in (0, 1199)) == [0, 2398]
