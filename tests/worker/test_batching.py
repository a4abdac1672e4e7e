from functools import cache

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from graphmill_models.jobs import Dump
from tests.exported import Function
from tests.worker.harness import ROWS_AND_LENGTH, Store, Watch, exported

MIXERS = {
    "mean": lambda _, x: x - x.mean(0),
    "cumsum": lambda _, x: x.cumsum(0),
    "max": lambda _, x: x / x.abs().max(),
    "softmax": lambda _, x: x.softmax(0),
}


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 8)

    def forward(self, ids, mask):
        tokens = self.words(ids) * mask[..., None]
        return {"pooled": tokens.sum(1) / mask.sum(1, keepdim=True), "tokens": tokens}


def sentence(length, rows=1):
    return torch.randint(1, 50, (rows, length)), torch.ones(rows, length, dtype=torch.int64)


@cache
def text():
    return (model := Text()), exported(model, *sentence(5, 2), dynamic=ROWS_AND_LENGTH)


@cache
def mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    return model, exported(model, torch.randn(2, 4))


@cache
def function(body):
    return exported(Function(body), torch.randn(4, 6))


@pytest.fixture
def session():
    torch.manual_seed(0)
    store = Store()
    return store.session(store.executor())


def sizes(report):
    return [outcome.batch_size for outcome in report.outcomes]


def rows(*counts, width=4):
    return [torch.randn(count, width) for count in counts]


def assert_as_alone(session, report, model, items):
    assert len(session.answers(report)) == len(items)
    for outcome, item in zip(report.outcomes, items, strict=True):
        expected = model(*item) if isinstance(item, tuple) else {"output": model(item)}
        assert_close({name: session.unpack(t) for name, t in outcome.outputs.items()}, expected)


def test_jobs_are_joined_up_to_max_batch_rows(session):
    model, converted = mlp()
    items = rows(1, 2, 1, 3, 1, 4, 0)
    report = session.add(converted, max_batch=4).submit(*items)
    assert sizes(report) == [3, 3, 3, 2, 2, 1, 1]
    assert report.notice is None
    assert report.outcomes[0].timings.compute > 0
    assert report.seconds > 0
    assert_as_alone(session, report, model, items)


def test_without_max_batch_each_job_runs_alone(session):
    model, converted = mlp()
    report = session.add(converted).submit(*(items := rows(1, 1, 1)))
    assert sizes(report) == [1, 1, 1]
    assert_as_alone(session, report, model, items)


def test_a_large_job_is_split_and_its_large_output_is_a_blob(session):
    model, converted = mlp()
    report = session.add(converted, max_batch=1000).submit(*(items := rows(9001)))
    assert session.executor.counters()["batches"] == 10
    assert report.outcomes[0].outputs["output"].blob
    assert_as_alone(session, report, model, items)


def test_inline_inputs_and_blobs_share_a_batch(session):
    model, converted = mlp()
    report = session.add(converted, max_batch=8000).submit(*(items := rows(1, 5000, 2)))
    assert sizes(report) == [3, 3, 3]
    assert_as_alone(session, report, model, items)


def test_batches_and_parts_keep_within_the_exports_range(session):
    converted = exported(
        Function(lambda _, x: x * 2), torch.randn(4, 6), dynamic={0: Dim("rows", min=3, max=7)}
    )
    graph, items = session.add(converted, max_batch=100), rows(3, 4, 3, width=6)
    report = graph.submit(*items)
    assert sizes(report) == [2, 2, 1]
    assert_as_alone(session, report, lambda x: x * 2, items)
    report = session.add(converted, max_batch=5).submit(*(items := rows(7, width=6)))
    assert session.executor.counters()["batches"] == 2 + 2
    assert_as_alone(session, report, lambda x: x * 2, items)


def test_a_job_whose_inputs_differ_in_rows_shifts_no_other(session):
    model = Function(lambda _, x, y: (x * 2, y * 3))
    graph = session.add(exported(model, *rows(2, 3)), max_batch=8)
    items = [tuple(rows(1, 1)), tuple(rows(1, 2)), tuple(rows(2, 2))]
    report = graph.submit(*items)
    assert sizes(report) == [2, 1, 2]
    assert_as_alone(session, report, lambda x, y: {"output_0": x * 2, "output_1": y * 3}, items)


def test_of_seven_good_jobs_and_one_bad_only_the_bad_fails_and_says_why(session):
    model, converted = text()
    graph, items = session.add(converted, max_batch=8), [sentence(4) for _ in range(8)]
    items[5][0][0, 2] = 50
    report = graph.submit(*items, watch=(watch := Watch()))
    assert len(watch.batches[0]) == 8
    bad = report.outcomes.pop(5)
    assert bad.error.error == (
        "IndexError in aten.embedding.default of layer 'words': index out of range in self"
    )
    assert_as_alone(session, report, model, items[:5] + items[6:])
    assert sizes(graph.submit(*items[:5])) == [5] * 5


