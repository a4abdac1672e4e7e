"""What a peer's processes are told to serve, and the encoding for those that have none."""

import os
import warnings
from typing import Self

import msgspec
import numpy as np

from benchmarks.models import Array, Inputs

VARIABLE = "BENCHMARK_SETUP"

_decoder = msgspec.msgpack.Decoder(dict[str, tuple[str, tuple[int, ...], memoryview]])

# No model here writes to its inputs, so they need no copy.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class Setup(msgspec.Struct, frozen=True):
    model: str
    device: str
    batch: int
    """The most requests to join. With 1, nothing waits for company."""
    wait_ms: int
    port: int
    folder: str
    rows: int = 0
    """The most texts to compute at once, for a peer that sorts the requests that it has joined."""

    @classmethod
    def from_environment(cls) -> Self:
        return msgspec.json.decode(os.environ[VARIABLE], type=cls)


def pack(job: Inputs) -> bytes:
    """Raw tensor bytes in MessagePack. A reply is bare float32 bytes."""
    return msgspec.msgpack.encode({k: (a.dtype.str, a.shape, a.tobytes()) for k, a in job.items()})


def unpack(body: bytes) -> Inputs:
    fields = _decoder.decode(body).items()
    return {
        name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in fields
    }


def read_reply(body: bytes) -> Array:
    return np.frombuffer(body, np.float32)
