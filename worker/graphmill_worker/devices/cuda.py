"""A GPU behind the device interface: pinned staging, copy streams, events and CUDA graphs.

Two rules keep the streams safe. A copy has finished when its call returns, so its result is
good on any stream. And every other stream of work forks from the default one and joins it again.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from graphmill_models.errors import Unavailable
from graphmill_models.limits import MIB
from graphmill_worker.data.tensors import flat_bytes, row_major
from graphmill_worker.devices.attention import Attention, PaddedAttention, Span
from graphmill_worker.devices.cpu import host_features
from graphmill_worker.devices.cuda_graphs import CudaGraph
from graphmill_worker.devices.drivers import why_unusable
from graphmill_worker.devices.interface import (
    Culprit,
    Device,
    DevicePoisoned,
    Recording,
    Runner,
    Stream,
    TimingEvent,
)
from graphmill_worker.devices.varlen import PADDED_TOKENS, VariableLengthAttention
from graphmill_worker.torch_internals import free_cublas_workspaces

STAGING_BYTES = 8 * MIB
STAGING_BUFFERS = 4
_FIRST_WITH_FLASH_ATTENTION = 80

_EXHAUSTED = ("out of memory", "_STATUS_ALLOC_FAILED", "ALLOCATION_FAILED")
"""How the driver, cuBLAS and cuDNN say it, when they allocate past torch's allocator."""


class CudaDevice(Device):
    step_tokens = 4096

    def __init__(self) -> None:
        self.target = torch.device("cuda", 0)
        choose_kernels()
        if failure := _try_kernels(self.target):
            raise Unavailable(f"{why_unusable(failure)}. Or name others, as in --devices cpu")
        self.arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
        free, self.memory_bytes = torch.cuda.mem_get_info()
        # Of what others leave on a shared GPU, less room for activations and workspaces.
        self.default_budget = free * 3 // 4
        self.recorder = self._record
        self._uploads, self._downloads = _Staging(), _Staging()
        self._capture_stream = _reserved_stream()

    @property
    def features(self) -> str:
        return f"{self.arch} cuda {torch.version.cuda} {host_features()}"

    def new_event(self) -> TimingEvent:
        return _CudaEvent()

    def new_stream(self) -> Stream:
        return torch.cuda.Stream()  # type: ignore[no-untyped-call]

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        if stream is None:
            yield
            return
        outer = torch.cuda.current_stream()
        stream.wait_stream(outer)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            outer.wait_stream(stream)

    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            return tensor
        if not tensor.is_contiguous(memory_format=torch.channels_last):
            tensor = tensor.contiguous()
        placed = self._uploads.upload(tensor.detach().resolve_conj().resolve_neg(), self.target)
        # Its memory is the upload stream's, which may not reuse it while compute still reads it.
        for stream in {torch.cuda.current_stream(), torch.cuda.default_stream()}:
            placed.record_stream(stream)
        return placed

    def copy_out(
        self, tensors: Sequence[torch.Tensor], snapshot: bool = False
    ) -> list[torch.Tensor]:
        sources = [row_major(tensor) for tensor in tensors]
        copies = iter(self._downloads.download([tensor for tensor in sources if tensor.is_cuda]))
        return [next(copies) if t.is_cuda else t.clone() if snapshot else t for t in sources]

    def attention(self, spans: Sequence[Span]) -> Attention:
        if int(self.arch.removeprefix("sm_")) < _FIRST_WITH_FLASH_ATTENTION:
            return PaddedAttention(spans, self.target, PADDED_TOKENS)
        return VariableLengthAttention(spans, self.target)

    def synchronize(self) -> None:
        # Waiting for the whole device would break another thread's capture of a CUDA graph.
        torch.cuda.current_stream().record_event().synchronize()

    def check(self, error: BaseException) -> None:
        if isinstance(error, DevicePoisoned):
            raise error
        # Messages do not tell a sticky error from a passing one. Only a sticky one comes again.
        try:
            self.synchronize()
        except RuntimeError as again:
            if not self.is_out_of_memory(again):
                reason = str(again).partition("\n")[0]
                message = f"the GPU's context is lost: {reason}"
                raise DevicePoisoned(message, _culprit(reason)) from error

    def is_out_of_memory(self, error: BaseException) -> bool:
        if super().is_out_of_memory(error):
            return True
        return isinstance(error, RuntimeError) and any(s in str(error) for s in _EXHAUSTED)

    def return_memory(self) -> None:
        super().return_memory()
        free_cublas_workspaces()
        torch.cuda.empty_cache()

    def _record(
        self, runner: Runner, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Recording:
        with torch.inference_mode():
            # Cloned on the caller's stream, which is where each replay fills them.
            slots = [tensor.clone() for tensor in inputs]
            with self.using(self._capture_stream):
                return CudaGraph(runner, variables, slots)


def choose_kernels() -> None:
    """Torch's defaults suit one model on one shape. A worker serves many, and must be exact."""
    # By default cuDNN rounds float32 to TF32, and the environment can turn that on for matmuls.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    # On sm_90 and sm_100 torch prefers cuDNN's attention, which builds a plan for each new shape.
    # Batches of uneven text have thousands. The flash and memory-efficient kernels need no plan.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _culprit(reason: str) -> Culprit:
    """By CUDA's words for a lost context. An illegal address or a failed launch may be either's."""
    if "device-side assert" in reason:
        return "job"
    is_hardware = "uncorrectable ECC error" in reason or "uncorrectable NVLink error" in reason
    return "hardware" if is_hardware else "unknown"


def _try_kernels(target: torch.device) -> str | None:
    """What goes wrong, if anything. Torch opens a GPU that it has no kernels for, and only warns.

    Its own kernels, cuBLAS and cuDNN each support their own range of GPUs, so each is tried.
    """
    if not torch.cuda.is_available():
        return "it finds no CUDA device"
    on_host = torch.arange(64.0).remainder(5).view(8, 8)

    def compute(x: torch.Tensor) -> torch.Tensor:
        return torch.conv2d((x + 1).mm(x)[None, None], x[None, None, :2, :2]).cpu()

    try:
        is_right = torch.allclose(compute(on_host.to(target)), compute(on_host), rtol=1e-3)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0]
    return None if is_right else "it gives a wrong answer to a small product"


