"""`python -m … PEER MODEL FOLDER DEVICE`: generates greedily in float32, line by line.

A line is a list of prompts' tokens, each with its most new tokens. Its answer is a list of those.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
import transformers

from graphmill_worker.devices.cpu import keep_freed_pages
from tests.services import Service, spare_port

Asks = list[tuple[list[int], int]]
Generator = Callable[[Asks], list[list[int]]]

AT_ONCE = 32
THREADS = int(os.environ["OMP_NUM_THREADS"])


def _model(name: str, device: str) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device)


@contextmanager
def one_by_one(name: str, _: Path, device: str) -> Iterator[Generator]:
    model = _model(name, device)

    def generate(tokens: list[int], most: int) -> Any:
        ids = torch.tensor([tokens], device=device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most)
        return output[0, len(tokens) :].tolist()

    yield lambda asks: [generate(*ask) for ask in asks]


@contextmanager
def continuous(name: str, _: Path, device: str) -> Iterator[Generator]:
    # On a CPU, pages of 16 tokens with steps of 128 or 256 were a little slower.
    config = transformers.ContinuousBatchingConfig(
        page_size=256,
        num_blocks=128,
        max_batch_tokens=512 if device == "cpu" else 4096,
        max_requests_per_batch=AT_ONCE,
    )
    model = _model(name, device)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:

        def generate(asks: Asks) -> list[list[int]]:
            ids = [manager.add_request(tokens, max_new_tokens=most) for tokens, most in asks]
            results = {(result := manager.get_result()).request_id: result for _ in ids}
            return [results[id].generated_tokens for id in ids]

        yield generate


@contextmanager
def ctranslate2(name: str, folder: Path, device: str) -> Iterator[Generator]:
    import ctranslate2

    converter = ctranslate2.converters.TransformersConverter(name)
    saved = converter.convert(str(folder / "converted"), quantization="float32")
    kind, _, index = device.partition(":")
    settings = {"device_index": int(index or 0), "compute_type": "float32"}
    generator = ctranslate2.Generator(saved, kind, intra_threads=THREADS, **settings)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def generate(asks: Asks) -> list[list[int]]:
        """It sorts the prompts by length. A callback ends each answer at its own limit."""
        answers: list[list[int]] = [[] for _ in asks]

        def note(step: Any) -> bool:
            answers[step.batch_id].append(step.token_id)
            return bool(len(answers[step.batch_id]) >= asks[step.batch_id][1])

        generator.generate_batch(
            [tokenizer.convert_ids_to_tokens(tokens) for tokens, _ in asks],
            max_batch_size=AT_ONCE,  # It did better so than with 8 or 16.
            max_length=max(len(tokens) + most for tokens, most in asks),
            include_prompt_in_result=False,
            callback=note,
        )
        return answers

    yield generate


@contextmanager
def llama_cpp(name: str, folder: Path, device: str) -> Iterator[Generator]:
    _write_gguf(name, path := folder / "model.gguf")
    url, direct = f"http://127.0.0.1:{(port := spare_port())}", build_opener(ProxyHandler({}))
    command = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--threads", THREADS, "--parallel", AT_ONCE, "--ctx-size", AT_ONCE * 512]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--cache-ram", 0]
    command += ["--gpu-layers", 0 if device == "cpu" else 999]
    server = Service(
        command, log := folder / "llama.log", lambda: "listening on" in log.read_text()
    )

    def generate(ask: tuple[list[int], int]) -> Any:
        body = {"prompt": ask[0], "n_predict": ask[1], "top_k": 1, "return_tokens": True}
        with direct.open(Request(f"{url}/completion", json.dumps(body).encode())) as reply:
            return json.load(reply)["tokens"]

    try:
        server.start()
        with ThreadPoolExecutor(2 * AT_ONCE) as pool:
            yield lambda asks: list(pool.map(generate, asks))
    finally:
        server.kill()


def _write_gguf(name: str, path: Path) -> None:
    """For a Llama with SmolLM's tokenizer."""
    import gguf

    model, writer = _model(name, "cpu"), gguf.GGUFWriter(path, "llama")
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(name)
    saved = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": sorted(saved["vocab"], key=saved["vocab"].get),
        "token_merges": [" ".join(pair) for pair in saved["merges"]],
        "eos_token_id": config.eos_token_id,
    }
    for setting, value in settings.items():
        getattr(writer, f"add_{setting}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for own, weight in model.named_parameters():
        if "q_proj" in own or "k_proj" in own:
            # It rotates neighbours, where transformers pairs a head's two halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(own, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    keep_freed_pages()  # As a worker does.
    peer, name, folder, device = sys.argv[1:]
    peers = {f.__name__: f for f in (one_by_one, continuous, ctranslate2, llama_cpp)}
    with peers[peer](name, Path(folder), device) as generate:
        for line in sys.stdin:
            print(json.dumps(generate(json.loads(line))), flush=True)
