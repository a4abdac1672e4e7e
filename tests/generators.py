"""Tiny, randomly initialised models that generate, and what transformers generates with them."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 256
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message['content'].strip() }}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
PROMPTS = ["a", "Once upon a time", "na\u00efve \u2603 " * 5, "the quick brown fox " * 6]
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
}


def byte_tokenizer(template=TEMPLATE):
    """A token for each byte, so a random model writes many characters in pieces."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, model_max_length=CONTEXT, **special
    )


def save_generator(folder, kind="LlamaForCausalLM", template=TEMPLATE, generation=(), **config):
    torch.manual_seed(0)
    tokenizer, model_class = byte_tokenizer(template), getattr(transformers, kind)
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = dict(_SIZES)
    if kind.startswith(("T5", "MT5")):
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        sizes |= {"decoder_start_token_id": 0, "initializer_factor": 3.0}
        sizes |= {"relative_attention_max_distance": 20, "relative_attention_num_buckets": 16}
    elif kind.startswith(("GPT2", "Bloom", "Phi3", "PhiFor")):
        del sizes["head_dim"]
    settings = {"vocab_size": len(tokenizer) + 5, **special, **sizes, **config}
    model = model_class(model_class.config_class(**settings))
    model.generation_config.update(**dict(generation))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@cache
def original(name):
    config = transformers.AutoConfig.from_pretrained(name)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = getattr(transformers, kind).from_pretrained(name, **options)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def generated(name, prompt, max_tokens, model=None, **settings):
    """The new tokens of a greedy `generate`. `model` stands in for the saved one."""
    saved, tokenizer = original(name)
    if isinstance(prompt, str):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
    else:
        chat = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
        ids = tokenizer.apply_chat_template(prompt["messages"], **chat)["input_ids"]
    settings |= {"max_new_tokens": max_tokens, "do_sample": False}
    tokens = (model or saved).generate(ids, attention_mask=torch.ones_like(ids), **settings)[0]
    return tokens[1 if saved.config.is_encoder_decoder else ids.shape[1] :].tolist()


def spelled(name, tokens):
    return original(name)[1].decode(tokens, skip_special_tokens=True)


def chat(*said):
    roles = ["user", "assistant"] * len(said)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, said, strict=False)]}
