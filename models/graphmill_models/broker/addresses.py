"""Where a broker is, and what its queues are called.

Its URL is `redis://`, `rediss://`, `redis+socket:///PATH` or `filesystem:///FOLDER`.
"""

import os
from pathlib import Path
from typing import Any

import redis

from graphmill_models.errors import InvalidInput
from graphmill_models.logs import redact

FOLDER, SOCKET = "filesystem://", "redis+socket://"


def queue_name(worker_id: str) -> str:
    return f"worker.{worker_id}"


def local_path(url: str) -> Path | None:
    """The folder or socket of a broker that only its own box can reach."""
    for scheme in (FOLDER, SOCKET):
        if url.startswith(scheme):
            return Path(url.removeprefix(scheme))
    return None


def redis_options(url: str) -> dict[str, Any]:
    """The arguments of a connection pool. The URL's query means what it does to redis-py."""
    if url.startswith(SOCKET):
        path = url.removeprefix(SOCKET)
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
    try:
        redis.ConnectionPool(**options).make_connection()  # It does not connect yet.
    except (TypeError, ValueError, redis.RedisError) as error:
        raise InvalidInput(f"the query of {redact(url)!r} cannot be used: {error}") from None
    if not url.startswith("rediss://"):
        return options
    return {
        "ssl_cert_reqs": "required",
        "ssl_check_hostname": True,
        "ssl_ca_certs": os.environ.get("GRAPHMILL_CA_FILE") or None,
    } | options
