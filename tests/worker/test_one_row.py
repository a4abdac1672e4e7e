"""Sizes of 1, at which `squeeze()` drops an axis that the signature has."""

import pytest
import torch
from torch.testing import assert_close

from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import TensorSpec
from tests.exported import Function
from tests.worker.harness import ROWS_AND_LENGTH, Store, exported

SQUEEZERS = {
    "score": lambda _, x: x.sum(1, keepdim=True).squeeze(),
    "features": lambda _, x: x[:, None].squeeze().softmax(-1),
    "axis 0": lambda _, x: x[:, :1].squeeze(0),
}


def fails_alone(_, x):
    return x[:, None].squeeze().softmax(1)


@pytest.fixture
def session():
    torch.manual_seed(0)
    store = Store()
    return store.session(store.executor())


def add(session, function, **options):
    return session.add(exported(Function(function), torch.randn(4, 6)), **options)


@pytest.mark.parametrize("name", SQUEEZERS)
def test_a_row_gets_pytorchs_shape_with_or_without_batch_mates(session, name):
    function = SQUEEZERS[name]
    graph, jobs = add(session, function, max_batch=8), [torch.randn(n, 6) for n in (1, 3, 1, 1)]
    report = graph.submit(*jobs)
    assert [outcome.batch_size for outcome in report.outcomes] == [4] * 4
    assert_close(session.answers(report), [function(None, x) for x in jobs])
    assert_close(graph.run(jobs[0]), function(None, jobs[0]))


@pytest.mark.parametrize("max_batch", [1, 2, 8])
@pytest.mark.parametrize("function", [*SQUEEZERS.values(), fails_alone])
def test_nine_rows_are_right_under_any_limit(session, function, max_batch):
    graph, x = add(session, function, max_batch=max_batch), torch.randn(9, 6)
    report = graph.submit(x)
    assert_close(session.answers(report), [function(None, x)])
    assert report.notice is None


def test_a_row_that_fails_in_pytorch_fails_whoever_it_is_queued_with(session):
    graph = add(session, fails_alone, max_batch=8)
    report = graph.submit(*(torch.randn(n, 6) for n in (1, 2, 1, 3)))
    ended = sorted((outcome.id, outcome.status, outcome.batch_size) for outcome in report.outcomes)
    assert [status for _, status, _ in ended] == ["failed", "succeeded"] * 2
    assert (ended[1][2], report.notice) == (2, None)


def test_the_halves_of_a_failed_batch_keep_their_shapes(session):
    model = Function(lambda m, x: m.table[x].squeeze(), table=torch.arange(5.0)[:, None])
    graph = session.add(exported(model, torch.tensor([0, 1])), max_batch=8)
    report = graph.submit(*(torch.tensor([n]) for n in (1, 2, 9, 3, 4)))
    assert report.outcomes.pop(2).status == "failed"
    assert_close(session.answers(report), [torch.tensor(n) for n in (1.0, 2.0, 3.0, 4.0)])


@pytest.mark.parametrize("pad", [None, {"x": 0}])
def test_a_length_of_1_is_squeezed_as_it_is_alone(session, pad):
    model = Function(lambda _, x: (x * 2).squeeze())
    graph = session.add(
        exported(model, torch.randn(3, 4), dynamic=ROWS_AND_LENGTH), max_batch=8, pad=pad
    )
    jobs = [torch.randn(shape) for shape in ((1, 1), (2, 1), (1, 1), (1, 3), (2, 3), (9, 1))]
    report = graph.submit(*jobs)
    report.outcomes.sort(key=lambda outcome: outcome.id)
    assert_close(session.answers(report), list(map(model, jobs)))
    assert report.notice is None
    assert report.outcomes[0].batch_size == (5 if pad else 3)


def test_a_derived_length_of_1_is_not_padded(session):
    model = Function(lambda _, x: x[:, 1:].squeeze(1))
    graph = session.add(
        exported(model, torch.randn(3, 4), dynamic=ROWS_AND_LENGTH), max_batch=8, pad={"x": 0}
    )
    for lengths in ((3, 9), (2, 4, 5)):
        jobs = [torch.randn(2, length) for length in lengths]
        report = graph.submit(*jobs)
        report.outcomes.sort(key=lambda outcome: outcome.id)
        assert_close(session.answers(report), list(map(model, jobs)))
        assert report.notice is None


def test_a_graph_that_cannot_run_without_values_gives_up_batching(session):
    def function(_, x):
        return x.sum(1, keepdim=True).squeeze() + (x[0, 0] * 0).item()

    graph, jobs = add(session, function, max_batch=8), [torch.randn(n, 6) for n in (9, 1, 1)]
    assert_close(graph.map(*jobs), [function(None, x) for x in jobs])


@pytest.mark.parametrize(
    ("norm", "example", "refused", "taken"),
    [
        (torch.nn.BatchNorm1d(2), (3, 2), (1, 2), (2, 2)),
        (torch.nn.BatchNorm1d(2), (3, 2, 4), (1, 2, 1), (1, 2, 4)),
        (torch.nn.InstanceNorm1d(2), (3, 2, 4), (3, 2, 1), (1, 2, 2)),
    ],
)
def test_an_exported_norm_refuses_a_single_value_as_pytorch_does(norm, example, refused, taken):
    axes = dict.fromkeys(range(0, len(example), 2), torch.export.Dim.DYNAMIC)
    signature = exported(norm, torch.randn(example), dynamic=axes).graph.signature
    signature.check({"input": TensorSpec(taken, "float32")})
    with pytest.raises(ValueError, match="more than 1"):
        norm(torch.randn(refused))
    with pytest.raises(InvalidInput, match="> 1"):
        signature.check({"input": TensorSpec(refused, "float32")})
