"""The models in plain PyTorch: the oracle, the plain loop, and what every peer serves."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from graphmill_worker.devices.cpu import keep_freed_pages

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
    def __init__(self, **options: Any) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, **options)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids, attention_mask).logits


class Embeddings(nn.Module):
    """With the pooling that sentence-transformers gives this model."""

    def __init__(self, **options: Any) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(MINILM, add_pooling_layer=False, **options)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        tokens, mask = self.model(input_ids, attention_mask)[0], attention_mask.unsqueeze(2)
        return nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1))


class Image(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(RESNET)

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return self.model(pixel_values).logits


def load(name: str, **options: Any) -> nn.Module:
    """The same weights in every process."""
    torch.manual_seed(0)
    kinds = {"tiny": Tiny, "text": Text, "embeddings": Embeddings, "image": Image}
    module: nn.Module = kinds[name](**options)
    return module.eval()


class Eager:
    """With the allocator setting and the layout of convolutions that a worker has."""

    def __init__(self, name: str, device: str) -> None:
        if device == "cpu":
            keep_freed_pages()
        self._module, self._device = load(name).to(device), device
        self._module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def run(self, inputs: Inputs) -> Array:
        output: Array = self._forward(inputs).cpu().numpy()
        return output

    def run_together(self, jobs: Sequence[Inputs]) -> list[Array]:
        output = self.run(join(jobs))
        edges = accumulate((len(next(iter(job.values()))) for job in jobs), initial=0)
        return [output[start:stop] for start, stop in pairwise(edges)]

    @torch.no_grad()
    def operations(self, jobs: Sequence[Inputs]) -> float:
        """The floating-point operations in a mean job's products and convolutions, unpadded."""
        # The counter does not know the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            for job in jobs:
                self._forward(job)
        return int(counter.get_total_flops()) / len(jobs)

    def _forward(self, inputs: Inputs) -> Any:
        return self._module(**{k: torch.from_numpy(a).to(self._device) for k, a in inputs.items()})


def join(jobs: Sequence[Inputs]) -> Inputs:
    """One batch. Sentences are padded to the longest with 0, which suits ids and masks alike."""
    return {name: _stack([job[name] for job in jobs]) for name in jobs[0]}


def _stack(arrays: list[Array]) -> Array:
    if len(lengths := {array.shape[1] for array in arrays}) > 1:
        arrays = [np.pad(array, [(0, 0), (0, max(lengths) - array.shape[1])]) for array in arrays]
    return np.concatenate(arrays)
