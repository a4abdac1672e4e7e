"""The model that is trained: loaded for its task, given an adapter, and exported."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from graphmill.convert import Converted, convert
from graphmill.hf.repositories import installed, quietly
from graphmill.transport.values import Arrays
from graphmill.tuning.tasks import Task
from graphmill_models.errors import InvalidGraph


class Layout(NamedTuple):
    """What transformers or peft would save, without the weights."""

    files: dict[str, bytes]
    weights_file: str
    variables: dict[str, str]
    """From each name in that file to the session's."""


def load(task: Task) -> Any:
    """In float32, whatever it was saved in, since small updates would be lost in less."""
    repository, settings = task.repository, task.settings
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)  # For a new head, and an adapter.
        model, report = repository.pretrained(
            getattr(transformers, task.loader),
            dtype=torch.float32,
            output_loading_info=True,
            **task.model_options(),
        )
        new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        body = f"{model.base_model_prefix}."
        lost = [n for n in new if (n.startswith(body) and ".pooler." not in n) or not task.labels]
        if lost:
            raise InvalidGraph(f"hf:{repository.name} has no weights for {min(lost)}")
        if settings.recompute:
            recompute_layers(model)
        return _with_lora(task, model, new) if settings.lora else model


def recompute_layers(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise InvalidGraph(f"transformers cannot recompute {type(model).__name__}'s layers")
    renamed = getattr(model, "activation_checkpointing_enable", None)  # In newer releases.
    (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})
    model.disable_input_require_grads()  # Only the reentrant kind needs that.


def _with_lora(task: Task, model: Any, new: set[str]) -> Any:
    """On each linear layer of the body. A classifier's head is trained whole."""
    installed("peft")
    import peft

    body, rank = model.base_model_prefix, task.settings.lora or 0
    heads = {name.partition(".")[0] for name, _ in model.named_parameters()} - {body}
    whole = (heads if task.labels else set()) | {"pooler" for name in new if ".pooler." in name}
    layers = {
        name: layer
        for name, layer in model.base_model.named_modules(prefix=body)
        if isinstance(layer, nn.Linear | transformers.Conv1D) and "pooler" not in name
    }
    if not layers or any("BatchNorm" in type(layer).__name__ for layer in model.modules()):
        raise InvalidGraph(
            f"--lora is for linear layers, and an adapter holds no BatchNorm's statistics. "
            f"Train hf:{task.repository.name} without it"
        )
    config = peft.LoraConfig(
        task_type=task.peft_task,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(layers),
        modules_to_save=sorted(whole) or None,
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in layers.values()),
    )
    revision = None if task.repository.is_folder else task.repository.revision
    return peft.get_peft_model(model, config, revision=revision)


def export(task: Task, model: Any, example: Arrays, trains: bool) -> Converted:
    inputs = {name: torch.from_numpy(array) for name, array in example.items()}
    with quietly():
        # The evaluation is the same module again, so one comparison covers both.
        return convert(task.module(model).train(trains), example=inputs, check=trains)


def layout(task: Task, model: Any) -> Layout:
    """Libraries rename and leave out weights as they save, so each is given a tag to be saved."""
    state = model.state_dict()
    names, tags = list(state), dict[int, torch.Tensor]()
    for index, weight in enumerate(state.values()):
        tags.setdefault(weight.data_ptr(), torch.tensor([[index, -1.0]]))  # Tied ones share theirs.
    tagged = {name: tags[weight.data_ptr()] for name, weight in state.items()}
    with tempfile.TemporaryDirectory() as temporary, quietly():
        folder = Path(temporary)
        options = {"save_embedding_layers": False} if task.settings.lora else {}
        model.save_pretrained(folder, state_dict=tagged, **options)
        task.save_preparation(folder)
        [weights] = folder.glob("*.safetensors")
        saved = load_file(weights)
        if any(tag.shape != (1, 2) for tag in saved.values()):
            raise InvalidGraph(f"{type(model).__name__}'s weights are rearranged as they are saved")
        variables = {name: names[int(tag[0, 0])] for name, tag in saved.items()}
        others = [f for f in sorted(folder.iterdir()) if f.is_file() and f != weights]
        files = {file.name: file.read_bytes() for file in others if file.name != "README.md"}
    return Layout(files, weights.name, variables)
