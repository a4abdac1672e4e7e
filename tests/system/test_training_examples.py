"""The LoRA sweep and the reinforcement-learning loop of `examples/`."""

import runpy
from pathlib import Path
from statistics import mean

import pytest
from safetensors.torch import load_file

from tests import pretrained
from tests.generators import save_generator

pytestmark = pytest.mark.slow


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))


def test_the_sweep_finds_a_rate_that_learns_and_stores_its_base_once(fleet, tmp_path):
    sweep = example("lora_sweep.py")
    pretrained.available(sweep["MODEL"])
    fleet.start_scheduler(), fleet.start_worker()
    losses = sweep["main"](fleet.client, path=tmp_path / "adapter.safetensors")
    assert min(losses.values()) < 0.7 * losses[1e-5]
    assert sum(v.nbytes for v in load_file(tmp_path / "adapter.safetensors").values()) < 2**20
    base = fleet.client.session("sweep").graph("evaluate").info().bytes
    assert base < fleet.client.tenants()[0].stored_bytes < 1.2 * base


def test_the_reward_rises_through_a_workers_kill(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "cache"))
    name = save_generator(tmp_path / "model", initializer_range=0.02)
    fleet.start_scheduler(), fleet.start_worker()
    rewards = []
    for reward in example("reinforce.py")["learn"](fleet.client, name, rounds=40, lr=1e-2):
        rewards.append(reward)
        if len(rewards) == 10:
            killed = fleet.kill_worker_process()
    assert mean(rewards[:5]) < 0.2 < 0.6 < mean(rewards[-5:])
    assert killed.id not in [worker.id for worker in fleet.workers()]
    info = fleet.client.session("reinforce").info()
    assert info.drift is None
    assert fleet.client.session("reinforce").checkpoint().step == 40
