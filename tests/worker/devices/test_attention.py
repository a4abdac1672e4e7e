"""A step's attention, on each device, against one sequence at a time written out plainly."""

import itertools

import pytest
import torch

from graphmill_worker.devices import varlen
from graphmill_worker.devices.attention import PaddedAttention, Scoring, Span
from tests.worker.hardware import DEVICES, make_device

SHAPES = [(1, 1), (1, 5), (1, 40), (1, 41), (1, 400), (6, 6), (9, 50)]
SCORINGS = [Scoring(0.3), Scoring(0.3, window=7), Scoring(1.0, softcap=2.0)]
CPU = torch.device("cpu")


def plainly(query, key, value, scale, window=0, softcap=0.0, bias=None):
    """On `[token, head, width]`. The queries are the last tokens'."""
    key, value = (
        t.float().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value)
    )
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    distances = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    if bias is not None:
        scores += bias[:, distances.clamp(0, bias.shape[1] - 1)]
    scores[:, (distances < 0) | (distances >= (window or len(key)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def check(attention_for, scoring, device=CPU, dtype=torch.float32):
    torch.manual_seed(0)
    slots = torch.randperm(600).split([*(n for _, n in SHAPES), 600 - sum(n for _, n in SHAPES)])
    cache, query = torch.randn(600, 2, 32).to(dtype), torch.randn(20, 6, 16).to(dtype)
    cache[slots[-1]] = torch.nan
    spans = [Span(own, count) for own, (count, _) in zip(slots, SHAPES, strict=False)]
    parts = zip(query.split([span.queries for span in spans]), spans, strict=True)
    expected = torch.cat([plainly(q, *cache[s.slots].chunk(2, -1), *scoring) for q, s in parts])
    found = attention_for(spans)(query.to(device), cache.to(device), scoring).float().cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 if dtype.itemsize == 4 else 0.06)


@pytest.mark.parametrize("most_tokens", [1, 10_000])
@pytest.mark.parametrize(
    "scoring", [*SCORINGS, Scoring(1.0, bias=torch.linspace(0, 9, 60).view(6, 10))]
)
def test_padded_attention(scoring, most_tokens):
    check(lambda spans: PaddedAttention(spans, CPU, most_tokens), scoring)


@pytest.mark.parametrize("scoring", SCORINGS[:2])
def test_torchs_variable_length_call_is_given_what_its_kernel_documents(scoring, monkeypatch):
    """Only the kernel is stood in for, so torch's own function checks the arguments."""
    calls = []

    def kernel(query, key, value, starts_q, starts_k, most_q, most_k, causal, scale, window, *_):
        calls.append((starts_q.dtype, most_q, most_k, window[1]))
        rows = zip(*map(itertools.pairwise, (starts_q, starts_k)), strict=True)
        outputs = [
            plainly(query[a:b], key[c:d], value[c:d], scale, window[0] + 1)
            for (a, b), (c, d) in rows
        ]
        return torch.cat(outputs), None, None

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    check(lambda spans: varlen.VariableLengthAttention(spans, CPU), scoring, dtype=torch.bfloat16)
    assert calls == [(torch.int32, 9, 400, 0)]


@pytest.mark.parametrize(("scoring", "dtype"), [(0, torch.float32), (2, torch.bfloat16)])
def test_what_that_kernel_cannot_do_is_done_padded(scoring, dtype):
    check(lambda spans: varlen.VariableLengthAttention(spans, CPU), SCORINGS[scoring], dtype=dtype)


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_each_devices_own_attention(name, scoring, dtype):
    device = make_device(name)
    check(device.attention, scoring, device.target, dtype)
