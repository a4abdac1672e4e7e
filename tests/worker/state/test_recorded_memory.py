"""A graph's CUDA graphs under the memory budget, on a device that pretends to record."""

import weakref
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from graphmill_models.limits import KIB
from graphmill_worker.builds import recordings, trials
from graphmill_worker.builds.tiers import Tiers
from graphmill_worker.devices.cpu import CpuDevice
from tests.worker.harness import Store, exported

WEIGHT, RECORDING = 16 * KIB, 100 * KIB


class Replay:
    nbytes = RECORDING

    def __init__(self, runner, variables):
        self.runner, self.variables = runner, variables

    def __call__(self, inputs):
        return self.runner(self.variables, inputs)


class Recorder(CpuDevice):
    def __init__(self):
        super().__init__()
        self.alive, self.reserved = weakref.WeakSet(), 0

    def recorder(self, runner, variables, inputs):
        self.alive.add(recording := Replay(runner, variables))
        self.reserved += RECORDING
        return recording

    def return_memory(self):
        self.reserved = RECORDING * len(self.alive)


@cache
def linear():
    return exported(nn.Linear(64, 64, bias=False), torch.ones(2, 64))


class Rig:
    def __init__(self, budget):
        self.store, self.device = Store(), Recorder()
        self.executor = self.store.executor(budget, self.device)

    def add(self):
        """Gives a function that checks jobs of so many rows, in a session of its own."""
        session, weight = self.store.session(self.executor), torch.randn(64, 64)
        graph = session.add(linear(), compile="auto")
        session.assign(weight=weight)

        def run(rows, times=1):
            for x in torch.randn(times, rows, 64):
                assert_close(graph.run(x), x @ weight.T)

        return run

    def held(self):
        """What the contexts say, and what the device has not had back of the recordings."""
        return sum(context.bytes for context in self.executor.contexts()), self.device.reserved


@pytest.fixture(autouse=True)
def any_speed_will_do(monkeypatch):
    monkeypatch.setattr(trials, "LEAST_GAIN", 0)
    monkeypatch.setattr(recordings, "SMALL_SECONDS", float("inf"))
    monkeypatch.setattr("graphmill_worker.builds.tiers.HOT_SECONDS", float("inf"))


def test_recordings_take_only_the_room_that_is_free_and_evict_nobody():
    rig = Rig(budget=300 * KIB)
    neighbour, run = rig.add(), rig.add()
    neighbour(2)
    for rows in range(2, 7):
        run(rows, times=15)
    assert rig.held() == (2 * WEIGHT + 2 * RECORDING, 2 * RECORDING)
    assert "evictions" not in rig.executor.counters()


def test_a_graphs_own_recordings_make_way_for_its_large_input_and_come_back():
    rig = Rig(budget=300 * KIB)
    run = rig.add()
    run(2, times=15)
    run(3, times=15)
    run(1024)
    assert rig.held() == (WEIGHT, 0)
    run(2, times=30)
    assert rig.held() == (WEIGHT + RECORDING, RECORDING)


def test_recordings_go_before_any_session_does():
    rig = Rig(budget=130 * KIB)
    rig.add()(2, times=15)
    assert rig.held() == (WEIGHT + RECORDING, RECORDING)
    rig.add()(2)
    assert rig.held() == (2 * WEIGHT, 0)


def test_a_device_that_runs_out_gets_back_the_recordings_of_the_running_graph(monkeypatch):
    def call(tiers, variables, inputs):
        if rig.device.reserved and len(inputs[0]) > 2:
            raise torch.OutOfMemoryError("tried to allocate 2 GiB")
        return real(tiers, variables, inputs)

    rig, real = Rig(budget=300 * KIB), Tiers.__call__
    monkeypatch.setattr(Tiers, "__call__", call)
    neighbour, run = rig.add(), rig.add()
    neighbour(2)
    run(2, times=15)
    run(9)
    assert rig.held() == (2 * WEIGHT, 0)
