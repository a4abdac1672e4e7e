"""Adding to queues and deleting them, in a folder or in Redis, where Kombu will look for them."""

import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from graphmill_models.broker.addresses import FOLDER, redis_options

_PUBLISH_SECONDS = 1.0

Message = tuple[str, bytes]
"""The name of a queue, and what to add to it."""


def write_message(queue: Path, message: bytes) -> None:
    """Adds a file to a queue's folder. It is written beside it, so no reader sees half of it."""
    queue.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = f"{time.time_ns():020}-{uuid.uuid4().hex}"
    draft = queue.with_name(name)
    try:
        draft.write_bytes(message)
        draft.rename(queue / name)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


class FolderQueues:
    def __init__(self, url: str) -> None:
        self._root = Path(url.removeprefix(FOLDER))
        self.ping()

    def put(self, messages: Sequence[Message]) -> None:
        for queue, message in messages:
            write_message(self._root / queue, message)

    def delete(self, queue: str) -> None:
        shutil.rmtree(self._root / queue, ignore_errors=True)
        (self._root / f"{queue}.exchange").unlink(missing_ok=True)

    def ping(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def close(self) -> None:
        pass


class RedisQueues:
    def __init__(self, url: str, prefix: str) -> None:
        self._prefix = prefix
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _PUBLISH_SECONDS)
        options: dict[str, Any] = timeouts | redis_options(url)
        self._pool = redis.ConnectionPool(**options, retry=Retry(NoBackoff(), 0))
        self._redis = redis.Redis(connection_pool=self._pool)

    def put(self, messages: Sequence[Message]) -> None:
        def push() -> None:
            with self._redis.pipeline(transaction=False) as together:
                for queue, message in messages:
                    together.lpush(self._prefix + queue, message)
                # redis-py's own error would quote the message, and so a user's inputs.
                for reply in together.execute(raise_on_error=False):
                    if isinstance(reply, Exception):
                        raise reply

        self._write(push)

    def delete(self, queue: str) -> None:
        key = self._prefix + queue
        self._write(lambda: self._redis.delete(key, f"{self._prefix}_kombu.binding.{queue}"))

    def ping(self) -> None:
        # A replica answers PING, but refuses even a write that changes nothing.
        self._write(lambda: self._redis.delete(self._prefix + "ping"))

    def close(self) -> None:
        self._pool.disconnect()

    def _write(self, command: Callable[[], object]) -> None:
        try:
            command()
        except redis.ResponseError:
            # A primary that is demoted keeps its connections, and answers READONLY or MASTERDOWN.
            # Nothing was written, and a new connection goes where the address leads now.
            self._pool.disconnect(inuse_connections=False)
            command()
