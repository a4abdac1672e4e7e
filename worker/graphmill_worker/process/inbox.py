"""The Celery worker inside a worker process, which consumes that incarnation's own queue."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from celery import Celery
from celery.worker import WorkController
from celery.worker.consumer import Consumer
from kombu.transport import get_transport_cls, virtual

from graphmill_models.api import protocol
from graphmill_models.api.protocol import Welcome
from graphmill_models.broker.addresses import local_path, queue_name
from graphmill_models.broker.consumers import celery_settings
from graphmill_models.broker.publisher import Publisher
from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_models.logs import redact
from graphmill_models.settings import is_loopback

THREADS = 16
"""Made on demand. Well above two slots and their checkpoints, so that a nudge never waits."""

_RECONNECT_SECONDS = 0.2

log = logging.getLogger(__name__)

# Celery would load it only after this worker has joined, and then a broken one looks like a crash.
get_transport_cls("redis")


class Inbox:
    def __init__(self, scheduler_url: str, worker_id: str, welcome: Welcome) -> None:
        """Raises `Unavailable` if the broker is down, and `InvalidInput` if it is unreachable."""
        scheduler_host = urlsplit(scheduler_url).hostname or ""
        url = _as_seen_from_here(welcome.broker, scheduler_host)
        _check_reach(url, welcome.prefix, scheduler_host)
        self._worker, self._probe = worker_id, Publisher(url, welcome.prefix)
        self._app = Celery("graphmill", set_as_current=False, fixups=[])
        self._app.conf.update(celery_settings(url, welcome.prefix))
        self.cut_off_at: float | None = None
        """When the broker was first missed, for as long as it is."""

    def consume(self, run: Callable[[int, str | None], None], nudge: Callable[[], None]) -> None:
        def task(task_id: int, payload: str | None) -> None:
            run(task_id, payload)

        def heartbeat() -> None:
            nudge()

        self._app.task(task, name=protocol.BUILD_TASK, shared=False)
        self._app.task(task, name=protocol.RUN_TASK, shared=False)
        self._app.task(heartbeat, name=protocol.NUDGE_TASK, shared=False)
        self._app.set_default()
        # Else a lost broker makes Kombu dump a message in hand, with its inputs, to a file.
        virtual.QoS.restore_at_shutdown = False
        # Its one warning is that a socket or a folder has no host name.
        logging.getLogger("kombu.connection").setLevel(logging.ERROR)
        WorkController(
            self._app,
            hostname=f"graphmill@{self._worker}",
            queues=[queue_name(self._worker)],
            pool_cls="threads",
            concurrency=THREADS,
            consumer_cls=self._consumer(),
            without_mingle=True,
            without_gossip=True,
        ).start()

    def _consumer(self) -> type:
        inbox = self

        class PromptConsumer(Consumer):  # type: ignore[misc]
            """Celery's own waits up to 30 s between attempts to reconnect."""

            def ensure_connected(self, connection: Any) -> Any:
                inbox._await_primary()
                connection.ensure_connection(
                    inbox._missed, interval_start=0.1, interval_step=0.1, interval_max=1
                )
                if inbox.cut_off_at is not None:
                    log.info("the broker answers again")
                inbox.cut_off_at = None
                return connection

        return PromptConsumer

    def _await_primary(self) -> None:
        """Kombu would settle for a replica, from which no message can be taken."""
        with closing(self._probe):
            while True:
                try:
                    return self._probe.ping()
                except Unavailable as error:
                    self._missed(error.__context__ or error, _RECONNECT_SECONDS)
                time.sleep(_RECONNECT_SECONDS)

    def _missed(self, error: BaseException, _: float) -> None:
        if self.cut_off_at is None:
            log.warning("the broker is unavailable: %s; trying until it answers", error)
            self.cut_off_at = time.monotonic()


def _as_seen_from_here(url: str, scheduler_host: str) -> str:
    """The host `0.0.0.0` stands for the scheduler's box, by whatever name this worker knows it."""
    if local_path(url) or (parts := urlsplit(url)).hostname != "0.0.0.0":
        return url
    login, at, address = parts.netloc.rpartition("@")
    host = f"[{scheduler_host}]" if ":" in scheduler_host else scheduler_host
    return parts._replace(netloc=login + at + address.replace("0.0.0.0", host)).geturl()


def _check_reach(url: str, prefix: str, scheduler_host: str) -> None:
    path = local_path(url)
    elsewhere = InvalidInput(
        f"the scheduler's broker, {redact(url)}, can be reached only on the scheduler's own box. "
        "Install redis-server there and start it with `graphmill up --host 0.0.0.0`, or give the "
        "scheduler a --broker (or --worker-broker) URL that this box can reach"
    )
    if path and url.startswith("filesystem:"):
        # A folder of that name here would be another folder, in which nothing ever arrives.
        if not os.path.isdir(path) or not _is_this_box(scheduler_host):
            raise elsewhere
    elif path and not os.path.isdir(path.parent):
        raise elsewhere
    try:
        with closing(Publisher(url, prefix)) as publisher:
            publisher.ping()
    except Unavailable:
        if (path or is_loopback(urlsplit(url).hostname or "")) and not _is_this_box(scheduler_host):
            raise elsewhere from None
        raise


def _is_this_box(host: str) -> bool:
    """Only a box's own addresses can be bound on it."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True
