"""Loads a model with transformers, and exports it for any number of rows and any length of text."""

import inspect
from typing import Any, BinaryIO

import torch
import transformers
from msgspec.structs import replace
from PIL import Image
from torch import Tensor, nn

from graphmill.hf.codecs import codec_for
from graphmill.hf.pooling import Pooling, load_pooling
from graphmill.hf.recipes import NO_OFFSET, Recipe, Task
from graphmill.hf.repositories import Repository, quietly
from graphmill.hf.tasks import find_activation
from graphmill.hf.tokenizers import load_pretrained, remember
from graphmill_models.errors import InvalidGraph

DEFAULT_MAX_LENGTH = 512
_NO_LIMIT = 10**6
"""A tokenizer with no limit reports a huge one."""

_LOADERS = {
    "text-classification": "AutoModelForSequenceClassification",
    "reranking": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "image-classification": "AutoModelForImageClassification",
}

Inputs = dict[str, Tensor]


class Served(nn.Module):
    """Gives a model plain named outputs, and leaves its weights under their own names."""

    def __init__(self, model: Any, pooling: Pooling | None = None) -> None:
        super().__init__()
        self._modules.update(model._modules)
        self._parameters.update(model._parameters)
        self._buffers.update(model._buffers)
        self.pooling = pooling
        self.call, self.dtype = model.forward, model.dtype
        self.eval()


class ImageModel(Served):
    def forward(self, pixel_values: Tensor) -> Inputs:
        return {"logits": self.call(pixel_values=pixel_values.to(self.dtype)).logits.float()}


class TextModel(Served):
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
        outputs = self.call(input_ids=input_ids, attention_mask=attention_mask, **types)
        if self.pooling is not None:
            return {"embedding": self.pooling(outputs[0], attention_mask)}
        if offsets is None:
            return {"logits": outputs.logits.float()}
        # Tokens and their places come back with the scores, so a result can be decoded alone.
        tokens = torch.cat([input_ids.unsqueeze(2), offsets], 2)
        return {"logits": outputs.logits.float(), "tokens": tokens}


def export(repository: Repository, task: Task, file: BinaryIO) -> Recipe:
    """Writes the model to `file` as a .pt2."""
    model = _load_model(repository, task)
    recipe = Recipe(repository.name, repository.revision, task)
    if task != "sentence-embedding":
        labels = [str(model.config.id2label[index]) for index in range(model.config.num_labels)]
        activation = find_activation(repository, task, len(labels))
        recipe = replace(recipe, labels=labels, activation=activation)
    if task == "image-classification":
        served: Served = ImageModel(model)
        example, axes = _image_example(recipe)
    else:
        served, recipe = _text_model(repository, model, recipe)
        example, axes = _text_example(recipe), [0, 1]
    dynamic = {name: dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for name in example}
    try:
        with quietly():
            program = torch.export.export(served, (), example, dynamic_shapes=dynamic)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InvalidGraph(f"torch.export cannot export hf:{repository.name}: {reason}") from error
    torch.export.save(program, file)
    return recipe


def _load_model(repository: Repository, task: Task) -> Any:
    config = repository.pretrained(transformers.AutoConfig)
    config.use_cache, config.return_dict = False, True
    # Of a model such as T5, only the first of these leaves out the decoder.
    has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    encoder = "AutoModelForTextEncoding" if has_encoder else "AutoModel"
    loader = getattr(transformers, _LOADERS.get(task, encoder))
    model, report = repository.pretrained(loader, config=config, output_loading_info=True)
    # An embedding never passes through BERT's own pooler, so many models are saved without it.
    unused = ("pooler.",) if task == "sentence-embedding" else ()
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise InvalidGraph(
            f"hf:{repository.name} has no weights for {', '.join(missing[:4])}, "
            "so its answers would be random. Fine-tune it for the task first"
        )
    if unused and getattr(model, "pooler", None) is not None:
        model.pooler = None
    return model.eval()


def _image_example(recipe: Recipe) -> tuple[Inputs, list[int]]:
    """An example, and its axes that differ between images: not every model crops them alike."""
    codec = codec_for(recipe)
    wide, tall = (
        codec.encode(Image.new("RGB", size))["pixel_values"] for size in ((96, 64), (64, 96))
    )
    axes = [0, *(axis for axis in range(wide.ndim) if wide.shape[axis] != tall.shape[axis])]
    return {"pixel_values": torch.from_numpy(wide.repeat(2, 0))}, axes


def _text_model(repository: Repository, model: Any, recipe: Recipe) -> tuple[Served, Recipe]:
    tokenizer = load_pretrained(repository)
    if getattr(model.config, "pad_token_id", None) is None:
        # A decoder finds each row's last token by looking for this one.
        known = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        model.config.pad_token_id = next(token for token in known if token is not None)
    fills = {"input_ids": model.config.pad_token_id, "attention_mask": 0}
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if takes_types and "token_type_ids" in tokenizer.model_input_names:
        fills["token_type_ids"] = 0
    if recipe.task == "token-classification":
        fills["offsets"] = NO_OFFSET
    embeds = recipe.task == "sentence-embedding"
    settings = repository.json("sentence_bert_config.json") if embeds else {}
    limit = settings.get("max_seq_length") or tokenizer.model_max_length
    limit = min(limit, _positions(model))
    recipe = replace(
        recipe,
        fills=fills,
        max_length=limit if limit < _NO_LIMIT else DEFAULT_MAX_LENGTH,
        lower_case=bool(settings.get("do_lower_case")),
    )
    pooling = None
    if embeds:
        settings = repository.json("config_sentence_transformers.json")
        prompt = settings.get("prompts", {}).get(settings.get("default_prompt_name")) or ""
        recipe = replace(recipe, prompt=prompt)
        pooling = load_pooling(repository, _prompt_tokens(tokenizer, prompt))
    served = TextModel(model, pooling)
    remember(recipe, tokenizer)
    return served, replace(recipe, pads=_ignores_padding(served, recipe))


def _positions(model: Any) -> int:
    """The most tokens that the model has positions for. RoBERTa's start after its padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1
    count: int = getattr(model.config, "max_position_embeddings", None) or 0
    return count if count > 0 else _NO_LIMIT


def _prompt_tokens(tokenizer: Any, prompt: str) -> int:
    tokens = tokenizer(prompt)["input_ids"] if prompt else []
    return len(tokens) - bool(tokens and tokens[-1] in tokenizer.all_special_ids)


def _text_example(recipe: Recipe) -> Inputs:
    inputs = codec_for(recipe).prepare("A few words of text").inputs
    return {name: torch.from_numpy(array.repeat(2, 0)) for name, array in inputs.items()}


@torch.no_grad()
def _ignores_padding(served: Served, recipe: Recipe) -> bool:
    """Some architectures mix padding into their answers. Those batch only equal lengths."""
    example = _text_example(recipe)
    extra = min(3, recipe.max_length - example["input_ids"].shape[1])
    padded = {
        name: nn.functional.pad(value, (0, 0) * (value.ndim - 2) + (0, extra), value=fill)
        for (name, value), fill in zip(example.items(), recipe.fills.values(), strict=True)
    }
    plain, longer = (next(iter(served(**inputs).values())) for inputs in (example, padded))
    tolerance = 1e-4 if served.dtype == torch.float32 else 5e-2
    return torch.allclose(plain, longer[:, : plain.shape[1]], rtol=tolerance, atol=tolerance)
