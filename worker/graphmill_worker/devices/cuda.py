"""A GPU behind the device interface: pinned staging, copy streams, events and CUDA graphs.

Two rules keep the streams safe. A copy has finished when its call returns, so its result is
good on any stream. And every other stream of work forks from the default one and joins it again.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from graphmill_models.errors import Unavailable
from graphmill_models.limits import MIB
from graphmill_worker.data.tensors import flat_bytes, row_major
from graphmill_worker.devices.cpu import host_features
from graphmill_worker.devices.interface import (
    Device,
    DevicePoisoned,
    Outputs,
    Recording,
    Runner,
    Stream,
    TimingEvent,
)
from graphmill_worker.torch_internals import free_cublas_workspaces, stop_allocating_to_pool

STAGING_BYTES = 8 * MIB
STAGING_BUFFERS = 4

_EXHAUSTED = ("out of memory", "_STATUS_ALLOC_FAILED", "ALLOCATION_FAILED")
"""How the driver, cuBLAS and cuDNN say it, when they allocate past torch's allocator."""


class CudaDevice(Device):
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise Unavailable(
                f"torch {torch.__version__} finds no CUDA device. Check the driver and that this "
                "torch was built with CUDA, or use --devices cpu"
            )
        self.target = torch.device("cuda", 0)
        self.arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
        free, self.memory_bytes = torch.cuda.mem_get_info()
        # Of what others leave on a shared GPU, less room for activations and workspaces.
        self.default_budget = free * 3 // 4
        self.recorder = self._record
        use_exact_kernels()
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
                raise DevicePoisoned(f"the GPU's context is lost: {reason}") from error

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
                return _CudaGraph(runner, variables, slots)


def use_exact_kernels() -> None:
    """By default cuDNN rounds float32 to TF32, and may pick kernels that a replay cannot repeat."""
    # The environment can turn it on for matmuls too.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True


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


class _CudaGraph:
    """A captured run. It reads the variables where they lay, so it sees writes made in place."""

    def __init__(
        self, runner: Runner, variables: Sequence[torch.Tensor], slots: list[torch.Tensor]
    ) -> None:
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
            _leave_capture(pool)
            raise
        finally:
            free_cublas_workspaces()


def _leave_capture(pool: tuple[int, int]) -> None:
    """After a broken capture, torch's allocator and generator may both think that it goes on.

    The one would then never reuse an uploaded tensor's memory, and the other refuse to draw.
    """
    with suppress(RuntimeError):
        stop_allocating_to_pool(pool)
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
