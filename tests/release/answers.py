"""What `program.collect` must give, by plain PyTorch and transformers."""

import numpy as np
import torch

from tests.release.program import ADAMW, ALL, LARGE, SAVED, TEXTS, Affine, Classifier, batch, rows


def assert_right(found, model):
    """Every value is bit-equal."""
    np.testing.assert_equal(found, _served() | _trained() | (_classified(model) if model else {}))


@torch.no_grad()
def affine(x):
    return Affine()(torch.from_numpy(x)).numpy()


def _served():
    def each(seeds):
        return [affine(rows(seed)) for seed in seeds]

    return {
        "small": affine(rows(0)),
        "large": affine(rows(1, LARGE)),
        "keyed": affine(rows(2)),
        "waiting": affine(rows(4, LARGE)),
        "keyed later": affine(rows(5)),
        "chained": affine(affine(rows(4, LARGE))),
        "chained to a result": affine(affine(rows(1, LARGE))),
        "streamed": -3 * rows(6),
        "before a write": affine(rows(7)),
        "after a write": rows(7) + 0.3,
        "retried": rows(8) + 0.3,
        "run": affine(rows(9)),
        "mapped": each(range(3)),
        "group done": each(range(5)),
        "group waiting": each(range(10, 15)),
        "group interrupted": each(range(20, 25)),
    }


def _train(steps):
    model, losses = Classifier(), []
    optimizer = torch.optim.AdamW(model.parameters(), ADAMW["lr"])
    for step in steps:
        torch.manual_seed(step)
        loss = model(*batch(step))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {name: value.numpy() for name, value in model.state_dict().items()}, losses


def _trained():
    weights, losses = _train(range(ALL))
    return {
        "trained": weights,
        "losses": losses,
        "forked": _train([*range(SAVED), 100, 101])[0],
        "restored to saved": _train([*range(SAVED), 200])[0],
        "restored to last": _train([*range(ALL), 200])[0],
    }


@torch.no_grad()
def _classified(folder):
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(folder), {}
    for what, text in zip(("text", "text later"), TEXTS, strict=True):
        answers[what] = logits = model(**tokenizer(text, return_tensors="pt")).logits.numpy()
        answers[f"label of {what}"] = model.config.id2label[logits.argmax()]
    return answers
