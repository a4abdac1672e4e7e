"""What each test works with: a client, sessions that are cleared away, and a comparison."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.api.blocking import Client, Job, Session

PATIENCE_SECONDS = 120.0
"""For any one job, so that a kernel that hangs is a fault and not a wait without end."""


class WrongAnswer(Exception):
    pass


class Inconclusive(Exception):
    """Nothing was wrong, but what the test is for did not run."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


@dataclass
class Bench:
    name: str
    """The test's. Its sessions go by it in the log."""
    client: Client
    device: str
    folder: Path
    sessions: list[Session] = field(default_factory=list)

    def session(self, **options: Any) -> Session:
        """Its graphs are neither compiled nor recorded, unless they ask."""
        usual: dict[str, Any] = {"compile": "never", "time_limit": PATIENCE_SECONDS}
        name = f"{self.name.replace(' ', '-')}-{len(self.sessions)}"
        self.sessions.append(self.client.session(name, **usual | options))
        return self.sessions[-1]

    def counter(self, name: str) -> int:
        return sum(worker.counters.get(name, 0) for worker in self.client.workers())


def results(jobs: Iterable[Job]) -> list[Any]:
    return [job.result(timeout=PATIENCE_SECONDS) for job in jobs]


def comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_true


def gap(what: str, got: Iterable[Any], expected: Iterable[Any], tolerance: float) -> float:
    """The largest difference, as a share of the largest value of its array. Raises if too large."""
    worst = 0.0
    for pair in zip(got, expected, strict=True):
        ours, theirs = (np.asarray(array, np.float64) for array in pair)
        if ours.shape != theirs.shape:
            raise WrongAnswer(f"{what} has the shape {ours.shape}, and the CPU's {theirs.shape}")
        share = np.abs(ours - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1)
        if not share <= tolerance:  # Which a NaN is not.
            raise WrongAnswer(
                f"{what} differs from the CPU's by {share:.1e}, where {tolerance:g} is allowed"
            )
        worst = max(worst, float(share))
    return worst
