"""A test of generating text, with a small Llama whose weights are random."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from graphmill.selftest.bench import Bench, Inconclusive, WrongAnswer, gap, results

_PROMPTS = ["a", "Once upon a time", "Once upon a tide", "the quick brown fox " * 10]
_TOKENS = 24
_TOLERANCES = {"exact": 1e-4, "bf16": 0.08}
"""From sm_80 on, the second goes through the variable-length attention kernel."""


def prompts(bench: Bench) -> str:
    """A near tie may go either way, so the CPU scores the tokens that the device drew."""
    if find_spec("transformers") is None:
        raise Inconclusive(
            "not tested, since it needs transformers", "Install Graphmill's hf extra."
        )
    torch.manual_seed(0)
    model, tokenizer = _save_model(folder := bench.folder / "llama")
    session, params, found = bench.session(), {"max_tokens": _TOKENS, "logprobs": 0}, []
    for precision, tolerance in _TOLERANCES.items():
        graph = session.add_graph(precision, f"hf:{folder}", precision=precision)
        answers, worst = results(graph.submit_many(_PROMPTS, params=params)), 0.0
        for prompt, answer in zip(_PROMPTS, answers, strict=True):
            if len(tokens := answer["tokens"]) != _TOKENS:
                raise WrongAnswer(f"expected {_TOKENS} tokens; got {len(tokens)}")
            ids = torch.tensor([tokenizer.encode(prompt).ids + tokens[:-1]])
            with torch.no_grad():
                scores = model(ids).logits[0, -_TOKENS:].log_softmax(1)
            reported = [entry["logprob"] for entry in answer["logprobs"]]
            drawn, best = scores[range(_TOKENS), tokens], scores.amax(1)
            what = f"at precision={precision!r}, a greedy token's score"
            worst = max(worst, gap(what, [reported, drawn], [drawn, best], tolerance))
        found.append(f"{worst:.0e} ({precision})")
    return f"{len(_PROMPTS)} answers of {_TOKENS} tokens score within {', '.join(found)} of the CPU"


def _save_model(folder: Path) -> tuple[Any, Tokenizer]:
    """It has a token for each byte, and none that ends an answer."""
    import transformers

    library: Any = transformers
    library.logging.disable_progress_bar()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    library.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = library.LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        initializer_range=0.08,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = library.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer
