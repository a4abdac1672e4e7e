"""Draws follow transformers' distribution, and depend on nothing but seed, position and logits."""

import pytest
import torch
import transformers

from graphmill_worker.generation.sampling import Sampling, draw

DRAWS = 6000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (2, 4, 1), (1, 0, 0.7), (1.5, 6, 0.8), (1, 99, 0.01)],
)
@pytest.mark.parametrize("varies", ["seed", "position"])
def test_frequencies_match_the_warped_softmax(temperature, top_k, top_p, varies):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    scores = logits / temperature
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
    seeds, positions = (range(DRAWS), [0] * DRAWS)[:: 1 if varies == "seed" else -1]
    settings = [Sampling(seed, temperature, top_k, top_p) for seed in seeds]
    tokens = torch.tensor(draw(logits.repeat(DRAWS, 1), settings, positions))
    found = tokens.bincount(minlength=12) / DRAWS
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()


def test_a_row_draws_the_same_whatever_its_mates_ask_for():
    logits = torch.randn(40, 300, generator=torch.Generator().manual_seed(0))
    kinds = [(0, 0, 1), (1, 0, 1), (1, 5, 1), (1, 0, 0.3), (2, 50, 0.9)] * 8
    settings = [Sampling(-(2**63) + row, *kind) for row, kind in enumerate(kinds)]
    alone = [draw(logits[[row]], [settings[row]], [row])[0] for row in range(40)]
    assert draw(logits, settings, range(40)) == alone


@pytest.mark.parametrize("settings", [Sampling(1, 1e-40), Sampling(1, 1, 1), Sampling(1, 1, 0, 0)])
def test_the_narrowest_settings_are_greedy(settings):
    logits = torch.randn(9, 50, generator=torch.Generator().manual_seed(0))
    assert draw(logits, [settings] * 9, range(9)) == logits.argmax(1).tolist()


@pytest.mark.parametrize("settings", [Sampling(), Sampling(1, 1, 2, 0.5)])
def test_a_row_with_nothing_to_draw_is_marked(settings):
    inf = torch.inf
    logits = torch.tensor([[0, torch.nan, 1], [-inf, -inf, -inf], [0, inf, 1], [-inf, 0, -inf]])
    assert draw(logits, [settings] * 4, range(4)) == [-1, -1, -1, 1]
