"""A module against its graph: what an export would freeze or drop is kept, or else refused."""

import copy
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from graphmill.convert import convert
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs
from tests.exported import Built, Function, assert_matches

X = torch.linspace(-1, 2, 12).reshape(3, 4)


def inside(function, buffers=None, **attributes):
    """A model whose layer '1' is that function."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Function(function, buffers, **attributes), nn.Tanh())


def counts(m, x):
    m.calls += 1
    return x * m.calls


def warms_up(m, x):
    m.calls += 1
    return x if m.calls < 5000 else x * 2


def every_hundredth(m, x):
    m.calls += 1
    return x * 0 if m.calls % 100 == 0 else x


def collects(m, x):
    m.seen.append(x.detach().mean())
    return x - sum(m.seen) if len(m.seen) > 10 else x


def remembers(m, x):
    m.last = x.mean(0) if m.last is None else m.last + x.mean(0)
    return x + m.last


def calibrates(m, x):
    if m.mean is None:
        m.mean = x.detach().mean()
    return x - m.mean


def counts_elsewhere(m, x):
    m.meter.calls += 1
    return x + m.meter.calls


def counts_in_numpy(m, x):
    m.calls += 1
    return x + float(m.calls[0])


def notes_the_time(m, x):
    m.total.add_(time.time_ns() % 9973)
    return x * 2


UNFAITHFUL = {
    "counter": (counts, {"calls": 0}, r"call 2.* layer '1'.* changes '1.calls'.*register_buffer"),
    "warm-up": (warms_up, {"calls": 0}, "after many calls.* layer '1'.* '1.calls'"),
    "period": (every_hundredth, {"calls": 0}, "after many calls.* '1.calls'"),
    "list": (collects, {"seen": []}, "call 11.* '1.seen'"),
    "tensor from None": (remembers, {"last": None}, "layer '1'.* '1.last'"),
    "first batch": (calibrates, {"mean": None}, "layer '1'.* '1.mean'"),
    "another object": (counts_elsewhere, {"meter": SimpleNamespace(calls=0)}, "'1.meter.calls'"),
    "array": (counts_in_numpy, {"calls": np.zeros(1)}, "'1.calls'"),
    "random": (lambda m, x: x * random.random(), {}, "layer '1'.* Python's random.* torch.rand"),
    "numpy": (lambda m, x: x + torch.tensor(np.random.rand(4)).float(), {}, "NumPy's random"),
    "own generator": (
        lambda m, x: x * m.rng.random(),
        {"rng": np.random.default_rng(0)},
        "the generator '1.rng'",
    ),
    "clock": (lambda m, x: x * (time.time_ns() % 9973 / 9973), {}, "layer '1'.* a clock"),
    "exporting": (lambda m, x: x + torch.compiler.is_exporting(), {}, "call 1.* layer '1'"),
    "value": (lambda m, x: x if x.sum() > 0 else -x, {}, "cannot export layer '1' .* torch.cond"),
}


@pytest.mark.parametrize("name", UNFAITHFUL)
def test_what_lives_in_python_is_refused_with_its_layer_and_a_way_out(name):
    function, attributes, message = UNFAITHFUL[name]
    with pytest.raises(InvalidGraph, match=message):
        convert(inside(function, **copy.deepcopy(attributes)), example=X)


def test_state_that_no_output_shows_is_compared_too():
    with pytest.raises(InvalidGraph, match=r"'1\.total' has other values"):
        convert(inside(notes_the_time, {"total": torch.zeros(2)}), example=X)


def test_without_the_check_the_first_call_is_what_is_kept():
    model = inside(counts, calls=0)
    assert_matches(Built(convert(model, example=X, check=False)), model, X)


def test_a_count_that_changes_no_answer_is_only_warned_of():
    def tallies(m, x):
        m.calls += 1
        return x

    (warning,) = convert(inside(tallies, calls=0), example=X).warnings
    assert "changes '1.calls' in Python" in warning


def adds_in_place(m, x):
    return x + m.total.add_(x.detach().sum(0))


def reassigns(m, x):
    m.total = m.total + x.sum(0)
    return x + m.total


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("function", [adds_in_place, reassigns])
def test_state_in_a_plain_tensor_becomes_a_variable(function, check):
    model = Function(function, total=torch.zeros(4))
    converted = convert(model, example=torch.zeros(3, 4), check=check)
    assert not model.total.any()
    assert not dict(model.named_buffers())
    assert "register_buffer" in converted.warnings[0]
    built = Built(converted)
    for rows in (3, 1, 2):
        assert_matches(built, model, X[:rows])


def everything(m, x):
    m.calls += 1
    m.seen.append(random.random() + np.random.rand() + m.rng.random())
    m.table["last"] = m.fresh = x
    m.total.add_(1)
    m.fc.weight.detach().mul_(0.5)
    m.norm.eval()
    return nn.functional.dropout(m.fc(m.norm(x.mul_(2))) + m.total).sum()


@pytest.mark.parametrize("check", [True, False])
def test_the_module_its_example_and_every_random_state_are_left_alone(check):
    parts = {"fc": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "lock": threading.Lock()}
    plain = {"calls": 0, "seen": [], "table": {}, "rng": random.Random(1), "total": torch.ones(4)}
    model, example = Function(everything, **parts, **plain), X.clone()
    model.fc.bias.requires_grad_(False)
    gradient = model.fc.weight.grad = torch.ones(4, 4)
    pending = (model.fc.weight * model.total).square().sum()
    attributes, values = dict(vars(model)), copy.deepcopy(model.state_dict())

    def seeded_draws(between):
        torch.manual_seed(1), random.seed(1), np.random.seed(1), model.rng.seed(1)
        between()
        return torch.rand(()).item(), random.random(), np.random.rand(), model.rng.random()

    converting = seeded_draws(lambda: convert(model, example=example, check=check))
    assert converting == seeded_draws(lambda: None)
    assert vars(model).keys() == attributes.keys()
    assert all(getattr(model, name) is value for name, value in attributes.items())
    assert (model.seen, model.table, model.total.tolist()) == ([], {}, [1] * 4)
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert model.norm.training
    assert torch.equal(example, X)
    assert not model.fc.bias.requires_grad
    assert model.fc.weight.grad is gradient
    pending.backward()
    torch.testing.assert_close(gradient, 1 + 2 * model.fc.weight.detach())


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def clips(m, x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad.clamp(-50, 50))
    return x


def with_loss(function, prepare=lambda model: None):
    model = inside(function)
    model.extend([nn.Linear(4, 2), Function(lambda m, x: (x - 1).square().mean())])
    prepare(model)
    return model


def same(m, x):
    return x * 1


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (with_loss(lambda m, x: Reverse.apply(x)), "the backward of Reverse in layer '1'"),
        (with_loss(lambda m, x: Round.apply(x)), "the backward of Round in layer '1'"),
        (with_loss(clips), "the hook on a tensor in layer '1'"),
        (
            with_loss(same, lambda m: m[1].register_full_backward_hook(lambda _, g, o: (-g[0],))),
            "the backward hook in layer '1'",
        ),
        (
            with_loss(same, lambda m: [p.register_hook(torch.neg) for p in m[0].parameters()]),
            "the hook on '0.weight'",
        ),
        (with_loss(lambda m, x: Reverse.apply(x), lambda m: m[3].weight.data.zero_()), "Reverse"),
        (with_loss(lambda m, x: Reverse.apply(x), lambda m: m.requires_grad_(False)), "Reverse"),
    ],
    ids=["reversal", "rounding", "tensor", "module", "parameter", "behind zeros", "frozen"],
)
def test_a_backward_pass_in_python_marks_the_variables_behind_it(model, cause):
    (fault,) = convert(model, example=X).wrong_gradients
    assert (fault.loss, sorted(fault.variables)) == ("output", ["0.bias", "0.weight"])
    assert cause in fault.reason
    assert "detach" in fault.reason


def partly_without_gradients(m, x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale + x.detach()


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: Double.apply(x),
        lambda m, x: x.round().detach() + (-x) - (-x).detach(),
        lambda m, x: checkpoint(torch.sin, x, use_reentrant=False),
        partly_without_gradients,
    ],
)
def test_a_backward_pass_that_the_graph_shares_is_let_through(function):
    assert convert(with_loss(function), example=X).wrong_gradients == []


def test_rounding_in_bf16_is_not_taken_for_another_gradient():
    model = with_loss(lambda m, x: Double.apply(x)).bfloat16()
    assert convert(model, example=X.bfloat16()).wrong_gradients == []


class StraightClamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-3, 3)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_backward_pass_that_differs_only_for_some_values_is_refused_or_warned_of():
    model = with_loss(lambda m, x: StraightClamp.apply(x))
    with torch.no_grad():
        model[0].weight.fill_(0.25)
        model[0].bias.fill_(0.1)
    assert convert(model, example=torch.full_like(X, 4)).wrong_gradients
    unproven = convert(model, example=X)
    assert unproven.wrong_gradients == []
    assert ["drops the backward of StraightClamp" in text for text in unproven.warnings] == [True]


def cached(m, x):
    if m.table is None:
        m.table = torch.arange(4.0)
    m.last, m.rows = x, x.shape[0]
    return x + m.table


def tied():
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=1.0), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    return model


def hooked():
    """Its hook closes over it, so a copy of it would not work."""
    model = Function(lambda m, x: m.fc(x) + m.found["fc"], fc=nn.Linear(4, 4), found={})
    model.fc.register_forward_hook(lambda _, x, y: model.found.update(fc=y * model.fc.bias))
    return model


ORDINARY = {
    "dropout and batch norm": lambda: (
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.RReLU()),
        X,
    ),
    "attention": lambda: (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), X.repeat(2, 1, 1)),
    "tied integers": lambda: (tied(), torch.tensor([[1, 2], [3, 8]])),
    "input written": lambda: (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), X),
    "not a number": lambda: (inside(lambda m, x: x.log() / (x > 0)), X),
    "bf16": lambda: (inside(same).bfloat16(), X.bfloat16()),
    "fp16": lambda: (inside(same).half(), X.half()),
    "cache": lambda: (inside(cached, table=None), X),
    "hook": lambda: (hooked(), X),
    "traced layer": lambda: (torch.jit.trace(nn.Sequential(nn.Linear(4, 2), nn.Tanh()), X), X),
    "spectral norm": lambda: (nn.utils.spectral_norm(nn.Linear(4, 2)), X),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_model_passes_in_silence_and_gives_the_same_graph_unchecked(name):
    inner, example = ORDINARY[name]()
    model = Function(lambda m, x: (y := m.inner(x), y.square().mean()), inner=inner)
    converted = convert(model, example=example)
    assert (converted.warnings, converted.wrong_gradients) == ([], [])
    unchecked = convert(model, example=example, check=False)
    assert graphs.encode(converted.graph) == graphs.encode(unchecked.graph)
    assert_matches(Built(converted), model, example)
