"""A run captured as a CUDA graph, with a memory pool of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from graphmill_worker.devices.interface import Outputs, Runner
from graphmill_worker.torch_internals import abandon_capture, free_cublas_workspaces


class CudaGraph:
    """It reads the variables where they lay, so it sees writes made in place."""

    def __init__(
        self, runner: Runner, variables: Sequence[torch.Tensor], slots: list[torch.Tensor]
    ) -> None:
        """Captures on the stream in use. Each replay copies its inputs into `slots`."""
        _rehearse(runner, variables, slots)
        self._slots = slots
        self._graph = torch.cuda.CUDAGraph()
        before = torch.cuda.memory_reserved()
        with _capturing(self._graph):
            self._outputs = runner(variables, slots)
        pool = max(torch.cuda.memory_reserved() - before, 0)
        self.nbytes = pool + sum(slot.nbytes for slot in slots)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Outputs:
        with torch.inference_mode():
            for slot, tensor in zip(self._slots, inputs, strict=True):
                slot.copy_(tensor)
            self._graph.replay()
        # The next replay overwrites them, while a chained job may still hold these.
        return tuple(output.clone() for output in self._outputs)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Not `torch.cuda.graph`, which empties the caches, and keeps its stream if capture fails."""
    pool = torch.cuda.graph_pool_handle()
    # Destroying any graph frees its stream's workspace, so each needs one in its own pool.
    free_cublas_workspaces()
    # The mode lets another thread go on copying.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            abandon_capture(graph, pool)
            _reset_generator()
            raise
        finally:
            free_cublas_workspaces()


def _reset_generator() -> None:
    """After a broken capture, torch's generator may refuse to draw until one has ended."""
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    empty.capture_end()


def _rehearse(
    runner: Runner, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> None:
    """Warms the libraries up on this stream, and refuses a run that capture would choke on."""
    # As an error, because a warning from `torch.ops` or from compiled code never reaches Python.
    # The mode is the process's, but the other task's copies wait only on events, which it allows.
    torch.cuda.set_sync_debug_mode("error")
    try:
        runner(variables, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
