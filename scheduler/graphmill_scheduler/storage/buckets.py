"""Blobs' bytes in S3, or in a store that speaks its protocol.

The endpoint, region and credentials come from the usual `AWS_*` variables.
"""

import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_models.logs import redact
from graphmill_scheduler.storage.signatures import with_length
from graphmill_scheduler.storage.streams import joined

if TYPE_CHECKING:
    from obstore.store import ClientConfig

_PART_BYTES = 8 * limits.MIB
"""S3 allows an object 10,000 parts, and the largest blob needs 8,192 of these."""


class Bucket:
    def __init__(self, url: str) -> None:
        match = re.fullmatch(r"s3://([A-Za-z0-9._-]+)((?:/[A-Za-z0-9._=-]+)*)/?", url)
        if not match:
            raise InvalidInput(f"a bucket's URL is s3://BUCKET/PREFIX; got {redact(url)!r}")
        self._url = url
        try:
            self._store = S3Store(
                match[1],
                prefix=match[2].strip("/") or None,
                client_options=_client_options(),
                # Callers of the scheduler repeat their requests, so an outage is told promptly.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError) as error:
            raise InvalidInput(f"cannot use {url}: {_reason(error)}") from None

    def __str__(self) -> str:
        return self._url

    async def write(self, location: str, chunks: AsyncIterable[bytes]) -> None:
        """An object of under one part costs one request, where a multipart upload costs three."""
        start, rest = bytearray(), aiter(chunks)
        while len(start) < _PART_BYTES and (chunk := await anext(rest, None)) is not None:
            start += chunk
        body = start if len(start) < _PART_BYTES else joined(bytes(start), rest)
        with _as_os_errors():
            await obstore.put_async(
                self._store, location, body, chunk_size=_PART_BYTES, max_concurrency=4
            )

    async def open(self, location: str) -> tuple[int, AsyncIterator[bytes]]:
        with _as_os_errors():
            found = await obstore.get_async(self._store, location)
        return found.meta["size"], _chunks(found.stream(limits.MIB))

    async def delete(self, locations: Iterable[str]) -> None:
        with _as_os_errors():
            await obstore.delete_async(self._store, list(locations))

    async def size(self, location: str) -> int:
        with _as_os_errors():
            return (await obstore.head_async(self._store, location))["size"]

    async def copy(self, source: str, location: str) -> None:
        with _as_os_errors():
            await obstore.copy_async(self._store, source, location)

    async def sign(self, method: Literal["GET", "PUT"], location: str, seconds: float) -> str:
        with _as_os_errors():
            lifetime = timedelta(seconds=seconds)
            return await obstore.sign_async(self._store, method, location, lifetime)

    async def sign_upload(self, location: str, size: int, seconds: float) -> str | None:
        """A role's secret stays inside obstore, so this takes keys."""
        if not (secret := os.environ.get("AWS_SECRET_ACCESS_KEY")):
            return None
        return with_length(await self.sign("PUT", location, seconds), size, secret)


def _client_options() -> "ClientConfig":
    # Only an endpoint that was given as http:// is spoken to without TLS.
    options: ClientConfig = {"allow_http": True, "timeout": "1day", "read_timeout": "45s"}
    if ca_file := os.environ.get("GRAPHMILL_CA_FILE"):
        options["root_certificate"] = Path(ca_file).read_bytes()
    return options


async def _chunks(stream: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    with _as_os_errors():
        async for chunk in stream:
            yield bytes(chunk)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(_reason(error)) from None
    except BaseError as error:
        raise OSError(_reason(error)) from None


def _reason(error: Exception) -> str:
    return " ".join(str(error).partition("Debug source:")[0].split())