def test_cancelled_dumped_and_profiled_jobs_stay_out_of_the_batch(session):
    graph = session.add(mlp()[1], max_batch=8)
    options = [{}, {}, {"profile": True}, {"dump": Dump()}, {}]
    works = [graph.work(torch.randn(1, 4), **given) for given in options]
    report = graph.submit(*works, watch=(watch := Watch(works[1].id)))
    assert watch.batches == [[works[0].id, works[4].id], [works[2].id], [works[3].id]]
    assert report.outcomes[1].status == "cancelled"
    assert report.outcomes[2].profile
    assert report.outcomes[3].dump


def test_a_random_graph_runs_each_job_alone_from_its_seed(session):
    graph = session.add(function(lambda _, x: x + torch.randn_like(x)), max_batch=2)
    items = rows(1, 1, 5, width=6)
    answers = graph.map(*(graph.work(x, seed=seed) for seed, x in enumerate(items)))
    for seed, x in enumerate(items):
        torch.manual_seed(seed)
        assert torch.equal(answers[seed], x + torch.randn_like(x))


def test_without_pad_only_equal_lengths_share_a_batch(session):
    model, converted = text()
    items = [sentence(length) for length in (3, 5, 3, 7)]
    report = session.add(converted, max_batch=8).submit(*items)
    assert sizes(report) == [2, 1, 2, 1]
    assert_as_alone(session, report, model, items)


def test_padded_jobs_are_grouped_by_length_and_trimmed_back(session):
    model, converted = text()
    graph = session.add(converted, max_batch=8, pad={"ids": 0, "mask": 0})
    items = [sentence(3), sentence(200), sentence(9, 2), sentence(190), sentence(1)]
    report = graph.submit(*items)
    assert sizes(report) == [3, 2, 3, 2, 3]
    assert report.notice is None
    assert_as_alone(session, report, model, items)


def test_padded_outputs_of_a_derived_length_are_trimmed_back(session):
    def body(_, x):
        return torch.cat([x[:, :1], x], 1).cumsum(1)

    converted = exported(Function(body), torch.randn(4, 6), dynamic=ROWS_AND_LENGTH)
    graph = session.add(converted, max_batch=8, pad={"x": 0})
    items = [torch.randn(1, length) for length in (3, 8, 5)]
    report = graph.submit(*items)
    assert sizes(report) == [3, 3, 3]
    assert_as_alone(session, report, lambda x: body(None, x), items)


@pytest.mark.parametrize(
    ("pad", "reason"),
    [({"ids": 0, "mask": 1}, "padding changes output 'pooled'"), ({"ids": -1, "mask": 0}, "Index")],
)
def test_a_graph_that_padding_changes_runs_unpadded_and_says_why(session, pad, reason):
    model, converted = text()
    graph, items = session.add(converted, max_batch=8, pad=pad), [sentence(n) for n in (3, 6, 6)]
    report = graph.submit(*items)
    assert report.notice.startswith("runs unpadded")
    assert reason in report.notice
    assert_as_alone(session, report, model, items)
    assert sizes(graph.submit(*items)) == [1, 2, 2]


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("counts", [(1, 1, 1), (2, 3), (20,)])
def test_a_graph_that_mixes_rows_runs_unbatched_and_says_why(session, name, counts):
    graph, items = session.add(function(MIXERS[name]), max_batch=8), rows(*counts, width=6)
    report = graph.submit(*items)
    assert "mixes rows" in report.notice
    assert sizes(report) == [1] * len(items)
    assert_as_alone(session, report, lambda x: MIXERS[name](None, x), items)


def test_max_batch_of_one_does_not_split_a_graph_that_mixes_rows(session):
    x = torch.zeros(5, 6)
    x[2] = 1
    assert_close(session.add(function(MIXERS["mean"]), max_batch=1).run(x), x - x.mean(0))


def test_a_graph_that_fails_on_one_row_still_runs_a_large_job(session):
    def body(_, x):
        return x.squeeze().sum(1)

    report = session.add(function(body), max_batch=2).submit(*(items := rows(5, width=6)))
    assert report.notice is None
    assert_as_alone(session, report, lambda x: body(None, x), items)


def test_identical_rows_earn_no_trust(session):
    graph = session.add(function(MIXERS["mean"]), max_batch=8)
    assert sizes(graph.submit(*[torch.ones(1, 6)] * 4)) == [4] * 4
    assert sizes(graph.submit(*rows(1, 1, width=6))) == [1, 1]


def test_a_trusted_graph_is_checked_ever_more_seldom(session):
    graph = session.add(mlp()[1], max_batch=2)
    graph.map(*rows(*[1] * 200))
    assert session.executor.counters()["guard_runs"] == 3 * 2


