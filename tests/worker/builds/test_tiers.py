"""When tiers are ordered, tried and kept, with stand-ins for what takes long to make."""

from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.export import Dim

from graphmill.convert import convert
from graphmill_models.tensors import TensorSpec
from graphmill_worker.builds import recordings, tiers, trials
from graphmill_worker.builds.compiler import PendingCompile
from graphmill_worker.builds.tiers import Tiers
from graphmill_worker.devices.cpu import CpuDevice
from tests.exported import Built, Function


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


class Way:
    """A way to run the graph that takes a set time on the clock, and may be wrong."""

    nbytes = 100

    def __init__(self, module, clock, seconds, error=0.0):
        self.module, self.clock, self.seconds, self.error = module, clock, seconds, error
        self.calls, self.raises = 0, None

    def accepts(self, variables, inputs):
        return len(inputs[0]) <= 64

    def __call__(self, variables, inputs):
        self.calls += 1
        self.clock.now += self.seconds
        if self.raises:
            raise self.raises
        return (self.module(*variables, *(x.clone() for x in inputs))[0] + self.error,)


class Rig:
    """Tiers around a graph, which also stands in for their compiler."""

    def __init__(self, built, clock, mode="auto", seconds=1.0, recorder=None):
        self.built, self.clock, self.variables = built, clock, [*built.variables.values()]
        self.device, self.counters, self.orders, self.cached = CpuDevice(), Counter(), [], None
        self.device.recorder, self.device.return_memory = recorder, Mock()
        self.budget = 10_000
        self.eager = Way(built.module, clock, seconds)
        count = len(self.variables)
        self.tiers = Tiers(
            lambda *arguments: self.eager(arguments[:count], arguments[count:]),
            self,
            tenant="t",
            graph=built.graph,
            precision=None,
            mode=mode,
            max_batch=32,
            room=lambda: self.budget - self.tiers.nbytes,
        )

    def order(self, tenant, request, *, only_cached):
        order = PendingCompile()
        if only_cached:
            order.artefact = self.cached
            order.done.set()
        else:
            self.orders.append((request, order))
        return order

    def deliver(self, seconds, error=0.0):
        order = self.orders[-1][1]
        order.artefact = Way(self.built.module, self.clock, seconds, error)
        order.done.set()
        return order.artefact

    def run(self, times=1, rows=4):
        for _ in range(times):
            x = torch.randn(rows, 4)
            expected = self.built.module(*self.variables, x.clone())
            torch.testing.assert_close(self.tiers(self.variables, [x]), expected)


def build(model):
    shapes = ({0: Dim.DYNAMIC},)
    return Built(convert(torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=shapes)))


@pytest.fixture(scope="module")
def built():
    return build(nn.Linear(4, 3))


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(trials, "time", clock := Clock())
    return clock


def test_a_graph_is_compiled_once_hot_and_swapped_in_after_it_measures_faster(built, clock):
    rig = Rig(built, clock)
    rig.run(int(tiers.HOT_SECONDS))
    assert not rig.orders
    rig.run(10)
    assert len(rig.orders) == 1
    compiled = rig.deliver(seconds=0.5)
    rig.run(trials.TIMED_ROUNDS + 1)
    rig.eager.calls = compiled.calls = 0
    rig.run(3)
    assert (rig.eager.calls, compiled.calls, rig.counters) == (0, 3, {"tier_swaps": 1})


@pytest.mark.parametrize(("mode", "seconds"), [("auto", 0.0005), ("never", 10.0)])
def test_quick_batches_and_never_order_no_compile(built, clock, monkeypatch, mode, seconds):
    monkeypatch.setattr(tiers, "HOT_SECONDS", 0.005)
    rig = Rig(built, clock, mode, seconds)
    rig.run(50)
    assert not rig.orders


def test_a_build_in_the_fleets_cache_is_taken_long_before_the_graph_is_hot(built, clock):
    rig = Rig(built, clock, seconds=0.01)
    rig.cached = Way(built.module, clock, 0.005)
    rig.run(7)
    assert (rig.counters, rig.orders) == ({"tier_swaps": 1}, [])


