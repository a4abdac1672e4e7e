"""Large inputs and outputs pass through a worker a round at a time, and are not copied."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.testing import assert_close

from graphmill.convert import convert
from graphmill_models.limits import MIB
from graphmill_worker.execution import executor
from tests.chaos import hogs
from tests.worker.harness import Store, Watch, exported

BUDGET, ROUND = 128 * MIB, 8


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("total", torch.zeros(1, MIB // 4))

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr(executor, "_ROUNDS_SECONDS", float("inf"))
    store = Store()
    return store.session(store.executor(BUDGET))


def numbers(count, width=1):
    return [torch.full((1, width), float(n)) for n in range(count)]


def spy(store, method, note):
    original = getattr(store, method)

    def spying(tenant, given):
        result = original(tenant, given)
        note(given, result)
        return result

    setattr(store, method, spying)


@pytest.mark.parametrize("max_batch", [None, 64])
def test_outputs_are_stored_as_they_come(session, max_batch):
    graph = session.add(convert(hogs.fountain(MIB)), max_batch=max_batch)
    watch, computed = Watch(), []
    spy(session.store, "write", lambda *_: computed.append(sum(map(len, watch.batches))))
    report = graph.submit(*numbers(40), watch=watch)
    assert_close(session.answers(report), numbers(40, MIB // 4))
    assert max(count - stored for stored, count in enumerate(computed)) <= 2 * ROUND


def test_inputs_are_fetched_as_they_are_needed(session):
    graph = session.add(exported(Apply(lambda _, x: x.mean(1)), torch.ones(2, MIB // 4)))
    graph.build()
    watch, computed = Watch(), []
    spy(session.store, "read", lambda *_: computed.append(len(watch.batches)))
    report = graph.submit(*numbers(40, MIB // 4), watch=watch)
    assert [answer.item() for answer in session.answers(report)] == list(range(40))
    assert max(fetched - count for fetched, count in enumerate(computed, 1)) == ROUND


def test_task_that_has_had_its_time_leaves_its_other_jobs_for_the_next(session, monkeypatch):
    monkeypatch.setattr(executor, "_ROUNDS_SECONDS", 0)
    report = session.add(convert(hogs.fountain(MIB))).submit(*numbers(40))
    assert_close(session.answers(report), numbers(ROUND + 1, MIB // 4))


def test_large_tensor_goes_through_a_view_without_a_copy(session):
    graph = session.add(exported(Apply(lambda _, x: x.view(-1)), torch.ones(2, MIB)))
    graph.build()
    work, buffers = graph.work(torch.rand(1, MIB)), []
    spy(session.store, "read", lambda _, data: buffers.append(data))
    spy(session.store, "write", lambda data, _: buffers.append(data))
    graph.map(work)
    assert np.shares_memory(*(np.frombuffer(data, np.uint8) for data in buffers))


def test_graph_that_writes_a_large_input_does_not_change_it_for_the_next_job(session):
    graph = session.add(exported(Apply(lambda _, x: x[:, :4].add_(1)), torch.ones(2, MIB)))
    assert_close(graph.map(*[torch.zeros(1, MIB)] * 2), [torch.ones(1, 4)] * 2)


def test_steps_whose_output_is_their_variable_each_keep_their_own_values(session):
    model = Apply(lambda module, x: module.total.add_(x).view(-1))
    graph = session.add(exported(model, torch.ones(1, 1), dynamic=None), writes=True)
    steps = [torch.ones(1, 1)] * 20
    answers = []
    while len(answers) < len(steps):
        answers += session.answers(graph.submit(*steps[len(answers) :]))
    assert [answer.unique().item() for answer in answers] == list(range(1, 21))


def test_outputs_over_the_whole_budget_are_refused_and_evict_nobody(session):
    other = session.store.session(session.executor)
    other.add(exported(torch.nn.Linear(1, 1), torch.ones(2, 1))).run(torch.ones(1, 1))
    [outcome] = session.add(convert(hogs.fountain(MIB))).submit(torch.ones(200, 1)).outcomes
    assert "the outputs take 200.0 MiB, which is over the budget" in outcome.error.error
    assert other.held()


def test_inputs_that_the_host_has_no_room_for_fail_their_job_unfetched(session, monkeypatch):
    graph = session.add(convert(hogs.echo()))
    works = [graph.work(torch.ones(rows, MIB)) for rows in (8, 1)]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * MIB))
    large, small = graph.submit(*works).outcomes
    assert "inputs take 32.0 MiB, and the worker's host has 20.0 MiB free" in large.error.error
    assert (small.status, session.store.reads[works[0].inputs["x"].blob]) == ("succeeded", 0)
