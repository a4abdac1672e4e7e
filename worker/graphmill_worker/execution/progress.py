"""The jobs of a task that generates: taking them on, and telling the scheduler how they stand.

Opening an item and sending a message have threads, so that neither holds up a step. Those
threads only return values. All state here belongs to the task's own.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace

from graphmill_models.api.protocol import Outcome, Piece, Progress, Renewal, Report, Work
from graphmill_models.errors import Failure
from graphmill_models.items import forms
from graphmill_models.jobs import Timings
from graphmill_models.limits import MIB
from graphmill_worker.data.upstream import Upstream
from graphmill_worker.execution.items import RawItems
from graphmill_worker.execution.outcomes import combined
from graphmill_worker.execution.transfers import Outbox
from graphmill_worker.execution.watches import Watch
from graphmill_worker.generation.engine import Engine, Opening
from graphmill_worker.generation.sequences import Sequence

T = TypeVar("T")

TURN_SECONDS = 1.0
_GAP_SECONDS = 0.03
"""The least between two messages, since each is a commit and a GPU's steps may be far shorter."""
_IDLE_SECONDS = 0.02
_LARGE_ITEM_BYTES = 4 * MIB
_WAITING_SHARE = 1 / 4
"""Beyond a full batch it holds so many more jobs, ready for the step at which a place is free."""


@dataclass
class _Held:
    work: Work
    opening: Opening | None = None
    sequence: Sequence | None = None
    # How much of it the scheduler has stored.
    tokens: int = 0
    characters: int = 0
    seconds: float = 0.0

    def next_piece(self, sequence: Sequence) -> Piece:
        tokens, logprobs = sequence.drawn[self.tokens :], sequence.logprobs[self.tokens :]
        text, seconds = sequence.text[self.characters :], sequence.seconds - self.seconds
        self.count(piece := Piece(tokens, text, logprobs, seconds))
        return piece

    def count(self, piece: Piece) -> None:
        self.tokens += len(piece.tokens)
        self.characters += len(piece.text)
        self.seconds += piece.seconds


