"""Presigned URLs, by which large blobs move between a bucket and its users without the scheduler.

Such a URL can be used again, for any bytes of its size. So no URL ever writes to a blob's location:
an upload lands apart, the bucket copies it, and it is the copy that is checked and kept.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from graphmill_models import limits
from graphmill_models.api.blobs import Ticket, UploadState
from graphmill_models.errors import InvalidInput, NotFound, Unavailable
from graphmill_models.tensors import Digest
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.storage.objects import Objects, Signing
from graphmill_scheduler.storage.streams import verified
from graphmill_scheduler.storage.transfers import Blobs
from graphmill_scheduler.tenants import blobs

URL_SECONDS = 900.0
"""A transfer must begin within this. It is well short of the hour for which an upload is held."""


class Tickets:
    def __init__(self, commits: Commits, objects: Objects, keeper: Blobs) -> None:
        self._commits, self._keeper = commits, keeper
        self._bucket = objects if isinstance(objects, Signing) else None
        self._checks: dict[str, asyncio.Task[None]] = {}

    async def download(self, tenant: str, digest: Digest) -> str | None:
        """None if the blob should come through the scheduler."""
        if self._bucket is None:
            return None
        stored = await self._commits.read(blobs.locate, tenant, digest)
        if stored.size <= limits.DIRECT_BYTES:
            return None
        with _signing():
            return await self._bucket.sign("GET", stored.location, URL_SECONDS)

    async def begin_upload(self, tenant: str, digest: Digest, size: int, metered: bool) -> Ticket:
        if self._bucket is None or not limits.DIRECT_BYTES < size <= limits.DIRECT_UPLOAD_BYTES:
            return Ticket()
        # A damaged copy must neither fill the quota nor pass for this upload if it never arrives.
        await self._keeper.check(tenant, [digest])
        upload = await self._commits.write(blobs.expect, tenant, digest, size, metered)
        location = blobs.incoming(digest, upload)
        with _signing():
            if url := await self._bucket.sign_upload(location, size, URL_SECONDS):
                return Ticket(url, upload)
            if not metered:
                return Ticket(await self._bucket.sign("PUT", location, URL_SECONDS), upload)
        # A URL of no fixed size would be a way round the quota.
        await self._commits.write(blobs.dismiss, tenant, location)
        return Ticket()

    async def end_upload(self, tenant: str, digest: Digest, upload: str) -> UploadState:
        """Checking may outlast a request, so it goes on meanwhile, and a repeat joins it."""
        location = blobs.incoming(digest, upload)
        if self._bucket and (sent := await self._commits.read(blobs.expected, tenant, location)):
            if (check := self._checks.get(location)) is None:
                check = self._checks[location] = asyncio.create_task(
                    self._admit(self._bucket, sent)
                )
                check.add_done_callback(lambda _: self._checks.pop(location))
            await asyncio.wait([check], timeout=limits.POLL_SECONDS)
            if not check.done():
                return "checking"
            check.result()
        with suppress(NotFound):
            await self._commits.read(blobs.locate, tenant, digest)
            return "stored"
        return "missing"

    async def close(self) -> None:
        """An upload whose check is cut short stays expected, for another scheduler to check."""
        checks = list(self._checks.values())
        for check in checks:
            check.cancel()
        await asyncio.gather(*checks, return_exceptions=True)

    async def _admit(self, bucket: Signing, sent: blobs.Blob) -> None:
        dismiss = partial(self._commits.write, blobs.dismiss, sent.tenant, sent.location)
        try:
            # If it never arrived, or the bucket fails, its sender goes by the scheduler instead.
            with suppress(OSError, Unavailable):
                _check_size(sent, await bucket.size(sent.location))
                copy = partial(_copy_and_check, bucket, sent)
                await self._keeper.keep(sent.tenant, sent.digest, sent.size, copy, metered=False)
        except InvalidInput:
            await dismiss()
            raise
        await dismiss()


async def _copy_and_check(bucket: Signing, sent: blobs.Blob, location: str) -> None:
    await bucket.copy(sent.location, location)
    size, chunks = await bucket.open(location)
    _check_size(sent, size)
    async for _ in verified(chunks, sent.digest):
        pass


def _check_size(sent: blobs.Blob, size: int) -> None:
    if size != sent.size:
        raise InvalidInput(f"expected {sent.size} bytes for the blob {sent.digest}; got {size}")


@contextmanager
def _signing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"the scheduler cannot sign a URL for the blob: {error}") from None
