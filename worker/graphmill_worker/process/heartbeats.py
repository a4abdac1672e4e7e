"""Renews the worker's leases, and carries out the orders that come back."""

import logging
import queue
import threading
import time

from graphmill_models.api import protocol
from graphmill_models.api.protocol import Context, ContextKey, Heartbeat, Orders, Welcome
from graphmill_models.errors import Error, NotFound, Unauthorized
from graphmill_models.http.transport import Transport
from graphmill_models.settings import WorkerSettings
from graphmill_worker.devices.interface import DevicePoisoned
from graphmill_worker.execution.executor import Executor
from graphmill_worker.process.retries import Retries
from graphmill_worker.process.tasks import Tasks
from graphmill_worker.supervision.exits import Exit, leave

_SHORTEST_GAP = 0.02
_LEAVING_GAP = 0.1

log = logging.getLogger(__name__)


class Heartbeats:
    """Releasing may wait for the device, and a beat must never wait, so each has a thread."""

    def __init__(
        self,
        settings: WorkerSettings,
        worker_id: str,
        welcome: Welcome,
        executor: Executor,
        tasks: Tasks,
        retries: Retries,
    ) -> None:
        # A heartbeat is never repeated, since the next one has fresher news.
        timeout = max(welcome.lease_seconds / 2, 2.0)
        self._transport = Transport(settings.url, settings.token, patience=0, timeout=timeout)
        self._worker, self._interval = worker_id, welcome.heartbeat_seconds
        self._executor, self._tasks, self._retries = executor, tasks, retries
        self._due = threading.Event()
        self._last_contexts: list[Context] = []
        self._to_free: queue.SimpleQueue[ContextKey | int] = queue.SimpleQueue()
        self._pending: set[ContextKey | int] = set()
        self._reachable = True
        self.leaving = False
        self.drained = False
        """The scheduler has answered a heartbeat that asked to leave with `drained`."""

    def nudge(self) -> None:
        self._tasks.nudge()
        self._due.set()

    def beat_if_changed(self) -> None:
        if self._executor.contexts() != self._last_contexts:
            self._due.set()

    def beat(self) -> None:
        while True:
            self._due.clear()
            self._beat_once()
            time.sleep(_SHORTEST_GAP)
            self._due.wait(_LEAVING_GAP if self.leaving else self._interval - _SHORTEST_GAP)

    def release_contexts(self) -> None:
        while True:
            target = self._to_free.get()
            try:
                if isinstance(target, ContextKey):
                    self._executor.release(target)
                else:
                    self._executor.evict(target)
            except DevicePoisoned:
                raise
            except Exception:
                log.exception("could not free %s; the scheduler will ask again", target)
            self._pending.discard(target)
            self.beat_if_changed()

    def _beat_once(self) -> None:
        self._last_contexts = self._executor.contexts()
        counters = dict(self._executor.counters())
        heartbeat = Heartbeat(self._tasks.held(), self._last_contexts, counters, self.leaving)
        try:
            orders = self._transport.call(protocol.HEARTBEAT, heartbeat, worker=self._worker)
        except NotFound:
            leave(Exit.RESTART, "the scheduler has expired this worker, and moved its jobs")
        except Unauthorized as error:
            leave(Exit.REFUSED, f"the scheduler refused this worker: {error}")
        except Error as error:
            if self._reachable:
                log.warning("%s; trying until it answers", error)
            self._reachable = False
            self._retries.note_heartbeat(answered=False)
            return
        if not self._reachable:
            log.info("the scheduler answers again")
        self._reachable = True
        self._retries.note_heartbeat(answered=True)
        self._take(orders)
        self.drained = heartbeat.leaving and orders.state == "drained"

    def _take(self, orders: Orders) -> None:
        self._tasks.cancel(orders.cancel)
        self._tasks.drop(orders.drop)
        targets: list[ContextKey | int] = [*orders.release, *orders.evict]
        for target in targets:
            if target not in self._pending:
                self._pending.add(target)
                self._to_free.put(target)
