"""The one interface behind which a CPU and a GPU differ."""

import ctypes
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import torch

from graphmill_models.errors import Error
from graphmill_worker.devices.attention import Attention, Span

Stream = Any
"""Whatever the device's `new_stream` gave. `None` stands for the one in use."""

Layer = Literal["linear", "convolution", "step"]
"""The last is a linear layer in generation, whose few rows never repay rearranging a weight."""

Outputs = tuple[torch.Tensor, ...]
Runner = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Outputs]
"""One way to run a graph, given its variables and its inputs."""

Culprit = Literal["job", "hardware", "unknown"]
"""Whose fault it is that a device was lost."""

_HOST_EXHAUSTED = ("DefaultCPUAllocator: can't allocate", "not enough memory", "std::bad_alloc")


class DevicePoisoned(Error):
    """Nothing more can run in this process, which must exit and be replaced."""

    def __init__(self, message: str, culprit: Culprit = "unknown") -> None:
        super().__init__(message)
        self.culprit = culprit


class TimingEvent(Protocol):
    def record(self, stream: Stream) -> None: ...

    def seconds_until(self, stop: Any) -> float:
        """Waits for both events to be reached."""


class Recording(Protocol):
    """A run that the device can repeat on other inputs of the same shapes, without Python."""

    nbytes: int

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Outputs: ...


class RunRecorder(Protocol):
    def __call__(
        self, runner: Runner, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Recording: ...


class Device(ABC):
    target: torch.device
    arch: str
    memory_bytes: int
    default_budget: int
    recorder: RunRecorder | None = None
    """Set on a device that can record runs."""
    step_tokens: int
    """How many tokens of prompts one step of generation reads, while answers wait for it."""
    weights_per_call: int | None = None
    """How many weights one position gets through in the time that calling an operator takes.

    Set on a device where that is so few that calls are cheaper than padding.
    """

    @property
    @abstractmethod
    def features(self) -> str:
        """Native code that was compiled for one device runs on another with equal features."""

    @abstractmethod
    def new_event(self) -> TimingEvent: ...

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def using(self, stream: Stream) -> AbstractContextManager[None]:
        """Puts this thread's work on a stream, in order with the work before and after it."""

    @abstractmethod
    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on this device: itself, if it is there. Safe while another thread computes."""

    @abstractmethod
    def copy_out(
        self, tensors: Sequence[torch.Tensor], snapshot: bool = False
    ) -> list[torch.Tensor]:
        """Row-major host tensors. Only a `snapshot` is sure to share no memory with its source."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the work on the stream in use."""

    @abstractmethod
    def check(self, error: BaseException) -> None:
        """Raises `DevicePoisoned` if the device is of no more use after this error."""

    @abstractmethod
    def attention(self, spans: Sequence[Span]) -> Attention:
        """For every layer of one step of generation. Spans of one query come first, by length."""

    def packs(self, layer: Layer, dtype: str) -> bool:
        """Whether such layers in this dtype run faster on weights that are held packed."""
        return False

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        return isinstance(error, RuntimeError) and any(s in str(error) for s in _HOST_EXHAUSTED)

    def return_memory(self) -> None:
        """Gives the system what destroyed contexts held. Too slow to call for every job."""
        # An fx module is a reference cycle, and glibc keeps freed pages until it is asked.
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
