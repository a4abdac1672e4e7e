"""Tensors on their way to and from the scheduler: inline when small, else as blobs."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from time import monotonic

import numpy as np

from graphmill.transport.links import BackgroundTask, Link, run_blocking
from graphmill.transport.values import Arrays
from graphmill_models import limits
from graphmill_models.api.blobs import OFFER, Offer
from graphmill_models.arrays import Array, numpy_dtype, raw
from graphmill_models.tensors import Digest, Tensor, Tensors, byte_size, digest

Blobs = dict[Digest, bytes | memoryview]
Reader = Callable[[], memoryview]

_ASK_FIRST_BYTES = 4 * limits.MIB
"""Before uploading this much, it pays to ask which blobs the scheduler already has."""
_PARALLEL_UPLOADS = 4
_TRUST_SECONDS = 30.0
"""An offer is then made again, since deleting a session frees its blobs even if they are held."""


def to_tensor(array: Array, dtype: str, blobs: Blobs, inline: int = limits.INLINE_BYTES) -> Tensor:
    """Adds to `blobs` what must be uploaded before the tensor is used."""
    if array.nbytes <= inline:
        return Tensor(dtype, array.shape, array.tobytes())
    byte_size(dtype, array.shape)
    data = raw(array)
    blobs[name := digest(data)] = data
    return Tensor(dtype, array.shape, blob=name)


async def upload(link: Link, blobs: Blobs) -> None:
    """Uploads jobs' inputs, a few at a time, since each waits for the scheduler's disk."""
    large = len(blobs) > _PARALLEL_UPLOADS or sum(map(len, blobs.values())) >= _ASK_FIRST_BYTES
    todo = await _missing(link, list(blobs)) if large else list(blobs)

    async def upload_each(names: list[Digest]) -> None:
        for name in names:
            await link.upload(name, blobs[name])

    shares = [todo[at::_PARALLEL_UPLOADS] for at in range(min(_PARALLEL_UPLOADS, len(todo)))]
    others = [BackgroundTask(link, upload_each(share)) for share in shares[1:]]
    await upload_each(shares[0] if shares else [])
    for other in others:
        await other.join()


async def upload_lazily(link: Link, readers: Mapping[str, Reader]) -> dict[str, Digest]:
    """Uploads those that the scheduler lacks, holding one in memory at a time."""
    digests = await link.offload(lambda: {name: digest(read()) for name, read in readers.items()})
    by_digest = {digests[name]: read for name, read in readers.items()}
    unsent = list(by_digest)
    while unsent:
        asked, missing = monotonic(), await _missing(link, unsent)
        for name in missing:
            await link.upload(name, await link.offload(by_digest[name]))
        slow = missing and monotonic() - asked > _TRUST_SECONDS
        unsent = sorted(set(unsent) - set(missing)) if slow else []
    return digests


async def _missing(link: Link, digests: list[Digest]) -> list[Digest]:
    missing: list[Digest] = []
    while digests:
        reply = await link.call(OFFER, Offer(digests[: limits.JOBS_PER_REQUEST]))
        missing += sorted(set(reply.digests) - set(reply.unchecked))
        digests = reply.unchecked + digests[limits.JOBS_PER_REQUEST :]
    return missing


async def fetch(link: Link, tensors: Tensors) -> Arrays:
    """Writable arrays, each with memory of its own."""
    arrays = {}
    for name, tensor in tensors.items():
        data = await link.download(tensor.blob) if tensor.blob else bytearray(tensor.data or b"")
        arrays[name] = np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), data)
    return arrays


class StoredArrays(Mapping[str, Array]):
    """Arrays that stay on the scheduler. Each look-up downloads one, and blocks meanwhile."""

    def __init__(self, link: Link, listing: Callable[[], Tensors]) -> None:
        self._link = link.blocking()
        self._listing = listing

    @cached_property
    def _tensors(self) -> Tensors:
        return self._listing()

    def __getitem__(self, name: str) -> Array:
        return run_blocking(fetch(self._link, {name: self._tensors[name]}))[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} stored arrays>"
