"""Loads a model with transformers, and exports it for any number of rows and any length of text."""

import inspect
from typing import Any, BinaryIO, cast

import msgspec
import torch
import transformers
from msgspec.structs import replace
from PIL import Image
from torch import nn

from graphmill.hf import generators
from graphmill.hf.codecs import load_processor, open_recipe, process
from graphmill.hf.modules import MODEL_FILE, Chain
from graphmill.hf.processors import processor_name, settings_of
from graphmill.hf.repositories import Repository, quietly
from graphmill.hf.served import PADDING, ImageModel, Inputs, Served, TextModel, load_weights
from graphmill.hf.settings import EncoderSettings, ModelSettings, PoolingSettings
from graphmill.hf.stages import Stages, activation
from graphmill.hf.tasks import IMAGE_VECTORS, saved_activation, usual_activation
from graphmill.hf.tokenizers import adopt, load_pretrained
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.errors import InvalidGraph
from graphmill_models.items.forms import IMAGE
from graphmill_models.items.recipes import NO_OFFSET, Recipe, Task

DEFAULT_MAX_LENGTH = 512
_NO_LIMIT = 10**6
"""A tokenizer with no limit reports a huge one."""

_LOADERS = {
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
}


def export(repository: Repository, task: Task, chain: Chain | None, file: BinaryIO) -> Recipe:
    """Writes the model to `file` as a .pt2."""
    if task in ("text-generation", "speech-recognition"):
        return generators.export(repository, task, file)
    model = _load_model(repository, task, chain or Chain())
    recipe, last = Recipe(repository.name, repository.revision, task), None
    embeds = task.endswith("-embedding")
    if not embeds and task != "question-answering":
        recipe, last = _scoring(repository, model.config, recipe, chain or Chain())
    if recipe.form == IMAGE:
        served: Served = ImageModel(model, IMAGE_VECTORS[type(model).__name__] if embeds else None)
        processor = load_processor(repository)
        example, axes = _image_example(repository, processor)
        image = settings_of(processor)
        recipe = replace(recipe, image=image, processor="" if image else processor_name(processor))
    else:
        served, recipe = _text_model(repository, model, recipe, chain, last)
        example, axes = _text_example(recipe), [0, 1]
    dynamic = {name: dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for name in example}
    try:
        with quietly():
            if recipe.fills:
                recipe = replace(recipe, pads=_ignores_padding(served, recipe))
            if embeds:
                recipe = replace(recipe, width=served(**example)["embedding"].shape[1])
            program = torch.export.export(served, (), example, dynamic_shapes=dynamic)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InvalidGraph(f"torch.export cannot export hf:{repository.name}: {reason}") from error
    torch.export.save(program, file)
    return recipe


def _load_model(repository: Repository, task: Task, chain: Chain) -> Any:
    encoder = chain.encoder
    config = repository.pretrained(transformers.AutoConfig)
    if unknown := [k for k in encoder.config_kwargs if k[:1] == "_" or k not in config.to_dict()]:
        raise repository.unsupported(
            "sentence_bert_config.json", f"`config_kwargs` sets {unknown[0]!r}, which is unknown"
        )
    if encoder.config_kwargs:
        config = repository.pretrained(transformers.AutoConfig, **encoder.config_kwargs)
    config.use_cache, config.return_dict = False, True
    if task == "image-embedding":
        loader = config.architectures[0]
    elif encoder.transformer_task == "sequence-classification":
        loader = _LOADERS.get(task, "AutoModelForSequenceClassification")
    else:
        # Of a model such as T5, only the first of these leaves out the decoder.
        has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        loader = "AutoModelForTextEncoding" if has_encoder else "AutoModel"
    options = msgspec.to_builtins(encoder.model_kwargs)
    # Tokens' vectors never pass through BERT's own pooler, so many models are saved without it.
    unused = ("pooler.",) if encoder.handover[0] == "last_hidden_state" else ()
    model = load_weights(repository, loader, unused, config=config, **options)
    if unused and getattr(model, "pooler", None) is not None:
        model.pooler = None
    for name in chain.model.keep_in_fp32_modules or ():
        _keep_in_float32(repository, model, name)
    return model.eval()


def _keep_in_float32(repository: Repository, model: nn.Module, name: str) -> None:
    """`name` counts from the chain. The modules after the transformer are float32 in any case."""
    if not name.startswith("0."):
        return
    layer = dict(model.named_modules(prefix="0.model")).get(name)
    if not isinstance(layer, nn.Linear):
        raise repository.unsupported(
            MODEL_FILE, f"`keep_in_fp32_modules` names {name!r}, which is no linear layer"
        )
    if layer.weight.dtype != torch.float32:
        layer.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def _scoring(
    repository: Repository, config: Any, recipe: Recipe, chain: Chain
) -> tuple[Recipe, nn.Module | None]:
    """The labels and their activation. One that a codec cannot compute is left to the graph."""
    count = chain.score_count or config.num_labels
    names = config.id2label if count == config.num_labels else {}
    labels = [str(names.get(index, f"LABEL_{index}")) for index in range(count)]
    recipe = replace(recipe, labels=labels, activation=usual_activation(config, recipe.task, count))
    path, name = saved_activation(config, chain)
    if name is None or recipe.task not in ("reranking", "text-classification"):
        return recipe, None
    if name.startswith("torch.") and name.endswith(".Softmax"):
        return replace(recipe, activation="softmax"), None
    function = activation(repository, path, name)
    if isinstance(function, nn.Identity) and count > 1:
        return recipe, None  # Saved whenever none was chosen, and a label's score needs one.
    if isinstance(function, nn.Sigmoid):
        return replace(recipe, activation="sigmoid"), None
    last = None if isinstance(function, nn.Identity) else function
    return replace(recipe, activation="identity"), last


