"""Makes a request's tensors, and keeps the large ones out of memory and SQL by storing blobs."""

import hashlib

from graphmill_models import limits
from graphmill_models.tensors import Shape, Tensor, byte_size
from graphmill_scheduler.http.bodies import lists
from graphmill_scheduler.http.bodies.long_lists import ListReader, LongList
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.spools import Spool

_COPIES = 3
"""Of an inline tensor: in the request, in its job's row, and in the database's driver."""
_CROWDED_INLINE_BYTES = 4 * limits.KIB


class TensorIntake:
    """One request's. With `stow` false, as for a worker, every tensor stays inline."""

    def __init__(self, call: Exchange, stow: bool = True) -> None:
        self._call, self._stow = call, stow
        self._inline = 0

    async def from_lists(
        self, name: str, values: object, dtype: str, shape: Shape | None, always: bool = False
    ) -> Tensor:
        """With `always`, it becomes a blob however small it is."""
        claim, data = self._call.claim, Spool()
        if not isinstance(values, LongList):
            tensor = await claim.pace(lists.to_tensor, name, values, dtype, shape)
            await data.write(tensor.data or b"")
            return await self.from_bytes(dtype, tensor.shape, data, 0, always)
        byte_size(dtype, shape or ())
        reader = ListReader(name, values.loads)

        def convert(piece: bytes) -> bytes:
            return lists.to_bytes(name, reader.read(piece), dtype)

        async for piece in values.pieces():
            await data.write(await claim.pace(convert, piece))
        shape = lists.checked_shape(name, reader.shape(), dtype, shape)
        return await self.from_bytes(dtype, shape, data, 0, always)

    async def from_bytes(
        self, dtype: str, shape: Shape, data: Spool, start: int, always: bool = False
    ) -> Tensor:
        call, size = self._call, byte_size(dtype, shape)
        # A digit can become sixteen bytes, so many small tensors can outgrow any request.
        crowded = self._inline > limits.REQUEST_BYTES
        largest = _CROWDED_INLINE_BYTES if crowded else limits.INLINE_BYTES
        if not (self._stow and (always or size > largest)):
            self._inline += size
            await call.claim.take(_COPIES * size)
            return Tensor(dtype, shape, await data.read(start, start + size))
        sha256, blobs = hashlib.sha256(), call.services.blobs
        async for piece in data.pieces(start, start + size):
            await call.claim.pace(sha256.update, piece)
        await blobs.store(call.tenant, sha256.hexdigest(), size, data.pieces(start, start + size))
        return Tensor(dtype, shape, blob=sha256.hexdigest())
