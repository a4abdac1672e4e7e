import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.testing import assert_close

from graphmill_models.api.protocol import ContextKey, LoggedWrite, Work
from graphmill_models.ids import job_id
from graphmill_models.jobs import Call, Dump
from graphmill_models.limits import KIB
from graphmill_models.tensors import Output, TensorSpec
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.data.upstream import LeaseLost
from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.devices.interface import DevicePoisoned
from tests.exported import Function
from tests.worker.harness import Store, Watch, exported

X = torch.ones(1, 4)
GOOD, BAD = torch.tensor([1]), torch.tensor([99])


class Fragile(CpuDevice):
    """As a GPU is lost to an index out of range."""

    def __init__(self, culprit="job"):
        super().__init__()
        self.culprit = culprit

    def check(self, error):
        if isinstance(error, IndexError):
            raise DevicePoisoned("its context is lost", self.culprit)


@cache
def linear():
    return (model := nn.Linear(4, 4)), exported(model, torch.ones(2, 4))


@cache
def lookup():
    return exported(nn.Embedding(4, 2), torch.tensor([0, 1]))


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def session(store):
    return store.session(store.executor())


def statuses(report):
    return [outcome.status for outcome in report.outcomes]


def chained(outcome):
    return replace(outcome.outputs["output"], origin=Output(job_id(outcome.id), "output"))


def test_a_build_makes_a_context_and_checks_its_shapes(session):
    graph = session.add(linear()[1])
    report = graph.build(specs={"input": TensorSpec((3, 4), "float32")})
    assert (statuses(report), report.written) == (["succeeded"], [])
    assert report.loading > 0
    assert [c.graph for c in session.executor.contexts()] == [None, f"graph{graph.revision}"]
    refused = graph.build(specs={"input": TensorSpec((3, 5), "float32")})
    assert refused.outcomes[0].error.type == "InvalidInput"


def test_a_failed_build_fails_its_jobs_and_leaves_no_context(session):
    graph = session.add(linear()[1])
    del session.state.variables["bias"]
    report = graph.submit(X, X)
    assert statuses(report) == ["failed", "failed"]
    assert "needs the variable 'bias' as float32[4]" in report.outcomes[0].error.error
    assert report.written is None
    assert [(c.graph, c.bytes) for c in session.executor.contexts()] == [(None, 0)]


@pytest.mark.parametrize(
    "value",
    [
        torch.tensor(2.5),
        torch.zeros(0, 3),
        torch.tensor([torch.nan, -torch.inf]).bfloat16(),
        torch.tensor([[True, False]] * 3),
    ],
)
def test_unusual_tensors_make_the_round_trip(session, value):
    graph = session.add(exported(Function(lambda _, x: x.clone().t()), value, dynamic=None))
    assert_close(graph.run(value), value.t(), equal_nan=True)


def test_a_damaged_input_fails_only_its_job(store, session):
    graph, lost = session.add(linear()[1], max_batch=8), store.pack("default", X, blob=True)
    del store.blobs["default", lost.blob]
    report = graph.submit(X, lost, X + 1)
    assert (statuses(report), report.damaged) == (["succeeded", "failed", "succeeded"], [lost.blob])


def test_a_damaged_weight_fails_only_the_graphs_that_need_it(store, session):
    graph, other = session.add(linear()[1]), session.add(lookup(), prefix="other.")
    del store.blobs["default", blob := session.state.variables["bias"].blob]
    report = graph.submit(X)
    assert (statuses(report), report.damaged) == (["failed"], [blob])
    assert statuses(other.submit(GOOD)) == ["succeeded"]


def test_a_lost_lease_ends_the_task_without_a_report(store, session):
    def gone(task, log):
        raise LeaseLost("gone")

    store.state = gone
    with pytest.raises(LeaseLost):
        session.add(linear()[1]).submit(X)
    assert session.report is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["succeeded", "succeeded", "failed"]),
        ({"writes": True}, ["succeeded", "succeeded", "failed"]),
        ({"max_batch": 2}, ["succeeded", "succeeded", "suspect", "suspect"]),
    ],
)
def test_a_poisoned_device_blames_only_what_was_running(store, options, expected):
    session = store.session(store.executor(device=Fragile()))
    graph = session.add(lookup(), **options)
    with pytest.raises(DevicePoisoned):
        graph.submit(GOOD, GOOD, BAD, GOOD, GOOD)
    assert statuses(session.report) == expected
    with pytest.raises(DevicePoisoned):
        graph.submit(GOOD)
    assert session.report.outcomes == []


