"""Small models that between them use cuBLAS, cuDNN, attention and torch's own kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphmill.convert.torch_internals import cpu_attention

VOCABULARY, WIDTH, HEADS, CLASSES = 100, 128, 2, 4


def image_classifier() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 10)),
    ).eval()


def many_small_layers() -> nn.Module:
    """Launching its kernels takes longer than running them, which is what a CUDA graph saves."""
    layers = (layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.LayerNorm(32)))
    return nn.Sequential(*layers).eval()


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        heads = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask)
        return self.norm(x + mixed.transpose(1, 2).flatten(2))


class TextEncoder(nn.Module):
    """The id 0 is padding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.attend = nn.Embedding(VOCABULARY, WIDTH), Attention()
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids: Tensor) -> Any:
        return self.out(functional.gelu(self.attend(self.embed(ids), (ids > 0)[:, None, None])))


class Learner(nn.Module):
    """Gives its loss. Its LSTM is in `eval()`, where cuDNN has no backward pass of its own."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embed, self.attend = nn.Embedding(VOCABULARY, WIDTH), Attention()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True).eval()
        self.convolve = nn.Sequential(nn.Conv1d(WIDTH, 16, 3, bias=False), nn.BatchNorm1d(16))
        self.classify = nn.Sequential(nn.GELU(), nn.Dropout(dropout), nn.Linear(16, CLASSES))

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        hidden = self.attend(self.lstm(self.embed(ids))[0])
        pooled = self.convolve(hidden.transpose(1, 2)).mean(2)
        return functional.cross_entropy(self.classify(pooled), labels)


class Negation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return -x


class OperatorsOfTheCpu(nn.Module):
    """Plain PyTorch refuses each of these on a GPU."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        heads, whole = x.view(1, 2, 4, 8), (x * 10).long()
        return {
            "histogram": torch.histogram(x, 5, range=(-2.0, 2.0)).hist,
            "integer product": whole @ whole,
            "attention": cpu_attention(heads, heads, heads, is_causal=True)[0],
        }
