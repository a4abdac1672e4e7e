"""Tensors as they travel and are stored: a dtype, a shape, and row-major little-endian bytes."""

import hashlib
import math
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_models.patterns import matching

ITEM_BYTES = {
    "bool": 1,
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "uint64": 8,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
"""Every dtype, under the name that torch and NumPy (with ml_dtypes) both give it."""

Shape = tuple[int, ...]
Digest = Annotated[
    str, Meta(max_length=64), matching(r"^[0-9a-f]{64}$", "a SHA-256, as 64 lower-case hex digits")
]
"""The SHA-256 of a blob, which is also its name."""


def digest(data: bytes | memoryview) -> Digest:
    return hashlib.sha256(data).hexdigest()


def byte_size(dtype: str, shape: Shape) -> int:
    """The size of such a tensor. Refuses an unknown dtype and a shape that is past the limits."""
    if dtype not in ITEM_BYTES:
        raise InvalidInput(f"unknown dtype {dtype!r}; expected one of {', '.join(ITEM_BYTES)}")
    if len(shape) > limits.TENSOR_RANK:
        raise InvalidInput(f"a tensor has at most {limits.TENSOR_RANK} axes; got {len(shape)}")
    if shape and min(shape) < 0:
        raise InvalidInput(f"sizes cannot be negative; got shape {list(shape)}")
    if math.prod(filter(None, shape)) * ITEM_BYTES[dtype] > limits.TENSOR_BYTES:
        raise InvalidInput(
            f"a tensor holds at most {limits.size_text(limits.TENSOR_BYTES)}; "
            f"got {dtype}{list(shape)}"
        )
    return math.prod(shape) * ITEM_BYTES[dtype]


class TensorSpec(Struct, frozen=True):
    """A shape and a dtype, without values."""

    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Output(Struct, frozen=True, tag="output"):
    """A job's named output, standing in for a tensor that may not exist yet."""

    job: str
    name: str


class Tensor(Struct, frozen=True, omit_defaults=True, gc=False, tag="tensor"):
    """Values held either inline, in `data`, or in the blob that `blob` names."""

    dtype: str
    shape: Shape
    data: bytes | None = None
    blob: Digest | None = None
    origin: Output | None = None
    """Set on a chained input, so that the worker that made it can take it from the device."""

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.shape)


Tensors = dict[str, Tensor]


def blob_sizes(tensors: Iterable[Tensor]) -> dict[Digest, int]:
    """The blobs that these tensors name, with the size that each must have."""
    return {tensor.blob: tensor.nbytes for tensor in tensors if tensor.blob}
