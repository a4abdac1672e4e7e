"""What clients asked for and what they were told. It is all that the checker sees."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(slots=True)
class Record:
    """One job. What its client never heard stays None."""

    graph: str
    inputs: tuple
    bad: bool = False
    seed: int | None = None
    id: str | None = None
    cancelled: bool | None = None
    """The answer to `cancel`, if that was called."""
    status: str | None = None
    output: np.ndarray | dict | None = None
    streamed: str = ""


@dataclass
class Account:
    """One session's jobs, in submit order."""

    records: list[Record]
    weights: dict[str, np.ndarray] | None = None
    steps: int | None = None


@dataclass
class Round:
    """One step of `models.Accumulator`, read back from the store."""

    rotted: int
    """How many of the blobs that it would make again were damaged just before."""
    values: dict[str, np.ndarray | str]


class Ending(NamedTuple):
    """An entry of the `finished` feed."""

    id: str
    session: str
    status: str
    attempts: int


@dataclass
class Ledger:
    accounts: dict[str, Account] = field(default_factory=dict)
    feed: list[Ending] = field(default_factory=list)
    """As it was followed during the faults."""
    final_feed: list[Ending] = field(default_factory=list)
    """As it was read again from its start, afterwards."""
    rounds: list[Round] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """What a client raised, or why the run was given up."""
