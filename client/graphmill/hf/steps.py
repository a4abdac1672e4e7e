"""A model that generates, as the module of one step that `graph.steps` describes.

transformers lets a model's attention be swapped for any function. The one here calls Graphmill's
operator, and refuses whatever it is asked to do that the operator would leave out.
"""

from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from graphmill.hf.served import Inputs, Served
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import steps
from graphmill_models.graph.operators import ATTENTION

_IMPLEMENTATION = "graphmill"
_HARMLESS = {
    *("cache", "cache_position", "dropout", "encoder_hidden_states", "is_causal", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "position_ids", "return_dict", "use_cache"),
}
"""What models pass to their attention that changes nothing of one step in evaluation mode."""


def _output_like(query: Tensor, key: Tensor | None, value: Tensor | None, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], (query if value is None else value).shape[2])


@dataclass
class _Run:
    """Layers are numbered in the order of their calls, since a model's own numbers may repeat."""

    keep: Tensor
    encoder: Collection[nn.Module] = ()
    layers: int = 0
    memory: list[Tensor] = field(default_factory=list)


_run = ContextVar[_Run]("run")


class DecoderStep(Served):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):  # T5's stacks copy its config.
                module.set_attn_implementation(_IMPLEMENTATION)

    def forward(self, tokens: Tensor, positions: Tensor, keep: Tensor) -> Inputs:
        _run.set(_Run(keep))
        outputs = self.call(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=keep,
        )
        return {steps.LOGITS: outputs.logits[0].float()}


class EncoderDecoderStep(DecoderStep):
    """For T5 and Whisper."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.hears = model.config.model_type == "whisper"
        self.encoding = set(model.get_encoder().modules())
        self.encode = model.get_encoder().forward
        for module in model.get_decoder().modules():
            if getattr(module, "has_relative_attention_bias", False):
                module.compute_bias = partial(_by_distance, module, module.compute_bias)
        head = model.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, states: states[0][:, _run.get().keep])

    def forward(  # type: ignore[override]
        self, tokens: Tensor, positions: Tensor, keep: Tensor, source: Tensor
    ) -> Inputs:
        _run.set(run := _Run(keep, self.encoding))
        placed = {"decoder_position_ids": positions[None]} if self.hears else {}
        encoded = self.encode(source[None])
        outputs = self.call(
            encoder_outputs=encoded, decoder_input_ids=tokens[None], use_cache=False, **placed
        )
        return {steps.LOGITS: outputs.logits[0].float(), steps.MEMORY: torch.stack(run.memory)}


def _by_distance(module: Any, compute_bias: Any, *_: Any, **__: Any) -> Any:
    """T5's bias for one key, as seen from each distance. It is the same for all greater ones."""
    return compute_bias(module.relative_attention_max_distance + 1, 1)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **asked: Any
) -> tuple[Tensor, None]:
    """transformers' tensors are `[1, head, token, width]`."""
    run = _run.get()
    scale = asked.pop("scaling", None) or query.shape[-1] ** -0.5
    window, softcap = asked.pop("sliding_window", None) or 0, asked.pop("softcap", None) or 0.0
    bias = asked.pop("position_bias", None)
    unknown = [name for name in asked.keys() - _HARMLESS if asked[name] is not None]
    if mask is not None or unknown:
        name = unknown[0] if mask is None else "attention_mask"
        raise InvalidGraph(f"its attention takes `{name}`, which a worker's does not")
    if module in run.encoder:
        output = nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        return output.transpose(1, 2), None
    pair: list[Tensor | None] = [None, None]
    if run.encoder and not module.is_causal:
        number, bias = len(run.memory), None
        run.memory.append(torch.cat([key, value]))
    elif asked.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise InvalidGraph("its attention also looks ahead")
    else:
        number, pair = run.layers, [key[0].transpose(0, 1), value[0].transpose(0, 1)]
        bias = None if bias is None else bias[0, :, :, 0]
        run.layers += 1
    settings = (number, float(scale), window, float(softcap), bias)
    return torch.ops.graphmill.attention(query[0].transpose(0, 1), *pair, *settings)[None], None


if not hasattr(torch.ops.graphmill, "attention"):  # A worker in this process defines it too.
    torch.library.define(ATTENTION.replace(".", "::"), steps.ATTENTION_SCHEMA)
torch.library.register_fake(ATTENTION.replace(".", "::"), _output_like)
transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
