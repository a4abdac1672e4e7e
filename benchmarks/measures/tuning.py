"""`graphmill train` beside transformers' Trainer and a plain loop, and what recomputing saves."""

import ast
import csv
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch
import transformers

import graphmill
from benchmarks import clusters
from benchmarks.findings import Figure, Findings, Target
from benchmarks.peers.environments import OWN
from benchmarks.plans import Plan
from tests.services import family
from tests.tunings import plain_losses, plan_of

MODEL, SMALL = "distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "importlib", "logging", "tkinter", "unittest")
LONG_BATCH = (16, 256)


class Files(NamedTuple):
    train: Path
    held_out: Path


def tuning(plan: Plan) -> Findings:
    rows, checked = _docstrings()[: plan.size(None, 80)], plan.size(300, 80)
    rounds, files = plan.size(1 if plan.device == "cpu" else 3, 1), _split(plan, rows)
    figures, targets = _race(plan, files, rounds)
    distance, differing = _exactness(plan, _split(plan, rows[:checked]))
    targets += [
        Target("the largest difference of a loss from a plain loop's", distance, "", most=0),
        Target("bytes of the model that a kill of every process changes", differing, "", most=0),
    ]
    for label, options in (("usually", {}), ("with `recompute`", {"recompute": "*.layer.*"})):
        memory, seconds = _long_step(plan, options)
        figures += [
            Figure(f"A worker's peak memory for a long step, {label}", "MB", [memory / 1e6]),
            Figure(f"That step's time, {label}", "s", [seconds]),
        ]
    sizes = (
        f"{rounds} {'round' if rounds == 1 else 'rounds'} of 3 epochs. Of {len(rows):,} rows, a "
        f"third are held out. The losses and the kill take {checked} rows, and the long step "
        f"{LONG_BATCH[0]} rows of {LONG_BATCH[1]} tokens."
    )
    return Findings(sizes, figures, targets)


def _race(plan: Plan, files: Files, rounds: int) -> tuple[list[Figure], list[Target]]:
    model, figures = plan.size(MODEL, SMALL), []
    transformers.AutoModel.from_pretrained(model)  # So that neither side's time has the download.
    transformers.AutoTokenizer.from_pretrained(model)
    contestants = {"`graphmill train`": _ours} | ({} if plan.only_graphmill else {"Trainer": _peer})
    for label, train in contestants.items():
        seconds, scores = [], []
        for seed in range(rounds):
            began = perf_counter()
            scores.append(100 * train(plan, model, files, seed))
            seconds.append(perf_counter() - began)
        figures += [Figure(label, "s", seconds), Figure(f"{label}, held-out accuracy", "%", scores)]
    if plan.only_graphmill:
        return figures, []
    our_time, our_score, their_time, their_score = (figure.value for figure in figures)
    ratio, lead = their_time / our_time, our_score - their_score
    return figures, [
        Target("`graphmill train`, against Trainer", ratio, "times", least=1.3),
        Target("its held-out accuracy, less Trainer's", lead, "points", least=-1),
    ]


def _ours(plan: Plan, model: str, files: Files, seed: int) -> float:
    output = plan.folder()
    _finish(_start(plan, model, files, output, "--seed", seed))
    return float(json.loads((output / "training.json").read_text())["metrics"]["accuracy"])


def _peer(plan: Plan, model: str, files: Files, seed: int) -> float:
    arguments = map(str, [model, *files, seed, plan.folder(), plan.device])
    command = [sys.executable, "-m", "benchmarks.peers.with_trainer", *arguments]
    done = subprocess.run(command, env=OWN.variables(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout.splitlines()[-1])


def _exactness(plan: Plan, files: Files) -> tuple[float, int]:
    """One run is left alone. Another loses its client, scheduler, broker and worker at once."""
    whole, resumed = plan.folder(), plan.folder()
    with clusters.box(plan) as box:
        where: Any = {"eval": files.held_out, "client": box.client, "name": "whole"}
        graphmill.train(f"hf:{SMALL}", files.train, whole, **where)
        summaries = graphmill.Tuning(box.client, "whole").session.graph("train").summaries()
    theirs = plain_losses(plan_of(SMALL, files.train, files.held_out))
    losses = zip((summary["loss"].item() for summary in summaries.values()), theirs, strict=True)

    with _start(plan, SMALL, files, resumed) as process:
        next(line for line in process.stderr or () if line.startswith("Epoch 1"))
        for member in family(process.pid):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    assert "Carrying on" in _finish(_start(plan, SMALL, files, resumed))
    weights = [(folder / "model.safetensors").read_bytes() for folder in (whole, resumed)]
    return max(abs(a - b) for a, b in losses), sum(a != b for a, b in zip(*weights, strict=True))


def _long_step(plan: Plan, options: dict[str, Any]) -> tuple[int, float]:
    """In a worker of its own, so that the peak is this step's."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SMALL).train()
    rows, length = plan.size(LONG_BATCH, (2, 16))
    batch = {"input_ids": torch.randint(1000, (rows, length)), "labels": torch.arange(rows) % 2}
    example = {name: tensor[:2] for name, tensor in batch.items()}
    with clusters.box(plan) as box:
        session = box.client.session(clusters.SESSION, outputs="loss")
        graph = session.add_graph(
            "train", model, example=example, optimizer={"name": "AdamW"}, **options
        )
        graph.run(batch)
        began = perf_counter()
        graph.run(batch)
        seconds = perf_counter() - began
        status = Path(f"/proc/{box.client.workers()[0].pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]), seconds


def _start(
    plan: Plan, model: str, files: Files, output: Path, *flags: object
) -> subprocess.Popen[str]:
    """On a temporary server, whose start is in the time."""
    arguments = [f"hf:{model}", files.train, "--eval", files.held_out, "-o", output, *flags]
    variables = {"GRAPHMILL_DEVICES": plan.device, "GRAPHMILL_CACHE": str(plan.scratch / "cache")}
    variables |= {"GRAPHMILL_URL": "", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "graphmill", "train", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True)


def _finish(process: subprocess.Popen[str]) -> str:
    _, said = process.communicate()
    assert process.returncode == 0, said
    return said


def _docstrings() -> list[tuple[str, str]]:
    """Real text with true labels, and no download: which package does this docstring begin in?"""
    found: dict[str, str] = {}
    documented = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, documented) and (text := ast.get_docstring(node)):
                    found.setdefault(" ".join(text.partition("\n\n")[0].split()[:40]), package)
    rows = [(text, package) for text, package in found.items() if len(text.split()) >= 4]
    random.Random(0).shuffle(rows)
    return rows


def _split(plan: Plan, rows: list[tuple[str, str]]) -> Files:
    folder, third = plan.folder(), len(rows) // 3
    files = Files(folder / "train.csv", folder / "held_out.csv")
    for path, part in zip(files, (rows[third:], rows[:third]), strict=True):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])
    return files
