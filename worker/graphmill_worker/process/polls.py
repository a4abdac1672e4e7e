"""A dedicated worker's inbox. It knows no broker, so it asks the scheduler for its tasks."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from graphmill_models.api import protocol
from graphmill_models.errors import Error
from graphmill_models.http.transport import Transport
from graphmill_models.settings import WorkerSettings
from graphmill_worker.process.inbox import THREADS

_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class PolledInbox:
    cut_off_at: float | None = None
    """Never set: while this worker cannot poll it cannot beat either, and attracts no leases."""

    def __init__(self, settings: WorkerSettings, worker_id: str, welcome: protocol.Welcome) -> None:
        timeout = welcome.heartbeat_seconds + max(welcome.lease_seconds / 2, 2.0)
        self._transport = Transport(settings.url, settings.token, patience=0, timeout=timeout)
        self._worker = worker_id

    def consume(self, run: Callable[[int, str | None], None], nudge: Callable[[], None]) -> None:
        threads, poll = ThreadPoolExecutor(THREADS, "task"), protocol.Poll()
        while True:
            try:
                news = self._transport.call(protocol.POLL, poll, worker=self._worker)
            except Error as error:
                # Heartbeats meet the same trouble, and either log it or end the process.
                log.debug("cannot poll for tasks: %s", error)
                time.sleep(_RETRY_SECONDS)
                continue
            for task_id in news.tasks:
                threads.submit(run, task_id, None)
                poll = protocol.Poll(after=task_id)
            if news.nudged:
                nudge()
