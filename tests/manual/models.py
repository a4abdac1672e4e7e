"""Tiny models with the inputs, layers and variables that the manual's examples name."""

from functools import cache

import torch
from torch import nn
from torch.export import Dim


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.fc = nn.Linear(4, 3), nn.Linear(3, 2)
        self.head.lora_scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.fc(torch.tanh(self.head(x) * self.head.lora_scale))


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.model(x), labels)}


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(50, 2)
        block = nn.ModuleDict({"ffn": nn.Linear(2, 2)})
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList([block])})

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder.layer[0].ffn(self.embeddings(input_ids))
        return {"logits": (hidden * attention_mask[..., None]).sum(1)}


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, x):
        return self.conv(x)


class Doubler(nn.Module):
    def forward(self, x):
        return {"y": 2 * x}


def labelled(count):
    """Batches for `WithLoss(Classifier())`."""
    return [(torch.randn(5, 4), torch.randint(2, (5,))) for _ in range(count)]


def tokens(rows=1, length=6):
    ids = torch.randint(1, 50, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@cache
def text_program():
    example = tokens(2)
    shapes = {name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in example}
    return torch.export.export(TextClassifier().eval(), (), example, dynamic_shapes=shapes)
