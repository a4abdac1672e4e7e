"""Starts the peers on loopback, keeps them still between their turns, and ends them."""

import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from benchmarks import clusters
from benchmarks.loads import Endpoint, Request, embeddings
from benchmarks.models import MINILM, Inputs
from benchmarks.peers import environments, triton
from benchmarks.peers.serving import with_celery
from benchmarks.peers.serving.setups import Setup, pack, read_reply
from benchmarks.plans import Plan
from benchmarks.races import Contestant, Lap
from benchmarks.workloads import Workload
from tests.services import Service, family, spare_port

_SERVING = "benchmarks.peers.serving"
_PATIENCE = 300
_FREED_PAGES_KEPT = {
    "MALLOC_MMAP_THRESHOLD_": str(256 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_ARENA_MAX": "1",
}
"""What the worker's `keep_freed_pages` sets, for a peer that runs none of our code."""


@dataclass(frozen=True)
class Peer:
    service: Any
    send: Callable[[list[Any], int], Lap]

    def contestant(self, in_flight: int) -> Contestant:
        """It runs only during its turn, since an idle LitServe polls its queue without a pause."""

        def run(jobs: list[Any]) -> Lap:
            self.service.thaw()
            try:
                return self.send(jobs, in_flight)
            finally:
                self.service.freeze()

        return run


@contextmanager
def start(plan: Plan, workload: Workload, batch: int) -> Iterator[dict[str, Peer]]:
    """All four, each joining up to `batch` requests, or none if the plan is for Graphmill alone."""
    starters = {"Plain Celery": _celery, "LitServe": _litserve, "Mosec": _mosec, "Triton": _triton}
    # A wait for company should be far shorter than a batch takes.
    wait_ms = 1 if workload.name == "tiny" or plan.device != "cpu" else 10
    with ExitStack() as endings:
        peers = {}
        for name, starter in {} if plan.only_graphmill else starters.items():
            folder = str(plan.folder())
            setup = Setup(workload.name, plan.device, batch, wait_ms, spare_port(), folder)
            peers[name] = starter(endings, setup, workload)
        _await(peers, workload.jobs(1))
        yield peers


@contextmanager
def start_embedders(plan: Plan, in_flight: int, rows: dict[str, int]) -> Iterator[dict[str, Peer]]:
    """Those that take raw text. Each computes up to its `rows` at once."""
    starters = {"Infinity": _infinity, "Mosec": _mosec_texts}
    with ExitStack() as endings:
        peers = {}
        for name, starter in {} if plan.only_graphmill else starters.items():
            folder = str(plan.folder())
            setup = Setup(MINILM, plan.device, in_flight, 10, spare_port(), folder, rows[name])
            peers[name] = starter(endings, setup)
        _await(peers, ["Ready?"])
        yield peers


def _await(peers: dict[str, Peer], jobs: list[Any]) -> None:
    for name, peer in peers.items():
        peer.service.wait_ready()
        _check_loopback(name, peer.service.pid)
        peer.contestant(1)(jobs)


def _celery(endings: ExitStack, setup: Setup, workload: Workload) -> Peer:
    broker = endings.enter_context(clusters.redis(Path(setup.folder)))
    command = [environments.OWN.python, "-m", f"{_SERVING}.with_celery", broker]
    service = Service(command, _log(setup), env=environments.OWN.variables(setup))
    app = endings.enter_context(closing(with_celery.make_app(broker)))
    return Peer(_serve(endings, service), partial(_send_tasks, app))


def _litserve(endings: ExitStack, setup: Setup, workload: Workload) -> Peer:
    environment = environments.install("litserve")
    command = [environment.python, "-m", f"{_SERVING}.with_litserve"]
    service = _serve_http(endings, setup, command, environment.variables(setup))
    return Peer(service, _binary_endpoint(f"{_url(setup)}/predict").run)


def _mosec(endings: ExitStack, setup: Setup, workload: Workload) -> Peer:
    service = _serve_mosec(endings, setup, "with_mosec")
    return Peer(service, _binary_endpoint(f"{_url(setup)}/inference").run)


def _mosec_texts(endings: ExitStack, setup: Setup) -> Peer:
    url = f"{_url(setup)}/inference"
    endpoint = Endpoint(url, lambda text: Request(text.encode(), {}), read_reply)
    return Peer(_serve_mosec(endings, setup, "with_mosec_texts"), endpoint.run)


def _serve_mosec(endings: ExitStack, setup: Setup, module: str) -> Any:
    environment = environments.install("mosec")
    command = [environment.python, "-m", f"{_SERVING}.{module}", "--address=127.0.0.1"]
    command += [f"--port={setup.port}", f"--timeout={_PATIENCE * 1000}", "--log-level=warning"]
    command += [f"--max-request-size={2**30}"]
    return _serve_http(endings, setup, command, environment.variables(setup))


def _infinity(endings: ExitStack, setup: Setup) -> Peer:
    environment = environments.install("infinity")
    command = [environment.python.with_name("infinity_emb"), "v2", f"--model-id={setup.model}"]
    command += ["--engine=torch", "--dtype=float32", f"--device={setup.device.partition(':')[0]}"]
    command += [f"--batch-size={setup.rows}", "--host=127.0.0.1", f"--port={setup.port}"]
    command += ["--no-model-warmup", "--log-level=warning"]
    allocator = _FREED_PAGES_KEPT if setup.device == "cpu" else {}
    service = _serve_http(endings, setup, command, environment.variables(setup) | allocator)
    return Peer(service, embeddings(f"{_url(setup)}/embeddings", setup.model).run)


def _triton(endings: ExitStack, setup: Setup, workload: Workload) -> Peer:
    environment = environments.install("triton")
    command = triton.prepare(environment, setup, workload)
    variables = environment.variables(setup) | triton.EMBEDDED_PYTHON
    return Peer(_serve_http(endings, setup, command, variables), triton.endpoint(_url(setup)).run)


def _send_tasks(app: Any, jobs: list[Inputs], in_flight: int) -> Lap:
    bodies, replies, waits = [pack(job) for job in jobs], [], []
    flying: deque[tuple[float, Any]] = deque()

    def land() -> None:
        sent, result = flying.popleft()
        replies.append(result.get(_PATIENCE))
        waits.append(perf_counter() - sent)

    began = perf_counter()
    with app.producer_or_acquire() as producer:
        for body in bodies:
            sent = perf_counter()
            result = app.send_task(with_celery.TASK, [body], argsrepr="()", producer=producer)
            flying.append((sent, result))
            if len(flying) == in_flight:
                land()
    while flying:
        land()
    return Lap(perf_counter() - began, list(map(read_reply, replies)), waits)


def _binary_endpoint(url: str) -> Endpoint:
    headers = {"Content-Type": "application/octet-stream"}
    return Endpoint(url, lambda job: Request(pack(job), headers), read_reply)


def _serve_http(endings: ExitStack, setup: Setup, command: Any, variables: dict[str, str]) -> Any:
    def listens() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", setup.port)):
            return True
        return False

    return _serve(endings, Service(command, _log(setup), listens, env=variables, cwd=setup.folder))


def _serve(endings: ExitStack, service: Any) -> Any:
    endings.callback(_end, service.start(wait=False))
    return service


def _end(service: Any) -> None:
    """Asks first, so that it removes its shared memory, and then ends whatever is left of it."""
    members = family(service.pid) if service.running else []
    service.thaw()
    service.process.terminate()
    for member in psutil.wait_procs(members, timeout=3)[1]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    service.wait()


def _check_loopback(name: str, pid: int) -> None:
    for member in family(pid):
        for connection in member.net_connections():
            if connection.laddr.ip != "127.0.0.1":
                raise RuntimeError(f"{name} must stay on 127.0.0.1, and opened {connection.laddr}")


def _url(setup: Setup) -> str:
    return f"http://127.0.0.1:{setup.port}"


def _log(setup: Setup) -> Path:
    return Path(setup.folder, "peer.log")
