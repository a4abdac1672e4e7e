"""ONNX Runtime as a contestant: a process that is handed whole batches, and times itself."""

import pickle
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.models import Inputs
from benchmarks.peers import environments
from benchmarks.plans import Plan
from benchmarks.races import Contestant, Lap, by_hand

NAME = "ONNX Runtime"


@contextmanager
def start(plan: Plan, model: str, example: Inputs, rows: int) -> Iterator[dict[str, Contestant]]:
    """On sorted batches of so many rows. Not on a GPU, nor where only overhead is measured."""
    if plan.only_graphmill or plan.device != "cpu" or model == "tiny":
        yield {}
        return
    environment = environments.install("onnxruntime")
    with subprocess.Popen(
        [environment.python, "-m", "benchmarks.peers.serving.with_onnx_runtime"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment.variables(),
        cwd=plan.folder(),
    ) as process:
        pipes: Any = process

        def ask(message: object) -> Lap:
            pickle.dump(message, pipes.stdin)
            pipes.stdin.flush()
            return Lap(*pickle.load(pipes.stdout))

        try:
            ask((model, example, plan.threads))
            yield {NAME: by_hand(ask, rows)}
        finally:
            process.kill()
