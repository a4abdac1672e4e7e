"""Whole jobs through the executor, on fake CUDA tensors that refuse to mix with the host's."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from graphmill_models.api.protocol import Format
from graphmill_worker.batching import guard
from graphmill_worker.devices.cpu import CpuDevice
from tests.worker.harness import ROWS_AND_LENGTH, Store, exported

on_meta = pytest.mark.parametrize("session", ["meta"], indirect=True)
"""Built without CUDA, torch cannot index, overwrite or differentiate a fake CUDA tensor."""


class FakeGpu(CpuDevice, TorchFunctionMode):
    """The host's tensors stay real, since messages are made of their bytes."""

    def __init__(self, target):
        super().__init__()
        self.target, self.fake = torch.device(target), FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        places = [getattr(leaf, "fake_device", leaf) for leaf in leaves]
        on_device = any(isinstance(p, torch.device) and p == self.target for p in places)
        with self.fake if on_device else nullcontext():
            return function(*args, **(kwargs or {}))

    def copy_in(self, tensor):
        if tensor.device == self.target:
            return tensor
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.target
        )

    def copy_out(self, tensors, snapshot=False):
        # Only counts, such as an optimiser's steps, belong on the host.
        assert all(tensor.device == self.target or not tensor.dim() for tensor in tensors)
        return [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in tensors]


class Positions(nn.Module):
    """Makes a tensor that names the CPU, and holds a constant and a buffer that it may write."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)

    def forward(self, x):
        x = x + torch.arange(x.shape[1], device="cpu") * torch.tensor([0.5])
        return self.norm(self.conv(x[:, None, None]))[:, 0, 0]


class Loss(Positions):
    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.fixture(scope="module")
def reader():
    return exported(Positions().eval(), torch.ones(2, 3), dynamic=ROWS_AND_LENGTH)


@pytest.fixture(scope="module")
def learner():
    return exported(Loss(), torch.ones(2, 3))


@pytest.fixture
def session(request):
    store = Store()
    with FakeGpu(getattr(request, "param", "cuda:0")) as device:
        executor = store.executor(device=device)
        executor._computing.submit(device.__enter__).result()  # A mode holds for one thread.
        yield store.session(executor)


def test_an_input_that_is_left_on_the_host_fails_the_job(session, reader, monkeypatch):
    copy_in = FakeGpu.copy_in
    monkeypatch.setattr(FakeGpu, "copy_in", lambda gpu, t: t if t.dim() == 2 else copy_in(gpu, t))
    [outcome] = session.add(reader).submit(torch.ones(2, 3)).outcomes
    assert "two devices" in outcome.error.error


@pytest.mark.parametrize("precision", ["exact", "bf16"])
def test_a_job_runs_on_the_gpu_in_each_format(session, reader, precision):
    graph = session.add(reader, precision=precision)
    assert graph.run(torch.ones(2, 3)).shape == (2, 3)
    session.change_formats({"conv.weight": Format("channels_last", "float32")})
    assert graph.run(torch.ones(1, 5)).shape == (1, 5)


@on_meta
def test_jobs_are_joined_padded_split_and_checked_on_the_device(session, reader, monkeypatch):
    # A fake tensor has no values in which to look for a row that differs.
    monkeypatch.setattr(guard, "_last_distinct_row", lambda inputs: len(inputs[0]) - 1)
    graph = session.add(reader, max_batch=4, pad={"x": 0})
    shapes = [(1, 3), (2, 5), (9, 4)]
    assert [answer.shape for answer in graph.map(*map(torch.ones, shapes))] == shapes
    assert session.executor.counters()["guard_runs"]


@on_meta
def test_steps_checkpoints_and_replay_keep_the_optimizer_on_the_device(session, learner, reader):
    train = session.add(learner, optimizer={"name": "AdamW"}, accumulate=2, clip_norm=1.0)
    batches = [torch.ones(2, 3)] * 3
    train.map(*batches)
    session.checkpoint()
    train.map(*batches)
    session.executor.release(session.executor.contexts()[0].key)
    train.map(*batches)
    assert session.executor.counters()["replayed_writes"] == 3
    assert session.add(reader, precision="bf16").run(torch.ones(2, 3)).shape == (2, 3)
