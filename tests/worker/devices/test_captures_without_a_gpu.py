"""A capture's pool, against a simulation of how each release of torch counts its users."""

import gc

import pytest
import torch

from graphmill_worker.devices.cuda_graphs import CudaGraph
from graphmill_worker.torch_internals import TESTED_RELEASES

POOL = (0, 1)


class Allocator:
    def __init__(self):
        self.users, self.allocating = 0, False

    def end(self, device, pool):
        if not self.allocating:
            raise RuntimeError("not currently recording to this pool")
        self.allocating = False

    def release(self, device, pool):
        self.users -= 1


def simulate(monkeypatch, release, breaks_at):
    allocator = Allocator()

    class Graph:
        has_pool = has_ended = False

        def capture_begin(self, pool=None, capture_error_mode=None):
            if pool:
                self.has_pool, allocator.allocating, allocator.users = True, True, 1

        def capture_end(self):
            for stage in ("stream", "graph", "instance") if self.has_pool else ():
                allocator.allocating &= stage == "stream"
                self.has_ended = stage == "instance"
                if stage == breaks_at:
                    raise RuntimeError(f"the capture broke at its {stage}")

        def pool(self):
            if not self.has_ended:
                raise RuntimeError("no capture has ended")
            return POOL

        def reset(self):
            if self.has_ended or (self.has_pool and release != "2.13"):
                allocator.allocating = False
                allocator.release(0, POOL)
            self.has_pool = self.has_ended = False

        __del__ = reset

    monkeypatch.setattr(torch, "__version__", f"{release}.0")
    for name, stand_in in {
        "cuda.CUDAGraph": Graph,
        "cuda.graph_pool_handle": lambda: POOL,
        "cuda.current_device": lambda: 0,
        "cuda.memory_reserved": lambda: 0,
        "cuda.set_sync_debug_mode": lambda mode: None,
        "_C._cuda_clearCublasWorkspaces": lambda: None,
        "_C._cuda_endAllocateToPool": allocator.end,
        "_C._cuda_releasePool": allocator.release,
    }.items():
        monkeypatch.setattr(f"torch.{name}", stand_in, raising=False)
    return allocator


@pytest.mark.parametrize("release", TESTED_RELEASES)
@pytest.mark.parametrize("breaks_at", ["stream", "graph", "instance"])
def test_a_broken_capture_releases_its_pool_exactly_once(monkeypatch, release, breaks_at):
    allocator = simulate(monkeypatch, release, breaks_at)
    with pytest.raises(RuntimeError, match=f"broke at its {breaks_at}"):
        CudaGraph(lambda _, inputs: (inputs[0] + 1,), [], [torch.ones(2)])
    gc.collect()
    assert (allocator.users, allocator.allocating) == (0, False)
