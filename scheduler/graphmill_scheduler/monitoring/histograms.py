"""Durations in buckets fine enough to chart their quantiles."""

from bisect import bisect_left
from collections.abc import Iterable

_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
BOUNDS = [float(f"{step}e{power}") for power in range(-4, 7) for step in _STEPS]

_Bucket = tuple[int, float, float]
"""A count, with its shortest and longest duration, so that like jobs give an exact quantile."""


class Histogram:
    """Unlike prometheus-client's, it counts a whole batch in one call."""

    def __init__(self) -> None:
        self.count, self.sum = 0, 0.0
        self._buckets: dict[int, _Bucket] = {}

    def add(self, seconds: float, count: int) -> None:
        seconds = max(seconds, 0.0)  # The database's clock may be set back.
        self._fill(bisect_left(BOUNDS, seconds), count, seconds, seconds)
        self.count += count
        self.sum += seconds * count

    def absorb(self, other: "Histogram") -> None:
        for index, bucket in other._buckets.items():
            self._fill(index, *bucket)
        self.count += other.count
        self.sum += other.sum

    def cumulative(self, bounds: Iterable[float]) -> list[int]:
        """How many took at most each of these, which must be among `BOUNDS`."""
        lasts = [BOUNDS.index(bound) for bound in bounds]
        buckets = self._buckets.items()
        return [sum(n for index, (n, _, _) in buckets if index <= last) for last in lasts]

    def quantile(self, share: float) -> float | None:
        rank = share * self.count
        for _, (count, least, most) in sorted(self._buckets.items()):
            if rank <= count:
                return least + (most - least) * rank / count
            rank -= count
        return None

    def _fill(self, index: int, count: int, least: float, most: float) -> None:
        had, low, high = self._buckets.get(index) or (0, least, most)
        self._buckets[index] = (had + count, min(low, least), max(high, most))
