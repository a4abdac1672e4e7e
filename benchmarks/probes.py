"""Runs the scheduler or a worker with the time noted at the points that a job passes.

    python -m benchmarks.probes MARKS_FILE scheduler
    python -m benchmarks.probes MARKS_FILE worker DEVICE

Each line of the file is a point's name and the time on the machine's monotonic clock.
"""

import os
import sys
from pathlib import Path
from time import monotonic
from typing import Any


def probe(marks: int, owner: object, function: str, point: str) -> None:
    original = getattr(owner, function)

    def probed(*args: Any, **kwargs: Any) -> Any:
        os.write(marks, f"{point} {monotonic()}\n".encode())
        return original(*args, **kwargs)

    setattr(owner, function, probed)


def read(path: Path) -> list[tuple[float, str]]:
    lines = map(str.split, path.read_text().splitlines())
    return sorted((float(time), point) for point, time in lines)


def run_scheduler(marks: int) -> int:
    from graphmill_scheduler.__main__ import main
    from graphmill_scheduler.fleet import reports
    from graphmill_scheduler.jobs import submissions
    from graphmill_scheduler.pipeline import outbox

    probe(marks, submissions, "submit_singles", "submitting")
    probe(marks, reports, "accept", "accepting")
    probe(marks, outbox.Outbox, "publish", "committed")
    return main()


def run_worker(marks: int, device: str) -> int:
    from graphmill_worker.process import incarnation, link, tasks
    from graphmill_worker.supervision.holder import new_holder

    probe(marks, tasks.Tasks, "run", "delivered")
    probe(marks, link.SchedulerLink, "report", "reporting")
    # In place of a supervisor: a pipe that stays open, and a holder that nobody reads.
    with new_holder() as holder:
        incarnation.main("probed", os.pipe()[0], holder.descriptor, device, 1)


if __name__ == "__main__":
    path, role, *rest = sys.argv[1:]
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    sys.exit(run_scheduler(descriptor) if role == "scheduler" else run_worker(descriptor, *rest))
