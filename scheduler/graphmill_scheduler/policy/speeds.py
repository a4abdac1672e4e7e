"""How fast a graph runs on each kind of device, such as `cuda/sm_90`.

A kind is only measured by being used, so one that has not been gets a guess that favours a GPU.
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

GPU_GUESS = 20
"""How many times as fast as a CPU a GPU is taken to be."""

WARMING_TASKS = 3
"""A GPU's first tasks also load and choose kernels, so until then the guess stands too."""

STALE_TASKS = 100
"""A GPU that has lost so many tasks in a row is tried afresh. It may only have had a bad spell."""

_MOST_KINDS = 8
_MEMORY = 0.7
"""The weight of earlier timings against the latest."""
_RISE = 1.3


class Speed(Struct, frozen=True):
    per_byte: float
    """Recent device seconds for a byte of input, by which tasks are sized."""
    best: float
    """By which kinds are compared. It falls at once and rises slowly, past any one slow task."""
    tasks: int = 0
    """How many were timed, up to `WARMING_TASKS`."""
    passed_over: int = 0
    """How many have run on other kinds since, up to `STALE_TASKS`."""


def averaged(earlier: float | None, latest: float) -> float:
    return latest + _MEMORY * ((earlier or latest) - latest)


def after_task(speeds: Mapping[str, Speed], kind: str, per_byte: float) -> dict[str, Speed]:
    """Of the kinds that were used last."""
    before = speeds.get(kind, Speed(per_byte, per_byte))
    best = min(per_byte, before.best * _RISE or per_byte)
    after = Speed(averaged(before.per_byte, per_byte), best, min(before.tasks + 1, WARMING_TASKS))
    others = [
        (other, replace(speed, passed_over=min(speed.passed_over + 1, STALE_TASKS)))
        for other, speed in speeds.items()
        if other != kind and (is_cpu(other) or speed.passed_over < STALE_TASKS)
    ]
    return dict([*others, (kind, after)][-_MOST_KINDS:])


def expected(speeds: Mapping[str, Speed], kind: str) -> float | None:
    """Seconds for a byte. None if no kind has been measured."""
    own = speeds.get(kind)
    if own and (own.tasks >= WARMING_TASKS or is_cpu(kind)):
        return own.best
    alike = [s.best for other, s in speeds.items() if is_cpu(other) == is_cpu(kind)]
    unlike = [s.best for other, s in speeds.items() if is_cpu(other) != is_cpu(kind)]
    if is_cpu(kind):
        return min(alike or [per_byte * GPU_GUESS for per_byte in unlike], default=None)
    return min(alike + [per_byte / GPU_GUESS for per_byte in unlike], default=None)


def is_cpu(kind: str) -> bool:
    return kind.startswith("cpu/")
