"""The fine-tuning example, on its real model."""

import re
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from tests import pretrained

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


def test_the_example_learns_and_saves_weights_that_load_strictly(cluster, client, tmp_path, capsys):
    example, path = runpy.run_path(str(EXAMPLE)), tmp_path / "tickets.safetensors"
    pretrained.available(example["MODEL"])
    try:
        example["main"](cluster.url, epochs=2, path=path)
    finally:
        client.session("tickets").delete()
    printed = capsys.readouterr().out
    untrained, _, trained = map(int, re.findall(r"(\d+) of 12 held-out", printed))
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert untrained < 9 <= trained
    assert len(losses) == 12
    assert losses[-1] < losses[0] * 0.75

    model = AutoModelForSequenceClassification.from_pretrained(example["MODEL"], num_labels=3)
    model.load_state_dict(load_file(path), strict=True)
    _, held_out = example["read_tickets"]()
    assert (model(**held_out).logits.argmax(1) == held_out["labels"]).sum() == trained