class TaskJobs:
    def __init__(
        self, upstream: Upstream, items: RawItems, watch: Watch, engine: Engine | None
    ) -> None:
        self._upstream, self._items, self._watch = upstream, items, watch
        self.engine, self.max_batch = engine, 0
        """Both are known once the graph is built."""
        self._opener, self._sender = ThreadPoolExecutor(1, "open"), ThreadPoolExecutor(1, "send")
        self._slow_opener = ThreadPoolExecutor(1, "open")
        """A long recording takes many seconds, which short ones should not have to wait for."""
        self._held: dict[int, _Held] = {}
        self._followed: set[int] = set()
        self._ended, self._turn = Report(), Report()
        """What the next message has to say, and what the one that ends the turn has."""
        self._reply: Future[Renewal] | None = None
        self._sent, self._sent_at, self._told_room = 0, 0.0, 0
        self._turn_ends_at = math.inf
        self._opening_seconds: list[float] = []
        parked = engine.parked if engine else {}
        for work in watch.task.jobs:
            self._take_on(work, parked.pop(work.id, None))

    def close(self) -> None:
        for pool in (self._opener, self._slow_opener, self._sender):
            pool.shutdown(wait=False, cancel_futures=True)

    def sequences(self) -> list[Sequence]:
        """Those to advance, in the order in which they were leased."""
        opened = (held.sequence for held in self._held.values())
        return [s for s in opened if s and not (s.has_ended or self._watch.cancelled(s.work.id))]

    def note(self, report: Report, has_drawn: bool = False) -> None:
        """What loading or a step has to report."""
        self._turn = combined([self._turn, report])
        if has_drawn:  # Not before, or a long prompt could be begun anew for ever.
            self._turn_ends_at = min(self._turn_ends_at, time.monotonic() + TURN_SECONDS)

    def wait_for_work(self) -> bool:
        """Returns once there is a sequence to advance. False if the lease has ended."""
        while True:
            if self.keep_in_touch():
                return True
            self._watch.check()
            if self._reply:
                wait([self._reply], _IDLE_SECONDS)
            elif self._turn_is_over():
                if not self._end_turn():
                    return False
            else:
                openings = [held.opening for held in self._held.values() if held.opening]
                wait(openings, _IDLE_SECONDS, FIRST_COMPLETED)

    def keep_in_touch(self) -> bool:
        """Takes in what has arrived, and sends what is due. Says if another step may follow."""
        if self._reply and self._reply.done():
            renewal, self._reply = self._reply.result(), None
            self._take(renewal)
        self._collect()
        if self._turn_is_over():
            return False
        if not self._reply and time.monotonic() - self._sent_at > _GAP_SECONDS and self._has_news():
            self._reply = _start(self._sender, self._send, self._message(ends_turn=False))
        return bool(self.sequences())

    def last_report(self, stop: Report) -> Report:
        """For a task that cannot go on. Its other jobs are queued again."""
        self._collect()
        return self._stored(combined([self._ended, self._times(), stop]))

    def _take_on(self, work: Work, parked: Sequence | Opening | None = None) -> None:
        held = self._held[work.id] = _Held(work)
        for piece in work.pieces:
            held.count(piece)
        # It may have been elsewhere since it was parked.
        stored = [token for piece in work.pieces for token in piece.tokens]
        if isinstance(parked, Sequence) and parked.drawn == stored:
            held.sequence = parked
        elif isinstance(parked, Future) and not stored:
            held.opening = parked
        else:
            is_large = any(item.nbytes > _LARGE_ITEM_BYTES for item in work.inputs.values())
            held.opening = _start(self._slow_opener if is_large else self._opener, self._open, work)

    def _open(self, work: Work) -> Sequence | Report:
        began = time.thread_time()
        try:
            return self._items.begin(work)
        finally:
            self._opening_seconds.append(time.thread_time() - began)

    def _collect(self) -> None:
        """Moves the jobs that have ended into the next message."""
        for job, held in list(self._held.items()):
            ending = None
            if held.opening and held.opening.done():
                opened, held.opening = held.opening.result(), None
                held.sequence = None if isinstance(opened, Report) else opened
                ending = opened if isinstance(opened, Report) else None
            if held.sequence and held.sequence.has_ended:
                ending = Report([_outcome(held.sequence)])
            if ending := ending or self._cancellation(held):
                self._ended = combined([self._ended, ending])
                del self._held[job]

    def _cancellation(self, held: _Held) -> Report | None:
        if not self._watch.cancelled(held.work.id):
            return None
        if held.opening:
            held.opening.cancel()
        return Report([Outcome(held.work.id, "cancelled")])

    def _turn_is_over(self) -> bool:
        return time.monotonic() > self._turn_ends_at or not self._held

    def _has_news(self) -> bool:
        followed = (self._held.get(job) for job in self._followed)
        has_text = any(h and h.sequence and len(h.sequence.text) > h.characters for h in followed)
        is_asked = self._watch.nudged or self._room() != self._told_room
        return has_text or is_asked or bool(self._ended.outcomes)

    def _room(self) -> int:
        return self.max_batch + int(self.max_batch * _WAITING_SHARE)

    def _end_turn(self) -> bool:
        """Says whether another follows."""
        message, engine = self._message(ends_turn=True), self.engine
        # Before the message, since the next task may arrive ahead of its reply.
        if engine:
            engine.parked = self._to_park()
        if not (renewal := self._send(message)).running:
            return False
        if engine:
            engine.parked = {}
        self._take(renewal)
        self._turn_ends_at = math.inf
        return True

    def _to_park(self) -> dict[int, Sequence | Opening]:
        """An opening may outlast many turns, so the next task waits for the same one."""
        openings = {job: h.opening for job, h in self._held.items() if h.opening and not h.tokens}
        begun = {job: o for job, o in openings.items() if o.running() or o.done()}
        return {**begun, **{sequence.work.id: sequence for sequence in self.sequences()}}

    def _message(self, ends_turn: bool) -> Progress:
        report, self._ended = self._ended, Report()
        pieces = {
            job: held.next_piece(held.sequence)
            for job, held in self._held.items()
            if held.sequence and len(held.sequence.drawn) > held.tokens
            if ends_turn or job in self._followed
        }
        self._sent, self._sent_at, self._told_room = self._sent + 1, time.monotonic(), self._room()
        self._watch.nudged = False
        report = combined([report, self._times()]) if ends_turn else report
        return Progress(self._sent, report, pieces, list(self._held), self._room(), ends_turn)

    def _times(self) -> Report:
        report, self._turn = self._turn, Report()
        # Reading a long recording costs more than a step, and counts in its tenant's share too.
        opening = [self._opening_seconds.pop() for _ in range(len(self._opening_seconds))]
        self._watch.device_seconds = 0.0
        return replace(report, seconds=report.seconds + sum(opening))

    def _send(self, message: Progress) -> Renewal:
        message.report = self._stored(message.report)
        return self._upstream.progress(self._watch.task.id, message)

    def _stored(self, report: Report) -> Report:
        outbox = Outbox(self._upstream, self._watch)
        outbox.add(report)
        return outbox.stored.report

    def _take(self, renewal: Renewal) -> None:
        if not renewal.running:
            self._watch.lose_lease()
            self._watch.check()
        unreported = {*self._held, *(outcome.id for outcome in self._ended.outcomes)}
        known = [work for work in self._watch.task.jobs if work.id in unreported]
        self._watch.hold([*known, *renewal.joined])
        self._watch.cancel(self._held.keys() - set(renewal.running))
        self._followed = set(renewal.followed)
        for work in renewal.joined:
            self._take_on(work)


def _start(pool: ThreadPoolExecutor, call: Callable[[Any], T], given: object) -> Future[T]:
    """Under the task's watch."""
    return pool.submit(copy_context().run, call, given)


def _outcome(sequence: Sequence) -> Outcome:
    job, timings = sequence.work.id, Timings(compute=sequence.seconds)
    if sequence.failure:
        return Outcome(job, "failed", error=Failure(sequence.failure))
    answer, tokens = forms.pack_answer(sequence.answer()), sequence.prompt_tokens
    return Outcome(job, "succeeded", answer, None, sequence.batch_size, timings, tokens=tokens)
