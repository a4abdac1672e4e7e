"""The host's own processor behind the device interface."""

import ctypes
import platform
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil
import torch

from graphmill_models.limits import GIB, MIB
from graphmill_worker.data.tensors import row_major
from graphmill_worker.devices.attention import Attention, PaddedAttention, Span
from graphmill_worker.devices.interface import Device, Layer, Stream, TimingEvent
from graphmill_worker.devices.packing import packing_pays

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GATHERED_TOKENS = 1024
"""About as many as stay in the processor's cache until the kernel reads them."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class _ClockEvent:
    __slots__ = ("at",)

    def record(self, stream: Stream) -> None:
        self.at = time.perf_counter()

    def seconds_until(self, stop: "_ClockEvent") -> float:
        return stop.at - self.at


class CpuDevice(Device):
    """Work is finished when its call returns, so streams and copies have nothing to do."""

    step_tokens = 256
    weights_per_call = 200_000

    def __init__(self) -> None:
        self.target = torch.device("cpu")
        self.arch = platform.machine().lower()
        self.memory_bytes = _host_memory()
        # The rest is for activations, and for whatever else runs on the box.
        self.default_budget = self.memory_bytes // 2

    @property
    def features(self) -> str:
        return host_features()

    def new_event(self) -> TimingEvent:
        return _ClockEvent()

    def new_stream(self) -> Stream:
        return object()

    def using(self, stream: Stream) -> AbstractContextManager[None]:
        return nullcontext()

    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def copy_out(
        self, tensors: Sequence[torch.Tensor], snapshot: bool = False
    ) -> list[torch.Tensor]:
        if snapshot:
            tensors = [t.detach().clone(memory_format=torch.contiguous_format) for t in tensors]
        return [row_major(tensor) for tensor in tensors]

    def attention(self, spans: Sequence[Span]) -> Attention:
        return PaddedAttention(spans, self.target, _GATHERED_TOKENS)

    def packs(self, layer: Layer, dtype: str) -> bool:
        return packing_pays(layer, dtype)

    def seed(self, seed: int) -> None:
        # torch.manual_seed takes a stack trace for each kind of accelerator that is not there.
        torch.default_generator.manual_seed(seed)

    def synchronize(self) -> None:
        pass

    def check(self, error: BaseException) -> None:
        pass


def host_features() -> str:
    """Inductor compiles for the very instruction set and C library that it finds."""
    found = torch.cpu.get_capabilities()
    instructions = sorted(name for name, present in found.items() if present is True)
    return " ".join([platform.system(), platform.machine(), *platform.libc_ver(), *instructions])


def keep_freed_pages() -> None:
    """Makes glibc reuse the memory of activations, as torch's own allocator does on a GPU.

    By default it unmaps each large tensor, and the next one faults its pages in again.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, 256 * MIB):
        mallopt(_M_TRIM_THRESHOLD, GIB)
        # Only the main arena can hold blocks this large, so new threads must use that one.
        mallopt(_M_ARENA_MAX, 1)


def _host_memory() -> int:
    texts = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])
