"""What a measure finds, as it is stored."""

import statistics
from collections.abc import Sequence

from msgspec import Struct


class Figure(Struct, omit_defaults=True):
    label: str
    unit: str
    samples: Sequence[float]
    """One a round."""
    reference: bool = False
    """It gives scale, but does not treat each row as a job."""

    @property
    def value(self) -> float:
        return statistics.median(self.samples)


class Target(Struct, omit_defaults=True):
    label: str
    value: float | None
    """None if this machine cannot measure it."""
    unit: str
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        if self.value is None:
            return False
        high_enough = self.least is None or self.value >= self.least
        return high_enough and (self.most is None or self.value <= self.most)


class Findings(Struct):
    sizes: str
    """A sentence or two on how much was run."""
    figures: list[Figure]
    targets: list[Target]


class Record(Struct):
    command: str
    date: str
    machine: str
    seconds: float
    findings: Findings


def number(value: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"
