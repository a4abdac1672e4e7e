"""Graphmill as a contestant, on default settings."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec
import psutil

import graphmill
from benchmarks.loads import Endpoint, Request
from benchmarks.models import Array, Inputs
from benchmarks.plans import Plan
from benchmarks.races import IN_FLIGHT, Contestant, Lap
from graphmill.launcher.cluster import launch
from graphmill.launcher.private import redis_program
from graphmill_models import arrays, limits
from graphmill_models.api.jobs import SUBMIT, Item, Submit
from graphmill_models.http import exchanges
from graphmill_models.tensors import Tensor
from tests.cluster import Fleet
from tests.services import Service, family

SESSION = "bench"


@dataclass(frozen=True)
class Box:
    client: graphmill.Client
    keeper: int

    def processes(self, module: str) -> list[psutil.Process]:
        """Those of its processes that run this module."""
        found = []
        for process in family(self.keeper):
            with suppress(psutil.NoSuchProcess):
                found += [process] if module in process.cmdline() else []
        return found


@contextmanager
def box(plan: Plan, home: Path | None = None) -> Iterator[Box]:
    """What `graphmill.local` starts: SQLite, a private Redis and one worker."""
    if not redis_program():
        raise SystemExit("the benchmark needs redis-server or valkey-server on PATH")
    cluster = launch(home or plan.folder(), [plan.device])
    try:
        with graphmill.connect(cluster.url, "") as client:
            yield Box(client, cluster.pid)
    finally:
        cluster.stop(drain=False)


@contextmanager
def fleet(plan: Plan, **settings: object) -> Iterator[Any]:
    """A scheduler and a Redis on TCP, for workers that come and go."""
    started = Fleet(plan.folder(), heartbeat_seconds=None, lease_seconds=None, **settings)
    try:
        started.start_scheduler()
        yield started
    finally:
        with redirect_stdout(io.StringIO()):
            started.close()


@contextmanager
def redis(folder: Path) -> Iterator[str]:
    """The URL of a Redis on a unix socket, like a box's own."""
    path = folder / "redis.sock"
    command = [redis_program(), "--port", 0, "--unixsocket", path, "--save", ""]
    service = Service(command, folder / "redis.log", path.exists, cwd=folder)
    try:
        service.start()
        yield f"redis+socket://{path}"
    finally:
        service.kill()


def through_map(graph: graphmill.Graph, **options: Any) -> Contestant:
    def run(jobs: list[Inputs]) -> Lap:
        began = perf_counter()
        outputs = [result["output"] for result in graph.map(jobs, **options)]
        return Lap(perf_counter() - began, outputs)

    return run


def through_http(url: str, graph: str) -> Contestant:
    path = SUBMIT.path.format(session=SESSION, graph=graph)
    return partial(Endpoint(url + path, _encode, _decode).run, in_flight=IN_FLIGHT)


def item(job: Inputs) -> Item:
    return Item({name: Tensor(a.dtype.name, a.shape, a.tobytes()) for name, a in job.items()})


def _encode(job: Inputs) -> Request:
    body = msgspec.msgpack.encode(Submit([item(job)], wait=limits.POLL_SECONDS))
    return Request(body, exchanges.headers(None))


def _decode(reply: bytes) -> Array:
    (result,) = exchanges.reply(SUBMIT, reply).results
    output = result.outputs["output"]
    return arrays.view(output.data or b"", output.dtype, output.shape)
