"""The event manager, from which every timing comes."""

from typing import Generic, Literal, TypeVar

from graphmill_models.errors import Error
from graphmill_models.jobs import Timings
from graphmill_worker.devices.interface import Device, Stream, TimingEvent

POOL_SIZE = 512

_STAGE_EVENTS = 8
"""The first events of the pool time a batch's stages. The rest time the nodes of a profile."""

Label = TypeVar("Label")
Stage = Literal["copy_in", "compute", "copy_out"]


class EventError(Error):
    """The event manager was used out of order."""


class EventManager:
    """A fixed pool of timing events, for the thread that computes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._events: list[TimingEvent] = []
        self._recorded: set[int] = set()

    def __len__(self) -> int:
        return len(self._events)

    def init(self, count: int = POOL_SIZE) -> None:
        """Does nothing if the pool exists."""
        if self._events:
            return
        if count < 1:
            raise EventError(f"the pool needs at least one event; got {count}")
        self._events = [self._device.new_event() for _ in range(count)]

    def event(self, index: int) -> TimingEvent:
        if not self._events:
            raise EventError("the event manager has no events; call init first")
        if not 0 <= index < len(self._events):
            raise EventError(f"expected an event from 0 to {len(self._events) - 1}; got {index}")
        return self._events[index]

    def record(self, index: int, stream: Stream = None) -> None:
        self.event(index).record(stream)
        self._recorded.add(index)

    def elapsed(self, start: int, stop: int) -> float:
        """Seconds from one recorded event to another, once the device has reached both."""
        first, last = self.event(start), self.event(stop)
        if start > stop:
            raise EventError(f"expected start <= stop; got {start} and {stop}")
        for index in (start, stop):
            if index not in self._recorded:
                raise EventError(f"event {index} has not been recorded")
        return first.seconds_until(last)

    def release(self) -> None:
        self._events = []
        self._recorded.clear()

    def stopwatch(self) -> "Stopwatch":
        """Starts timing a batch. The stopwatch before it must have been read."""
        return Stopwatch(self, range(_STAGE_EVENTS))

    def spare(self) -> range:
        """The events that no stopwatch uses."""
        return range(_STAGE_EVENTS, len(self._events))


class Laps(Generic[Label]):
    """Times any number of consecutive spans. It waits for the device only when out of events."""

    def __init__(self, events: EventManager, indices: range) -> None:
        self._events, self._first, self._last = events, indices.start, indices.stop - 1
        self._open: list[Label | None] = []
        self._read: list[tuple[Label, float]] = []
        events.record(self._first)

    def lap(self, label: Label | None) -> None:
        """Ends the span that began at the last lap. One without a label is not kept."""
        self._open.append(label)
        self._events.record(index := self._first + len(self._open))
        if index >= self._last:
            self._collect()
            self._events.record(self._first)

    def read(self) -> list[tuple[Label, float]]:
        """Each span with its seconds. No lap may follow."""
        self._collect()
        return self._read

    def _collect(self) -> None:
        for index, label in enumerate(self._open, self._first):
            if label is not None:
                self._read.append((label, self._events.elapsed(index, index + 1)))
        self._open.clear()


class Stopwatch(Laps[Stage]):
    def timings(self) -> Timings:
        totals: dict[str, float] = {}
        for stage, seconds in self.read():
            totals[stage] = totals.get(stage, 0.0) + seconds
        return Timings(**totals)
