"""The recipe of a model that generates: its config, tokenizer, chat template and audio settings."""

import re
from datetime import datetime
from typing import Any

import msgspec
import numpy as np
import transformers
from msgspec.structs import replace

from graphmill.hf.repositories import Repository
from graphmill.hf.tokenizers import adopt, keep_file, load_pretrained
from graphmill_models.codecs import recordings
from graphmill_models.codecs.templates import ChatTemplate
from graphmill_models.errors import InvalidInput
from graphmill_models.items.recipes import (
    MEL_FILE,
    TEMPLATE_FILE,
    GenerationSettings,
    Recipe,
    SpeechSettings,
)

CONFIG_FILE = "generation_config.json"

_APPLIED = {
    "max_new_tokens": "max_tokens",
    "do_sample": "samples",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "suppress_tokens": "suppressed",
    "begin_suppress_tokens": "suppressed_first",
}
_READ_HERE = {"eos_token_id", "decoder_start_token_id", "max_length"}
_FOR_WHISPER = {
    *("alignment_heads", "forced_decoder_ids", "is_multilingual", "lang_to_id", "language", "task"),
    *("max_initial_timestamp_index", "no_timestamps_token_id", "prev_sot_token_id", "task_to_id"),
}
_NOT_FOR_WHISPER = {"do_sample", "max_new_tokens", "repetition_penalty"}
_LEAVE_ANSWERS_ALONE = {
    *("bos_token_id", "cache_implementation", "compile_config", "disable_compile", "pad_token_id"),
    *("output_attentions", "output_hidden_states", "transformers_version", "use_cache"),
    *("early_stopping", "length_penalty"),  # These are only for beams, which are refused.
}
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "repetition_penalty"), 1),
}
"""Any other setting does nothing if it is zero, false or empty."""
_OLD_DEFAULT_LENGTH = 20
"""transformers once saved this `max_length` with every model."""
_T5_TOKENS = 512

_CONVERSATIONS = [
    [("user", " Is 1 < 2?\n")],
    [
        ("system", "Be brief."),
        ("user", 'Say "\u00e9".'),
        ("assistant", " \u00e9 "),
        ("user", "Why?"),
    ],
    [("user", "One"), ("assistant", "<think>\nHm.\n</think>\n\nTwo"), ("user", "Three")],
]


def complete_recipe(repository: Repository, recipe: Recipe, model: Any) -> Recipe:
    tokenizer, config = load_pretrained(repository, {}), model.generation_config
    hears = recipe.task == "speech-recognition"
    settings = _settings(repository, config, model.config.is_encoder_decoder, hears)
    length = _context(repository, model.config, tokenizer)
    recipe = adopt(repository, replace(recipe, max_length=length), tokenizer)
    if hears:
        if 0 < settings.max_length < length:
            raise _unsupported(repository, f"`max_length` is {settings.max_length}")
        files = recipe.files | {MEL_FILE: keep_file(_mel_filters(repository))}
        return replace(recipe, generation=settings, speech=_speech(repository, config), files=files)
    if tokenizer.chat_template:
        names = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        # Only training reads these marks, and MiniJinja does not know them.
        source = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", tokenizer.get_chat_template())
        source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source)
        refusal = _difference(ChatTemplate(source, names), tokenizer)
        settings = replace(settings, special_tokens=names, chat_refusal=refusal)
        if not refusal:
            recipe = replace(
                recipe, files=recipe.files | {TEMPLATE_FILE: keep_file(source.encode())}
            )
    return replace(recipe, generation=settings)


