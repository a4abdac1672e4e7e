"""The models in plain PyTorch: the oracle, the limit, and what every peer serves."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

Array = NDArray[Any]
Inputs = dict[str, Array]

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"


class Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, x: torch.Tensor) -> Any:
        return self.layers(x)


class Text(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids, attention_mask).logits


class Image(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(RESNET)

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return self.model(pixel_values).logits


def load(name: str) -> nn.Module:
    """The same weights in every process."""
    torch.manual_seed(0)
    return {"tiny": Tiny, "text": Text, "image": Image}[name]().eval()


class Eager:
    def __init__(self, name: str, device: str) -> None:
        self._module, self._device = load(name).to(device), device

    @torch.inference_mode()
    def run(self, inputs: Inputs) -> Array:
        tensors = {name: torch.from_numpy(array).to(self._device) for name, array in inputs.items()}
        output: Array = self._module(**tensors).cpu().numpy()
        return output

    def run_together(self, jobs: Sequence[Inputs]) -> list[Array]:
        output = self.run(join(jobs))
        edges = accumulate((len(next(iter(job.values()))) for job in jobs), initial=0)
        return [output[start:stop] for start, stop in pairwise(edges)]


def join(jobs: Sequence[Inputs]) -> Inputs:
    """One batch. Sentences are padded to the longest with 0, which suits ids and masks alike."""
    return {name: _stack([job[name] for job in jobs]) for name in jobs[0]}


def _stack(arrays: list[Array]) -> Array:
    if len(lengths := {array.shape[1] for array in arrays}) > 1:
        arrays = [np.pad(array, [(0, 0), (0, max(lengths) - array.shape[1])]) for array in arrays]
    return np.concatenate(arrays)