def test_trust_does_not_outlast_the_weights_that_earned_it(session):
    model = Function(lambda self, x: x - self.mix * x.mean(0), {"mix": torch.zeros(())})
    graph, items = session.add(exported(model, *rows(2)), max_batch=8), rows(1, 1)
    assert sizes(graph.submit(*items)) == [2, 2]
    session.assign(mix=torch.ones(()))
    assert not any(answer.any() for answer in graph.map(*items))


def test_nans_and_infinities_are_not_mistaken_for_mixing(session):
    graph = session.add(function(lambda _, x: x.log()), max_batch=8)
    items = [torch.tensor([[-1.0, 0, 1, 2, torch.inf, n]]) for n in range(3)]
    assert sizes(graph.submit(*items)) == [3, 3, 3]


def test_an_output_whose_shape_depends_on_values_is_never_batched(session):
    graph = session.add(function(lambda _, x: x[:, x.sum(0) > 0]), max_batch=8)
    report = graph.submit(*(items := rows(1, 1, width=6)))
    assert "depends on the values" in report.notice
    assert_as_alone(session, report, lambda x: x[:, x.sum(0) > 0], items)


def test_a_graph_that_changes_its_inputs_harms_neither_the_guard_nor_a_shared_blob(session):
    graph = session.add(function(lambda _, x: x.mul_(2) + 1), max_batch=8)
    report = graph.submit(*(items := rows(1, 2, width=6)))
    assert sizes(report) == [2, 2]
    assert_as_alone(session, report, lambda x: x * 2 + 1, items)
    blob = session.store.pack("default", x := torch.randn(8, 6), blob=True)
    assert_close(graph.map(blob, blob), [x * 2 + 1] * 2)


def test_a_nan_never_reaches_the_batch_mates_in_a_graph_that_is_trusted(session):
    graph = session.add(function(lambda _, x: x + 1e-9 * x.mean()), max_batch=8)
    items = rows(1, 1, 1, width=6)
    assert sizes(graph.submit(*items)) == [3, 3, 3]
    items[0][0, 0] = items[2][0, 1] = torch.nan
    assert_close(graph.map(*items)[1], items[1])


def test_one_row_of_huge_values_does_not_switch_batching_off(session):
    def rounds_by_batch_size(_, x):
        return x + 1e-7 * x.shape[0] * x.amax(1, keepdim=True)

    graph = session.add(function(rounds_by_batch_size), max_batch=8)
    huge = torch.tensor([[1e6, -2e6, 3e6, 4e6, 5e6, 1.0]])
    assert sizes(graph.submit(huge, *rows(*[1] * 7, width=6))) == [8] * 8


def test_slight_padding_earns_no_trust_for_much(session):
    def body(_, x):
        return x.sum(1, keepdim=True) + x.mean(1, keepdim=True)

    converted = exported(Function(body), torch.ones(4, 6), dynamic=ROWS_AND_LENGTH)
    graph = session.add(converted, max_batch=8, pad={"x": 0})
    assert sizes(graph.submit(torch.rand(1, 999), torch.rand(1, 1000))) == [2, 2]
    report = graph.submit(*(items := [torch.rand(1, 2), torch.rand(1, 9)]))
    assert_as_alone(session, report, lambda x: body(None, x), items)


def test_an_empty_job_runs_alone_and_leaves_padding_on(session):
    graph = session.add(text()[1], max_batch=8, pad={"ids": 0, "mask": 0})
    report = graph.submit(sentence(0), sentence(3), sentence(5))
    assert (sizes(report), report.notice) == ([1, 2, 2], None)


def test_a_division_that_would_trap_fails_only_its_job(session):
    def body(_, x):
        return torch.div(x[:, :1], x[:, 1:], rounding_mode="trunc")

    graph = session.add(exported(Function(body), torch.ones(4, 2, dtype=int)), max_batch=8)
    items = [torch.tensor([pair]) for pair in ([-(2**63), 2], [-(2**63), -1], [7, -1])]
    report = graph.submit(*items)
    assert report.outcomes.pop(1).error.error.startswith("OverflowError in aten.div.Tensor_mode")
    assert_as_alone(session, report, lambda x: body(None, x), items[::2])


def test_a_nan_that_would_crash_a_kernel_fails_only_its_job(session):
    def body(_, x):
        return torch.linalg.eigvals(x).real

    graph = session.add(exported(Function(body), torch.randn(4, 2, 2)), max_batch=8)
    items = [torch.eye(2)[None], torch.full((1, 2, 2), torch.nan), 2 * torch.eye(2)[None]]
    report = graph.submit(*items)
    assert "expects a finite matrix" in report.outcomes.pop(1).error.error
    assert_as_alone(session, report, lambda x: body(None, x), items[::2])
