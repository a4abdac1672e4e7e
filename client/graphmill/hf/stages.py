"""The modules that a sentence-transformers model lists after its encoder, in torch."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from graphmill.hf import settings as saved
from graphmill.hf.modules import Chain, Stage
from graphmill.hf.repositories import Repository

_ACTIVATIONS = (
    *("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU", "ELU", "SELU", "LeakyReLU", "Mish"),
    *("ReLU6", "Softplus", "Softsign", "LogSigmoid", "Hardsigmoid", "Hardtanh", "Hardswish"),
)


class Stages(nn.Module):
    """From the encoder's output to the answer. Padding is on the right."""

    def __init__(
        self, repository: Repository, chain: Chain, prompt_tokens: int, last: nn.Module | None
    ) -> None:
        super().__init__()
        self.chain, self.prompt_tokens, self.last = chain, prompt_tokens, last
        self.stages = nn.ModuleList(
            _layer(repository, stage)
            for stage in chain.stages
            if not isinstance(stage.settings, saved.PoolingSettings)
        )

    def forward(self, encoded: Tensor, mask: Tensor) -> Tensor:
        features, layers = {self.chain.encoder.handover[1]: encoded}, iter(self.stages)
        for stage in self.chain.stages:
            given = features[stage.reads]
            if isinstance(stage.settings, saved.PoolingSettings):
                skipped = 0 if stage.settings.include_prompt else self.prompt_tokens
                positions = mask.cumsum(1).unsqueeze(2) * mask.unsqueeze(2)
                pooled = [_pool(m, given.float(), positions, skipped) for m in stage.settings.modes]
                features[stage.writes] = torch.cat(pooled, 1)
            else:
                features[stage.writes] = next(layers)(_float32(given))
        result = _float32(features[self.chain.result])
        if self.chain.dimensions:
            result = result[:, : self.chain.dimensions]
        return result if self.last is None else self.last(result)


def _float32(tensor: Tensor) -> Tensor:
    """Adds no operator to the graph where none is needed."""
    return tensor if tensor.dtype == torch.float32 else tensor.float()


def _pool(mode: saved.PoolingMode, tokens: Tensor, positions: Tensor, skipped: int) -> Tensor:
    """`positions` count from 1, and are 0 on padding."""
    counted = positions > skipped
    if mode == "cls":
        return tokens[:, skipped]
    if mode == "max":
        return tokens.masked_fill(~counted, -torch.inf).amax(1)
    if mode == "lasttoken":
        return (tokens * (positions == positions.amax(1, keepdim=True))).sum(1)
    weights = (counted * positions if mode == "weightedmean" else counted).float()
    total = weights.sum(1).clamp(min=1e-9)
    return (tokens * weights).sum(1) / (total.sqrt() if "sqrt" in mode else total)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=vectors.ndim - 1)


class Residual(nn.Module):
    def __init__(self, dense: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.dense, self.shortcut = dense, shortcut

    def forward(self, vectors: Tensor) -> Tensor:
        total: Tensor = self.dense(vectors) + self.shortcut(vectors)
        return total


def _layer(repository: Repository, stage: Stage) -> nn.Module:
    match settings := stage.settings:
        case saved.DenseSettings():
            return _dense(repository, stage.folder, settings)
        case saved.LayerNormSettings():
            norm = nn.LayerNorm(settings.dimension)
            _load_weights(repository, stage.folder, norm=norm)
            return norm
        case saved.NormalizeSettings():
            return Normalize()
        case _:
            return nn.Identity()  # Dropout


def _dense(repository: Repository, folder: str, settings: saved.DenseSettings) -> nn.Module:
    sizes = settings.in_features, settings.out_features
    linear = nn.Linear(*sizes, settings.bias)
    projects = settings.use_residual and sizes[0] != sizes[1]
    shortcut = nn.Linear(*sizes, bias=False) if projects else nn.Identity()
    _load_weights(repository, folder, linear=linear, residual=shortcut)
    function = activation(repository, f"{folder}/config.json", settings.activation_function)
    dense = nn.Sequential(linear, function)
    return Residual(dense, shortcut) if settings.use_residual else dense


def activation(repository: Repository, path: str, name: str) -> nn.Module:
    kind = name.rpartition(".")[2]
    if not name.startswith("torch.") or kind not in _ACTIVATIONS:
        raise repository.unsupported(
            path, f"its activation is {name}; expected torch's {', '.join(_ACTIVATIONS)}"
        )
    module: nn.Module = getattr(nn, kind)()
    return module


def _load_weights(repository: Repository, folder: str, **layers: nn.Module) -> None:
    path = f"{folder}/model.safetensors"
    if (file := repository.file(path)) is None:
        raise repository.unsupported(path, "the file is missing, and pickled weights are not read")
    try:
        nn.ModuleDict(layers).load_state_dict(load_file(file))
    except (RuntimeError, SafetensorError) as error:
        raise repository.unsupported(path, " ".join(str(error).split())) from None
