"""Runs the graph once, over the next tokens of several sequences."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphmill_worker.devices.attention import Scoring, Span, attend
from graphmill_worker.devices.interface import Device
from graphmill_worker.generation.cache import PagedCache
from graphmill_worker.graphs.attention import attending_with


class Chunk(NamedTuple):
    """The tokens that one sequence brings to a step."""

    tokens: list[int]
    slots: Tensor
    """In the cache, of all its tokens up to the last of these."""
    memory: Tensor | None = None
    """What its encoder made."""
    is_last: bool = True
    """They reach the end of its context, so that the next token can be drawn."""

    @property
    def order(self) -> tuple[bool, int]:
        """In which a device's attention takes them."""
        return len(self.tokens) > 1, len(self.slots)


class Step:
    def __init__(self, chunks: Sequence[Chunk], cache: PagedCache, device: Device) -> None:
        self._chunks, self._cache, self._device = chunks, cache, device
        self._counts = [len(chunk.tokens) for chunk in chunks]
        self._attention = device.attention([Span(c.slots, len(c.tokens)) for c in chunks])
        self._slots = torch.cat([c.slots[-len(c.tokens) :] for c in chunks]).to(device.target)

    def run(self, module: nn.Module, variables: Sequence[Tensor]) -> Tensor:
        """A row of logits for each chunk that `is_last`."""
        chunks = self._chunks
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [p for c in chunks for p in range(len(c.slots) - len(c.tokens), len(c.slots))]
        ends = zip(chunks, accumulate(self._counts), strict=True)
        keep = [end - 1 for chunk, end in ends if chunk.is_last]
        # No export is sure to take an empty tensor.
        inputs = (
            torch.tensor(x, device=self._device.target) for x in (tokens, positions, keep or [0])
        )
        with attending_with(self._attend):
            [logits] = module(*variables, *inputs)
        return torch.as_tensor(logits[: len(keep)], dtype=torch.float32)

    def _attend(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, layer: int, *settings: Any
    ) -> Tensor:
        scoring = Scoring(*settings)
        if key is None or value is None:
            parts = zip(query.split_with_sizes(self._counts), self._chunks, strict=True)
            return torch.cat([_recall(part, c.memory, layer, scoring) for part, c in parts])
        # Stored first, so a sequence may attend to a shared page that this very step fills.
        cache = self._cache.store(layer, self._slots, key, value)
        return self._attention(query.contiguous(), cache, scoring)


def _recall(query: Tensor, memory: Tensor | None, layer: int, scoring: Scoring) -> Tensor:
    """Attends to the encoder's output. The step that only measures the cache has none."""
    if memory is None:
        return torch.zeros_like(query)
    key, value = memory[layer, :, None]
    output = attend(query.transpose(0, 1)[None].to(key.dtype), key, value, None, scoring)
    return output[0].transpose(0, 1).to(query.dtype)
