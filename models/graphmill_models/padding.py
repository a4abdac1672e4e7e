"""Cuts jobs of different lengths into batches, so that little of each batch is padding."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

Job = TypeVar("Job")


class Allowance(NamedTuple):
    """A batch may hold `free + share * real positions` of padding."""

    free: int
    share: float


WHEN_CHOOSING = Allowance(32, 1 / 16)
"""The scheduler picks from all that wait, so it can afford to be strict."""

WHEN_RUNNING = Allowance(64, 1 / 8)
"""A worker must run all that it was given, and a second batch costs about this much padding."""


def cut(
    jobs: Iterable[tuple[Job, int, int]], max_rows: int, allowance: Allowance
) -> Iterator[list[Job]]:
    """Takes each job with its rows and its length, sorted by length in either direction."""
    free, share = allowance
    batch: list[Job] = []
    rows = real = longest = 0
    for job, count, length in jobs:
        rows += count
        real += count * length
        if length > longest:
            longest = length
        if batch and (rows > max_rows or rows * longest - real > free + share * real):
            yield batch
            batch, rows, real, longest = [], count, count * length, length
        batch.append(job)
    if batch:
        yield batch
