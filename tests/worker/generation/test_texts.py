"""What params do to an answer, and how its text is shown as it grows."""

import copy
import json

import pytest
import tokenizers
import torch
from tokenizers import Tokenizer, decoders, models

from graphmill_models.api.protocol import Piece
from graphmill_models.errors import InvalidInput
from graphmill_worker.generation.texts import Speller
from tests.generators import CONTEXT, PROMPTS, chat, generated, original, save_generator, spelled
from tests.worker.generation.rig import Rig

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "team": {"enum": ["billing", "caf\u00e9"]}},
    "required": ["ok", "team"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def rig(llama):
    return Rig(llama)


def fed(rig, text, **params):
    """A sequence that has drawn this text's tokens, and what it showed after each."""
    sequence, shown = rig.open("a", **params), []
    for token in rig.codec.tokenizer.encode(text).ids:
        if not sequence.has_ended:
            sequence.accept(token)
            shown.append(sequence.text)
    return sequence, shown


def test_an_answer_has_its_text_tokens_reason_and_usage(rig, llama):
    tokens = generated(llama, "Once", 30)
    assert rig.run("Once", max_tokens=30) == {
        "text": spelled(llama, tokens),
        "tokens": tokens,
        "finish_reason": "length",
        "usage": {"prompt_tokens": 4, "completion_tokens": 30, "total_tokens": 34},
    }


def test_a_character_is_shown_only_once_it_is_whole(rig):
    sequence, shown = fed(rig, "a\u2603b</s>c")
    assert shown == ["a", "a", "a", "a\u2603", "a\u2603b", "a\u2603b"]
    assert sequence.finish_reason == "stop"


@pytest.mark.parametrize(
    ("stop", "shown", "reason"),
    [
        ("abc", ["x", "x", "x", "xab", "xab", "xab"], "stop"),
        (["ca", "ba"], ["x", "xa", "xa", "xa"], "stop"),
        ("bcdz", ["x", "xa", "xa", "xaba", "xaba", "xaba", "xababcd"], "length"),
    ],
)
def test_nothing_of_a_stop_string_is_ever_shown(rig, stop, shown, reason):
    sequence, found = fed(rig, "xababcd", stop=stop, max_tokens=7)
    assert (found, sequence.finish_reason) == (shown, reason)


def test_a_continuation_keeps_the_space_that_sentencepiece_drops_from_a_first_word():
    tokenizer = Tokenizer(models.WordLevel({"\u2581of": 0, "\u2581France": 1}))
    tokenizer.decoder = decoders.Metaspace()
    assert Speller(tokenizer.decode, [0]).add([1], is_last=False) == " France"
    answer = Speller(tokenizer.decode, [])
    assert [answer.add([token], is_last=False) for token in (0, 1)] == ["of", " France"]


def test_the_repetition_penalty_equals_generates(rig, llama):
    expected = generated(llama, PROMPTS[1], 60, repetition_penalty=1.7)
    assert expected != generated(llama, PROMPTS[1], 60)
    assert rig.tokens([PROMPTS[1]], max_tokens=60, repetition_penalty=1.7) == [expected]


def test_presence_and_frequency_count_only_the_answer(rig):
    sequence, _ = fed(rig, "bbc", presence_penalty=0.5, frequency_penalty=-2)
    sequence.restrict(logits := torch.zeros(300))
    assert logits[rig.codec.tokenizer.encode("abc").ids].tolist() == [0, 3.5, 1.5]


def test_logprobs_are_the_models_own_before_any_setting(rig, llama):
    answer = rig.run("Once", max_tokens=5, logprobs=3, temperature=2, repetition_penalty=2)
    model, tokenizer = original(llama)
    ids = torch.tensor([tokenizer("Once").input_ids + answer["tokens"]])
    rows = model(ids).logits[0, 3:-1].log_softmax(1).detach()
    for row, token, entry in zip(rows, answer["tokens"], answer["logprobs"], strict=True):
        assert entry["token"] == tokenizer.decode([token])
        found = [entry["logprob"], *(other["logprob"] for other in entry["top_logprobs"])]
        assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)