@pytest.mark.parametrize("options", [{}, {"writes": True}])
@pytest.mark.parametrize(
    ("culprit", "expected", "lost"),
    [
        ("unknown", ["succeeded", "suspect"], "its context is lost"),
        ("hardware", ["succeeded"], None),
    ],
)
def test_only_a_failed_assertion_fails_the_running_job(store, options, culprit, expected, lost):
    session = store.session(store.executor(device=Fragile(culprit)))
    with pytest.raises(DevicePoisoned):
        session.add(lookup(), **options).submit(GOOD, BAD, GOOD)
    report = session.report
    assert (statuses(report), report.lost) == (expected, lost)
    assert report.handed_back == (culprit == "hardware")


@pytest.mark.parametrize("culprit", ["hardware", "unknown"])
def test_a_hardware_fault_in_a_replay_does_not_count_against_the_session(store, session, culprit):
    graph = session.add(lookup(), optimizer={"name": "SGD"})
    session.state.log.append(LoggedWrite(graph.revision, work := graph.work(BAD), ""))
    session.state.last_write_id = work.id
    session.executor = store.executor(device=Fragile(culprit))
    with pytest.raises(DevicePoisoned):
        graph.submit(GOOD)
    assert session.report.outcomes == []
    assert (
        session.report.handed_back == (not session.report.replay_error) == (culprit == "hardware")
    )


def test_a_device_that_is_lost_under_a_checkpoint_ends_the_worker(store):
    session = store.session(store.executor(device=(device := Fragile())))
    session.add(exported(nn.Linear(4, 1), X, dynamic=None), optimizer={"name": "SGD"}).run(X)
    device.copy_out = Mock(side_effect=RuntimeError("CUDA error"))
    device.check = Mock(side_effect=DevicePoisoned("its context is lost", "hardware"))
    with pytest.raises(DevicePoisoned):
        session.checkpoint()
    assert session.report.replay_error is None


def test_nothing_is_freed_on_a_poisoned_device_before_the_report(store):
    class Watched(Fragile):
        def copy_in(self, tensor):
            uploads.append(weakref.ref(placed := tensor.clone()))
            return placed

    def look():
        gc.collect(0)
        alive.append(uploads[-1]() is not None)

    uploads, alive = [], []
    graph = store.session(store.executor(device=Watched())).add(lookup())
    with pytest.raises(DevicePoisoned):
        graph.submit(BAD, meanwhile=look)
    assert alive == [True]


def test_a_build_job_sets_the_compile_going_under_always(session, monkeypatch):
    requests = []
    monkeypatch.setattr(
        Compiler, "order", lambda _, tenant, request, **how: requests.append(request)
    )
    session.add(linear()[1], compile="always", precision="bf16").build()
    assert [request.form for request in requests] == [(("torch.float32", (None, 4)),)]


def test_one_task_computes_while_another_is_being_reported(store, session):
    writer = session.add(linear()[1], writes=True)
    other, answers = store.session(session.executor).add(linear()[1]), []
    with ThreadPoolExecutor(1) as pool:
        writer.submit(X, meanwhile=lambda: answers.append(pool.submit(other.run, X).result(30)))
    assert_close(answers, [linear()[0](X)])


def test_heartbeats_are_answered_while_a_job_computes(session):
    class Beating(Watch):
        @contextmanager
        def running(self, jobs):
            beat = threading.Thread(target=lambda: seen.extend(ask() for ask in questions))
            beat.start()
            beat.join(30)
            yield

    seen, questions = [], (session.executor.contexts, session.executor.counters)
    session.add(linear()[1]).submit(X, watch=Beating())
    assert (len(seen[0]), seen[1]["builds"]) == (2, 1)


