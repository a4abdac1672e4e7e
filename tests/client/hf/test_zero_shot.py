"""NLI models, with the caller's labels and with their own, against transformers."""

import pytest
import torch
import transformers
from msgspec.structs import replace

from graphmill.hf.codecs import open_recipe
from graphmill_models.errors import InvalidInput
from tests.client.hf.answers import answers, close, listed, serve
from tests.client.hf.tiny import MAX_LENGTH, TEXTS, VOCABULARY, save_tokenizer

LABELS = ["good", "bad film", "in paris, the {}"]
END = VOCABULARY.index("[SEP]")


def save_encoder_decoder(folder, kind, labels=("contradiction", "neutral", "ENTAILMENT")):
    torch.manual_seed(0)
    sizes = {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}
    if "T5" not in kind:
        sizes = {"max_position_embeddings": MAX_LENGTH, "init_std": 0.5}
        for half in ("encoder", "decoder"):
            sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 16}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(VOCABULARY),
        d_model=16,
        pad_token_id=0,
        eos_token_id=END,
        decoder_start_token_id=END,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
        **sizes,
    )
    getattr(transformers, f"{kind}ForSequenceClassification")(config).save_pretrained(folder)
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    transformers.BertTokenizer.from_pretrained(save_tokenizer(folder), **names).save_pretrained(
        folder
    )
    return str(folder)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return save_encoder_decoder(tmp_path_factory.mktemp("bart"), "Bart")


@pytest.fixture(scope="module")
def classify(bart):
    return serve(bart)


@pytest.mark.filterwarnings("ignore:a text was truncated")
def test_without_candidates_bart_is_a_text_classifier_in_a_padded_batch(bart):
    items = [*TEXTS, "an end [SEP] within", {"text": "good", "text_pair": "bad film"}]
    expected = transformers.pipeline("text-classification", bart, truncation=True)(items)
    assert answers(bart, [*items[:-1], ("good", "bad film")]) == close(expected)


@pytest.mark.parametrize(
    "params",
    [
        {"candidate_labels": LABELS, "hypothesis_template": "{{the}} was {0}."},
        {"candidate_labels": LABELS, "hypothesis_template": "{}", "multi_label": True},
        {"candidate_labels": "good, bad,"},
        {"candidate_labels": ["good"]},
    ],
)
def test_candidates_equal_the_pipeline(bart, classify, params):
    pipeline = transformers.pipeline("zero-shot-classification", bart)
    for text in (TEXTS[1], "film " * 2000):
        expected = listed(pipeline(text, **params))
        assert classify(text, **params) == {**expected[0], "labels": expected}
    assert classify(text, **params, top_k=1)["labels"] == expected[:1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["MBart", "Mvp", "T5", "MT5"])
def test_other_encoder_decoders_equal_the_pipeline(tmp_path, kind):
    folder = save_encoder_decoder(tmp_path, kind, ["entailment", "not_entailment"])
    pipeline, classify = transformers.pipeline("zero-shot-classification", folder), serve(folder)
    for labels in (LABELS, LABELS[:1]):
        params = {"candidate_labels": labels, "hypothesis_template": "{}.", "multi_label": True}
        assert classify("good", **params)["labels"] == listed(pipeline("good", **params))


@pytest.mark.parametrize(
    ("item", "params", "message"),
    [
        ("good", {"candidate_labels": []}, "1 to 1,024 candidate_labels"),
        ("good", {"candidate_labels": ["a"] * 1025}, "1 to 1,024 candidate_labels"),
        ("good", {"candidate_labels": None, "multi_label": True}, "need candidate_labels"),
        ("good", {"candidate_labels": ["in " * 30]}, "no room for the text"),
        (("good", "film"), {}, "one text"),
        ("", {}, "not empty"),
        *(
            ("good", {"hypothesis_template": template}, "needs one {}")
            for template in ("none", "{} {}", "{", "{label}", "{0.__class__}", "{:>999999999}")
        ),
    ],
)
def test_bad_candidates_and_templates_are_refused(classify, item, params, message):
    with pytest.raises(InvalidInput, match=message):
        classify(item, **{"candidate_labels": ["a", "b c"], **params})


def test_model_must_know_entailment_and_ignore_padding(classify):
    for change, message in [
        ({"labels": ["no", "so-so", "yes"]}, "needs an NLI model"),
        ({"pads": False}, "padding changes"),
    ]:
        codec = open_recipe(replace(classify.codec.recipe, **change))
        with pytest.raises(InvalidInput, match=message):
            codec.prepare("good", {"candidate_labels": ["a", "b c"]})
