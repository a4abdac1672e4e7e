"""The memory budget: which sessions are on the device, and which leave to make room."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from graphmill_models.api.protocol import ContextKey, Task
from graphmill_models.errors import JobFailed
from graphmill_models.limits import INLINE_BYTES, MIB, size_text
from graphmill_models.tensors import Output
from graphmill_worker.data.upstream import LeaseLost, Upstream
from graphmill_worker.devices.interface import Device
from graphmill_worker.generation.engine import Engine
from graphmill_worker.state import checkpoints
from graphmill_worker.state.contexts import ContextRegistry
from graphmill_worker.state.sessions import Session
from graphmill_worker.state.weights import SharedWeights

log = logging.getLogger(__name__)

_WORTH_RETURNING = MIB
_ROUND_SHARE = 1 / 16
_SMALLEST_ROUND = 8 * MIB
_KEPT_SHARE = 1 / 8
"""A session's chained outputs may take this much of the budget."""
_IDLE_SECONDS = 5.0
"""A session that was used more lately is not evicted only to let more sequences run at once."""


class OverBudget(JobFailed):
    """What was asked for does not fit, even with everything else evicted."""


class Memory:
    """Its methods need the compute lock."""

    def __init__(
        self,
        budget: int,
        device: Device,
        upstream: Upstream,
        counters: Counter[str],
        on_stream_end: Callable[[ContextKey], None],
    ) -> None:
        self.budget = budget
        self.round_bytes = max(int(budget * _ROUND_SHARE), _SMALLEST_ROUND)
        """How much a task fetches at a time, and how much it computes before it stores that."""
        self.registry = ContextRegistry()
        self.sessions: dict[int, Session] = {}
        """The least recently used comes first."""
        self._device, self._upstream, self._counters = device, upstream, counters
        self._on_stream_end = on_stream_end
        self._weights = SharedWeights()
        self._unreturned = self._unsent = 0
        self._sent = threading.Condition()

    @property
    def room(self) -> int:
        return self.budget - self.registry.nbytes()

    def spare_room(self) -> int:
        """For what only saves time. It leaves a round's worth, or batches would push that out."""
        return max(0, self.room - int(self.budget * _ROUND_SHARE))

    def use(self, task: Task) -> Session:
        session = self.sessions.pop(task.session, None) or Session(
            task, self._device, self._upstream, self._weights, self.registry, self._on_stream_end
        )
        self.sessions[session.id], session.used_at = session, time.monotonic()
        return session

    def admit(self, session: Session, revision: int, inputs: int, outputs: int = 0) -> None:
        """Makes room for a batch's inputs and outputs. Small ones are not worth the counting.

        Outputs get what room can be made, so only those that exceed the whole budget are refused.
        """
        if (nbytes := inputs + outputs) <= INLINE_BYTES:
            return
        if outputs > self.budget:
            raise OverBudget(f"the outputs take {size_text(outputs)}, which is over the budget")
        if inputs > INLINE_BYTES and (
            inputs > self.budget or not self.make_room(session, revision, lambda: inputs)
        ):
            raise OverBudget("the inputs are over the budget")
        if nbytes > self.room and nbytes <= self.budget - self._needed_by(session):
            self.make_room(session, revision, lambda: nbytes)

    def wait_for_uploads(self, nbytes: int) -> None:
        """Until another task's unsent outputs leave this much room, or are gone."""
        if self._unsent and nbytes > self.round_bytes:
            with self._sent:
                self._sent.wait_for(lambda: not self._unsent or nbytes + self._unsent <= self.room)

    @contextmanager
    def sending(self, nbytes: int) -> Iterator[None]:
        """Counts outputs far beyond a round's until they are stored, which needs no lock."""
        if nbytes <= 2 * self.round_bytes:
            yield
            return
        with self._sent:
            self._unsent += nbytes
        try:
            yield
        finally:
            with self._sent:
                self._unsent -= nbytes
                self._sent.notify_all()

    def keep(self, session: Session, job: int, outputs: Mapping[str, torch.Tensor]) -> None:
        """Keeps outputs for the jobs that are chained to them, if that evicts nothing."""
        limit = min(int(self.budget * _KEPT_SHARE), session.kept.nbytes + self.room)
        for name, output in outputs.items():
            session.kept.keep(job, name, output, limit)

    def find_kept(self, session: int, origin: Output) -> torch.Tensor | None:
        """The one method that needs no lock."""
        resident = self.sessions.get(session)
        kept = resident.kept.find(origin) if resident else None
        self._counters["chain_misses" if kept is None else "chain_hits"] += 1
        return kept

    def make_room(
        self,
        session: Session,
        revision: int | None,
        wanted: Callable[[], int],
        spared: Engine | None = None,
    ) -> bool:
        """Evicts until there is room, sparing that build of that session, and that engine's cache.

        `wanted` is asked anew each time, because an evicted session may take shared weights along.
        """
        while wanted() > self.room:
            if not (
                self._drop_kept()
                or self._drop_recordings()
                or self._drop_cache(spared)
                or self._evict_oldest(session)
                or self._free_own(session, revision)
            ):
                return False
        return True

    def room_for_cache(self, session: Session, revision: int, wanted: int, is_vital: bool) -> int:
        """Makes room for an engine, and says how much it may take.

        Unless it can run nothing otherwise, it takes only from idle sessions, and it leaves a
        round's worth free. Else other jobs and its cache would keep pushing each other out.
        """
        own = session.engines[revision]
        siblings = [engine for engine in session.engines.values() if engine is not own]
        if is_vital:
            needed_here = self._needed_by(session) - sum(e.nbytes for e in siblings)
            if wanted <= self.budget - needed_here:
                self.make_room(session, revision, lambda: wanted, own)
            return self.room
        reserve = int(self.budget * _ROUND_SHARE)

        def makes_way(holder: Engine | Session) -> bool:
            is_idle = time.monotonic() - holder.used_at > _IDLE_SECONDS
            return is_idle and wanted > 0 and wanted + reserve > self.room

        for engine in filter(makes_way, siblings):
            engine.clear()
        for other in filter(makes_way, [s for s in self.sessions.values() if s is not session]):
            self.evict(other)
        return self.spare_room()

    def evict_after_oom(self, session: Session, revision: int | None) -> bool:
        """After the device ran out: evicts half of the others, and says if anything was freed.

        Recordings go first, since each may hold as much as a batch needs.
        """
        self._counters["out_of_memory"] += 1
        if self._drop_recordings(everyones=True):
            return True
        evicted = [self._evict_oldest(session) for _ in range(len(self.sessions) // 2)]
        freed = any(evicted) or self._drop_kept() or self._drop_cache()
        if freed := freed or self._free_own(session, revision):
            self._device.return_memory()
        return freed

    def sizes(self, session: Session) -> str:
        return (
            f"session {session.name!r} holds {size_text(self.registry.nbytes(session.id))} of this "
            f"worker's budget of {size_text(self.budget)}, on a device of "
            f"{size_text(self._device.memory_bytes)}"
        )

    def evict(self, session: Session) -> None:
        # We hold the compute lock, but settling does not need it, so this cannot deadlock.
        session.committed.wait()
        self._save(session)
        self._counters["evictions"] += 1
        self.release(ContextKey(session.id))

    def release(self, key: ContextKey) -> None:
        before = self.registry.nbytes(key.session)
        if key == ContextKey(key.session):
            self.sessions.pop(key.session, None)
        self.registry.destroy(key)
        self._unreturned += before - self.registry.nbytes(key.session)

    def return_freed(self) -> None:
        if self._unreturned >= _WORTH_RETURNING:
            self._unreturned = 0
            self._device.return_memory()

    def close(self) -> None:
        self.sessions.clear()
        self.registry.destroy_all()
        self._device.return_memory()

    def _needed_by(self, session: Session) -> int:
        return self.registry.nbytes(session.id) - session.recorded_bytes

    def _drop_kept(self) -> bool:
        """Chained outputs are the cheapest thing to lose."""
        keepers = [session for session in self.sessions.values() if session.kept.nbytes]
        for session in keepers:
            session.kept.clear()
        return bool(keepers)

    def _drop_recordings(self, everyones: bool = False) -> bool:
        """Those of the least lately used session that has any."""
        holders = [session for session in self.sessions.values() if session.recorded_bytes]
        for session in holders if everyones else holders[:1]:
            for build in session.builds.values():
                build.tiers.free_recordings()
        if holders:
            self._device.return_memory()
        return bool(holders)

    def _drop_cache(self, spared: Engine | None = None) -> bool:
        """That of the session which was used least lately."""
        for session in self.sessions.values():
            for engine in session.engines.values():
                if engine.nbytes and engine is not spared:
                    engine.clear()
                    return True
        return False

    def _evict_oldest(self, spared: Session) -> bool:
        others = [session for session in self.sessions.values() if session is not spared]
        if others:
            self.evict(min(others, key=lambda session: not session.committed.is_set()))
        return bool(others)

    def _free_own(self, session: Session, revision: int | None) -> bool:
        """Frees another of the session's builds, or else the writes that only those needed."""
        for other in session.builds.keys() - {revision}:
            session.destroy_build(other)
            return True
        # What other graphs have written can leave once it is saved.
        if not session.committed.is_set() or not session.holds_unused_writes():
            return False
        before = self.registry.nbytes(session.id)
        self._save(session)
        return self.registry.nbytes(session.id) < before

    def _save(self, session: Session) -> None:
        if not session.unsaved:
            return
        try:
            save = checkpoints.snapshot(session, self._device, copy=False).commit(self._upstream)
        except LeaseLost:
            raise
        except Exception as error:
            self._device.check(error)
            log.warning("Session %s was not saved, and will be replayed: %s", session.name, error)
            return
        if save:
            self._counters["checkpoints"] += 1
            session.saved(save.variables, save.trainers, save.saved_write_id)
