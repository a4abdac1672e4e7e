"""A step's attention on a GPU: all its sequences in one call of torch's variable-length kernel."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from graphmill_worker.devices.attention import PaddedAttention, Scoring, Span

PADDED_TOKENS = 2**17
_WIDEST_HEAD = 256

# Older releases share keys among heads without being asked, and do not know the argument.
_SHARING: dict[str, Any] = dict.fromkeys(
    inspect.signature(varlen.varlen_attn).parameters.keys() & {"enable_gqa"}, True
)


class VariableLengthAttention:
    """The kernel is FlashAttention's. What that cannot do, such as float32, is done padded."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device

    def __call__(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        width = query.shape[-1]
        fits = cache.shape[-1] == 2 * width and width % 8 == 0 and width <= _WIDEST_HEAD
        is_half = query.dtype in (torch.bfloat16, torch.float16)
        if not (fits and is_half) or scoring.softcap or scoring.bias is not None:
            return self._padded(query, cache, scoring)
        slots, *bounds = self._layout
        key, value = cache.index_select(0, slots).chunk(2, -1)
        # The kernel aligns each sequence's last query with its last key, as a cache needs.
        window = (scoring.window - 1 if scoring.window else -1, 0)
        output = varlen.varlen_attn(
            query, key, value, *bounds, scale=scoring.scale, window_size=window, **_SHARING
        )
        assert isinstance(output, Tensor)
        return output

    @cached_property
    def _layout(self) -> tuple[Any, ...]:
        """The slots, where each sequence's queries and keys begin, and the most of either."""
        queries = [span.queries for span in self._spans]
        keys = [len(span.slots) for span in self._spans]
        starts = [list(accumulate(counts, initial=0)) for counts in (queries, keys)]
        slots = torch.cat([span.slots for span in self._spans]).to(self._device)
        on_device = torch.tensor(starts, dtype=torch.int32, device=self._device)
        return slots, *on_device, max(queries), max(keys)

    @cached_property
    def _padded(self) -> PaddedAttention:
        return PaddedAttention(self._spans, self._device, PADDED_TOKENS)
