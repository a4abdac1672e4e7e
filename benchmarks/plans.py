"""What one run of the benchmark was asked for."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Plan:
    device: str
    threads: int
    quick: bool
    only_graphmill: bool
    scratch: Path
    """Removed at the end of the run. Databases live here, so its disk is part of the result."""
    rounds: int

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))
