"""Starts a worker on the device, and takes it through each test in turn."""

import os
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import graphmill
from graphmill.launcher.cluster import LOG_FILE, launch
from graphmill.selftest.bench import Bench, Inconclusive, WrongAnswer
from graphmill.selftest.reports import BugReport
from graphmill_models.api.health import Check
from graphmill_models.limits import size_text

Test = Callable[[Bench], str]
"""Says what it saw, or raises."""

_REPORT_IT = "Attach the report to a bug."


def run_tests(device: str, report: BugReport) -> Generator[Check, None, None]:
    """Each test's result as it ends. All that a bug needs goes into the report."""
    with ExitStack() as endings:
        home = Path(endings.enter_context(tempfile.TemporaryDirectory(prefix="graphmill-")))
        endings.callback(report.add_log, home / LOG_FILE)
        try:
            cluster = launch(home, [device])
        except graphmill.Error as error:
            remedy = "Mend that, and run this again."
            yield report.add(Check("devices", "fault", _why_no_worker(device, error), remedy))
            return
        endings.callback(cluster.stop, drain=False)
        report.secrets.append(cluster.token or "")
        client = endings.enter_context(graphmill.connect(cluster.url, cluster.token or ""))
        # So that the user's own cache gets no export of a random model.
        endings.enter_context(_setting("GRAPHMILL_CACHE", str(home / "exports")))
        # Even on the CPU, an optimizer's step starts CUDA on the first GPU, which may be taken.
        endings.enter_context(_setting("CUDA_VISIBLE_DEVICES", ""))
        [worker] = client.workers()
        facts = f"{worker.arch}, a budget of {size_text(worker.memory_bytes)}, torch {worker.torch}"
        yield report.add(Check("devices", "ok", f"{device}: {facts}"))
        for name, test in _tests().items():
            yield _run(test, Bench(name, client, device, home), report)


def _tests() -> dict[str, Test]:
    # Only now, since a worker that cannot start says more of a broken torch than an import does.
    from graphmill.selftest import generation, inference, training

    return {
        "inference": inference.images,
        "uneven text": inference.uneven_text,
        "transfers": inference.large_tensors,
        "operators": inference.operators_of_the_cpu,
        "CUDA graphs": inference.repeated_shapes,
        "training": training.steps,
        "generation": generation.prompts,
        # Last, since each may cost the worker its process.
        "bad input": inference.bad_index,
        "replay": training.replay,
    }


def _run(test: Test, bench: Bench, report: BugReport) -> Check:
    name, began, trace = bench.name, time.monotonic(), ""
    try:
        check = Check("devices", "ok", f"{name}: {test(bench)}")
    except Inconclusive as doubt:
        check = Check("devices", "warning", f"{name}: {doubt}", doubt.remedy)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if not isinstance(error, WrongAnswer | graphmill.Error):
            reason = f"{type(error).__name__}: {reason}"
        check = Check("devices", "fault", f"{name}: {reason}", _REPORT_IT)
        trace = traceback.format_exc()
    # Jobs that a failed test left behind would hold up the next.
    with suppress(graphmill.Error):
        for session in bench.sessions:
            session.delete()
    return report.add(check, time.monotonic() - began, trace)


def _why_no_worker(device: str, error: Exception) -> str:
    """The worker's own reason, where the log that the error quotes has one."""
    _, found, rest = str(error).rpartition(f"cannot start a worker on {device}: ")
    reason = rest.partition("\n")[0].partition(" worker=")[0] if found else str(error)
    return f"{device}: no worker starts: {reason}"


@contextmanager
def _setting(variable: str, value: str) -> Iterator[None]:
    """For this process alone. The fleet restarts workers with the variables that it began with."""
    before = os.environ.get(variable)
    os.environ[variable] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before
