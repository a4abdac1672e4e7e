"""Gets compiled builds without holding up a job: from the fleet's cache, or a compile process."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import msgspec

from graphmill_worker.builds.artefacts import Artefact, CompileRequest
from graphmill_worker.data.upstream import Upstream
from graphmill_worker.devices.interface import Device
from graphmill_worker.torch_internals import untested_release

log = logging.getLogger(__name__)

REQUEST_FILE, PACKAGE_FILE, FAILURE_FILE = "request.json", "build.pt2", "failure.txt"

COMPILE_SECONDS = 3600.0
_POLL_SECONDS = 0.1


class CompileFailed(Exception):
    pass


class PendingCompile:
    """A build that is on its way. Once `done`, it has an artefact, a failure or neither."""

    def __init__(self) -> None:
        self.done = threading.Event()
        self.cancelled = threading.Event()
        self.artefact: Artefact | None = None
        self.failure: str | None = None


class Compiler:
    """One for each worker. It runs one compile at a time."""

    def __init__(self, device: Device, upstream: Upstream, niceness: int = 10) -> None:
        self.device = device
        self.counters: Counter[str] = Counter()
        self._upstream = upstream
        self._niceness = niceness
        self._one_at_a_time = threading.Lock()
        self._closed = threading.Event()
        if reason := untested_release():
            log.warning("every graph will run eagerly: %s", reason)

    def order(
        self, tenant: str, request: CompileRequest, *, only_cached: bool = False
    ) -> PendingCompile:
        order = PendingCompile()
        # A daemon, since the upstream waits for as long as the scheduler is away.
        threading.Thread(
            target=self._fill,
            args=(order, tenant, request, only_cached),
            name="graphmill-compiler",
            daemon=True,
        ).start()
        return order

    def close(self) -> None:
        """Ends the compile that is running, and starts no other."""
        self._closed.set()

    def _fill(
        self, order: PendingCompile, tenant: str, request: CompileRequest, only_cached: bool
    ) -> None:
        try:
            key = request.key(self.device)
            order.artefact = self._cached(tenant, key, request)
            if order.artefact is None and not only_cached:
                with self._one_at_a_time:
                    # The build may have been shared while this order waited for its turn.
                    order.artefact = self._cached(tenant, key, request)
                    if order.artefact is None:
                        self._compile(order, tenant, key, request)
        except Exception as error:
            self.counters["compile_failures"] += 1
            order.failure = str(error)
            log.warning("a compile failed, so its graph stays eager: %s", error)
        finally:
            order.done.set()

    def _cached(self, tenant: str, key: str, request: CompileRequest) -> Artefact | None:
        try:
            if (package := self._upstream.find_build(tenant, key)) is None:
                return None
            artefact = Artefact(package, request.formats)
        except Exception as error:
            log.warning("the shared build %s cannot be loaded: %s", key, error)
            return None
        self.counters["build_cache_loads"] += 1
        return artefact

    def _compile(
        self, order: PendingCompile, tenant: str, key: str, request: CompileRequest
    ) -> None:
        with tempfile.TemporaryDirectory(prefix="graphmill-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / REQUEST_FILE).write_bytes(msgspec.json.encode(request))
            if not self._run_process(order, folder):
                return
            order.artefact = Artefact(folder / PACKAGE_FILE, request.formats)
            self.counters["compiles"] += 1
            try:
                self._upstream.share_build(tenant, key, folder / PACKAGE_FILE)
            except Exception as error:
                log.warning("the build %s could not be shared: %s", key, error)

    def _run_process(self, order: PendingCompile, folder: Path) -> bool:
        """False if the order was withdrawn."""
        if self._withdrawn(order):
            return False
        deadline = time.monotonic() + COMPILE_SECONDS
        # The process ends its whole group when its input closes: on leaving this block, or on
        # this worker's death by any signal.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "graphmill_worker.inductor", str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | _environment(folder),
            process_group=0,
        ) as process:
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + self._niceness
            os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
            while process.poll() is None:
                if order.cancelled.wait(_POLL_SECONDS) or self._withdrawn(order):
                    return False
                if time.monotonic() > deadline:
                    raise CompileFailed(f"it took more than {COMPILE_SECONDS:.0f} seconds")
        if (failure := folder / FAILURE_FILE).exists():
            raise CompileFailed(failure.read_text())
        if process.returncode:
            raise CompileFailed(f"the compile process ended with status {process.returncode}")
        return True

    def _withdrawn(self, order: PendingCompile) -> bool:
        return order.cancelled.is_set() or self._closed.is_set()


def _environment(folder: Path) -> dict[str, str]:
    """Keeps Inductor quiet, on one core, and in a folder that is deleted afterwards."""
    return {
        "PYTHONWARNINGS": "ignore",
        "TORCH_LOGS": "-inductor",
        "TMPDIR": str(folder),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
