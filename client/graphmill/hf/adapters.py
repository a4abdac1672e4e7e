"""A peft adapter, which is served as its base model with the adapter merged in."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from graphmill.files.cache import cache_folder
from graphmill.hf.repositories import ADAPTER_FILE, Repository, installed, quietly
from graphmill.hf.tasks import check_plain
from graphmill_models.errors import Conflict, InvalidGraph

TRAINING_FILE = "training.json"
"""What `graphmill train` says of its output. An adapter has no other place for its labels."""

_LOADERS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_PREPARATION = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
    *("chat_template.jinja", "preprocessor_config.json", "processor_config.json"),
)


def base_of(adapter: Repository) -> Repository:
    settings = adapter.json(ADAPTER_FILE)
    if not (name := settings.get("base_model_name_or_path")):
        raise adapter.unsupported(ADAPTER_FILE, "it names no `base_model_name_or_path`")
    pinned = settings.get("revision")
    base = Repository.find(f"{name}@{pinned}" if pinned and name[0] not in "/.~" else name)
    if base.is_adapter:
        raise adapter.unsupported(ADAPTER_FILE, f"its base model {name} is an adapter too")
    if adapter.json(TRAINING_FILE).get("revision", base.revision) != base.revision:
        raise Conflict(f"hf:{name} has changed since the adapter hf:{adapter.name} was trained")
    return base


@contextmanager
def merged(adapter: Repository, base: Repository) -> Iterator[Repository]:
    """The adapter under its own name, but with the files of a whole model."""
    installed("peft")
    check_plain(base)
    with tempfile.TemporaryDirectory(dir=cache_folder("hf"), prefix="merged-") as folder:
        with quietly():
            _merge(adapter, base).save_pretrained(folder)
        # An adapter need not come with a tokenizer, but one that does may have changed it.
        has_own = any(map(adapter.file, ("tokenizer_config.json", "preprocessor_config.json")))
        for file in filter(None, map((adapter if has_own else base).file, _PREPARATION)):
            shutil.copy(file, folder)
        yield replace(adapter, merged_in=folder)


def _merge(adapter: Repository, base: Repository) -> Any:
    import peft
    import torch
    import transformers

    settings, training = adapter.json(ADAPTER_FILE), adapter.json(TRAINING_FILE)
    loader = training.get("loader") or _LOADERS.get(settings.get("task_type"))
    if loader not in (*_LOADERS.values(), "AutoModelForImageClassification"):
        raise adapter.unsupported(ADAPTER_FILE, f"its `task_type` is {settings.get('task_type')}")
    options = classifier_options(labels) if (labels := training.get("labels")) else {}
    if training.get("pad_token_id") is not None:
        options["pad_token_id"] = training["pad_token_id"]
    model, report = base.pretrained(
        getattr(transformers, loader), dtype=torch.float32, output_loading_info=True, **options
    )
    random = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    try:
        revision = None if adapter.is_folder else adapter.revision
        adapted = peft.PeftModel.from_pretrained(model, adapter.name, revision=revision)
        saved = peft.utils.load_peft_weights(adapter.name, device="cpu", revision=revision)
        lacking = peft.get_peft_model_state_dict(adapted).keys() - saved.keys()
        lacking |= random - {name.removeprefix("base_model.model.") for name in saved}
        whole = adapted.merge_and_unload()
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise InvalidGraph(
            f"cannot merge hf:{adapter.name} into hf:{base.name}: {reason}"
        ) from error
    if lacking:
        raise InvalidGraph(
            f"neither hf:{adapter.name} nor hf:{base.name} has {min(lacking)}, so the answers "
            "would be random"
        )
    return whole


def classifier_options(labels: list[str]) -> dict[str, Any]:
    """With which transformers gives a model a head for these labels."""
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "problem_type": "single_label_classification",
        "ignore_mismatched_sizes": True,
    }
