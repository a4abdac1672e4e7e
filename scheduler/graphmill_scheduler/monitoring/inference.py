"""Triton's statistics: counts of the inference requests that this scheduler has served."""

import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from graphmill_models.api.jobs import JobInfo
from graphmill_models.errors import NotFound, Unavailable
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.queries import jobs

Model = tuple[str, str, str]
"""A tenant, a session and a graph."""

_STAGES = {
    "queue": "queued",
    "compute_input": "copy_in",
    "compute_infer": "compute",
    "compute_output": "copy_out",
}
_DURATIONS = ("success", "fail", *_STAGES, "cache_hit", "cache_miss")
_UNREAD_JOBS = 256


@dataclass
class _ModelCounts:
    counts: Counter[str] = field(default_factory=Counter)
    nanoseconds: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    executions: float = 0.0
    last: float = 0.0
    unread: list[str] = field(default_factory=list)
    """Jobs whose timings are still to be added. They are read in bulk, which costs less."""

    def add(self, duration: str, seconds: float) -> None:
        self.counts[duration] += 1
        self.nanoseconds[duration] += round(seconds * 1e9)


class InferenceStatistics:
    def __init__(self, commits: Commits) -> None:
        self._commits = commits
        self._tallies: defaultdict[Model, _ModelCounts] = defaultdict(_ModelCounts)

    def failed(self, model: Model, seconds: float) -> None:
        tally = self._tallies[model]
        tally.add("fail", seconds)
        tally.last = time.time()

    async def succeeded(self, model: Model, seconds: float, job: str, rows: int) -> None:
        tally = self._tallies[model]
        tally.add("success", seconds)
        tally.last = time.time()
        tally.rows += rows
        tally.unread.append(job)
        if len(tally.unread) >= _UNREAD_JOBS:
            with suppress(Unavailable):
                await self._catch_up(model[0], tally)

    async def report(self, model: Model) -> dict[str, object]:
        tally = self._tallies.get(model) or _ModelCounts()
        await self._catch_up(model[0], tally)
        return {
            "last_inference": int(tally.last * 1000),
            "inference_count": tally.rows,
            "execution_count": round(tally.executions),
            "inference_stats": {
                name: {"count": tally.counts[name], "ns": tally.nanoseconds[name]}
                for name in _DURATIONS
            },
            "batch_stats": [],
        }

    async def _catch_up(self, tenant: str, tally: _ModelCounts) -> None:
        unread, tally.unread = tally.unread, []
        for job in await self._commits.read(_describe, tenant, unread) if unread else ():
            tally.executions += 1 / (job.batch_size or 1)
            for duration, timing in _STAGES.items() if job.timings else ():
                tally.add(duration, getattr(job.timings, timing))


def _describe(tx: Transaction, tenant: str, ids: list[str]) -> list[JobInfo]:
    kept = []
    for job in ids:
        with suppress(NotFound):
            kept.append(jobs.describe(tx, tenant, job))
    return kept
