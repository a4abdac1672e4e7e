"""The modules that are exported: a model of transformers', with plain named inputs and outputs."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from graphmill.hf.repositories import Repository
from graphmill.hf.stages import Stages
from graphmill_models.errors import InvalidGraph
from graphmill_models.items.recipes import Task

PADDING = -1
"""Stands for padding in a model that has no token for it. Any real one could end a text."""

Inputs = dict[str, Tensor]


def load_weights(
    repository: Repository, loader: str, unused: tuple[str, ...] = (), **options: Any
) -> Any:
    """With the class of transformers that has that name. `unused` weights may be missing."""
    model, report = repository.pretrained(
        getattr(transformers, loader), output_loading_info=True, **options
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise InvalidGraph(
            f"hf:{repository.name} has no weights for {', '.join(missing[:4])}, "
            "so its answers would be random. Fine-tune it for the task first"
        )
    return model.eval()


class Served(nn.Module):
    """Gives a model plain named outputs, and leaves its weights under their own names."""

    def __init__(self, model: Any, pooling: Stages | None = None) -> None:
        super().__init__()
        self._modules.update(model._modules)
        self._parameters.update(model._parameters)
        self._buffers.update(model._buffers)
        self.pooling = pooling
        self.call, self.dtype = model.forward, model.dtype
        self.eval()


class ImageModel(Served):
    def __init__(self, model: Any, vector: str | None) -> None:
        """`vector` names the model's output that is an embedding. A classifier has none."""
        super().__init__(model)
        self.vector = vector

    def forward(self, pixel_values: Tensor) -> Inputs:
        outputs = self.call(pixel_values=pixel_values.to(self.dtype))
        if self.vector is None:
            return {"logits": outputs.logits.float()}
        return {"embedding": outputs[self.vector].flatten(1).float()}


class TextModel(Served):
    def __init__(self, model: Any, pooling: Stages | None, task: Task) -> None:
        super().__init__(model, pooling)
        self.output = "embedding" if task == "sentence-embedding" else "logits"
        self.finds_spans = task == "question-answering"
        if model.config.is_encoder_decoder and hasattr(model, "classification_head"):
            self.call = partial(_classify_at_end, model)
        self.marks = model.config.pad_token_id == PADDING
        if self.marks:
            embeddings = model.get_input_embeddings()
            embeddings.register_forward_pre_hook(lambda _, ids: ids[0].clamp(min=0))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Inputs:
        for other in (attention_mask, token_type_ids, offsets):
            if other is not None:
                # Makes the export name each size once, instead of once for every input.
                for axis in (0, 1):
                    same = other.shape[axis] == input_ids.shape[axis]
                    torch._check(same)  # type: ignore[no-untyped-call]
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        ids = input_ids.masked_fill(attention_mask == 0, PADDING) if self.marks else input_ids
        outputs = self.call(input_ids=ids, attention_mask=attention_mask, **types)
        if self.pooling is not None:
            chain = self.pooling.chain
            result = self.pooling(outputs[chain.encoder.handover[0]], attention_mask)
            return {self.output: result}
        if self.finds_spans:
            logits = torch.stack([outputs["start_logits"], outputs["end_logits"]], 2)
        else:
            logits = outputs["logits"]
        if offsets is None:
            return {"logits": logits.float()}
        # Tokens and their places come back with the scores, so a result can be decoded alone.
        tokens = torch.cat([input_ids.unsqueeze(2), offsets], 2)
        return {"logits": logits.float(), "tokens": tokens}


def _classify_at_end(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Inputs:
    """An encoder-decoder's own `forward` picks its end tokens with a mask, which fixes the rows.

    A row that has none gets the index -1, which `gather` refuses, as that `forward` does.
    """
    shifted = {}
    # T5 leaves it to its classifier to make the decoder's inputs. BART makes its own.
    if model.config.model_type in ("t5", "mt5"):
        start = torch.full_like(input_ids[:, :1], model.config.decoder_start_token_id)
        shifted["decoder_input_ids"] = torch.cat([start, input_ids], 1)[:, :-1]
    states = model.base_model(input_ids=input_ids, attention_mask=attention_mask, **shifted)[0]
    is_end = (input_ids == model.config.eos_token_id) & (attention_mask != 0)
    last = (is_end * torch.ones_like(input_ids).cumsum(1)).amax(1) - 1
    state = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
    return {"logits": model.classification_head(state)}
