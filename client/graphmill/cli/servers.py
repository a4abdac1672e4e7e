"""`graphmill up`, `scheduler` and `worker`. Each runs in the foreground until it is stopped."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, TypeVar

import typer

from graphmill.cli.flags import Token, Url

if TYPE_CHECKING:
    from graphmill_models.settings import SchedulerSettings, Settings, WorkerSettings

SettingsT = TypeVar("SettingsT", bound="Settings")

_WORKER_TOKEN = "worker-token"


def _flag(text: str, metavar: str, default: str | bool = False) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=text, metavar=metavar, show_default=default)
    return option


Home = Annotated[Path | None, _flag("Where the data is kept.", "DIR", "~/.local/share/graphmill")]
Host = Annotated[
    str | None, _flag("The address to serve; 0.0.0.0 admits other boxes.", "HOST", "127.0.0.1")
]
Port = Annotated[int | None, _flag("The port to serve; 0 picks a free one.", "PORT", "8470")]
Database = Annotated[str | None, _flag("A PostgreSQL URL.", "URL", "SQLite in the home")]
Broker = Annotated[str | None, _flag("A Redis or Valkey URL.", "URL", "a private one")]
WorkerBroker = Annotated[str | None, _flag("The broker as workers reach it, if it differs.", "URL")]
Blobs = Annotated[str | None, _flag("A folder, or s3://BUCKET/PREFIX.", "URL", "in the home")]
TlsCert = Annotated[Path | None, _flag("A PEM certificate, to serve HTTPS.", "FILE")]
TlsKey = Annotated[Path | None, _flag("The certificate's private key.", "FILE")]
Devices = Annotated[
    str | None,
    _flag("One worker for each, as in cuda:0,cuda:1, or gpus.", "LIST", "every GPU, else cpu"),
]
Memory = Annotated[
    str | None, _flag("Each worker's memory budget, as in 8GiB.", "SIZE", "from the device")
]
Cache = Annotated[Path | None, _flag("Where fetched weights and builds are kept.", "DIR")]
CacheSize = Annotated[str | None, _flag("The most that the cache may hold.", "SIZE", "50GiB")]
Probes = Annotated[str | None, _flag("Where to answer /healthz and /readyz.", "HOST:PORT")]
LogFormat = Annotated[str | None, _flag("text or json.", "FORMAT", "text")]


def up(
    home: Home = None,
    host: Host = None,
    port: Port = None,
    devices: Devices = None,
    memory: Memory = None,
    cache: Cache = None,
    cache_size: CacheSize = None,
    database: Database = None,
    broker: Broker = None,
    worker_broker: WorkerBroker = None,
    blobs: Blobs = None,
    token: Token = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    log_format: LogFormat = None,
) -> None:
    """Run a broker, a scheduler and workers on this box."""
    flags = dict(locals())
    from graphmill_models.settings import SchedulerSettings, WorkerSettings

    settings = read_settings(SchedulerSettings, flags)
    flags["cache"] = cache or os.environ.get("GRAPHMILL_CACHE") or settings.home / "cache"
    _serve(settings, read_settings(WorkerSettings, flags))


def scheduler(
    home: Home = None,
    host: Host = None,
    port: Port = None,
    database: Database = None,
    broker: Broker = None,
    worker_broker: WorkerBroker = None,
    blobs: Blobs = None,
    token: Token = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    log_format: LogFormat = None,
) -> None:
    """Run a scheduler, for workers that are started apart."""
    flags = dict(locals())
    from graphmill_models.settings import SchedulerSettings, WorkerSettings

    settings = read_settings(SchedulerSettings, flags)
    if settings.broker:
        _become("graphmill_scheduler", settings)
    _serve(settings, read_settings(WorkerSettings, flags | {"devices": "none"}))


def worker(
    url: Url = None,
    token: Token = None,
    devices: Devices = None,
    memory: Memory = None,
    cache: Cache = None,
    cache_size: CacheSize = None,
    probes: Probes = None,
    log_format: LogFormat = None,
) -> None:
    """Run one worker for each device, and replace any that dies."""
    flags = dict(locals())
    from graphmill_models.settings import WorkerSettings

    _become("graphmill_worker", read_settings(WorkerSettings, flags))


def read_settings(kind: type[SettingsT], flags: dict[str, object]) -> SettingsT:
    from graphmill_models.errors import InvalidInput

    try:
        return kind.from_environment(os.environ, **flags)
    except InvalidInput as error:
        raise typer.BadParameter(str(error)) from None


def _become(module: str, settings: "Settings") -> NoReturn:
    """Replaces this process, so that signals reach the server and flags leave the process list."""
    command = [sys.executable, "-P", "-m", module]
    os.execve(sys.executable, command, os.environ | settings.environment())


def _serve(settings: "SchedulerSettings", workers: "WorkerSettings") -> None:
    from msgspec.structs import replace

    from graphmill.launcher import private
    from graphmill.launcher.cluster import Cluster, free_port, make_home
    from graphmill_models.settings import is_loopback

    home = make_home(settings.home)
    shared = not is_loopback(settings.host)
    own_token = private.secret(home / "token") if shared and not settings.token else None
    settings = replace(
        settings, token=settings.token or own_token, port=settings.port or free_port()
    )
    if settings.token and not settings.worker_token:
        settings = replace(settings, worker_token=private.secret(home / _WORKER_TOKEN))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with Cluster(settings, workers) as cluster:
            _say(f"Graphmill is ready at {cluster.url}, with its data in {home}")
            if shared:
                _invite(settings, own_token)
            try:
                raise typer.Exit(cluster.wait())
            except KeyboardInterrupt:
                _say("Stopping. Press Ctrl-C again to stop without finishing the running jobs.")
    except KeyboardInterrupt:
        pass


def _invite(settings: "SchedulerSettings", own_token: str | None) -> None:
    from graphmill.launcher import cluster, private

    if own_token:
        _say(f"Its operator token is {own_token}, which is kept in {settings.home / 'token'}")
    if not settings.broker and not private.redis_program():
        _say("Workers on other boxes cannot join until redis-server is installed on this one.")
        return
    # Whoever chose the tokens may be logging this, as a service manager does.
    token = settings.worker_token if own_token else "..."
    _say("To add another box's devices, run there:")
    _say(f"  GRAPHMILL_TOKEN={token} graphmill worker --url {cluster.public_url(settings)}")
    if not own_token:
        given = os.environ.get("GRAPHMILL_WORKER_TOKEN")
        place = "GRAPHMILL_WORKER_TOKEN" if given else settings.home / _WORKER_TOKEN
        _say(f"The workers' token is in {place}")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
