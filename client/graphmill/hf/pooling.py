"""The stages that a sentence-transformers model lists after its encoder, as torch modules."""

from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from graphmill.hf.repositories import Repository
from graphmill_models.errors import InvalidGraph

_MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)
}


class Pooling(nn.Module):
    """From a vector a token to a vector a text. Padding is on the right."""

    def __init__(self, modes: list[str], skipped: int, stages: list[nn.Module]) -> None:
        super().__init__()
        self.modes = modes
        self.skipped = skipped
        self.stages = nn.Sequential(*stages)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        positions = mask.cumsum(1).unsqueeze(2) * mask.unsqueeze(2)
        pooled = [self._pool(mode, tokens.float(), positions) for mode in self.modes]
        vector: Tensor = self.stages(torch.cat(pooled, 1))
        return vector

    def _pool(self, mode: str, tokens: Tensor, positions: Tensor) -> Tensor:
        """`positions` count from 1, and are 0 on padding."""
        counted = positions > self.skipped
        if mode == "cls":
            return tokens[:, self.skipped]
        if mode == "max":
            return tokens.masked_fill(~counted, -torch.inf).amax(1)
        if mode == "lasttoken":
            return (tokens * (positions == positions.amax(1, keepdim=True))).sum(1)
        weights = (counted * positions if mode == "weightedmean" else counted).float()
        total = weights.sum(1).clamp(min=1e-9)
        return (tokens * weights).sum(1) / (total.sqrt() if "sqrt" in mode else total)


class Normalize(nn.Module):
    def forward(self, vector: Tensor) -> Tensor:
        return nn.functional.normalize(vector, dim=1)


def load_pooling(repository: Repository, prompt_tokens: int) -> Pooling:
    modules = repository.json("modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    in_order = kinds[:2] == ["Transformer", "Pooling"] and not modules[0]["path"]
    if not in_order or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise InvalidGraph(
            f"hf:{repository.name} is made of {', '.join(kinds)}; expected a Transformer in the "
            "top folder, then Pooling, then only Dense and Normalize"
        )
    settings = repository.json(f"{modules[1]['path']}/config.json")
    flagged = [mode for flag, mode in _MODES_BY_FLAG.items() if settings.get(flag)]
    named = settings.get("pooling_mode") or flagged
    modes = [named] if isinstance(named, str) else named
    if not modes or not set(modes) <= set(_MODES_BY_FLAG.values()):
        raise InvalidGraph(
            f"hf:{repository.name} pools by {modes}; expected {', '.join(_MODES_BY_FLAG.values())}"
        )
    stages = [
        _dense(repository, module["path"]) if kind == "Dense" else Normalize()
        for kind, module in zip(kinds[2:], modules[2:], strict=True)
    ]
    return Pooling(modes, 0 if settings.get("include_prompt", True) else prompt_tokens, stages)


def _dense(repository: Repository, folder: str) -> nn.Module:
    settings: dict[str, Any] = repository.json(f"{folder}/config.json")
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    weights = repository.file(f"{folder}/model.safetensors")
    if activation not in _ACTIVATIONS or settings.get("use_residual") or weights is None:
        raise InvalidGraph(
            f"cannot take {folder} of hf:{repository.name}: expected a Dense layer saved as "
            f"safetensors, with no residual, and one of {', '.join(_ACTIVATIONS)} after it"
        )
    values = {name.removeprefix("linear."): value for name, value in load_file(weights).items()}
    linear = nn.Linear(settings["in_features"], settings["out_features"], "bias" in values)
    linear.load_state_dict(values)
    return nn.Sequential(linear, _ACTIVATIONS[activation]())
