"""What every task of a fine-tuning does: from a row to examples, and from those to a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from graphmill.files.tables import Table, Values
from graphmill.hf.repositories import Repository
from graphmill.transport.values import Arrays
from graphmill.tuning.settings import Settings
from graphmill_models.arrays import Array


class Example(NamedTuple):
    data: Array
    """For a text: a row of tokens, and under it a number for each. What that is, the task says."""
    label: str = ""
    truncated: bool = False

    @property
    def length(self) -> int:
        return int(self.data.shape[-1])


Reader = Callable[[Values], list[Example]]
"""Raises `InvalidInput` for a bad row."""


class Task(ABC):
    noun: ClassVar[str]
    loader: ClassVar[str]
    """The class of transformers' that loads a model for it."""
    peft_task: ClassVar[str | None]
    goals: ClassVar[dict[str, str]]
    """What makes an evaluation the best, as `keep_best` takes it."""
    batch_size: ClassVar[int]
    lr: float
    lora_lr: ClassVar[float]

    def __init__(self, repository: Repository, config: Any, settings: Settings) -> None:
        self.repository, self.config, self.settings = repository, config, settings
        self.labels: list[str] = []
        """In the order of the model's outputs, once all rows are read."""
        self.notices: list[str] = []

    @abstractmethod
    def reader(self, table: Table) -> Reader:
        """Finds the table's columns."""

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Arrays:
        """One step's inputs, as small as they can be stored."""

    @abstractmethod
    def module(self, model: Any) -> nn.Module:
        """Gives the loss in training mode, and the metrics otherwise. It holds it as `model`."""

    @abstractmethod
    def save_preparation(self, folder: Path) -> None:
        """Its tokenizer, or its image settings."""

    def model_options(self) -> dict[str, Any]:
        return {}


def padded(rows: Sequence[Array], fill: int) -> Array:
    batch = np.full((len(rows), max(map(len, rows))), fill, np.int32)
    for into, row in zip(batch, rows, strict=True):
        into[: len(row)] = row
    return batch
