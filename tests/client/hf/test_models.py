"""Each task, from the graph that would be uploaded, against the model's own library."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from graphmill import hf
from graphmill.hf.repositories import Repository
from graphmill_models.errors import Conflict, InvalidGraph, InvalidInput, NotFound
from tests.client.hf.answers import answers, close, serve
from tests.client.hf.tiny import MAX_LENGTH, TEXTS, VOCABULARY, save_bert, save_tokenizer, save_vit

pytestmark = pytest.mark.filterwarnings("ignore:a text was truncated")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("classifier"))


def test_text_classifier_equals_the_pipeline_on_texts_and_pairs(classifier):
    pipeline = transformers.pipeline("text-classification", classifier, truncation=True)
    expected = pipeline([*TEXTS, {"text": TEXTS[3], "text_pair": TEXTS[1]}])
    assert answers(classifier, [*TEXTS, (TEXTS[3], TEXTS[1])]) == close(expected)
    alone = pipeline([{"text": TEXTS[0], "text_pair": ""}])
    assert answers(classifier, [(TEXTS[0], "")]) == close(alone)
    assert answers(classifier, TEXTS[:1]) == close(expected[:1])


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_scores_follow_the_models_problem_type(tmp_path, problem):
    folder = save_bert(tmp_path, labels=["only"], problem_type=problem)
    expected = transformers.pipeline("text-classification", folder, truncation=True)(TEXTS)
    assert answers(folder, TEXTS) == close(expected)


def test_decoder_without_a_padding_token_is_batched(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=len(VOCABULARY), n_embd=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    transformers.GPT2ForSequenceClassification(config).save_pretrained(tmp_path)
    folder = save_tokenizer(tmp_path)
    texts = [*TEXTS, "ends in [PAD]"]
    # Without its closing [SEP], so that a text can end in the token that pads the batch.
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.Sequence([])
    tokenizer.save_pretrained(folder)
    expected = transformers.pipeline("text-classification", folder, truncation=True)(texts)
    assert answers(folder, texts) == close(expected)
    assert "pad" in hf.load(folder).options


def test_model_that_padding_would_change_is_not_padded(tmp_path):
    config = transformers.ConvBertConfig(
        vocab_size=len(VOCABULARY),
        embedding_size=16,
        pad_token_id=0,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
    )
    transformers.ConvBertForTokenClassification(config).save_pretrained(tmp_path)
    assert hf.load(save_tokenizer(tmp_path)).options == {"max_batch": 32}
    options = {"aggregation_strategy": "simple", "stride": 3}
    expected = transformers.pipeline("token-classification", str(tmp_path), **options)(TEXTS[3])
    assert serve(tmp_path)(TEXTS[3], stride=3) == {"entities": close(expected)}


@pytest.mark.parametrize("plain", [True, False])
def test_embeddings_equal_sentence_transformers(tmp_path, plain):
    # Here, so that only the process that runs these tests waits seconds for it.
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import (
        Dense,
        Normalize,
        Pooling,
        Transformer,
    )

    encoder = Transformer(save_bert(tmp_path / "bert", "BertModel"), max_seq_length=20)
    if plain:
        model = SentenceTransformer(modules=[encoder, Pooling(16), Normalize()])
    else:
        pooling = Pooling(16, Pooling.POOLING_MODES, include_prompt=False)
        prompts = {"prompts": {"query": "the film, "}, "default_prompt_name": "query"}
        model = SentenceTransformer(modules=[encoder, pooling, Dense(96, 8)], **prompts)
    model.save(str(tmp_path / "model"), create_model_card=False)
    np.testing.assert_allclose(answers(tmp_path / "model", TEXTS), model.encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_reranker_equals_the_cross_encoder(tmp_path, activation):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(folder := save_bert(tmp_path, labels=["fit"]), activation_fn=activation)
    if activation:
        model.save(folder := str(tmp_path / "saved"), create_model_card=False)
    pairs = [("good film", text) for text in TEXTS]
    np.testing.assert_allclose(answers(folder, pairs), model.predict(pairs), atol=1e-4)
    rank = serve(folder)
    for query, params in [
        ("good film", {}),
        ("bad " * 900, {"top_k": 2, "return_documents": True}),
    ]:
        expected = {"ranking": close(model.rank(query, [*TEXTS, "in " * 950], **params))}
        assert rank({"query": query, "documents": [*TEXTS, "in " * 950]}, **params) == expected
    assert rank(("good", [""])) == {"ranking": close(model.rank("good", [""]))}
    for item, params, message in [
        (("good", []), {}, "1 to 1,024 documents; got 0"),
        (("good", ["film"] * 1025), {}, "1 to 1,024 documents"),
        (("good " * 1000, ["film"] * 1000), {}, "too long to read 1,000 times"),
        (("good", ["film", 3]), {}, "takes a pair of texts, or"),
        ({"query": "good", "texts": ["film"]}, {}, "takes a pair of texts, or"),
        (("good", "film"), {"top_k": 1}, "need a list of documents"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            rank(item, **params)


def test_image_classifier_equals_the_pipeline_for_every_form_of_image(tmp_path):
    folder = save_vit(tmp_path / "vit")
    pixels = np.random.default_rng(0).integers(0, 256, (20, 31, 3), np.uint8)
    image, turned = Image.fromarray(pixels), Image.Exif()
    turned[0x0112] = 6
    image.save(tmp_path / "turned.jpg", exif=turned)
    image.convert("LA").save(tmp_path / "grey.png")
    given = [image, str(tmp_path / "turned.jpg"), str(tmp_path / "grey.png")]
    expected = [
        best for (best,) in transformers.pipeline("image-classification", folder)(given, top_k=1)
    ]
    items = [pixels, tmp_path / "turned.jpg", (tmp_path / "grey.png").read_bytes()]
    assert answers(folder, items) == close(expected)
    for bad in (b"not an image", tmp_path / "absent.png", 7):
        with pytest.raises(InvalidInput, match="image"):
            hf.open_codec(hf.load(folder).codec).encode(bad)


def test_image_that_resizing_would_blow_up_is_refused(tmp_path):
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224}).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    revision = Repository.find(str(tmp_path)).revision
    recipe = {"model": str(tmp_path), "revision": revision, "task": "image-classification"}
    codec = hf.open_codec({"recipe": json.dumps(recipe)})
    assert codec.encode(Image.new("L", (1, 50)))["pixel_values"].shape == (1, 3, 224, 224)
    with pytest.raises(InvalidInput, match="too narrow, at 1 x 50,000"):
        codec.encode(Image.new("L", (1, 50_000)))


def test_long_text_is_truncated_with_a_warning(classifier):
    codec = hf.open_codec(hf.load(classifier).codec)
    with pytest.warns(UserWarning, match=f"truncated to the model's {MAX_LENGTH} tokens"):
        assert codec.encode("film " * 10**6)["input_ids"].shape == (1, MAX_LENGTH)
    assert not codec.prepare("film " * (MAX_LENGTH - 2)).truncated


@pytest.mark.parametrize("filler", [" ", "\u200b", "x"])
def test_words_after_a_long_run_that_gives_no_tokens_are_read(classifier, filler):
    codec = hf.open_codec(hf.load(classifier).codec)
    text = f"good {filler * 100_000} bad film"
    inputs, truncated, _ = codec.prepare(text)
    expected = transformers.AutoTokenizer.from_pretrained(classifier)(text)["input_ids"]
    assert (inputs["input_ids"][0].tolist(), truncated) == (expected, False)


def test_filler_past_the_limit_is_refused_but_a_long_text_is_not(classifier, monkeypatch):
    monkeypatch.setattr("graphmill_models.codecs.texts.MOST_CHARACTERS", 50_000)
    codec = hf.open_codec(hf.load(classifier).codec)
    with pytest.raises(InvalidInput, match="only 3 tokens in the 50,000 that are read"):
        codec.prepare("good" + " " * 60_000 + "bad")
    assert codec.prepare("good " * 60_000).truncated


@pytest.mark.parametrize("words", [(900, 901), (901, 900), (900, 900), (300, 400), (5, 900)])
def test_pair_of_long_texts_is_cut_as_its_tokenizer_cuts_it(classifier, words):
    pair = "good " * words[0], "bad " * words[1]
    expected = transformers.AutoTokenizer.from_pretrained(classifier)(*pair, truncation=True)
    inputs = hf.open_codec(hf.load(classifier).codec).prepare(pair).inputs
    assert inputs["input_ids"][0].tolist() == expected["input_ids"]


def test_several_rows_of_one_item_are_padded_as_the_tokenizer_pads_them(classifier):
    codec, pairs = hf.open_codec(hf.load(classifier).codec), [("good", text) for text in TEXTS]
    prepared = codec.stack([codec.tokenize(pair, MAX_LENGTH) for pair in pairs], truncated=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(classifier)
    expected = tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True, padding=True)
    assert {name: rows.tolist() for name, rows in prepared.inputs.items()} == dict(expected)
    assert prepared.tokens == np.sum(expected["attention_mask"])


def test_machine_without_tokenizers_is_told_to_install_it(classifier, monkeypatch):
    codec = hf.open_codec(hf.load(classifier).codec)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InvalidGraph, match="pip install tokenizers"):
        codec.encode("good")


def test_entities_at_the_end_of_a_long_text_have_their_places_in_it(tmp_path):
    folder = save_bert(tmp_path, "BertForTokenClassification", ["B-A", "B-B"])
    options = {"truncation_side": "left", "unk_token": "[MASK]"}
    transformers.AutoTokenizer.from_pretrained(folder, **options).save_pretrained(folder)
    pipeline = transformers.pipeline("token-classification", folder, aggregation_strategy="simple")
    text = "film " * 2000 + "in ☃ paris"
    assert answers(folder, [text]) == [close(pipeline(text))]


@pytest.mark.parametrize("item", [None, 3, ["a", "b", "c"], ("a", None), "\ud83d"])
def test_what_is_not_a_text_is_refused(classifier, item):
    with pytest.raises(InvalidInput, match="text"):
        hf.open_codec(hf.load(classifier).codec).encode(item)


def test_second_load_imports_neither_torch_nor_transformers(classifier):
    hf.load(classifier)
    script = (
        "import sys; from graphmill import hf;"
        "hf.open_codec(hf.load(sys.argv[1]).codec).encode('good');"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, classifier]) == b"set()\n"


def test_file_that_the_cache_has_lost_is_exported_again(classifier, cache):
    model = hf.load(classifier)
    [blob] = hf.open_codec(model.codec).recipe.files.values()
    (cache / "hf" / blob).write_text("damaged")
    assert hf.load(classifier).files == model.files


def first_releases_codec(folder, revision):
    recipe = (
        '{"model":%s,"revision":"%s","task":"text-classification",'
        '"labels":["no","yes"],"activation":"softmax","max_length":24,"prompt":"The ",'
        '"lower_case":true,"fills":{"input_ids":0,"attention_mask":0},"pads":true}'
    )
    return hf.open_codec({"recipe": recipe % (json.dumps(folder), revision)})


def test_codec_in_the_first_releases_form_opens_while_its_folder_is_unchanged(classifier):
    with pytest.raises(Conflict, match="has changed since this graph was added"):
        first_releases_codec(classifier, "0123456789abcdef").encode("Film")
    codec = first_releases_codec(classifier, Repository.find(classifier).revision)
    tokens = [VOCABULARY[index] for index in codec.encode("Film")["input_ids"][0]]
    assert tokens == ["[CLS]", "the", "film", "[SEP]"]
    assert codec.decode({"logits": np.log([[1, 3]])}) == close([{"label": "yes", "score": 0.75}])[0]


def test_changed_folder_is_exported_again(tmp_path):
    answers(save_bert(tmp_path, labels=["a", "b"]), ["good"])
    assert answers(save_bert(tmp_path, labels=["c", "d"]), ["good"])[0]["label"] in "cd"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["BartForConditionalGeneration"]}, "not T5's or Whisper's"),
        ({"architectures": ["BertForMaskedLM"]}, "for fill-mask"),
        ({"architectures": ["ViTModel"], "image_size": 224}, "which of its outputs"),
        ({"architectures": ["Wav2Vec2ForCTC"]}, "for speech recognition"),
        ({"architectures": ["BertModel"]}, "no pooling of its own"),
        ({"auto_map": {"AutoConfig": "mine.Config"}}, "Python code of its own"),
        ({"architectures": ["LEDForSequenceClassification"], "is_encoder_decoder": True}, "LED"),
        ({"custom_pipelines": {"mine": {}}}, "`custom_pipelines` in config.json"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"pretrained_cfg": {}}, "a timm model"),
    ],
)
def test_other_tasks_are_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidGraph, match=message):
        hf.load(str(tmp_path))


def test_incomplete_folders_are_refused(classifier, tmp_path):
    with pytest.raises(NotFound, match="does not exist"):
        hf.load(str(tmp_path / "absent"))
    with pytest.raises(InvalidGraph, match=r"no config\.json"):
        hf.load(str(tmp_path))
    shutil.copytree(classifier, tmp_path / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InvalidGraph, match="tokenizer"):
        hf.load(str(tmp_path / "mute"))
    headless = save_bert(tmp_path / "headless", "BertModel")
    shutil.copy(f"{classifier}/config.json", headless)
    with pytest.raises(InvalidGraph, match=r"no weights for classifier\.bias"):
        hf.load(headless)


def test_only_adding_a_model_needs_the_extra(classifier, monkeypatch):
    def absent(name):
        raise PackageNotFoundError(name)

    codec = hf.open_codec(hf.load(str(classifier)).codec)
    monkeypatch.setattr("graphmill.hf.repositories.version", absent)
    assert codec.encode("good")["input_ids"].shape == (1, 3)
    with pytest.raises(InvalidGraph, match=r"pip install 'graphmill\[hf\]'"):
        hf.load(str(classifier))
