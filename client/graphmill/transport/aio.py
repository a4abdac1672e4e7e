"""The asyncio client's link, on aiohttp."""

import asyncio
import inspect
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import aiohttp
from yarl import URL

from graphmill.transport.links import Inputs, Link, Signal, ThreadLink, run_blocking
from graphmill.transport.values import count_numbers
from graphmill_models import limits
from graphmill_models.api import blobs
from graphmill_models.api.routes import ReplyT, RequestT, Route
from graphmill_models.http import exchanges
from graphmill_models.tensors import Digest

T = TypeVar("T")

_PART_BYTES = limits.MIB
_LARGE_NUMBERS = 2**16
"""Inputs with more numbers are hashed on a thread. For fewer, the hand-over costs as much."""
_TURN_SECONDS = 0.002
"""How long reading a plain iterable may keep the event loop to itself."""


class LoopSignal:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()
        self._event.clear()


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytearray


class LoopLink(Link):
    def __init__(
        self, url: str | None, token: str | None, patience: float | None, tenant: str | None = None
    ) -> None:
        super().__init__(url, token, patience)
        self._headers = exchanges.headers(self._token, tenant)
        self._blocking = ThreadLink(self.url, self._token, patience, tenant)
        self._tasks: set[asyncio.Task[None]] = set()
        self._bucket = exchanges.BucketAccess()

    def signal(self) -> Signal:
        return LoopSignal()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, name="graphmill")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def prepare(self, inputs: object, work: Callable[[], T]) -> T:
        return await self.offload(work) if count_numbers(inputs) > _LARGE_NUMBERS else work()

    async def each(self, inputs: Inputs) -> AsyncIterator[Any]:
        began = monotonic()
        async for element in (
            inputs if isinstance(inputs, AsyncIterable) else self._blocking.each(inputs)
        ):
            yield element
            if monotonic() - began > _TURN_SECONDS:
                await asyncio.sleep(0)
                began = monotonic()

    def blocking(self) -> ThreadLink:
        return self._blocking

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        """Made on first use, inside the loop. Unlimited, so long polls cannot starve a submit."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(
                sock_connect=exchanges.CONNECT_SECONDS, sock_read=exchanges.SILENCE_SECONDS
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return exchanges.tls_context()

    async def _call(
        self, route: Route[RequestT, ReplyT], request: RequestT, path: dict[str, str]
    ) -> ReplyT:
        method, target, body = exchanges.outgoing(route, request, path)
        answer = await self._request(method, target, self._headers, body)
        return exchanges.reply(route, answer.body)

    async def _upload(self, digest: Digest, data: bytes | memoryview) -> None:
        headers = self._headers | {"Content-Type": "application/octet-stream"}
        if not await self._upload_to_bucket(digest, data):
            await self._request("PUT", exchanges.blob_target(digest, None), headers, data)

    async def _upload_to_bucket(self, digest: Digest, data: bytes | memoryview) -> bool:
        if not self._bucket.suits_upload(len(data)):
            return False
        path = {"digest": digest}
        ticket = await self._call(blobs.BEGIN_UPLOAD, blobs.BeginUpload(len(data)), path)
        if ticket.url is None:
            return False
        # END_UPLOAD follows even if this fails, because it frees the quota that was reserved.
        await self._ask_bucket("PUT", ticket.url, data)
        end, state = blobs.EndUpload(ticket.upload), "checking"
        while state == "checking":
            state = (await self._call(blobs.END_UPLOAD, end, path)).state
        return state == "stored"

    async def _download(self, digest: Digest) -> bytearray:
        async def ask(direct: bool) -> _Response:
            target = exchanges.blob_target(digest, None, direct)
            return await self._request("GET", target, self._headers, None)

        answer = await ask(direct=self._bucket.open)
        if answer.status == exchanges.REDIRECT:
            url = answer.headers.get("Location", "")
            answer = await self._ask_bucket("GET", url, None) or await ask(direct=False)
        verify = partial(exchanges.verified, answer.body, digest)
        return await self.offload(verify) if len(answer.body) > _PART_BYTES else verify()

    async def _request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | memoryview | None
    ) -> _Response:
        try:
            answer = await self._ask(method, self.url + target, headers, body)
        except (aiohttp.ClientError, OSError) as error:
            raise exchanges.unreachable(self.url, str(error) or type(error).__name__) from None
        if exchanges.is_answered(answer.status, target):
            return answer
        refusal = exchanges.refusal(answer.status, answer.body, answer.headers.get("Retry-After"))
        if answer.status in exchanges.RETRIED_STATUSES:
            raise exchanges.unreachable(self.url, refusal)
        raise refusal

    async def _ask_bucket(
        self, method: str, url: str, body: bytes | memoryview | None
    ) -> _Response | None:
        """Uses a presigned URL, whose host must never see the token. None if that fails."""
        try:
            answer = await self._ask(method, exchanges.check_url(url), {}, body)
        except (aiohttp.ClientError, OSError) as error:
            self._bucket.failed(url, error)
            return None
        if answer.status >= 300:
            self._bucket.failed(url, f"HTTP {answer.status}")
            return None
        return answer

    async def _ask(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | memoryview | None
    ) -> _Response:
        large = body is not None and len(body) > _PART_BYTES
        async with self._http.request(
            method,
            URL(url, encoded=True),
            headers={**headers, "Content-Length": str(len(body))} if body else headers,
            data=_parts(memoryview(body)) if body and large else body,
            expect100=large,
            allow_redirects=False,
            ssl=self._tls if url.startswith("https:") else True,
            skip_auto_headers=("Content-Type", "Accept-Encoding"),
        ) as response:
            received = bytearray()
            async for part in response.content.iter_any():
                received += part
            if large and response.status >= 300:
                # The body that was announced was never sent, so the connection is of no more use.
                response.close()
            return _Response(response.status, response.headers, received)

    async def _await_callback(self, returned: object) -> None:
        if inspect.isawaitable(returned):
            await returned

    async def _disconnect(self) -> None:
        # One turn lets a task that was only just made begin, so that cancelling it winds it up.
        await asyncio.sleep(0)
        others = self._tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        run_blocking(self._blocking.close())
        if "_http" in vars(self):
            await self._http.close()


async def _parts(data: memoryview) -> AsyncIterator[memoryview]:
    """In parts, so that the socket's buffer never holds a second copy of a large tensor."""
    for at in range(0, len(data), _PART_BYTES):
        yield data[at : at + _PART_BYTES]
