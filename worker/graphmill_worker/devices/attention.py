"""Attention for one step of generation, over keys and values that lie anywhere in a cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from graphmill_models import padding

_PADDING = padding.Allowance(128, 1 / 8)
"""In cached tokens: another call of the kernel costs about as much as reading so many."""


class Span(NamedTuple):
    """One sequence's part in a step."""

    slots: Tensor
    """Where each of its tokens so far lies in the cache. It is on the host."""
    queries: int
    """How many of them, at the end, are the step's own."""


class Scoring(NamedTuple):
    """One layer's settings, as `graph.steps` describes them."""

    scale: float
    window: int = 0
    softcap: float = 0.0
    bias: Tensor | None = None


Attention = Callable[[Tensor, Tensor, Scoring], Tensor]
"""Takes the step's queries, and a layer's cache as `[slot, head, key and then value]`."""


class PaddedAttention:
    """For any device. Neighbours with one query each, and of like length, share a padded batch."""

    def __init__(self, spans: Sequence[Span], device: torch.device, most_tokens: int) -> None:
        """A batch gathers about `most_tokens` from the cache."""
        singles = [(span, 1, len(span.slots)) for span in spans if span.queries == 1]
        assert all(span.queries == 1 for span in spans[: len(singles)]), "these come first"
        groups = []
        for alike in padding.cut(singles, len(singles), _PADDING):
            size = max(1, most_tokens // max(len(span.slots) for span in alike))
            groups += [alike[start : start + size] for start in range(0, len(alike), size)]
        groups += [[span] for span in spans[len(singles) :]]
        self._batches = [_Batch(group, device) for group in groups]
        self._sizes = [sum(span.queries for span in group) for group in groups]

    def __call__(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        if len(self._batches) == 1:
            return self._batches[0].attend(query, cache, scoring)
        parts = zip(self._batches, query.split_with_sizes(self._sizes), strict=True)
        return torch.cat([batch.attend(part, cache, scoring) for batch, part in parts])


class _Batch:
    def __init__(self, spans: list[Span], device: torch.device) -> None:
        lengths, queries = [len(span.slots) for span in spans], spans[0].queries
        self._rows, self._queries, self._length = len(spans), queries, max(lengths)
        # Padding repeats the row's own first token. Another's NaN would get through any mask.
        slots = pad_sequence([span.slots for span in spans], batch_first=True, padding_value=-1)
        self._slots = slots.where(slots >= 0, slots[:, :1]).flatten().to(device)
        positions = torch.tensor(lengths)[:, None] + torch.arange(-queries, 0)
        keys = torch.arange(self._length, device=device)
        self._distances = positions.to(device)[:, None, :, None] - keys
        self._sees_all = queries == 1 and min(lengths) == self._length
        self._masks: dict[tuple[int, torch.dtype], Tensor] = {}

    def attend(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        (_, heads, width), shared = query.shape, cache.shape[1]
        gathered = cache.index_select(0, self._slots).view(self._rows, self._length, shared, -1)
        key, value = gathered.transpose(1, 2).tensor_split([width], -1)
        mask = self._mask(scoring, query.dtype)
        if self._queries == 1 and scoring.bias is None:
            # The heads that share a key stand in for queries, so that the key is read once.
            query = query.view(self._rows, shared, -1, width)
            return attend(query, key, value, mask, scoring).reshape(self._rows, heads, -1)
        query = query.view(self._rows, self._queries, heads, width).transpose(1, 2)
        return attend(query, key, value, mask, scoring).transpose(1, 2).flatten(0, 1)

    def _mask(self, scoring: Scoring, dtype: torch.dtype) -> Tensor | None:
        """What is added to the scores."""
        window = min(scoring.window or self._length, self._length)
        if self._sees_all and window == self._length and scoring.bias is None:
            return None
        if (mask := self._masks.get((window, dtype))) is None:
            hidden = (self._distances < 0) | (self._distances >= window)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, dtype] = mask
        if scoring.bias is None:
            return mask
        columns = self._distances[:, 0].clamp(0, scoring.bias.shape[1] - 1)
        return mask + scoring.bias[:, columns].transpose(0, 1)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: Scoring
) -> Tensor:
    """On `[row, head, token, width]`. Several heads may share each key and value."""
    group, rest = divmod(query.shape[1], key.shape[1])
    # Torch's own kernel for the processor checks none of this, and would read out of bounds.
    if rest or key.shape[:3] != value.shape[:3] or not (query.numel() and key.numel()):
        raise ValueError(f"queries {list(query.shape)} do not fit keys {list(key.shape)}")
    if not scoring.softcap:
        return scaled_dot_product_attention(
            query, key, value, mask, scale=scoring.scale, enable_gqa=group > 1
        )
    scores = query @ key.repeat_interleave(group, 1).mT * scoring.scale
    scores = (scores / scoring.softcap).tanh() * scoring.softcap
    weights = (scores if mask is None else scores + mask).softmax(-1, dtype=torch.float32)
    return weights.to(value.dtype) @ value.repeat_interleave(group, 1)
