"""However sequences share steps and pages, each gets the tokens that `generate` gives it alone."""

import random

import pytest
import torch

from graphmill_worker.generation.cache import PAGE_TOKENS
from tests.generators import CONTEXT, PROMPTS, chat, generated, save_generator, spelled
from tests.pretrained import available
from tests.worker.generation.rig import Rig

PAGE_BYTES = PAGE_TOKENS * 2 * 2 * 16 * 4
WINDOW = {"sliding_window": 12}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "GPT2LMHeadModel": {},
    "Qwen2ForCausalLM": ALTERNATING | {"use_sliding_window": True},
    "Qwen3ForCausalLM": {"tie_word_embeddings": True},
    "MistralForCausalLM": WINDOW,
    "GemmaForCausalLM": {"tie_word_embeddings": False},
    "Gemma2ForCausalLM": ALTERNATING
    | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2, "tie_word_embeddings": False},
    "Gemma3ForCausalLM": ALTERNATING | {"tie_word_embeddings": False},
    "PhiForCausalLM": {},
    "Phi3ForCausalLM": {
        "max_position_embeddings": 4 * CONTEXT,
        "original_max_position_embeddings": CONTEXT,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0, 1.5, 2.0, 2.5],
            "long_factor": [4.0, 4.0, 8.0, 8.0],
        },
    },
    "T5ForConditionalGeneration": {},
}


@pytest.mark.parametrize("step_tokens", [1, 7, 512])
def test_greedy_answers_equal_generate_in_chunks_of_any_size(llama, step_tokens):
    prompts = [*PROMPTS, chat("Hi", "Hello", " Why? ")]
    expected = [generated(llama, prompt, 24) for prompt in prompts]
    assert Rig(llama).tokens(prompts, step_tokens, max_tokens=24) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_equals_generate(kind, tmp_path):
    name = save_generator(tmp_path, kind, **FAMILIES[kind])
    expected = [generated(name, prompt, 40) for prompt in PROMPTS]
    assert len({token for tokens in expected for token in tokens}) > 3
    assert Rig(name).tokens(PROMPTS, 23, max_tokens=40) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google/flan-t5-small"])
def test_a_pretrained_model_equals_generate(name):
    prompts = ["Translate to German: How old are you?", "The caf\u00e9 in Z\u00fcrich", PROMPTS[3]]
    rig = Rig(available(name))
    answers = rig.finish([rig.open(prompt, max_tokens=20) for prompt in prompts], tokens=16)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer["tokens"] == generated(name, prompt, 20)
        assert answer["text"] == spelled(name, answer["tokens"])


@pytest.mark.parametrize("seed", range(2))
def test_answers_survive_joins_departures_preemption_and_a_lost_cache(llama, seed):
    rig, chance = Rig(llama, budget=10 * PAGE_BYTES), random.Random(seed)
    prompts = [PROMPTS[3][: chance.randrange(1, 50)] + chance.choice("xy") for _ in range(10)]
    waiting, wanted = [rig.open(prompt, max_tokens=70) for prompt in prompts], []
    everyone = list(waiting)
    while not all(sequence.has_ended for sequence in everyone):
        if waiting and (chance.random() < 0.4 or all(s.has_ended for s in wanted)):
            wanted.append(waiting.pop(0))
        elif chance.random() < 0.05:
            waiting.append(wanted.pop(chance.randrange(len(wanted))))
        if chance.random() < 0.01:
            rig.engine.clear()
        rig.step(wanted, chance.choice([5, 64]))
    assert [s.drawn for s in everyone] == [generated(llama, prompt, 70) for prompt in prompts]
    assert rig.counters["preemptions"]
    assert rig.counters["shared_tokens"]


def test_a_prefix_is_computed_once_even_if_all_arrive_together(llama):
    rig, prefix = Rig(llama), "0123456789abcdef" * 6
    prompts = [prefix + letter for letter in "abcdefgh"]
    assert rig.tokens(prompts, 512, max_tokens=1) == [generated(llama, p, 1) for p in prompts]
    assert rig.counters["computed_tokens"] == len(prefix) + len(prompts)
    assert rig.tokens([prefix], max_tokens=3) == [generated(llama, prefix, 3)]
    assert rig.counters["shared_tokens"] == 8 * len(prefix) - PAGE_TOKENS


def test_equal_pages_after_unequal_ones_are_not_shared(llama):
    prompts = [first * PAGE_TOKENS + PROMPTS[3] for first in "ab"]
    rig = Rig(llama)
    assert rig.tokens(prompts, max_tokens=8) == [generated(llama, p, 8) for p in prompts]
    assert not rig.counters["shared_tokens"]


def test_a_sequence_that_could_never_fit_fails_alone(llama):
    rig = Rig(llama, budget=4 * PAGE_BYTES)
    large, small = rig.finish([rig.open(p, max_tokens=8) for p in (PROMPTS[3], PROMPTS[1])])
    assert large.startswith("out of memory: the cache for 120 tokens")
    assert small["tokens"] == generated(llama, PROMPTS[1], 8)


def test_one_sequences_nan_reaches_neither_its_mates_nor_its_pages_next_owner(llama):
    rig = Rig(llama, budget=8 * PAGE_BYTES)
    table = rig.variables[rig.build.names.index("model.embed_tokens.weight")]
    table[rig.codec.tokenizer.token_to_id("#")] = torch.nan
    prompts = ["#" * 40, "a", "Once upon"]
    bad, *good = rig.finish([rig.open(prompt, max_tokens=4) for prompt in prompts])
    assert "NaN" in bad
    expected = [generated(llama, prompt, 4) for prompt in prompts[1:]]
    assert [answer["tokens"] for answer in good] == expected
    assert rig.tokens(prompts[1:] * 4, max_tokens=4) == expected * 4


def test_pages_of_a_step_that_failed_are_never_shared(llama):
    rig = Rig(llama)
    rig.run("warm", max_tokens=1)
    whole, rig.variables = rig.variables, []
    with pytest.raises(TypeError):
        rig.step([rig.open(PROMPTS[3])])
    rig.variables = whole
    assert rig.tokens([PROMPTS[3]], max_tokens=8) == [generated(llama, PROMPTS[3], 8)]


def test_a_lower_precision_halves_the_cache_and_stays_close(llama):
    exact, lower = Rig(llama), Rig(llama, precision="bf16")
    first, second = (rig.run(PROMPTS[1], max_tokens=1, logprobs=1) for rig in (exact, lower))
    best = [answer["logprobs"][0]["logprob"] for answer in (first, second)]
    assert best[0] != best[1]
    assert best[1] == pytest.approx(best[0], abs=0.15)
    assert lower.engine.nbytes * 2 == exact.engine.nbytes
