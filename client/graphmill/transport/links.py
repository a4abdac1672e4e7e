"""The client's logic is written once, as coroutines over a `Link`, which does all the waiting.

A `ThreadLink` waits by blocking, so coroutines over it never suspend, and `run_blocking` runs one
to its end with no event loop. That is the blocking client. Over `aio.LoopLink` the same coroutines
are the asyncio client.
"""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

from graphmill_models.api.routes import ReplyT, RequestT, Route
from graphmill_models.errors import Busy, Error, InvalidInput, Unavailable
from graphmill_models.http import exchanges
from graphmill_models.http.transport import Transport
from graphmill_models.settings import DEFAULT_URL
from graphmill_models.tensors import Digest

log = logging.getLogger("graphmill")

T = TypeVar("T")
Inputs = Iterable[Any] | AsyncIterable[Any]

PATIENCE_SECONDS = 60.0
_FIRST_PATIENCE_SECONDS = 3.0
"""Short, since until a scheduler has answered once, a wrong URL is likelier than a restart."""


class Signal(Protocol):
    """Wakes one waiter, which then looks again at whatever it was waiting for."""

    def set(self) -> None: ...

    async def wait(self, timeout: float | None = None) -> None: ...


class Link(ABC):
    def __init__(self, url: str | None, token: str | None, patience: float | None) -> None:
        self.url = exchanges.check_url(url or os.environ.get("GRAPHMILL_URL") or DEFAULT_URL)
        self._token = os.environ.get("GRAPHMILL_TOKEN") if token is None else token
        self._patience = patience
        self._answered = False
        self.closed = False
        self.on_close: set[Callable[[], Awaitable[None]]] = set()
        """Background work that must be wound up while the scheduler can still be reached."""

    async def call(
        self,
        route: Route[RequestT, ReplyT],
        request: RequestT,
        patience: float | None = None,
        **path: str,
    ) -> ReplyT:
        """`patience` shortens how long an absent scheduler is waited for."""
        try:
            return await self._retrying(partial(self._call, route, request, path), patience)
        except UnicodeEncodeError as error:
            raise InvalidInput(f"text must be valid Unicode: {error}") from None

    async def upload(self, digest: Digest, data: bytes | memoryview) -> None:
        await self._retrying(partial(self._upload, digest, data))

    async def download(self, digest: Digest) -> bytearray:
        return await self._retrying(partial(self._download, digest))

    async def notify(self, fn: Callable[..., object], *args: object) -> None:
        """Calls a user's callback, whose failure must stop nothing."""
        try:
            await self._await_callback(fn(*args))
        except Exception:
            log.exception("the callback %r raised", fn)

    async def sleep(self, seconds: float) -> None:
        await self.signal().wait(seconds)

    def check_open(self) -> None:
        if self.closed:
            raise Unavailable(f"this client of {self.url} is closed")

    async def close(self) -> None:
        try:
            for wind_up in list(self.on_close):
                try:
                    await wind_up()
                except Error as error:
                    log.warning("closed the client with callbacks still due: %s", error)
        finally:
            self.closed = True
            self.on_close.clear()
            await self._disconnect()

    async def _retrying(self, attempt: Callable[[], Awaitable[T]], most: float | None = None) -> T:
        """Repeats a request while the scheduler is away. A submit's key makes that safe."""
        pauses = None
        while True:
            self.check_open()
            try:
                reply = await attempt()
            except Unavailable as error:
                if isinstance(error, Busy) and most is None and self._patience is None:
                    # The scheduler is there, and serving this tenant, so there is no giving up.
                    pauses = None
                    await self.sleep(exchanges.busy_pause())
                    continue
                if pauses is None:
                    patience = (
                        self._patience_now() if most is None else min(most, self._patience_now())
                    )
                    pauses, deadline = exchanges.pauses(patience), monotonic() + patience
                if (pause := next(pauses, None)) is None or monotonic() >= deadline:
                    raise
                await self.sleep(pause)
            else:
                self._answered = True
                return reply

    def _patience_now(self) -> float:
        if self._patience is not None:
            return self._patience
        return PATIENCE_SECONDS if self._answered else _FIRST_PATIENCE_SECONDS

    @abstractmethod
    def signal(self) -> Signal: ...

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` in the background."""

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Runs slow, blocking `work` where it holds up nobody else."""

    @abstractmethod
    async def prepare(self, inputs: object, work: Callable[[], T]) -> T:
        """Runs `work`, which converts and hashes `inputs`, and offloads it if they are large."""

    @abstractmethod
    def each(self, inputs: Inputs) -> AsyncIterator[Any]:
        """Iterates over a user's inputs, and lets background tasks run in between."""

    @abstractmethod
    def blocking(self) -> "ThreadLink":
        """A link to the same scheduler for code that cannot await."""

    @abstractmethod
    async def _call(
        self, route: Route[RequestT, ReplyT], request: RequestT, path: dict[str, str]
    ) -> ReplyT: ...

    @abstractmethod
    async def _upload(self, digest: Digest, data: bytes | memoryview) -> None: ...

    @abstractmethod
    async def _download(self, digest: Digest) -> bytearray: ...

    @abstractmethod
    async def _await_callback(self, returned: object) -> None:
        """Awaits what a callback returned, if it is a coroutine."""

    @abstractmethod
    async def _disconnect(self) -> None: ...


class BackgroundTask:
    """Background work with an outcome. `on_end` is called once it has one."""

    _current: ContextVar["BackgroundTask | None"] = ContextVar("task", default=None)

    def __init__(
        self, link: Link, work: Coroutine[Any, Any, None], on_end: Callable[[], None] | None = None
    ) -> None:
        self.done = False
        self._error: Exception | None = None
        self._ended = link.signal()
        link.spawn(self._run(work, on_end))

    @property
    def is_awaitable(self) -> bool:
        """False once it has ended, and from inside it, as in a callback that closes the client."""
        return not self.done and self._current.get() is not self

    async def wait(self, timeout: float | None = None) -> None:
        if self.is_awaitable:
            await self._ended.wait(timeout)

    def check(self) -> None:
        """Raises what it failed with, if it has."""
        if self._error:
            raise self._error

    async def join(self) -> None:
        await self.wait()
        self.check()

    async def _run(self, work: Awaitable[None], on_end: Callable[[], None] | None) -> None:
        self._current.set(self)
        try:
            await work
        except Exception as error:
            self._error = error
        except BaseException:
            self._error = Unavailable("the client was closed")
            raise
        finally:
            self.done = True
            self._ended.set()
            if on_end:
                on_end()


def run_blocking(work: Awaitable[T]) -> T:
    """The value of something that awaits only a `ThreadLink`, and so never suspends.

    `asyncio.Runner` cannot stand in, because it refuses to run inside a running loop, as in a
    notebook, and serves only one thread. It is also slower: it added 120 µs of CPU to a call, or
    230 µs with 3 ms between calls, where this adds under 25 µs.
    """
    try:
        next(work.__await__())
    except StopIteration as end:
        value: T = end.value
        return value
    raise RuntimeError("a blocking call was suspended")


class ThreadSignal:
    def __init__(self) -> None:
        self._event = threading.Event()

    def set(self) -> None:
        if not self._event.is_set():
            self._event.set()

    async def wait(self, timeout: float | None = None) -> None:
        self._event.wait(timeout)
        self._event.clear()


class ThreadLink(Link):
    def __init__(
        self, url: str | None, token: str | None, patience: float | None, tenant: str | None = None
    ) -> None:
        super().__init__(url, token, patience)
        self._transport = Transport(self.url, self._token, patience=0, tenant=tenant)
        self.owned = ExitStack()
        """What ends with the link, such as a local cluster."""
        self.owned.callback(self._transport.close)

    def signal(self) -> Signal:
        return ThreadSignal()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=run_blocking, args=(work,), name="graphmill", daemon=True).start()

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def prepare(self, inputs: object, work: Callable[[], T]) -> T:
        return work()

    async def each(self, inputs: Inputs) -> AsyncIterator[Any]:
        if not isinstance(inputs, Iterable):
            raise InvalidInput("an async iterable needs the client from connect_async")
        for element in inputs:
            yield element

    def blocking(self) -> "ThreadLink":
        return self

    async def _call(
        self, route: Route[RequestT, ReplyT], request: RequestT, path: dict[str, str]
    ) -> ReplyT:
        return self._transport.call(route, request, **path)

    async def _upload(self, digest: Digest, data: bytes | memoryview) -> None:
        self._transport.upload(data, digest)

    async def _download(self, digest: Digest) -> bytearray:
        return self._transport.download(digest)

    async def _await_callback(self, returned: object) -> None:
        if isinstance(returned, Coroutine):
            returned.close()
            raise InvalidInput("an async callback needs the client from connect_async")

    async def _disconnect(self) -> None:
        self.owned.close()
