"""What client, scheduler and worker all say about a job."""

import re
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from graphmill_models.errors import InvalidInput
from graphmill_models.ids import Name, Text


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING)


class Timings(Struct, frozen=True, gc=False):
    """Seconds. Jobs that ran in one batch share all but `queued`."""

    queued: float = 0.0
    copy_in: float = 0.0
    compute: float = 0.0
    copy_out: float = 0.0


class Update(Struct, frozen=True, gc=False):
    """What an optimiser was given for one update of the weights."""

    lr: float
    gradient_norm: float | None
    """Before clipping. None unless an option of the graph needs it."""


class NodeTime(Struct, frozen=True):
    """One node of a profile. `start` counts seconds from the first node's."""

    node: str
    layer: str
    operator: str
    start: float
    seconds: float


class Call(Struct, frozen=True, forbid_unknown_fields=True):
    """A single op. Its arguments are plain data, in which three one-key mappings are special.

    `{"tensor": NAME}` is one of the job's inputs, `{"dtype": NAME}` a dtype, and
    `{"complex": [REAL, IMAGINARY]}` a complex number.
    """

    op: Text
    args: list[Any] = []
    kwargs: dict[str, Any] = {}


class Dump(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Which tensors to keep from inside which jobs. Dumped ones are named `LAYER/NODE/PART`."""

    steps: str | None = None
    mode: Literal["input", "output", "all"] = "output"
    layers: tuple[Text, ...] | None = None
    graphs: tuple[Name, ...] | None = None
    overflow: bool = False


MAX_STEP_PARTS = 100


def parse_steps(steps: str) -> list[range]:
    """The job counts that a dump's `steps`, such as `0|5|10-20`, selects."""
    parts = steps.split("|", MAX_STEP_PARTS)
    if len(parts) > MAX_STEP_PARTS:
        raise InvalidInput(f"steps takes at most {MAX_STEP_PARTS} parts, as in '0|5|10-20'")
    ranges = []
    for part in parts:
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        selected = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not selected:
            raise InvalidInput(
                f"steps holds numbers and rising ranges, as in '0|5|10-20'; got {part[:40]!r}"
            )
        ranges.append(selected)
    return ranges