def test_a_chained_job_takes_its_input_from_the_device(store, session):
    model, converted = linear()
    graph, items = session.add(converted, max_batch=20_000), [torch.randn(5000, 4), X]
    first = graph.submit(*(graph.work(x, chained=True) for x in items))
    report = graph.submit(*map(chained, first.outcomes))
    assert_close(session.answers(report), [model(model(x)) for x in items])
    assert session.executor.counters()["chain_hits"] == 2
    assert first.outcomes[0].outputs["output"].blob not in store.reads
    session.move()
    assert_close(graph.run(chained(first.outcomes[0])), model(model(items[0])))


def test_only_the_newest_chained_outputs_are_kept(store):
    session = store.session(store.executor(8 * KIB))
    graph = session.add(linear()[1])
    report = graph.submit(*(graph.work(torch.randn(16, 4), chained=True) for _ in range(10)))
    assert session.held() <= KIB + 80
    graph.map(*map(chained, report.outcomes))
    counters = session.executor.counters()
    assert (counters["chain_hits"], counters["chain_misses"]) == (4, 6)


def test_single_ops_run_on_streams_that_are_contexts(store, session):
    def op(name, *args, **options):
        inputs = {"x": store.pack("default", X)}
        return Work(next(store.ids), inputs, call=Call(name, list(args)), **options)

    x, key = {"tensor": "x"}, ContextKey(session.id, stream="s")
    works = [op("add", x, 2, stream="s"), op("mm", x, x), op("randn_like", x, seed=3)]
    report = session.perform(session.task("op", works))
    assert report.outcomes.pop(1).status == "failed"
    torch.manual_seed(3)
    assert_close(session.answers(report), [X + 2, torch.randn_like(X)])
    assert key in [context.key for context in session.executor.contexts()]
    session.executor.release(key)
    assert key not in [context.key for context in session.executor.contexts()]
    assert store.state_fetches == 0


def test_an_overflow_fails_its_job_and_still_gives_the_dump(session):
    graph = session.add(exported(Function(lambda _, x: x.log()), torch.ones(2, 4)))
    (outcome,) = graph.submit(graph.work(-X, dump=Dump(overflow=True))).outcomes
    assert "aten.log" in outcome.error.error
    assert outcome.dump


def inspected(session, graph):
    task = session.task("build", [Work(next(session.store.ids))], graph.revision)
    return session.perform(replace(task, inspect_only=True))


@pytest.mark.parametrize("optimizer", [None, {"name": "SGD", "lr": 0.1}])
def test_inspection_finds_a_builds_writes_on_a_worker_with_no_room(store, session, optimizer):
    converted = exported(nn.BatchNorm1d(4), torch.randn(3, 4))
    graph = session.add(converted, writes=True, optimizer=optimizer, prefix="norm.")
    expected = graph.build().written
    assert ("norm.running_mean" in expected, "norm.bias" in expected) == (True, bool(optimizer))
    session.executor, store.state_fetches = store.executor(budget=1), 0
    store.reads.clear()
    report = inspected(session, graph)
    assert (statuses(report), report.written) == (["succeeded"], expected)
    assert (session.executor.contexts(), store.state_fetches) == ([], 0)
    assert list(store.reads) == [store.revisions[graph.revision].graph]


def test_inspection_of_a_lost_graph_fails_and_names_the_blob(store, session):
    graph = session.add(linear()[1])
    del store.blobs[session.tenant, (blob := store.revisions[graph.revision].graph)]
    report = inspected(session, graph)
    assert (statuses(report), report.damaged, report.written) == (["failed"], [blob], None)


def test_torchs_compiler_is_loaded_before_a_time_limit_starts(session, monkeypatch):
    graph, seen = session.add(exported(torch.nn.Tanh(), torch.ones(2, 3))), []
    monkeypatch.setattr(
        "graphmill_worker.execution.executor.load_compiler",
        lambda: seen.append(session.executor.counters().get("batches")),
    )
    graph.run(torch.ones(1, 3))
    graph.run(torch.ones(1, 3), time_limit=60)
    assert seen == [1]
