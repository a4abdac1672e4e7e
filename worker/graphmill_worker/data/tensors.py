"""A job's tensors as bytes, as blobs, and as torch tensors in the host's memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from msgspec import Struct

from graphmill_models import arrays
from graphmill_models.api.protocol import Work
from graphmill_models.errors import InvalidInput
from graphmill_models.graph.signatures import Port
from graphmill_models.limits import INLINE_BYTES
from graphmill_models.tensors import Shape, Tensor, TensorSpec, byte_size
from graphmill_worker.data.upstream import DamagedBlob, Upstream

Value = Tensor | torch.Tensor
"""An input that is at hand: inline bytes, or a tensor on the host or the device."""


class Job(Struct, gc=False):
    """Work with its inputs at hand. They are never given to a graph that might change them."""

    work: Work
    inputs: Mapping[str, Value]

    @property
    def seed(self) -> int:
        return self.work.id if self.work.seed is None else self.work.seed


def input_bytes(job: Job) -> int:
    return sum(value.nbytes for value in job.inputs.values())


def on_device(
    job: Job,
    ports: Sequence[Port],
    copy_in: Callable[[torch.Tensor], torch.Tensor],
    *,
    only_read: bool = False,
) -> list[torch.Tensor]:
    """One job's inputs, as copies that the graph may change, unless they are `only_read`."""
    copies = []
    for port in ports:
        moved = copy_in(tensor := as_torch(job.inputs[port.name]))
        shared = moved is tensor and not (only_read and tensor.is_contiguous())
        copies.append(moved.clone(memory_format=torch.contiguous_format) if shared else moved)
    return copies


def read_tensor(upstream: Upstream, tenant: str, tensor: Tensor) -> torch.Tensor:
    if tensor.blob is None:
        return as_torch(tensor)
    data = upstream.read(tenant, tensor.blob)
    if len(data) != tensor.nbytes:
        raise DamagedBlob(tensor.blob)
    return from_bytes(data, tensor.dtype, tensor.shape)


def write_tensor(upstream: Upstream, tenant: str, host: torch.Tensor) -> Tensor:
    blob = upstream.write(tenant, to_bytes(host))
    return Tensor(dtype_name(host.dtype), tuple(host.shape), blob=blob)


def as_torch(value: Value) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if value.data is None:
        raise InvalidInput(f"expected the values of a {value.spec} tensor; got none")
    return from_bytes(value.data, value.dtype, value.shape)


def inline(host: torch.Tensor) -> Tensor:
    return Tensor(dtype_name(host.dtype), tuple(host.shape), bytes(to_bytes(host)))


def borrowed(host: torch.Tensor) -> Tensor:
    """Like `inline`, but large data is a view. Nothing may write the tensor until it is stored."""
    if host.nbytes <= INLINE_BYTES:
        return inline(host)
    # A view serves as bytes do, and is a blob by the time that it is reported.
    return Tensor(dtype_name(host.dtype), tuple(host.shape), cast(bytes, to_bytes(host)))


def fit_to_borrow(outputs: list[torch.Tensor], variables: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies the large outputs that are views of a variable, or of something far larger."""

    def is_fit(output: torch.Tensor) -> bool:
        storage = output.untyped_storage()
        return storage.nbytes() <= 2 * output.nbytes and not any(
            not variable.is_mkldnn and variable.untyped_storage().data_ptr() == storage.data_ptr()
            for variable in variables
        )

    return [t if t.nbytes <= INLINE_BYTES or is_fit(t) else t.clone() for t in outputs]


def from_bytes(data: bytes | bytearray | memoryview, dtype: str, shape: Shape) -> torch.Tensor:
    """Shares a writable buffer. A read-only one is copied, since a graph may write its inputs."""
    buffer = memoryview(data)
    if buffer.nbytes != (expected := byte_size(dtype, shape)):
        raise InvalidInput(f"{dtype}{list(shape)} takes {expected} bytes; got {buffer.nbytes}")
    kind = getattr(torch, dtype)
    if not expected:
        return torch.empty(shape, dtype=kind)
    return torch.frombuffer(bytearray(buffer) if buffer.readonly else buffer, dtype=kind).view(
        shape
    )


def to_bytes(tensor: torch.Tensor) -> memoryview:
    """A host tensor's row-major bytes, copied only if it is laid out otherwise."""
    return flat_bytes(row_major(tensor)).numpy().data


def as_array(tensor: torch.Tensor) -> arrays.Array:
    """Any dtype, bfloat16 too. It may share the tensor's memory."""
    return arrays.view(to_bytes(tensor.cpu()), dtype_name(tensor.dtype), tuple(tensor.shape))


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, held so that the memory reads as those values in order."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a dense tensor as `uint8`, on any device."""
    # `reshape` may keep any stride on an axis of one element, which `view` then refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), dtype_name(tensor.dtype))
