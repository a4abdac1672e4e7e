"""Tries several learning rates for a LoRA adapter. The base model is uploaded and stored once.

    python examples/lora_sweep.py [URL]

Without a URL it starts a temporary Graphmill. The tickets are model-written and model-labelled.
"""

import csv
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import graphmill

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEAMS = ["billing", "delivery", "repairs"]
RATES = [1e-5, 1e-3, 5e-3]
BATCH = 12


def read_batches():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with Path(__file__).with_name("tickets.csv").open(encoding="utf-8") as file:
        tickets = list(csv.DictReader(file))
    for start in range(0, len(tickets), BATCH):
        rows = tickets[start : start + BATCH]
        tokens = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        yield {**tokens, "labels": torch.tensor([TEAMS.index(row["team"]) for row in rows])}


def main(client, epochs=4, path="adapter.safetensors"):
    *batches, held_out = read_batches()
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(TEAMS))
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4))

    base = client.session("sweep", outputs="loss", compile="never", stop_on_failure=True)
    base.add_graph("evaluate", model.eval(), example=held_out)
    base.add_graph("train", model.train(), example=held_out, optimizer={"name": "AdamW"})

    # A fork shares every weight that it does not write, in storage and on a worker.
    trials = {rate: base.fork(f"sweep-{index}") for index, rate in enumerate(RATES)}
    for rate, trial in trials.items():
        for _ in range(epochs):
            trial.graph("train").submit_many(batches, lr=rate)
            scores = [trial.graph("evaluate").submit(held_out)]
            trial.keep_best(scores, lowest="loss", patience=2, wait=False)

    losses = {}
    for rate, trial in trials.items():
        trial.close()  # It waits for the trial's jobs.
        [best] = [saved for saved in trial.checkpoints() if saved.name == "best"]
        losses[rate] = best.metrics["loss"]
        print(f"lr {rate:g}: held-out loss {losses[rate]:.3f} after {best.step} steps")

    winner = min(losses, key=losses.get)
    trials[winner].save_variables(path, ["*lora_*", "*modules_to_save*"], checkpoint="best")
    print(f"Saved the adapter of lr {winner:g} to {path}")
    return losses


if __name__ == "__main__":
    with graphmill.connect(sys.argv[1]) if len(sys.argv) > 1 else graphmill.local() as connected:
        main(connected)
