"""What a home makes for itself when none is given: a broker, and secrets.

Each stays the same from one start to the next, so that workers and clients ride out a restart.
"""

import hashlib
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

from graphmill.launcher.cluster import ANY_HOSTS, address
from graphmill_models.errors import Conflict
from graphmill_models.settings import SchedulerSettings, is_loopback


class Broker(NamedTuple):
    url: str
    worker_url: str | None = None
    command: list[str] | None = None
    """Runs it, in `folder`. The filesystem broker needs no process."""
    folder: Path | None = None


def secret(path: Path) -> str:
    """The secret in that file, which is made on first use and is for its owner's eyes only."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        if not (text := file.read().strip()):
            print(text := secrets.token_hex(24), file=file)
        return text


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def broker_port(settings: SchedulerSettings) -> int | None:
    """Where a private Redis listens for other boxes, if the scheduler does."""
    return None if is_loopback(settings.host) else settings.port + 1


def broker(settings: SchedulerSettings) -> Broker:
    if not (program := redis_program()):
        return Broker(settings.broker_url)
    folder = _socket_folder(settings.home)
    config = ['save ""', "loglevel warning", "daemonize no"]
    if port := broker_port(settings):
        password = secret(settings.home / "broker-password")
        config += [f"bind {settings.host}", f"port {port}", f"requirepass {password}"]
        url = f"redis://:{password}@{address(ANY_HOSTS.get(settings.host, settings.host), port)}"
        worker_url = f"redis://:{password}@0.0.0.0:{port}"
    else:
        config += ["port 0", "unixsocket redis.sock", "unixsocketperm 600"]
        url = worker_url = f"redis+socket://{folder / 'redis.sock'}"
    path = folder / "redis.conf"
    path.touch(mode=0o600)
    path.write_text("\n".join([*config, 'logfile "redis.log"', ""]))
    return Broker(url, worker_url, [program, str(path)], folder)


def _socket_folder(home: Path) -> Path:
    """In the home, unless a socket's path there would be too long or would not fit in a URL."""
    folder = home / "redis"
    if not re.fullmatch(r"[A-Za-z0-9_./-]{1,90}", str(folder)):
        name = hashlib.sha256(os.fsencode(home.resolve())).hexdigest()[:16]
        folder = Path("/tmp", f"graphmill-{os.getuid()}-{name}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise Conflict(f"{folder} is needed for the broker's socket, but belongs to another user")
    return folder
