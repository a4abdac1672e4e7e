"""Times a job's nodes with the event manager."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphmill_models.jobs import NodeTime
from graphmill_worker.debug.dumps import NodeSite
from graphmill_worker.devices.events import EventManager, Laps


class Profiler:
    def __init__(self, events: EventManager) -> None:
        self._laps = Laps[NodeSite](events, events.spare())

    @contextmanager
    def timing(self, site: NodeSite) -> Iterator[None]:
        # What comes between nodes, such as a dump's copies, is not the model's time.
        self._laps.lap(None)
        yield
        self._laps.lap(site)

    def read(self) -> list[NodeTime]:
        """The nodes laid end to end, in the order that they ran."""
        times, start = [], 0.0
        for site, seconds in self._laps.read():
            times.append(NodeTime(*site, start, seconds))
            start += seconds
        return times
