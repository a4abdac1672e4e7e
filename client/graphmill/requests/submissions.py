"""Getting many items to the scheduler: in order, in large requests, and each exactly once."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from graphmill.requests.arguments import fresh_key
from graphmill.requests.items import CallOptions, Packed, Packer, inputs_of, pack_item
from graphmill.transport import blobs
from graphmill.transport.links import BackgroundTask, Link
from graphmill_models import limits
from graphmill_models.api import stacks
from graphmill_models.api.jobs import EXTEND_DRAFT, SUBMIT, Accepted, ExtendDraft, Item, Submit
from graphmill_models.errors import Overloaded
from graphmill_models.options import JobOptions

log = logging.getLogger("graphmill")

CHUNK_JOBS = 1024
CHUNK_BYTES = 8 * limits.MIB


@dataclass(frozen=True)
class Target:
    """The graph that items go to."""

    link: Link
    session: str
    graph: str

    async def submit(self, chunk: list[Packed], template: Submit) -> Accepted:
        request = replace(template, items=await self._upload(chunk), key=fresh_key())
        may_stack = len(chunk) > 1 and not (request.group or request.draft)
        if may_stack and (stack := stacks.of_items(request.items)):
            request.items, request.count = [stack], len(chunk)
        return await self.link.call(SUBMIT, request, session=self.session, graph=self.graph)

    async def submit_together(self, waiting: deque[Packed], options: JobOptions) -> Accepted:
        """Any number of items, all or none, however many requests they need.

        A training step that has run cannot be taken back. So the earlier requests only add to a
        draft, and the last one is refused or accepted for the whole list.
        """
        draft, start = fresh_key(), 0
        chunk = take_chunk(waiting, limits.JOBS_PER_REQUEST)
        while waiting:
            request = ExtendDraft(await self._upload(chunk), start)
            await self.link.call(
                EXTEND_DRAFT, request, session=self.session, graph=self.graph, draft=draft
            )
            start += len(chunk)
            chunk = take_chunk(waiting, limits.JOBS_PER_REQUEST)
        last = Submit([], options, start=start, draft=draft if start else None)
        return await self.submit(chunk, last)

    async def _upload(self, chunk: list[Packed]) -> list[Item]:
        """Uploads the blobs that these items name, and gives the items."""
        if pending := {name: data for packed in chunk for name, data in packed.blobs.items()}:
            await blobs.upload(self.link, pending)
        return [packed.item for packed in chunk]


def take_chunk(waiting: deque[Packed], most: int) -> list[Packed]:
    chunk = [waiting.popleft()]
    size = chunk[0].size
    while waiting and len(chunk) < most and size + waiting[0].size <= CHUNK_BYTES:
        chunk.append(waiting.popleft())
        size += chunk[-1].size
    return chunk


class Sender:
    """Submits in the background while its owner makes more items.

    Each request takes whatever gathered during the one before. So a slow source's items leave at
    once, and a fast source's leave by the thousand. One request is in flight at a time, which
    keeps the jobs in order.
    """

    def __init__(
        self,
        target: Target,
        packer: Packer,
        call_options: CallOptions,
        template: Submit,
        on_accepted: Callable[[list[str]], None],
        on_end: Callable[[], None],
    ) -> None:
        self._target, self._packer, self._options, self._template = (
            target,
            packer,
            call_options,
            template,
        )
        self._on_accepted = on_accepted
        self._waiting: deque[Packed] = deque()
        self._more = target.link.signal()
        self._chunk_jobs = CHUNK_JOBS
        self._complete = self._abandoned = self._warned = False
        # Each count has one writer, so threads need no lock around them.
        self.added = self.sent = template.start
        self.added_bytes = self.sent_bytes = 0
        self.task = BackgroundTask(target.link, self._send_all(), on_end)

    async def add(self, element: Any, *, strict: bool = False) -> int:
        """Gives the item's size."""
        link = self._target.link
        packed = await link.prepare(inputs_of(element), lambda: self._pack(element, strict))
        self._waiting.append(packed)
        self.added += 1
        self.added_bytes += packed.size
        self._more.set()
        return packed.size

    def _pack(self, element: Any, strict: bool) -> Packed:
        packed = pack_item(self._packer, self._options, self.added, element, strict=strict)
        if packed.blobs:
            # The source may refill the same array for its next item.
            packed.blobs = {name: bytes(data) for name, data in packed.blobs.items()}
        return packed

    def complete(self) -> None:
        """No more items will come. The task ends once the last is accepted."""
        self._complete = True
        self._more.set()

    def abandon(self) -> None:
        """The task ends after the request in flight."""
        self._abandoned = True
        self._more.set()

    async def _send_all(self) -> None:
        while not self._abandoned:
            complete = self._complete
            if self._waiting:
                await self._send(take_chunk(self._waiting, self._chunk_jobs))
            elif complete:
                return
            else:
                await self._more.wait()

    async def _send(self, chunk: list[Packed]) -> None:
        start = self.sent if self._template.group else 0
        try:
            accepted = await self._target.submit(chunk, replace(self._template, start=start))
        except Overloaded as error:
            self._waiting.extendleft(reversed(chunk))
            await self._back_off(error, len(chunk))
            return
        self._chunk_jobs = min(CHUNK_JOBS, self._chunk_jobs + 1 + self._chunk_jobs // 8)
        self.sent += len(chunk)
        self.sent_bytes += sum(packed.size for packed in chunk)
        self._on_accepted(accepted.ids)

    async def _back_off(self, error: Overloaded, refused: int) -> None:
        """Halves the request before it waits, since a quota may be smaller than a full request."""
        self._chunk_jobs = max(1, refused // 2)
        if refused > 1:
            return
        if not self._warned:
            log.warning("waiting for room to submit more jobs: %s", error)
            self._warned = True
        await self._target.link.sleep(error.retry_after)
