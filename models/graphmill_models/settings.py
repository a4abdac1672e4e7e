"""What the scheduler and the worker can be told. The field `a_b` is the variable `GRAPHMILL_A_B`.

The processes read nothing but their environment, so that no secret shows in a process listing.
"""

import ipaddress
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct, field

from graphmill_models.errors import InvalidInput
from graphmill_models.logs import LogFormat, LogLevel, redact
from graphmill_models.patterns import in_words

DEFAULT_PORT = 8470
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
DEFAULT_PREFIX = "graphmill:"
EVERY_GPU = "gpus"

Seconds = Annotated[float, Meta(gt=0, le=1e9)]


def default_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "graphmill")


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graphmill")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_size(what: str, text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?)b?|b)?", text.lower())
    if not match or float(match[1]) == 0:
        raise InvalidInput(f"{what} is a size such as 8GiB, 500MB or 1048576; got {text!r}")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def parse_devices(text: str) -> list[str]:
    """The devices in a list such as `cpu,cuda:1`. `cuda` means `cuda:0`, and `none` no device."""
    devices = [] if text == "none" else [name.strip() for name in text.split(",")]
    for name in devices:
        if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", name):
            raise InvalidInput(f"a device is 'cpu' or 'cuda:N'; got {name!r}")
    return ["cuda:0" if name == "cuda" else name for name in devices]


def parse_address(what: str, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if not match or not 0 < int(match[3]) < 65536:
        raise InvalidInput(f"{what} is a host and a port, such as 127.0.0.1:8472; got {text!r}")
    return match[1] or match[2], int(match[3])


class Settings(Struct, kw_only=True, frozen=True):
    token: str | None = None
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ, **flags: object) -> Self:
        """An empty variable counts as unset. A flag that is not None overrides its variable."""
        values = {}
        for setting in msgspec.structs.fields(cls):
            flag = flags.get(setting.name)
            text = environment.get(_variable(setting.name)) if flag is None else str(flag)
            if text:
                values[setting.name] = _parse(setting, text)
        return cls(**values)  # type: ignore[arg-type]

    def environment(self) -> dict[str, str]:
        """The variables that give another process these settings."""
        return {
            _variable(name): "" if value is None else str(value)
            for name, value in msgspec.structs.asdict(self).items()
        }

    def __repr__(self) -> str:
        shown = {
            name: value and "***" if name.endswith("token") else value
            for name, value in msgspec.structs.asdict(self).items()
        }
        return redact(f"{type(self).__name__}({shown})")


class SchedulerSettings(Settings, kw_only=True, frozen=True):
    worker_token: str | None = None
    """A shared worker's token. Unlike a stored one, it exists before the fleet's first start."""
    home: Path = field(default_factory=default_home)
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = DEFAULT_PORT
    database: str | None = None
    broker: str | None = None
    worker_broker: str | None = None
    """The broker's URL as workers reach it, where that differs."""
    broker_prefix: str = DEFAULT_PREFIX
    blobs: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    heartbeat_seconds: Seconds = 1.0
    lease_seconds: Seconds = 10.0
    checkpoint_seconds: Seconds = 300.0
    otel_endpoint: str | None = None

    def __post_init__(self) -> None:
        if self.lease_seconds < 2 * self.heartbeat_seconds:
            raise InvalidInput(
                "GRAPHMILL_LEASE_SECONDS must be at least twice GRAPHMILL_HEARTBEAT_SECONDS; "
                f"got {self.lease_seconds:g} and {self.heartbeat_seconds:g}"
            )
        for name, token in (("token", self.token), ("worker_token", self.worker_token)):
            if token and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", token):
                raise InvalidInput(
                    f"{_variable(name)} must be printable ASCII with no space or newline at its "
                    "ends, or no caller could send it"
                )
        if self.worker_token and not self.token:
            raise InvalidInput("GRAPHMILL_WORKER_TOKEN is set, so GRAPHMILL_TOKEN must be too")
        if self.worker_token and self.worker_token == self.token:
            raise InvalidInput(
                "GRAPHMILL_WORKER_TOKEN must differ from GRAPHMILL_TOKEN, "
                "or every worker would be an operator"
            )
        if self.tls_key and not self.tls_cert:
            raise InvalidInput("GRAPHMILL_TLS_KEY is set, so GRAPHMILL_TLS_CERT must be too")

    @property
    def database_url(self) -> str:
        return self.database or f"sqlite:///{self.home.absolute() / 'graphmill.db'}"

    @property
    def broker_url(self) -> str:
        return self.broker or f"filesystem://{self.home.absolute() / 'broker'}"

    @property
    def worker_broker_url(self) -> str:
        return self.worker_broker or self.broker_url

    @property
    def blobs_url(self) -> str:
        """A folder, or an `s3://` URL."""
        return self.blobs or str(self.home.absolute() / "blobs")


class WorkerSettings(Settings, kw_only=True, frozen=True):
    url: str = DEFAULT_URL
    devices: str | None = None
    """Without any, every GPU, or else one CPU worker. `gpus` is every GPU, or else a refusal."""
    memory: str | None = None
    cache: Path = field(default_factory=default_cache)
    cache_size: str = "50GiB"
    drain_seconds: Seconds = 60.0
    """How long a worker that was asked to stop waits for its work to be finished and saved."""
    probes: str | None = None
    """Where the supervisor answers `/healthz` and `/readyz`, as `HOST:PORT`."""

    def __post_init__(self) -> None:
        # Bad text is refused where it is given, and not by a child process later.
        _ = self.device_names, self.memory_bytes, self.cache_bytes, self.probe_address

    @property
    def device_names(self) -> list[str] | None:
        """None if they are yet to be found."""
        return parse_devices(self.devices) if self.devices and self.devices != EVERY_GPU else None

    @property
    def memory_bytes(self) -> int | None:
        return parse_size("a worker's memory", self.memory) if self.memory else None

    @property
    def cache_bytes(self) -> int:
        return parse_size("a worker's cache size", self.cache_size)

    @property
    def probe_address(self) -> tuple[str, int] | None:
        return parse_address("GRAPHMILL_PROBES", self.probes) if self.probes else None


def _variable(name: str) -> str:
    return f"GRAPHMILL_{name.upper()}"


def _parse(setting: msgspec.structs.FieldInfo, text: str) -> object:
    if setting.type in (Path, Path | None):
        return Path(text).expanduser().absolute()
    try:
        return msgspec.convert(text, setting.type, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInput(
            f"{_variable(setting.name)} cannot be {text!r}: {in_words(error)}"
        ) from None
