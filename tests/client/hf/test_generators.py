"""A model that a worker would get wrong is refused, with the reason."""

import json
from pathlib import Path

import pytest
import transformers

from graphmill import hf
from graphmill_models.errors import InvalidGraph, InvalidInput
from tests import pretrained
from tests.generators import chat, save_generator

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("BloomForCausalLM", {}, "cannot generate with"),
        ("MixtralForCausalLM", {"num_local_experts": 2}, "mixture of experts"),
        ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, "type `conv`"),
        ("LlamaForCausalLM", {"sliding_window": 100}, "not told of the `sliding_window`"),
        ("LlamaForCausalLM", {"attention_chunk_size": 100}, "`attention_chunk_size`"),
    ],
)
def test_an_architecture_is_refused(tmp_path, kind, config, reason):
    with pytest.raises(InvalidGraph, match=reason):
        hf.load(save_generator(tmp_path, kind, **config))


def test_a_model_that_mixes_tokens_unannounced_is_caught_by_the_comparison(tmp_path, monkeypatch):
    layer = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(layer, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(InvalidGraph, match="mixes tokens outside its attention"):
        hf.load(save_generator(tmp_path))


@pytest.mark.parametrize(
    "setting", [{"num_beams": 4}, {"min_length": 9}, {"forced_eos_token_id": 0}, {"future": 1}]
)
def test_a_generation_setting_that_is_not_applied_is_refused_by_name(tmp_path, setting):
    path = Path(save_generator(tmp_path), "generation_config.json")
    path.write_text(json.dumps({"eos_token_id": 2, "num_return_sequences": 1, **setting}))
    with pytest.raises(InvalidGraph, match=f"generation_config.json .*`{next(iter(setting))}` is"):
        hf.load(str(tmp_path))


@pytest.mark.parametrize(
    ("template", "reason"),
    [(None, "has no chat template"), ("{{ messages[0].content | wordwrap(3) }}", "template")],
)
def test_without_a_template_that_workers_can_render_only_chats_are_refused(
    tmp_path, template, reason
):
    codec = hf.open_codec(hf.load(save_generator(tmp_path, template=template)).codec)
    assert len(codec.prompt("abc", None).tokens) == 3
    with pytest.raises(InvalidInput, match=f"{reason}.* Give the prompt as a string"):
        codec.prompt(chat("abc"), None)


def test_a_template_with_marks_for_training_is_taken(tmp_path):
    template = (
        "{% for m in messages %}{%- generation -%} {{ m.content }}{% endgeneration %}{% endfor %}"
    )
    model = hf.load(save_generator(tmp_path, template=template))
    assert "chat_template.jinja" in model.files


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"repetition_penalty": 5.0}, {"max_length": 100}])
def test_whisper_is_refused_with_a_setting_that_only_texts_apply(tmp_path, setting):
    name = pretrained.available("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    model.generation_config.update(**setting)
    model.save_pretrained(tmp_path)
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(tmp_path)
    with pytest.raises(InvalidGraph, match=f"generation_config.json .*`{next(iter(setting))}` is"):
        hf.load(str(tmp_path))
