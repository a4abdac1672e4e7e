"""Gathers the fleet's heartbeats, so that many share one read and few need a commit."""

import asyncio
from collections.abc import Sequence

from graphmill_models.api.protocol import Orders
from graphmill_scheduler.fleet import heartbeats
from graphmill_scheduler.fleet.heartbeats import Heard, Mark
from graphmill_scheduler.pipeline.commits import Commits

GRACE_HEARTBEATS = 2
"""A task that its worker does not list after this many was lost on the way."""

_GATHER_SHARE = 1 / 30
"""The pause between two reads, as a share of a heartbeat's interval."""

_Answers = Sequence[tuple[Orders, Mark] | None]


class Pulses:
    def __init__(self, commits: Commits, heartbeat_seconds: float) -> None:
        self.grace_seconds = GRACE_HEARTBEATS * heartbeat_seconds
        self._commits, self._pause = commits, _GATHER_SHARE * heartbeat_seconds
        self._gathered: list[Heard] = []
        self._next_read: asyncio.Task[_Answers] | None = None
        self._not_before = 0.0
        self._marks: dict[str, Mark] = {}

    async def answer_if_quiet(self, heard: Heard) -> Orders | None:
        """None if the heartbeat changes something, and so must go into a commit."""
        at = len(self._gathered)
        self._gathered.append(heard)
        self._next_read = self._next_read or asyncio.create_task(self._read())
        if (answer := (await asyncio.shield(self._next_read))[at]) is None:
            self._marks.pop(heard.worker, None)
            return None
        orders, self._marks[heard.worker] = answer
        return orders

    def take_marks(self) -> dict[str, Mark]:
        """Of the workers that were heard since the last call. A sweep stores them."""
        marks, self._marks = self._marks, {}
        return marks

    async def _read(self) -> _Answers:
        clock = asyncio.get_running_loop().time
        await asyncio.sleep(self._not_before - clock())
        heard, self._gathered, self._next_read = self._gathered, [], None
        self._not_before = clock() + self._pause
        return await self._commits.read_urgently(heartbeats.answer_quiet, heard, self.grace_seconds)
