"""The context registry: session, then graph or stream, then whatever holds device resources."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from graphmill_models.api.protocol import Context, ContextKey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Label:
    """The names under which a context is listed."""

    tenant: str
    session: str
    graph: str | None = None


@dataclass(frozen=True)
class DeviceResource:
    close: Callable[[], None]
    nbytes: Callable[[], int] = lambda: 0
    """Heartbeats call it while a job runs, so it only reads a number."""


@dataclass
class _Holdings:
    label: Label
    resources: list[DeviceResource] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(resource.nbytes() for resource in self.resources)


class ContextRegistry:
    """Thread-safe. Its lock is never held while a destructor runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sessions: dict[int, dict[ContextKey, _Holdings]] = {}

    def add(self, key: ContextKey, label: Label, *resources: DeviceResource) -> None:
        with self._lock:
            entries = self._sessions.setdefault(key.session, {})
            entries.setdefault(key, _Holdings(label)).resources.extend(resources)

    def destroy(self, key: ContextKey) -> None:
        """Destroys a graph's or a stream's context, or a session's with all that is in it."""
        with self._lock:
            entries = self._sessions.get(key.session, {})
            whole = key == ContextKey(key.session)
            leaving = {
                other: entries.pop(other) for other in list(entries) if whole or other == key
            }
            if not entries:
                self._sessions.pop(key.session, None)
        # Newest first, since a build relies on the variables that were there before it.
        for other, entry in reversed(leaving.items()):
            for resource in reversed(entry.resources):
                try:
                    resource.close()
                except Exception:
                    log.exception("A destructor of %s failed", other)

    def destroy_all(self) -> None:
        with self._lock:
            sessions = list(self._sessions)
        for session in sessions:
            self.destroy(ContextKey(session))

    def nbytes(self, session: int | None = None) -> int:
        """What one session holds, or all of them."""
        with self._lock:
            chosen = self._sessions.values() if session is None else [self._sessions.get(session)]
            return sum(entry.nbytes for entries in chosen if entries for entry in entries.values())

    def contexts(self) -> list[Context]:
        with self._lock:
            return [
                Context(key, e.label.tenant, e.label.session, e.label.graph, e.nbytes)
                for entries in self._sessions.values()
                for key, e in entries.items()
            ]