@pytest.mark.parametrize(
    ("mode", "seconds", "error", "raises", "notice"),
    [
        ("auto", 2.0, 0.0, None, "0.50 times eager's speed"),
        ("auto", 0.1, 0.01, None, "answers differ"),
        ("always", 0.1, float("nan"), None, "answers differ"),
        ("always", 0.1, 0.0, RuntimeError("broken"), "failed where eager did not: broken"),
    ],
)
def test_a_slow_wrong_or_broken_build_is_dropped_and_never_answers(
    built, clock, mode, seconds, error, raises, notice
):
    rig = Rig(built, clock, mode)
    rig.run(25)
    rig.deliver(seconds, error).raises = raises
    rig.run(50)
    assert (rig.counters, len(rig.orders)) == ({"tier_rejections": 1}, 1)
    assert notice in rig.tiers.take_notice()
    assert rig.tiers.take_notice() is None


def test_always_orders_at_once_and_keeps_a_slower_build_that_agrees(built, clock):
    rig = Rig(built, clock, "always")
    rig.run()
    rig.deliver(seconds=5.0)
    rig.run()
    assert rig.counters == {"tier_swaps": 1}


def test_sizes_up_to_64_cause_two_compiles_and_closing_withdraws_them(built, clock):
    rig = Rig(built, clock, "always")
    for rows in range(65):
        rig.run(rows=rows)
    assert [request.example for request, _ in rig.orders] == [[(1, 4)], [(16, 4)]]
    rig.tiers.close()
    assert all(order.cancelled.is_set() for _, order in rig.orders)


def test_eager_takes_what_a_kept_build_was_not_made_for_or_fails_on(built, clock):
    rig = Rig(built, clock, "always")
    rig.run()
    compiled = rig.deliver(seconds=0.1)
    rig.run()
    rig.run(rows=65)
    assert compiled.calls == 1
    compiled.raises = RuntimeError("a call failed")
    rig.run()
    assert compiled.calls == 2


@pytest.mark.parametrize(
    ("function", "notice"),
    [
        (lambda _, x: x + torch.rand_like(x), "other random numbers"),
        (lambda _, x: nn.functional.one_hot(x.long(), 3), "aten.one_hot"),
    ],
)
def test_a_graph_that_compiling_would_change_stays_eager_and_says_why(clock, function, notice):
    rig = Rig(build(Function(function)), clock, "always")
    rig.tiers(rig.variables, [torch.ones(2, 4)])
    assert not rig.orders
    assert notice in rig.tiers.take_notice()


def test_the_cache_key_changes_with_all_that_the_code_depends_on(built, clock, monkeypatch):
    def key(graph=built, change=lambda variable: variable, rows=4):
        rig = Rig(graph, clock, "always")
        rig.variables = [change(variable) for variable in rig.variables]
        rig.run(rows=rows)
        return rig.orders[0][0].key(rig.device)

    assert key() == key(change=lambda variable: variable + 1) == key(rows=30)
    keys = [key(), key(build(nn.Linear(4, 2))), key(rows=1)]
    keys.append(key(change=lambda variable: variable.t().contiguous().t()))
    monkeypatch.setattr(torch, "__version__", f"{torch.__version__}.1")
    keys.append(key())
    monkeypatch.setattr(CpuDevice, "features", "another processor")
    assert len({*keys, key()}) == 6


@pytest.mark.parametrize(("mode", "quiet_runs"), [("always", 0), ("auto", int(tiers.HOT_SECONDS))])
def test_an_untested_torch_runs_eagerly_and_says_so_when_a_compile_is_due(
    built, clock, monkeypatch, mode, quiet_runs
):
    monkeypatch.setattr(torch, "__version__", "2.130.0")
    rig = Rig(built, clock, mode)
    rig.cached = Way(built.module, clock, 0.1)
    rig.run(quiet_runs)
    assert rig.tiers.take_notice() is None
    rig.run(10)
    assert "runs eagerly: compiling is tested on torch 2.13" in rig.tiers.take_notice()
    assert (rig.orders, rig.cached.calls) == ([], 0)


