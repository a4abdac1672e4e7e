"""The broker: Celery's settings for those who consume, and the scheduler's way to publish.

Its URL is `redis://`, `rediss://`, `redis+socket:///PATH` or `filesystem:///FOLDER`.
"""

import base64
import os
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from graphmill_models.api.protocol import BUILD_TASK, NUDGE_TASK, RUN_TASK
from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_models.logs import redact

_FOLDER, _SOCKET = "filesystem://", "redis+socket://"
_PUBLISH_SECONDS = 1.0
_REST_SECONDS = 0.5
"""After a failure, publishing fails at once for this long, so that timeouts do not pile up."""


def queue_name(worker_id: str) -> str:
    return f"worker.{worker_id}"


def local_path(url: str) -> Path | None:
    """The folder or socket of a broker that only its own box can reach."""
    for scheme in (_FOLDER, _SOCKET):
        if url.startswith(scheme):
            return Path(url.removeprefix(scheme))
    return None


def celery_settings(url: str, prefix: str) -> dict[str, Any]:
    """The broker holds nothing that matters, so nothing is acknowledged late, kept or restored."""
    return {
        "accept_content": ["json"],
        "task_ignore_result": True,
        "task_acks_late": False,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "worker_cancel_long_running_tasks_on_connection_loss": False,
        "worker_disable_rate_limits": True,
        "worker_enable_prefetch_count_reduction": False,
        "worker_hijack_root_logger": False,
        # The scheduler decides how many tasks a worker holds.
        "worker_prefetch_multiplier": 0,
        **(_folder_settings(url) if url.startswith(_FOLDER) else _redis_settings(url, prefix)),
    }


class Publisher:
    """Thread-safe. Every call succeeds or raises `Unavailable` within about a second.

    It writes Celery's messages itself, since `send_task` costs more than the delivery does.
    """

    def __init__(self, url: str, prefix: str) -> None:
        self._url = url
        self._queues = _Folders(url) if url.startswith(_FOLDER) else _Lists(url, prefix)
        self._failure: tuple[float, str] = (0.0, "")

    def send_task(self, worker_id: str, kind: str, task_id: int, payload: bytes | None) -> None:
        """`payload` is the `Task` in MessagePack, or None for the worker to fetch it."""
        text = None if payload is None else base64.b64encode(payload).decode()
        self._send(worker_id, BUILD_TASK if kind == "build" else RUN_TASK, [task_id, text])

    def nudge(self, worker_id: str) -> None:
        self._send(worker_id, NUDGE_TASK, [])

    def delete_queue(self, worker_id: str) -> None:
        self._try(self._queues.delete, queue_name(worker_id))

    def ping(self) -> None:
        self._failure = (0.0, "")
        self._try(self._queues.ping)

    def close(self) -> None:
        self._queues.close()

    def _send(self, worker_id: str, task: str, args: list[object]) -> None:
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
        self._try(self._queues.put, queue, msgspec.json.encode(message))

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


class _Folders:
    def __init__(self, url: str) -> None:
        self._root = Path(url.removeprefix(_FOLDER))
        self.ping()

    def put(self, queue: str, message: bytes) -> None:
        write_message(self._root / queue, message)

    def delete(self, queue: str) -> None:
        shutil.rmtree(self._root / queue, ignore_errors=True)
        (self._root / f"{queue}.exchange").unlink(missing_ok=True)

    def ping(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def close(self) -> None:
        pass


class _Lists:
    def __init__(self, url: str, prefix: str) -> None:
        self._prefix = prefix
        self._pool = redis.ConnectionPool(
            **_redis_options(url),
            socket_timeout=_PUBLISH_SECONDS,
            socket_connect_timeout=_PUBLISH_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        self._redis = redis.Redis(connection_pool=self._pool)

    def put(self, queue: str, message: bytes) -> None:
        self._redis.lpush(self._prefix + queue, message)

    def delete(self, queue: str) -> None:
        key = self._prefix + queue
        self._redis.delete(key, f"{self._prefix}_kombu.binding.{queue}")

    def ping(self) -> None:
        self._redis.ping()

    def close(self) -> None:
        self._pool.disconnect()


def _redis_options(url: str) -> dict[str, Any]:
    if url.startswith(_SOCKET):
        path = url.removeprefix(_SOCKET)
        return {"connection_class": redis.UnixDomainSocketConnection, "path": path}
    try:
        if not url.startswith(("redis://", "rediss://")):
            raise ValueError(url)
        options: dict[str, Any] = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        raise InvalidInput(
            "a broker's URL is redis://HOST:PORT/DB, rediss://HOST:PORT/DB, redis+socket:///PATH "
            f"or filesystem:///FOLDER; got {redact(url)!r}"
        ) from None
    if not url.startswith("rediss://"):
        return options
    return {
        "ssl_cert_reqs": "required",
        "ssl_check_hostname": True,
        "ssl_ca_certs": os.environ.get("GRAPHMILL_CA_FILE") or None,
    } | options


def _redis_settings(url: str, prefix: str) -> dict[str, Any]:
    tls = {name: value for name, value in _redis_options(url).items() if name.startswith("ssl_")}
    return {
        "broker_url": url.partition("?")[0],
        "broker_use_ssl": tls,
        "broker_transport_options": {
            "global_keyprefix": prefix,
            "ack_emulation": False,
            "priority_steps": [0],
            # Without these, a frozen Redis hangs its clients for ever.
            "socket_timeout": 5,
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
            "health_check_interval": 5,
        },
    }


def _folder_settings(url: str) -> dict[str, Any]:
    return {
        "broker_url": _FOLDER,
        "broker_transport": "graphmill_models.broker.spool:Transport",
        "broker_transport_options": {
            "control_folder": url.removeprefix(_FOLDER),
            "polling_interval": 0.002,
        },
    }
