"""`python -m … MODEL TRAIN HELD_OUT SEED FOLDER DEVICE`: transformers' Trainer on its defaults.

It evaluates only once, at the end, saves the model, and prints the accuracy as its last line.
"""

import csv
import sys
from typing import Any

import transformers

from graphmill_worker.devices.cpu import keep_freed_pages


def read(path: str) -> list[dict[str, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def main(name: str, train: str, held_out: str, seed: str, folder: str, device: str) -> float:
    transformers.set_seed(int(seed))
    labels = sorted({row["label"] for row in read(train)})
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    loader = transformers.AutoModelForSequenceClassification

    def examples(path: str) -> Any:
        return [
            {**tokenizer(row["text"], truncation=True), "label": labels.index(row["label"])}
            for row in read(path)
        ]

    trainer = transformers.Trainer(
        loader.from_pretrained(name, num_labels=len(labels)),
        transformers.TrainingArguments(folder, seed=int(seed), use_cpu=device == "cpu"),
        train_dataset=examples(train),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    answers: Any = trainer.predict(examples(held_out))
    return float((answers.predictions.argmax(1) == answers.label_ids).mean())


if __name__ == "__main__":
    keep_freed_pages()  # As a worker does.
    print(main(*sys.argv[1:]))
