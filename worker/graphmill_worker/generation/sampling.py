"""Draws each sequence's next token from its logits.

No generator is involved. Every token gets noise that is a hash of the job's seed, the position and
the token itself, and the best sum of logit and noise wins. That is an exact draw from the softmax
(the Gumbel-max trick), and it comes out the same in any batch, on any worker and after any crash.
"""

import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

_COLDEST = 1e-5
"""A lower temperature is taken as 0."""
_STRIDE, _FIRST_FACTOR, _SECOND_FACTOR = (
    unsigned - 2**64 for unsigned in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
"""The constants of the SplitMix64 hash."""
_NOISE_BITS = 23


class Sampling(NamedTuple):
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


def draw(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> list[int]:
    """A token for each row, or -1 for a row with a NaN or with no token that is allowed."""
    best = logits.amax(1)
    tokens = logits.argmax(1)
    if rows := [row for row, own in enumerate(settings) if own.temperature >= _COLDEST]:
        chosen = [settings[row] for row in rows]
        noise = _noise([settings[row].seed for row in rows], [positions[r] for r in rows], logits)
        tokens[rows] = _sample(logits[rows] - best[rows, None], chosen, noise)
    return tokens.where(best.isfinite(), -1).tolist()


def _sample(logits: Tensor, settings: Sequence[Sampling], noise: Tensor) -> Tensor:
    scores = logits / logits.new_tensor([own.temperature for own in settings])[:, None]
    counts = [own.top_k if own.top_k < scores.shape[1] else 0 for own in settings]
    if any(counts):
        ranks = torch.tensor(counts, device=scores.device)[:, None]
        least = scores.topk(max(counts)).values.gather(1, (ranks - 1).clamp(min=0))
        scores.masked_fill_((scores < least) & (ranks > 0), -torch.inf)
    race = scores + noise
    winners = race.argmax(1, keepdim=True)
    if all(own.top_p == 1 for own in settings):
        return winners[:, 0]
    # Sorting the vocabulary would cost more than the step. So a winner from outside the nucleus
    # is struck out, with all that are no likelier, and the race is judged again.
    chances = scores.softmax(1)
    top_p = scores.new_tensor([2 if own.top_p == 1 else own.top_p for own in settings])[:, None]
    while True:
        is_likelier = scores > scores.gather(1, winners)
        ahead = (chances * is_likelier).sum(1, keepdim=True)
        if not (is_outside := (ahead >= top_p) & (ahead > 0)).any():
            return winners[:, 0]
        winners = race.masked_fill_(is_outside & ~is_likelier, -torch.inf).argmax(1, keepdim=True)


def _noise(seeds: Sequence[int], positions: Sequence[int], like: Tensor) -> Tensor:
    pairs = (struct.pack("<qq", *pair) for pair in zip(seeds, positions, strict=True))
    keys = [int.from_bytes(blake2b(pair, digest_size=8).digest(), signed=True) for pair in pairs]
    tokens = torch.arange(like.shape[1], device=like.device)
    bits = torch.tensor(keys, device=like.device)[:, None] + tokens * _STRIDE
    bits.bitwise_xor_(_high_bits(bits, 34)).mul_(_FIRST_FACTOR)
    bits.bitwise_xor_(_high_bits(bits, 37)).mul_(_SECOND_FACTOR)
    uniform = _high_bits(bits, _NOISE_BITS).float().add_(0.5).div_(2**_NOISE_BITS)
    return uniform.log_().neg_().log_().neg_()


def _high_bits(numbers: Tensor, count: int) -> Tensor:
    return (numbers >> (64 - count)).bitwise_and_(2**count - 1)
