"""One request, as a handler sees it."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from graphmill_models import limits
from graphmill_models.errors import Failure, InvalidInput, NotFound, StorageFull, Unavailable
from graphmill_models.ids import check_name
from graphmill_models.settings import SchedulerSettings
from graphmill_scheduler.http.access import Authenticator, Caller, Writer
from graphmill_scheduler.http.admission import Admission, Claim
from graphmill_scheduler.http.spools import Spool
from graphmill_scheduler.monitoring.inference import InferenceStatistics
from graphmill_scheduler.monitoring.monitor import Monitor
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.polls import WorkerPolls
from graphmill_scheduler.pipeline.pulses import Pulses
from graphmill_scheduler.pipeline.waiters import Waiters
from graphmill_scheduler.storage.meter import Meter
from graphmill_scheduler.storage.tickets import Tickets
from graphmill_scheduler.storage.transfers import Blobs

LABEL = r"[A-Za-z0-9_.:@+-]{1,200}"
_READY_SECONDS = 3.0

STALL_SECONDS = 30.0
SLOWEST_BYTES_A_SECOND = 4 * limits.KIB
"""A body may fall `STALL_SECONDS` behind this rate. Being ahead of it earns nothing."""


@dataclass(frozen=True, slots=True)
class Services:
    """The parts of the scheduler that handlers call."""

    settings: SchedulerSettings
    commits: Commits
    waiters: Waiters
    polls: WorkerPolls
    pulses: Pulses
    blobs: Blobs
    tickets: Tickets
    authenticator: Authenticator
    statistics: InferenceStatistics
    monitor: Monitor
    meter: Meter
    admission: Admission = field(default_factory=Admission)

    async def check_ready(self) -> None:
        """The broker has no say, as jobs are accepted while it is down."""
        if self.waiters.closed:
            raise Unavailable("the scheduler is stopping")
        if self.commits.disk_is_full:
            raise StorageFull("the database's disk is full")
        try:
            await asyncio.wait_for(self.commits.read(lambda tx: None), _READY_SECONDS)
        except (Unavailable, TimeoutError):
            # The reason may name hosts, and this caller has shown no token.
            raise Unavailable("the database cannot be used") from None


class HttpError(InvalidInput):
    """Invalid input for which HTTP has a more exact status than 400."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    def failure(self) -> Failure:
        return Failure(str(self), InvalidInput.__name__)


class Stalled(Unavailable):
    """The body stopped arriving. The request did nothing, so it can be repeated."""

    http_status = 408

    def failure(self) -> Failure:
        return Failure(str(self), Unavailable.__name__)


def too_large(what: str, limit: int) -> HttpError:
    return HttpError(413, f"{what} takes at most {limits.size_text(limit)}; got more")


class Exchange:
    __slots__ = (
        "_headers",
        "_receive",
        "caller",
        "claim",
        "path",
        "read",
        "scope",
        "services",
    )

    caller: Caller
    claim: Claim
    """Both are unset on a route that needs no token."""

    def __init__(self, services: Services, scope: Scope, receive: Receive) -> None:
        self.services, self.scope, self._receive = services, scope, receive
        self.read = services.commits.read
        self.path: dict[str, str] = scope.get("path_params", {})
        self._headers: dict[bytes, bytes] = dict(scope["headers"])

    @property
    def write(self) -> Writer:
        return Writer(self.services.commits, self.caller.actor)

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    @property
    def session(self) -> str:
        return self.name("session")

    @property
    def graph(self) -> str:
        return self.name("graph")

    @property
    def worker(self) -> str:
        return self.label("worker")

    def name(self, parameter: str) -> str:
        return check_name(parameter, self.path[parameter])

    def label(self, parameter: str) -> str:
        """An id that no user chose."""
        text = self.path[parameter]
        if not re.fullmatch(LABEL, text):
            raise InvalidInput(
                f"a {parameter} is 1 to 200 letters, digits, '_', '.', ':', '@', '+' or '-'; "
                f"got {text[:200]!r}"
            )
        return text

    def number(self, parameter: str) -> int:
        text = self.path[parameter]
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise NotFound(f"no {parameter} has the id {text!r}")
        return int(text)

    def header(self, name: bytes) -> str:
        """By its lower-case name. Empty if it is absent."""
        return self._headers.get(name, b"").decode("latin-1")

    @property
    def length(self) -> int | None:
        """The body's size, if it was declared. The HTTP parser has checked that it is a number."""
        declared = self._headers.get(b"content-length")
        return None if declared is None else int(declared)

    async def body(self) -> Spool:
        if (declared := self.length or 0) > limits.REQUEST_BYTES:
            raise too_large("a request", limits.REQUEST_BYTES)
        body = Spool()
        async for chunk in self.chunks():
            if body.size + len(chunk) > limits.REQUEST_BYTES:
                raise too_large("a request", limits.REQUEST_BYTES)
            await body.write(chunk)
        if body.size < declared:
            # The parser drops the body of a request that asks to upgrade, as to HTTP/2.
            raise InvalidInput("the scheduler speaks HTTP/1.1; send the request without Upgrade")
        return body

    async def chunks(self) -> AsyncIterator[bytes]:
        """Only the time spent waiting for the caller counts against it."""
        patience, more = STALL_SECONDS, True
        while more:
            asked = time.monotonic()
            try:
                async with asyncio.timeout(patience):
                    message = await self._receive()
            except TimeoutError:
                raise Stalled(
                    f"the body fell {STALL_SECONDS:g} s behind the least rate, "
                    f"{limits.size_text(SLOWEST_BYTES_A_SECOND)} a second"
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, more = message["body"], message["more_body"]
            earned = len(chunk) / SLOWEST_BYTES_A_SECOND - (time.monotonic() - asked)
            patience = min(patience + earned, STALL_SECONDS)
            if chunk:
                yield chunk

    async def hung_up(self) -> None:
        """Returns when the caller has closed the connection. The body must have been read."""
        await self._receive()