def test_even_a_random_model_writes_json_that_fits_the_schema(rig):
    sequences = [rig.open("a", json_schema=SCHEMA, temperature=3, seed=n) for n in range(12)]
    answers = rig.finish(sequences)
    assert {answer["finish_reason"] for answer in answers} == {"stop"}
    found = {tuple(json.loads(answer["text"]).items()) for answer in answers}
    teams = SCHEMA["properties"]["team"]["enum"]
    assert len(found) > 1
    assert found <= {(("ok", ok), ("team", team)) for ok in (True, False) for team in teams}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nothing"},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"$ref": "other.json"},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(rig, schema):
    with pytest.raises(InvalidInput, match="cannot enforce the json_schema"):
        rig.open("a", json_schema=schema)


@pytest.mark.parametrize(
    "params", [{"stop": "zz", "frequency_penalty": 1}, {"json_schema": SCHEMA}]
)
def test_a_sequence_goes_on_from_stored_tokens_as_if_it_had_never_stopped(rig, params):
    params = {"temperature": 1, "seed": 5, "max_tokens": 40, **params}
    whole = rig.run(PROMPTS[2], **params)
    resumed = rig.open(PROMPTS[2], **params)
    resumed.resume([Piece(whole["tokens"][:4]), Piece(whole["tokens"][4:9])])
    assert rig.finish([resumed]) == [whole]
    assert rig.run(PROMPTS[2], **params | {"temperature": 9, "seed": 6}) != whole


def test_an_answer_ends_with_the_context_and_a_prompt_must_leave_room(rig):
    answer = rig.run("x" * (CONTEXT - 2), max_tokens=99)
    assert (len(answer["tokens"]), answer["finish_reason"]) == (2, "length")
    with pytest.raises(InvalidInput, match="has 256 tokens, and the model's context holds 256"):
        rig.open("x" * CONTEXT)


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ("", "no tokens"),
        (["a", "b"], "a prompt is a string, or"),
        ({"messages": []}, "length >= 1"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'tool'"),
        (chat("a") | {"tools": []}, "unknown field `tools`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
def test_what_is_no_prompt_is_refused(rig, item, reason):
    with pytest.raises(InvalidInput, match=reason):
        rig.open(item)


@pytest.mark.slow
def test_defaults_come_from_the_generation_config(tmp_path):
    saved = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "max_new_tokens": 17}
    saved |= {"repetition_penalty": 1.5, "suppress_tokens": list(range(3, 200))}
    rig = Rig(name := save_generator(tmp_path, generation=saved | {"eos_token_id": [2, 1]}))
    assert rig.open("a", seed=3).sampling == (3, 0.6, 20, 0.9)
    assert rig.run("Once", temperature=0)["tokens"] == generated(name, "Once", 17)


def test_top_p_alone_makes_a_greedy_model_sample(rig):
    assert rig.open("a", seed=1).sampling.temperature == 0
    assert rig.open("a", top_p=0.9).sampling.temperature == 1


def test_a_configs_max_length_counts_the_prompt(tmp_path):
    name = save_generator(tmp_path, generation={"max_length": 40, "suppress_tokens": [2]})
    assert Rig(name).run("Once upon a time")["usage"]["total_tokens"] == 40


def test_a_lead_that_begins_inside_a_character_spoils_no_answer():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    speller = Speller(tokenizer.decode, tokenizer.encode("☃" * 12).ids[-32:])
    assert "".join(speller.add([token], False) for token in tokenizer.encode("☃a").ids) == "☃a"


def test_a_token_of_sentencepiece_keeps_its_space_in_logprobs(rig):
    codec = copy.copy(rig.codec)
    codec.tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "▁the": 1}))
    codec.tokenizer.decoder = tokenizers.decoders.Metaspace()
    assert (codec.spell([1]), codec.spell_token(1)) == ("the", " the")
