"""The tensors that nobody writes, held once on the device for all of a tenant's sessions."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from graphmill_models.api.protocol import Format
from graphmill_models.tensors import Tensor


class WeightKey(NamedTuple):
    tenant: str
    stored: Tensor
    format: Format
    derivation: tuple[Any, ...] = ()
    """How it is made, and from what other values."""


class Account:
    """The bytes that one holder pays for."""

    nbytes = 0


@dataclass
class _SharedWeight:
    tensor: torch.Tensor
    holders: Counter[Account] = field(default_factory=Counter)

    def account_for(self, sign: int) -> None:
        """Only the oldest holder is charged, so that a shared weight is counted once."""
        next(iter(self.holders)).nbytes += sign * self.tensor.nbytes


class SharedWeights:
    def __init__(self) -> None:
        self._weights: dict[WeightKey, _SharedWeight] = {}

    def find(self, key: WeightKey) -> torch.Tensor | None:
        weight = self._weights.get(key)
        return weight.tensor if weight else None

    def acquire(
        self, key: WeightKey, holder: Account, load: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        if weight := self._weights.get(key):
            weight.holders[holder] += 1
        else:
            weight = self._weights[key] = _SharedWeight(load(), Counter([holder]))
            weight.account_for(+1)
        return weight.tensor

    def release(self, key: WeightKey, holder: Account) -> None:
        weight = self._weights[key]
        weight.account_for(-1)
        weight.holders -= Counter([holder])
        if weight.holders:
            weight.account_for(+1)
        else:
            del self._weights[key]
