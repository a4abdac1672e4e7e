"""Hands leases to the broker, on a thread of its own, so that no commit ever waits for it.

A message that cannot be sent is dropped: the worker's next heartbeats show that it never arrived,
and its lease is then published again.
"""

import logging
import queue
import threading
from contextlib import suppress

from graphmill_models.broker.publisher import Publisher, nudge, task_message
from graphmill_models.errors import Unavailable
from graphmill_scheduler.db.effects import Effects

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0


class Outbox:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._waiting: queue.SimpleQueue[Effects | None] = queue.SimpleQueue()
        self._abandoned: set[str] = set()
        """Workers that have gone, and whose queues are still to be deleted."""
        self._failing = False
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def publish(self, effects: Effects) -> None:
        if effects.leases or effects.nudged or effects.departed:
            self._waiting.put(effects)

    def close(self, timeout: float = 2.0) -> None:
        self._waiting.put(None)
        self._thread.join(timeout)
        self._publisher.close()

    def _run(self) -> None:
        while (effects := self._next()) is not None:
            try:
                self._send(effects)
            except Unavailable as error:
                if not self._failing:
                    log.warning("%s; jobs wait until it is back", error)
                self._failing = True
            except Exception:
                log.exception("publishing failed")
            else:
                if self._failing:
                    log.info("the broker is back")
                self._failing = False

    def _next(self) -> Effects | None:
        with suppress(queue.Empty):
            return self._waiting.get(timeout=RETRY_SECONDS if self._abandoned else None)
        return Effects()

    def _send(self, effects: Effects) -> None:
        self._abandoned.update(effects.departed)
        tasks = (
            task_message(lease.worker, lease.kind, lease.task, lease.payload)
            for lease in effects.leases
            if lease.worker not in effects.pollers
        )
        self._publisher.send(*tasks, *map(nudge, effects.nudged - effects.pollers))
        for worker in list(self._abandoned):
            self._publisher.delete_queue(worker)
            self._abandoned.remove(worker)