def _image_example(repository: Repository, processor: Any) -> tuple[Inputs, list[int]]:
    """An example, and its axes that differ between images: not every model crops them alike."""
    if others := set(processor(images=Image.new("RGB", (96, 64)))) - {"pixel_values"}:
        raise repository.unsupported(
            "preprocessor_config.json", f"the model also takes {', '.join(sorted(others))}"
        )
    wide, tall = (process(processor, Image.new("RGB", size)) for size in ((96, 64), (64, 96)))
    axes = [0, *(axis for axis in range(wide.ndim) if wide.shape[axis] != tall.shape[axis])]
    return {"pixel_values": torch.from_numpy(wide.repeat(2, 0))}, axes


def _text_model(
    repository: Repository, model: Any, recipe: Recipe, saved: Chain | None, last: nn.Module | None
) -> tuple[Served, Recipe]:
    chain = saved or Chain()
    encoder, text = chain.encoder, chain.encoder.text
    tokenizer = load_pretrained(repository, encoder.processor_kwargs)
    if recipe.task == "reranking" and not saved and tokenizer.chat_template:
        raise repository.unsupported(
            "tokenizer_config.json", "a CrossEncoder would send pairs through its `chat_template`"
        )
    recipe = replace(
        recipe,
        fills=_fills(model, tokenizer, recipe.task),
        max_length=_max_length(model, tokenizer, encoder),
        prompt=chain.prompt,
        prompts={name: prompt or "" for name, prompt in chain.model.prompts.items()},
        skips_prompt=any(
            isinstance(stage.settings, PoolingSettings) and not stage.settings.include_prompt
            for stage in chain.stages
        ),
        lower_case=encoder.do_lower_case,
        dimensions=chain.dimensions,
        tokenizer=encoder.processor_kwargs,
        truncation=text.truncation if isinstance(text.truncation, str) else "longest_first",
        adds_special_tokens=text.add_special_tokens is not False,
    )
    if recipe.task == "question-answering":
        if tokenizer.padding_side != "right":
            raise repository.unsupported(
                "tokenizer_config.json", "its `padding_side` puts a question after its context"
            )
        recipe = replace(recipe, no_answer_token=tokenizer.cls_token_id)
    recipe = adopt(repository, recipe, tokenizer)
    stages = None
    if chain.stages or last or recipe.task == "sentence-embedding":
        scoring = chain if saved else Chain(ModelSettings("CrossEncoder"))
        stages = Stages(repository, scoring, _prompt_tokens(recipe, tokenizer), last)
    return TextModel(model, stages, recipe.task), recipe


def _fills(model: Any, tokenizer: Any, task: Task) -> dict[str, int]:
    padding = getattr(model.config, "pad_token_id", None)
    if padding is None:
        known = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        padding = next(token for token in known if token is not None)
        # A decoder that classifies finds each row's last token by looking for this one.
        finds_last = type(model).__name__.endswith("ForSequenceClassification")
        model.config.pad_token_id = PADDING if finds_last else padding
    fills = {"input_ids": padding, "attention_mask": 0}
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if takes_types and "token_type_ids" in tokenizer.model_input_names:
        fills["token_type_ids"] = 0
    if task in ("token-classification", "question-answering"):
        fills["offsets"] = NO_OFFSET
    return fills


def _max_length(model: Any, tokenizer: Any, encoder: EncoderSettings) -> int:
    chosen = encoder.processor_kwargs.get("model_max_length")
    chosen = encoder.text.max_length or chosen or encoder.max_seq_length
    limit = int(chosen or tokenizer.model_max_length)
    # Rotary positions are computed, so such a model can be asked to go past its usual length.
    if not (chosen and getattr(model.config, "rope_parameters", None)):
        limit = min(limit, _positions(model))
    return limit if limit < _NO_LIMIT else DEFAULT_MAX_LENGTH


def longest_text(config: Any, tokenizer: Any) -> int:
    """The most tokens that a model reads, found without loading its weights."""
    with torch.device("meta"), quietly():
        loader: Any = transformers.AutoModel
        return _max_length(loader.from_config(config), tokenizer, EncoderSettings())


def _positions(model: Any) -> int:
    """The most tokens that the model has positions for. RoBERTa's start after its padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1
    count: int = getattr(model.config, "max_position_embeddings", None) or 0
    return count if count > 0 else _NO_LIMIT


def _prompt_tokens(recipe: Recipe, tokenizer: Any) -> int:
    codec = cast(TextCodec[Any], open_recipe(recipe))
    tokens = codec.tokenize([recipe.prompt], None).ids if recipe.prompt else []
    return len(tokens) - bool(tokens and tokens[-1] in tokenizer.all_special_ids)


def _text_example(recipe: Recipe) -> Inputs:
    text = "A few words of text"
    cuts_second = recipe.truncation == "only_second" and recipe.task != "sentence-embedding"
    is_pair = cuts_second or recipe.task == "question-answering"
    params = {"stride": None} if "offsets" in recipe.fills else None
    inputs = open_recipe(recipe).prepare(("A", text) if is_pair else text, params).inputs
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
