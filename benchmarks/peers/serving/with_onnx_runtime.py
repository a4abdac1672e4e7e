"""Exports a model, optimises it as ONNX Runtime advises, and runs the batches that it is sent."""

import os
import pickle
import sys
from time import perf_counter
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import torch

from benchmarks import models
from graphmill_worker.devices.cpu import keep_freed_pages

_FILE = "model.onnx"


def export(name: str, example: models.Inputs) -> None:
    is_text = "input_ids" in example
    module = models.load(name, **({"attn_implementation": "eager"} if is_text else {}))
    axes = {0: "rows", 1: "length"} if is_text else {0: "rows"}
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, example.values())),
        _FILE,
        input_names=list(example),
        dynamic_axes=dict.fromkeys(example, axes),
        opset_version=17,
        dynamo=False,
    )
    if is_text:
        from onnxruntime.transformers import optimizer

        optimizer.optimize_model(_FILE, "bert", opt_level=0).save_model_to_file(_FILE)


def open_session(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(_FILE, options, providers=["CPUExecutionProvider"])


def main() -> None:
    keep_freed_pages()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The exporter prints.
    name, example, threads = pickle.load(sys.stdin.buffer)
    export(name, example)
    session, batches = open_session(threads), [example]
    while True:
        began = perf_counter()
        outputs = [session.run(None, batch)[0] for batch in batches]
        pickle.dump((perf_counter() - began, outputs), replies)
        replies.flush()
        batches = pickle.load(sys.stdin.buffer)


if __name__ == "__main__":
    main()
