"""Saved settings give the library's answer, or a refusal that names them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from graphmill import hf
from graphmill.hf import settings
from graphmill_models.errors import InvalidGraph
from tests.client.hf.answers import answers
from tests.client.hf.tiny import TEXTS, VOCABULARY, save_bert, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:a text was truncated")

MODEL, ENCODER = "config_sentence_transformers.json", "sentence_bert_config.json"
PROMPT = {"prompts": {"search": "the film, "}, "default_prompt_name": "search"}
ODD_TEXTS = [*TEXTS, "GOOD [SEP] Film", "good bad the was in film paris " * 4]
PAIRS = [("good film", text) for text in (*ODD_TEXTS, "")]


def save(model, folder):
    model.save(str(folder), create_model_card=False)
    return Path(folder)


def edit(folder, path, **changes):
    file = Path(folder, path)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"), "BertModel")


@pytest.fixture(scope="module")
def saved_embedder(bert, tmp_path_factory):
    chain = [modules.Transformer(bert), modules.Pooling(16), modules.Dense(16, 12)]
    model = SentenceTransformer(modules=[*chain, modules.Normalize()])
    return save(model, tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def embedder(saved_embedder, tmp_path):
    return shutil.copytree(saved_embedder, tmp_path / "embedder")


def assert_embeds_alike(folder):
    expected = SentenceTransformer(str(folder)).encode(ODD_TEXTS)
    np.testing.assert_allclose(answers(folder, ODD_TEXTS), expected, atol=1e-4, strict=True)
    return expected


def assert_scores_alike(folder, atol=1e-4):
    expected = CrossEncoder(str(folder)).predict(PAIRS)
    np.testing.assert_allclose(answers(folder, PAIRS), expected, atol=atol)


def test_embedding_is_cut_after_its_last_module_and_tokenizer_settings_apply(embedder):
    edit(embedder, MODEL, truncate_dim=8, requirements={"pytorch": ">=2"}, **PROMPT)
    edit(embedder, "tokenizer_config.json", split_special_tokens=True)
    edit(embedder, ENCODER, processing_kwargs={"text": {"max_length": 20}}, query_length=3)
    assert assert_embeds_alike(embedder).shape == (len(ODD_TEXTS), 8)


def test_options_for_the_loaders_apply_under_their_older_names(embedder):
    (embedder / ENCODER).unlink()
    edit(
        embedder,
        "sentence_roberta_config.json",
        max_seq_length=20,
        do_lower_case=True,
        tokenizer_args={"do_lower_case": False, "truncation_side": "left", "model_max_length": 14},
        config_args={"hidden_act": "relu", "trust_remote_code": True},
        model_args={"attn_implementation": "eager"},
    )
    edit(embedder, MODEL, prompts={"search": "THE FILM "}, default_prompt_name="search")
    edit(embedder, "1_Pooling/config.json", include_prompt=False)
    assert_embeds_alike(embedder)


def test_every_module_applies_to_what_it_names(bert, tmp_path):
    tokens, norm = {"module_input_name": "token_embeddings"}, modules.LayerNorm(8)
    torch.nn.init.normal_(norm.norm.weight)
    chain = [
        modules.Transformer(bert, processing_kwargs={"common": {"add_special_tokens": False}}),
        modules.Dense(16, 16, use_residual=True, activation_function=torch.nn.SiLU(), **tokens),
        modules.Normalize(**tokens),
        modules.Pooling(16, ("max", "cls")),
        modules.Dense(32, 8, bias=False, use_residual=True),
        modules.Dropout(0.5),
        norm,
        modules.Dense(8, 2, module_output_name="unused"),
    ]
    assert_embeds_alike(save(SentenceTransformer(modules=chain), tmp_path))


def test_embedder_may_be_the_models_own_pooler(bert, tmp_path):
    call = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    chain = [modules.Transformer(bert, modality_config=call, module_output_name=settings.SENTENCE)]
    folder = save(SentenceTransformer(modules=chain), tmp_path)
    # The name that its first author trained it under does not make it a classifier.
    edit(folder, "config.json", architectures=["BertForSequenceClassification"])
    assert_embeds_alike(folder)


def test_rotary_model_reads_as_far_as_it_is_told_to(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 8}
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.LlamaModel(config).save_pretrained(tmp_path)
    chain = [modules.Transformer(save_tokenizer(tmp_path)), modules.Pooling(16, "lasttoken")]
    folder = save(SentenceTransformer(modules=chain), tmp_path / "saved")
    edit(folder, ENCODER, max_seq_length=20)
    assert_embeds_alike(folder)


def test_reranker_has_its_prompt_length_and_activation(tmp_path):
    plain = save_bert(tmp_path / "plain", labels=["fit"], problem_type="regression")
    model = CrossEncoder(plain, activation_fn=torch.nn.LogSigmoid(), **PROMPT)
    folder = save(model, tmp_path / "saved")
    truncation = {"text": {"truncation": "only_second"}}
    edit(folder, ENCODER, max_seq_length=12, processing_kwargs=truncation)
    assert_scores_alike(folder)


def test_settings_file_counts_only_beside_a_list_of_modules(tmp_path):
    older = {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}
    folder = save_bert(tmp_path, labels=["fit"], **older)
    edit(folder, MODEL, model_type="CrossEncoder", activation_fn="torch.nn.Identity", **PROMPT)
    assert_scores_alike(folder)


def test_reranker_keeps_its_head_in_float32(tmp_path):
    plain = save_bert(tmp_path / "plain", labels=["fit"])
    options = {"model_kwargs": {"dtype": "bfloat16"}, "activation_fn": torch.nn.Identity()}
    model = CrossEncoder(plain, keep_in_fp32_modules=["0.model.classifier"], **options)
    folder = save(model, tmp_path / "saved")
    # One pair, since padding moves bfloat16 by more than the head's rounding does.
    np.testing.assert_allclose(answers(folder, PAIRS[:1]), model.predict(PAIRS[:1]), atol=1e-5)


@pytest.mark.parametrize("scores", [1, 3])
def test_cross_encoder_of_pooling_and_dense_layers_scores_pairs(bert, tmp_path, scores):
    head = modules.Dense(16, scores, activation_function=None, module_output_name="scores")
    chain = [modules.Transformer(bert), modules.Pooling(16, "cls"), modules.LayerNorm(16), head]
    folder = save(model := CrossEncoder(modules=chain, **PROMPT), tmp_path)
    if scores == 1:
        assert_scores_alike(folder)
    else:
        expected = model.predict(PAIRS[:-1], apply_softmax=True).max(1)
        got = [answer["score"] for answer in answers(folder, PAIRS[:-1])]
        np.testing.assert_allclose(got, expected, atol=1e-4)


def test_every_setting_that_the_library_saves_is_known():
    """Fails when a new release of it saves more, which Graphmill would refuse."""
    known = {
        modules.Transformer: settings.EncoderSettings,
        modules.Pooling: settings.PoolingSettings,
        modules.Dense: settings.DenseSettings,
        modules.Normalize: settings.NormalizeSettings,
        modules.LayerNorm: settings.LayerNormSettings,
        modules.Dropout: settings.DropoutSettings,
    }
    for module, struct in known.items():
        assert set(module.config_keys) <= set(struct.__struct_fields__)


TEXT_CALL = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.mark.parametrize(
    ("path", "changes", "message"),
    [
        (MODEL, {"whitening": True}, "unknown field `whitening`"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"truncate_dim": 0}, "truncate_dim"),
        (MODEL, {"default_prompt_name": "absent"}, "'absent'"),
        (MODEL, {"requirements": {"transformers": "<4"}}, "transformers<4"),
        (ENCODER, {"stemming": True}, "unknown field `stemming`"),
        (ENCODER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (ENCODER, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (ENCODER, {"tokenizer_args": {"unk_token": "?"}}, "unk_token"),
        (ENCODER, {"model_kwargs": {"variant": "small"}}, "variant"),
        (ENCODER, {"config_kwargs": {"gguf_file": "a"}}, "gguf_file"),
        (ENCODER, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "padding"),
        (ENCODER, {"processing_kwargs": {"common": {"truncation": False}}}, "truncation"),
        (ENCODER, {"modality_config": {"text": TEXT_CALL, "message": TEXT_CALL}}, "chat template"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        ("2_Dense/config.json", {"dropout": 0.1}, "dropout"),
        ("3_Normalize/config.json", {"p": 1}, "unknown field `p`"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["a.B", None]}}, "auto_map"),
        ("adapter_config.json", {"peft_type": "LORA"}, "merge_and_unload"),
    ],
)
def test_setting_that_cannot_be_applied_is_refused_by_name(embedder, path, changes, message):
    edit(embedder, path, **changes)
    with pytest.raises(InvalidGraph, match=message) as refusal:
        hf.load(str(embedder))
    assert path in str(refusal.value)


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (1, {"type": "mine.Pooling"}, "mine.Pooling"),
        (2, {"type": "sentence_transformers.models.WeightedLayerPooling"}, "WeightedLayerPooling"),
        (1, {"type": "sentence_transformers.models.Dropout", "path": "none"}, "no module before"),
        (1, {"path": "absent"}, "pooling mode is unknown"),
        (2, {"path": "../other"}, "leaves the model"),
    ],
)
def test_module_that_cannot_be_applied_is_refused_by_name(embedder, index, changes, message):
    listed = json.loads((embedder / "modules.json").read_text())
    listed[index] |= changes
    (embedder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(InvalidGraph, match=message):
        hf.load(str(embedder))


def test_reranker_whose_pairs_would_go_through_a_chat_template_is_refused(tmp_path):
    folder = save_bert(tmp_path, labels=["fit"])
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(InvalidGraph, match="chat_template"):
        hf.load(folder)


def test_tokenizer_that_needs_more_than_its_file_is_refused(tmp_path):
    folder = save_bert(tmp_path)
    edit(folder, "tokenizer_config.json", tokenizer_class="LayoutLMv2Tokenizer")
    with pytest.raises(InvalidGraph, match="LayoutLMv2Tokenizer does part of its work in Python"):
        hf.load(folder)


def test_change_in_a_modules_folder_of_any_name_retires_the_export(embedder):
    (embedder / "1_Pooling").rename(embedder / "pool")
    listing = embedder / "modules.json"
    listing.write_text(listing.read_text().replace("1_Pooling", "pool"))
    hf.load(str(embedder))
    edit(embedder, "pool/config.json", pooling_mode="median")
    with pytest.raises(InvalidGraph, match="median"):
        hf.load(str(embedder))
