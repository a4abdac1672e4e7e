"""Exports a model that generates, and checks the export against the model as transformers runs it.

A model can export without complaint and still be wrong: any that mixes tokens outside its
attention, or narrows that in a way which the operator is not told.
"""

from functools import partial
from typing import Any, BinaryIO

import torch
import transformers
from torch import Tensor

from graphmill.hf.generation_settings import complete_recipe
from graphmill.hf.repositories import Repository, quietly
from graphmill.hf.served import Inputs, load_weights
from graphmill.hf.steps import DecoderStep, EncoderDecoderStep
from graphmill_models.codecs.recordings import WINDOW_FRAMES
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import steps
from graphmill_models.items.recipes import Recipe, Task

_PROBE_LENGTHS = (9, 14)
_TOLERANCE = 1e-3
"""Of the logits' range. Rounding stays under a hundredth of it."""
_OTHER_WINDOWS = ("attention_chunk_size", "attention_layers", "attention_window", "window_size")


def export(repository: Repository, task: Task, file: BinaryIO) -> Recipe:
    """Writes the model to `file` as a .pt2."""
    config = repository.pretrained(transformers.AutoConfig)
    loader = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    loader = "AutoModelForSpeechSeq2Seq" if task == "speech-recognition" else loader
    # Only transformers' plainest attention applies every setting, such as Gemma's soft cap.
    model = load_weights(repository, loader, dtype=torch.float32, attn_implementation="eager")
    recipe = Recipe(repository.name, repository.revision, task)
    recipe = complete_recipe(repository, recipe, model)
    try:
        with quietly(), torch.no_grad():
            program = _checked_export(model)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InvalidGraph(
            f"cannot generate with hf:{repository.name} ({type(model).__name__}): {reason}"
        ) from error
    torch.export.save(program, file)
    return recipe


def _checked_export(model: Any) -> torch.export.ExportedProgram:
    config, random = model.config, torch.Generator().manual_seed(0)
    if any(hasattr(module, "experts") for module in model.modules()):
        raise InvalidGraph("it is a mixture of experts, which workers have no kernel for")
    texts = [torch.randint(config.vocab_size, (n,), generator=random) for n in _PROBE_LENGTHS]
    source = _example_source(config, random)
    expected = torch.cat([_logits(model, text, source) for text in texts])

    positions = torch.cat([torch.arange(len(text)) for text in texts])
    probe = {steps.TOKENS: torch.cat(texts), steps.POSITIONS: positions}
    probe |= {steps.KEEP: torch.arange(len(positions)), **source}
    # Other sizes than the probe's, so that a size which the export has fixed comes to light.
    example = {name: probe[name][:7].clone() for name in (steps.TOKENS, steps.POSITIONS)}
    example[steps.KEEP] = torch.tensor([2, 4, 6])
    example |= {name: x if x.is_floating_point() else x[:5].clone() for name, x in source.items()}
    free = {0: torch.export.Dim.DYNAMIC}
    dynamic = {n: None if x.is_floating_point() else free for n, x in example.items()}

    _fix_rotations(model)
    step = EncoderDecoderStep(model) if source else DecoderStep(model)
    program = torch.export.export(step, (), example, dynamic_shapes=dynamic)
    _check_windows(config, program)
    found = _run_packed(program, probe)
    if not (found - expected).abs().max() <= _TOLERANCE * (expected.max() - expected.min()):
        raise InvalidGraph("it mixes tokens outside its attention: its logits change in a batch")
    return program


def _example_source(config: Any, random: torch.Generator) -> Inputs:
    if not config.is_encoder_decoder:
        return {}
    if config.model_type == "whisper":
        return {steps.SOURCE: torch.rand(config.num_mel_bins, WINDOW_FRAMES, generator=random)}
    return {steps.SOURCE: torch.randint(config.vocab_size, (11,), generator=random)}


def _logits(model: Any, tokens: Tensor, source: Inputs) -> Any:
    if not source:
        return model(tokens[None], use_cache=False).logits[0]
    heard = source[steps.SOURCE][None]
    return model(heard, decoder_input_ids=tokens[None], use_cache=False).logits[0]


def _fix_rotations(model: Any) -> None:
    """Some rotary positions change past a length. The recipe's context ends before that."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"


def _attentions(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return [n for n in module.graph.nodes if n.target is torch.ops.graphmill.attention.default]


def _check_windows(config: Any, program: torch.export.ExportedProgram) -> None:
    """A short probe would miss a long window, so the config says which each layer should have."""
    calls = [node.args for node in _attentions(program.graph_module) if node.args[1] is not None]
    if not calls:
        raise InvalidGraph("it has no attention that transformers lets another program compute")
    for name in _OTHER_WINDOWS:
        if getattr(config, name, None):
            raise InvalidGraph(f"its `{name}` narrows attention in a way that workers do not know")
    window = getattr(config, "sliding_window", None) or 0
    sizes = {"full_attention": 0, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(calls)
    if others := set(kinds).difference(sizes):
        raise InvalidGraph(f"it has layers of the type `{min(others)}`")
    if [arguments[5] for arguments in calls] != [sizes[kind] for kind in kinds]:
        raise InvalidGraph("its attention is not told of the `sliding_window` that its config has")


def _run_packed(program: torch.export.ExportedProgram, probe: Inputs) -> Any:
    """With the operator written out plainly, over sequences that lie end to end."""
    module, memory = program.module(), list[Tensor]()
    for node in _attentions(module):
        node.target = partial(_plain_attention, probe[steps.POSITIONS], memory)
        node.target.__name__ = "attention"  # type: ignore[attr-defined]
    run = partial(torch.fx.Interpreter(module).run, *probe.values(), enable_io_processing=False)
    if steps.SOURCE in probe:
        memory += run()[1]
    return run()[0]


def _plain_attention(
    positions: Tensor,
    memory: list[Tensor],
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    layer: int,
    scale: float,
    window: int,
    softcap: float,
    bias: Tensor | None,
) -> Tensor:
    if key is not None and value is not None:
        keys, values = key.transpose(0, 1), value.transpose(0, 1)
    elif memory:
        keys, values = memory[layer]
    else:
        return query  # This run is only for the memory.
    group = query.shape[1] // len(keys)
    scores = query.transpose(0, 1) @ keys.repeat_interleave(group, 0).mT * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    if key is not None:
        distances = torch.arange(len(query))[:, None] - torch.arange(len(query))
        if bias is not None:
            scores = scores + bias[:, distances.clamp(0, bias.shape[1] - 1)]
        hidden = (distances < 0) | (distances > positions[:, None])
        scores = scores.masked_fill(hidden | (distances >= (window or len(query))), -torch.inf)
    return (scores.softmax(-1) @ values.repeat_interleave(group, 0)).transpose(0, 1).contiguous()
