"""Entities and questions, which read all of a long text, against transformers."""

import random
from collections import Counter

import pytest
import torch
import transformers

from graphmill_models.errors import InvalidInput
from tests.client.hf.answers import answers, close, serve
from tests.client.hf.tiny import MAX_LENGTH, TEXTS, WORDS, save_bert

LONG = " ".join(random.Random(0).choices([*WORDS, "Paris,", "zurich", "☃", "ab."], k=60))


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    return save_bert(tmp_path_factory.mktemp("tagger"), "BertForTokenClassification", labels)


@pytest.fixture(scope="module")
def tag(tagger):
    return serve(tagger)


@pytest.fixture(scope="module")
def pipeline(tagger):
    return transformers.pipeline("token-classification", tagger, aggregation_strategy="simple")


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("reader"), "BertForQuestionAnswering", "ab")


@pytest.fixture(scope="module")
def ask(reader):
    return serve(reader)


def test_encode_gives_one_row_unless_it_is_given_a_stride(tagger, tag, pipeline):
    expected = pipeline(TEXTS)
    assert any("☃" in entity["word"] for entity in expected[2])
    with pytest.warns(UserWarning, match="truncated"):
        assert answers(tagger, TEXTS) == list(map(close, expected))
    outputs = tag.run(tag.codec.encode(LONG, {"stride": 4}))
    assert tag.codec.decode(outputs, LONG, {"stride": 4}) == close(pipeline(LONG, stride=4))
    with pytest.raises(InvalidInput, match="with one row"):
        tag.codec.decode(outputs)


def test_entities_of_a_raw_text_are_read_to_its_end(tag, pipeline):
    assert tag(LONG) == {"entities": close(pipeline(LONG, stride=MAX_LENGTH // 2))}
    assert tag(LONG)["entities"][-1]["end"] > len(LONG) - 20
    for stride in (0, 21, None):
        assert tag(LONG, stride=stride) == {"entities": close(pipeline(LONG, stride=stride))}
    cut = [tag.codec.prepare(LONG, params).truncated for params in ({}, {"stride": None})]
    assert cut == [False, True]
    assert tag("") == {"entities": []}


def test_windows_are_bounded(tag, monkeypatch):
    assert len(tag.codec.prepare("film " * 22 * 1024, {"stride": 0}).inputs["input_ids"]) == 1024
    for text, params, message in [
        ("film " * (22 * 1024 + 1), {"stride": 0}, "at most 1,024 windows"),
        ("film " * 800_000, {"stride": 21}, "at most 1,024 windows"),
        ("film", {"stride": 22}, "less than the 22 tokens"),
        ("film", {"stride": 24}, "less than the max_length of 24"),
        ("film", {"max_length": 2}, "no room"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            tag(text, **params)
    monkeypatch.setattr("graphmill_models.limits.ITEM_TOKENS", 3 * MAX_LENGTH)
    with pytest.raises(InvalidInput, match="at most 3 windows"):
        tag(LONG)


@torch.no_grad()
def read_plainly(folder, question, context, top_k, stride=12, max_answer_len=15, **flags):
    """Tries every span of every window. transformers 5 has no pipeline for questions."""
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    options = {"truncation": "only_second", "stride": stride, "return_overflowing_tokens": True}
    windows = transformers.AutoTokenizer.from_pretrained(folder)(question, context, **options)
    aligns, scores, places, nulls = flags.get("align_to_words", True), Counter(), {}, []
    for window in windows.encodings:
        inside = [index for index, part in enumerate(window.sequence_ids) if part == 1]
        logits = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        opens, closes = (
            dict(zip([0, *inside], row[0, [0, *inside]].softmax(0).tolist(), strict=True))
            for row in logits[:2]
        )
        nulls.append(opens[0] * closes[0])
        spans = [(a, b) for a in inside for b in inside if 0 <= b - a < max_answer_len]
        spans.sort(key=lambda span: -opens[span[0]] * closes[span[1]])
        for span in spans[: 2 * top_k + 10 if aligns else top_k]:
            (start, _), (_, end) = (
                window.word_to_chars(window.word_ids[index], 1) if aligns else window.offsets[index]
                for index in span
            )
            places.setdefault(key := context[start:end].lower(), (start, end))
            scores[key] += opens[span[0]] * closes[span[1]]
    if flags.get("handle_impossible_answer"):
        scores[""], places[""] = min(nulls), (0, 0)
    ranked = ((score, *places[key]) for key, score in scores.most_common(top_k))
    return [{"answer": context[a:b], "score": s, "start": a, "end": b} for s, a, b in ranked]


@pytest.mark.parametrize(
    ("context", "params"),
    [
        (LONG, {"top_k": 1}),
        (LONG, {"top_k": 5, "stride": 3, "max_answer_len": 2}),
        (LONG, {"top_k": 3, "align_to_words": False}),
        (TEXTS[2], {"top_k": 100, "handle_impossible_answer": True}),
    ],
    ids=["usual", "short", "tokens", "impossible"],
)
def test_answers_equal_a_plain_search_of_every_window(reader, ask, context, params):
    expected = close(read_plainly(reader, "was in paris", context, **params))
    assert ask(("was in paris", context), **params) == {**expected[0], "answers": expected}


def test_question_is_a_pair_or_a_dict_and_may_read_one_window(reader, ask):
    [best] = close(read_plainly(reader, "good", LONG, top_k=1))
    assert ask({"question": "good", "context": LONG}) == best
    cut = ask.codec.prepare(("good", LONG * 50), {"stride": None})
    assert cut.truncated
    assert (cut.inputs["offsets"] == ask.codec.encode(("good", LONG))["offsets"][:1]).all()
    # So long a question leaves less room than the usual stride, which then gives way.
    assert [ask(("in " * 15, LONG))] == close(read_plainly(reader, "in " * 15, LONG, 1, stride=3))


def test_what_is_no_question_is_refused(ask):
    for item, message in [
        ("good", '"question"'),
        ({"question": "good", "text": "film"}, '"context"'),
        (("", "film"), "neither empty"),
        (("good", "  "), "no tokens"),
        (("in " * 21, "film"), "so long a question"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            ask(item)
    with pytest.raises(InvalidInput, match="needs the item"):
        ask.codec.decode(ask.run(ask.codec.encode(("good", "film"))))