def recording_rig(built, clock, seconds, error=0.0, eager_seconds=0.001):
    def record(runner, variables, inputs):
        made.append(way := Way(built.module, clock, seconds, error))
        return type("Recording", (), {"nbytes": 100, "__call__": lambda _, x: way(variables, x)})()

    made = []
    return Rig(built, clock, seconds=eager_seconds, recorder=record), made


def test_a_repeated_small_shape_is_recorded_and_again_when_a_variable_moves(built, clock):
    rig, made = recording_rig(built, clock, seconds=0.0002)
    rig.run(20)
    rig.eager.calls = 0
    rig.run(5)
    assert (len(made), rig.eager.calls, rig.tiers.nbytes) == (1, 0, 100)
    rig.variables = [variable + 1 for variable in rig.variables]
    rig.run(20)
    assert (len(made), rig.tiers.nbytes, rig.counters) == (2, 100, {"cuda_graph_swaps": 2})
    rig.tiers.close()
    assert rig.tiers.nbytes == 0


@pytest.mark.parametrize(("seconds", "error"), [(0.001, 0.0), (0.0001, 1.0)])
def test_a_recording_that_is_no_faster_or_is_wrong_is_dropped(built, clock, seconds, error):
    rig, made = recording_rig(built, clock, seconds, error)
    rig.run(40)
    assert (len(made), rig.tiers.nbytes, rig.counters) == (1, 0, {"cuda_graph_rejections": 1})
    rig.device.return_memory.assert_called_once()


def test_a_recording_that_does_not_fit_is_not_made_again_until_there_is_room(built, clock):
    rig, made = recording_rig(built, clock, seconds=0.0002)
    rig.budget = 99
    rig.run(100)
    assert (len(made), rig.tiers.nbytes) == (1, 0)
    rig.device.return_memory.assert_called_once()
    rig.budget = 100
    rig.run(10)
    assert (len(made), rig.tiers.nbytes, rig.counters["cuda_graph_swaps"]) == (2, 100, 1)


def test_a_recording_that_keeps_being_freed_is_made_ever_more_rarely(built, clock):
    rig, made = recording_rig(built, clock, seconds=0.0002)
    for _ in range(30):
        rig.run(10)
        rig.tiers.free_recordings()
    assert len(made) == rig.counters["cuda_graph_evictions"] == 5


def test_long_batches_are_not_recorded_and_recordings_are_bounded(built, clock, monkeypatch):
    monkeypatch.setattr(recordings, "MOST_RECORDINGS", 2)
    slow, made_for_slow = recording_rig(built, clock, 0.0001, eager_seconds=0.1)
    quick, made_for_quick = recording_rig(built, clock, 0.0001)
    for rows in range(2, 6):
        slow.run(12, rows)
        quick.run(12, rows)
    assert (len(made_for_slow), len(made_for_quick)) == (0, 2)


def test_a_graph_that_cannot_be_recorded_is_tried_only_once(built, clock):
    def refuse(*_):
        raise RuntimeError("it reads values on the host")

    rig = Rig(built, clock, seconds=0.001, recorder=refuse)
    for rows in (2, 3):
        rig.run(20, rows)
    assert rig.counters == {"cuda_graph_rejections": 1}


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9, -1e4])
def test_a_masks_huge_entries_do_not_loosen_the_comparison(fill):
    expected = torch.tensor([1.0, fill, fill, fill, float("-inf"), float("nan")])
    assert trials.agree((expected + 1e-6,), (expected,), 1e-4)
    assert not trials.agree((expected + 0.01,), (expected,), 1e-4)


def test_a_batch_of_nans_wins_no_trial_for_a_wrong_build(built, clock):
    rig = Rig(built, clock, "always")
    rig.run()
    rig.deliver(seconds=0.1, error=1.0)
    rig.tiers(rig.variables, [torch.full((4, 4), torch.nan)])
    rig.run()
    assert rig.counters == {"tier_rejections": 1}


@pytest.mark.parametrize(("mode", "orders"), [("always", 1), ("auto", 0)])
def test_always_orders_ahead_the_build_that_batches_will_need(built, clock, mode, orders):
    rig = Rig(built, clock, mode)
    rig.tiers.precompile(rig.variables, [TensorSpec((2, 4), "float32")])
    assert len(rig.orders) == orders
    rig.run()
    assert len(rig.orders) == orders
