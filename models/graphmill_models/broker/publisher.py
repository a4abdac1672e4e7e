"""Sending tasks to workers."""

import base64
import os
import time
from collections.abc import Callable

import msgspec
import redis

from graphmill_models.api.protocol import BUILD_TASK, NUDGE_TASK, RUN_TASK
from graphmill_models.broker.addresses import FOLDER, queue_name
from graphmill_models.broker.queues import FolderQueues, Message, RedisQueues
from graphmill_models.errors import Unavailable
from graphmill_models.logs import redact

_REST_SECONDS = 0.5
"""After a failure, publishing fails at once for this long, so that timeouts do not pile up."""


class Publisher:
    """Thread-safe. Every call succeeds or raises `Unavailable` within about a second.

    It writes Celery's envelope itself, because a lone job waits for it, and takes only a few ms.
    After a pause, a message to Redis costs 0.42 ms of CPU this way, 0.66 ms through Kombu's
    `Producer` and 1.0 ms through Celery's `send_task`. Back to back, they cost 51, 93 and 181 µs.
    """

    def __init__(self, url: str, prefix: str) -> None:
        self._url = url
        self._queues = FolderQueues(url) if url.startswith(FOLDER) else RedisQueues(url, prefix)
        self._failure: tuple[float, str] = (0.0, "")

    def send(self, *messages: Message) -> None:
        """In one round trip."""
        if messages:
            self._try(self._queues.put, messages)

    def delete_queue(self, worker_id: str) -> None:
        self._try(self._queues.delete, queue_name(worker_id))

    def ping(self) -> None:
        self._failure = (0.0, "")
        self._try(self._queues.ping)

    def close(self) -> None:
        self._queues.close()

    def _try(self, action: Callable[..., object], *args: object) -> None:
        until, reason = self._failure
        if time.monotonic() < until:
            raise Unavailable(reason)
        try:
            action(*args)
        except (redis.RedisError, OSError) as error:
            reason = f"the broker at {redact(self._url)} is unavailable: {error}"
            self._failure = (time.monotonic() + _REST_SECONDS, reason)
            raise Unavailable(reason) from None


def task_message(worker_id: str, kind: str, task_id: int, payload: bytes | None) -> Message:
    """`payload` is the `Task` in MessagePack, or None for the worker to fetch it."""
    text = None if payload is None else base64.b64encode(payload).decode()
    return _message(worker_id, BUILD_TASK if kind == "build" else RUN_TASK, [task_id, text])


def nudge(worker_id: str) -> Message:
    return _message(worker_id, NUDGE_TASK, [])


def _message(worker_id: str, task: str, args: list[object]) -> Message:
    queue, message_id = queue_name(worker_id), os.urandom(16).hex()
    message = {
        "body": msgspec.json.encode([args, {}, {}]).decode(),
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": {"lang": "py", "task": task, "id": message_id, "argsrepr": str(args[:1])},
        "properties": {
            "delivery_tag": message_id,
            "delivery_info": {"exchange": "", "routing_key": queue},
        },
    }
    return queue, msgspec.json.encode(message)