def _settings(
    repository: Repository, config: Any, has_encoder: bool, hears: bool
) -> GenerationSettings:
    saved = {name: value for name, value in config.to_dict().items() if value is not None}
    known = {*_APPLIED, *_READ_HERE, *_LEAVE_ANSWERS_ALONE}
    if hears:
        known = (known | _FOR_WHISPER) - _NOT_FOR_WHISPER
    for name, value in saved.items():
        has_effect = (value or name.endswith("_token_id")) and value != _NEUTRAL.get(name)
        if name not in known and name[0] != "_" and has_effect:
            raise _unsupported(repository, f"`{name}` is {value!r:.40}")
    values = {ours: saved[name] for name, ours in _APPLIED.items() if name in saved}
    if saved.get("max_length", 0) > _OLD_DEFAULT_LENGTH and "max_tokens" not in values:
        values["max_length"] = saved["max_length"]
    ends = saved.get("eos_token_id", [])
    values["end_tokens"] = ends if isinstance(ends, list) else [ends]
    if has_encoder:
        values["start_token"] = saved.get("decoder_start_token_id", saved.get("bos_token_id"))
        if values["start_token"] is None:
            raise _unsupported(repository, "it has no `decoder_start_token_id`")
    try:
        return msgspec.convert(values, GenerationSettings)
    except msgspec.ValidationError as error:
        raise _unsupported(repository, str(error)) from None


def _unsupported(repository: Repository, reason: str) -> Exception:
    advice = "Save the model to a folder, and change that file there"
    return repository.unsupported(CONFIG_FILE, reason, advice)


def _context(repository: Repository, config: Any, tokenizer: Any) -> int:
    if config.model_type == "whisper":
        return int(config.max_target_positions)
    if config.is_encoder_decoder:  # T5's positions are relative, so only its training limits them.
        return int(tokenizer.model_max_length if tokenizer.model_max_length < 10**6 else _T5_TOKENS)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    # A model without this has no attention that a worker could compute, and is refused for that.
    return int(getattr(config, "max_position_embeddings", None) or _T5_TOKENS)


def _difference(template: ChatTemplate, tokenizer: Any) -> str:
    """Why a worker must not use the template, if it renders otherwise than transformers does."""
    for turns in _CONVERSATIONS:
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            expected = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # A template may refuse a role, in any way that it likes.
            continue
        try:
            if template.render(messages, datetime.now()) != expected:
                return (
                    "a worker would render this model's chat template otherwise than transformers"
                )
        except InvalidInput as error:
            return str(error)
    return ""


def _speech(repository: Repository, config: Any) -> SpeechSettings:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if getattr(config, "no_timestamps_token_id", None) is None or config.eos_token_id is None:
        raise _unsupported(repository, "it lacks `no_timestamps_token_id` or `eos_token_id`")
    tokens = getattr(config, "lang_to_id", None) or {}
    languages = {token.strip("<|>"): number for token, number in tokens.items()}
    languages |= {n: languages[code] for n, code in TO_LANGUAGE_CODE.items() if code in languages}
    tasks = getattr(config, "task_to_id", None) or {}
    language, task = getattr(config, "language", None), getattr(config, "task", None)
    if language is None and task is None:  # A fine-tuning may have saved them in an older way.
        forced = [token for _, token in getattr(config, "forced_decoder_ids", None) or ()]
        language = next((name for name, token in languages.items() if token in forced), None)
        task = next((name for name, token in tasks.items() if token in forced), None)
    return SpeechSettings(
        config.no_timestamps_token_id,
        getattr(config, "max_initial_timestamp_index", None),
        languages,
        tasks,
        language and language.strip("<|>").lower(),
        task or "transcribe",
    )


def _mel_filters(repository: Repository) -> bytes:
    extractor = repository.pretrained(transformers.AutoFeatureExtractor)
    expected = {
        "sampling_rate": recordings.SAMPLE_RATE,
        "n_fft": recordings.FRAME_SAMPLES,
        "hop_length": recordings.HOP_SAMPLES,
        "nb_max_frames": recordings.WINDOW_FRAMES,
        "dither": 0,
        "padding_value": 0,
    }
    for name, value in expected.items():
        if (found := getattr(extractor, name, None)) != value:
            reason = f"`{name}` is {found}, and a worker's is {value}"
            raise repository.unsupported("preprocessor_config.json", reason)
    return np.asarray(extractor.mel_filters, "<f4").tobytes()