def _reserved_stream() -> torch.cuda.Stream:
    # Torch deals streams in turn from one pool for each priority. Jobs' streams come from the
    # other pool, so however many they are, none is ever the same stream as this one.
    return torch.cuda.Stream(priority=-1)  # type: ignore[no-untyped-call]


class _CudaEvent:
    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]

    def record(self, stream: Stream) -> None:
        self._event.record(stream)

    def seconds_until(self, stop: "_CudaEvent") -> float:
        self._event.synchronize()
        stop._event.synchronize()
        return float(self._event.elapsed_time(stop._event)) / 1000


class _Staging:
    """One direction's stream and pinned buffers. The host fills one while another is on the bus."""

    def __init__(self) -> None:
        self._stream = _reserved_stream()
        self._lock = threading.Lock()
        self._buffers = itertools.cycle([_staging_buffer() for _ in range(STAGING_BUFFERS)])

    def upload(self, tensor: torch.Tensor, target: torch.device) -> torch.Tensor:
        with self._lock, torch.cuda.stream(self._stream):
            placed = torch.empty_like(tensor, device=target)
            for source, destination in _chunks(tensor, placed):
                buffer, idle = next(self._buffers)
                idle.synchronize()
                destination.copy_(buffer[: len(source)].copy_(source), non_blocking=True)
                idle.record(self._stream)
            self._stream.record_event().synchronize()
        return placed

    def download(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
        in_flight: deque[tuple[torch.cuda.Event, torch.Tensor, torch.Tensor]] = deque()

        def land_oldest() -> None:
            arrived, staged, destination = in_flight.popleft()
            arrived.synchronize()
            destination.copy_(staged)

        computed = torch.cuda.current_stream().record_event()
        with self._lock, torch.cuda.stream(self._stream):
            self._stream.wait_event(computed)
            for source, destination in itertools.chain(*map(_chunks, tensors, copies)):
                if len(in_flight) == STAGING_BUFFERS:
                    land_oldest()
                buffer, arrived = next(self._buffers)
                staged = buffer[: len(source)].copy_(source, non_blocking=True)
                arrived.record(self._stream)
                in_flight.append((arrived, staged, destination))
            while in_flight:
                land_oldest()
        # Even with nothing to copy, a job's asynchronous error must surface in that job.
        computed.synchronize()
        return copies


def _staging_buffer() -> tuple[torch.Tensor, torch.cuda.Event]:
    """Pinned memory, with the event that marks the end of the last copy through it."""
    memory = torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
    return memory, torch.cuda.Event()  # type: ignore[no-untyped-call]


def _chunks(
    source: torch.Tensor, destination: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching pieces of the memory of two dense tensors, each of which fits a buffer."""
    if source.numel():
        pieces = (torch.split(flat_bytes(t), STAGING_BYTES) for t in (source, destination))
        yield from zip(*pieces, strict=True)
