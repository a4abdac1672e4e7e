"""`graphmill train`, from a file to a folder that transformers, peft and `graphmill run` load."""

import csv
import json
import random
from contextlib import suppress

import peft
import psutil
import pytest
import torch
import transformers
from PIL import Image

import graphmill
from graphmill import hf
from tests.client.hf.tiny import save_bert, save_vit
from tests.generators import chat, save_generator
from tests.services import family
from tests.system.batches import command, spawn
from tests.system.learners import ON_CPU
from tests.tunings import plain_losses, plan_of

pytestmark = pytest.mark.slow

WORDS = ["film", "the", "was", "in", "paris"]


@pytest.fixture(autouse=True)
def at_home(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GRAPHMILL_URL", cluster.url)


@pytest.fixture
def name(client, session):
    yield (name := f"{session.name}-tuned")
    with suppress(graphmill.NotFound):
        graphmill.Tuning(client, name).delete()


def reviews(count=120):
    chance, labels = random.Random(0), {"good": "praise", "bad": "complaint"}
    for word in chance.choices(list(labels), k=count):
        yield {
            "text": " ".join([word, *chance.choices(WORDS, k=chance.randint(3, 15))]),
            "label": labels[word],
        }


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader(), writer.writerows(rows)
    return path


def assert_losses_are_a_plain_loops(tuning, plan, tolerance=1e-4):
    ours = [s["loss"].item() for s in tuning.session.graph("train").summaries().values()]
    if ON_CPU:
        assert ours == pytest.approx(plain_losses(plan), abs=tolerance)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_text_classifier(client, name, lora):
    model, rows = save_bert("base", "BertModel", hidden_dropout_prob=0.02), list(reviews())
    flags = ["--lr", 0.01, "--epochs", 8, *(["--lora", lora] if lora else [])]
    done = command(
        "train", f"hf:{model}", write_csv("a.csv", rows), *flags, "--name", name, "-o", "tuned"
    )
    assert (done.status, "Wrote epoch" in done.err) == (0, True), done.err
    assert_losses_are_a_plain_loops(
        graphmill.Tuning(client, name), plan_of(model, rows, lr=0.01, epochs=8, lora=lora), 0
    )

    assert command("run", "hf:./tuned", "a.csv", "-o", "out.jsonl").status == 0
    with open("out.jsonl") as file:
        answers = list(map(json.loads, file))
    assert sum(a["label"] == a["model_label"] for a in answers) > 0.85 * len(rows)
    loader = (
        peft.AutoPeftModelForSequenceClassification
        if lora
        else transformers.AutoModelForSequenceClassification
    )
    inputs = transformers.AutoTokenizer.from_pretrained("tuned")(
        rows[0]["text"], return_tensors="pt"
    )
    theirs = (
        loader.from_pretrained("tuned", **({"num_labels": 2} if lora else {}))
        .eval()(**inputs)
        .logits.softmax(1)
    )
    assert answers[0]["score"] == pytest.approx(theirs.max().item(), abs=1e-4)
    assert "best" in command("checkpoints", name).out
    assert "is the model that is trained" in command("result", name, "-o", "base").err


def test_a_language_model_trains_with_no_client_and_its_adapter_is_served(client, session, name):
    model = save_generator("base", initializer_range=0.1)
    rows = [chat(f"Is {n} odd?", "Arr") for n in range(0, 4000, 50)]
    settings = {"lora": 8, "lr": 0.03, "epochs": 6, "recompute": True}
    tuning = graphmill.start_training(client, f"hf:{model}", rows, name=name, **settings)
    assert command("result", name, "--wait", "-o", "helper").status == 0
    assert_losses_are_a_plain_loops(
        tuning, plan_of(model, rows, **settings | {"recompute": False}), 1e-3
    )

    question = chat("Is 7 odd?")
    answer = session.add_graph("g", "hf:./helper").run(question, params={"max_tokens": 8})
    tokenizer = transformers.AutoTokenizer.from_pretrained("helper")
    inputs = tokenizer.apply_chat_template(
        question["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("helper").generate(
        **inputs, max_new_tokens=8
    )
    assert answer["tokens"] == theirs[0, inputs["input_ids"].shape[1] :].tolist()
    assert answer["text"] == " Arr"

    save_generator("base")
    with pytest.raises(graphmill.Conflict, match="has changed since the adapter"):
        hf.load("./helper")


@pytest.mark.parametrize("lora", [None, 2])
def test_an_image_classifier(client, session, name, tmp_path, lora):
    for colour in ("red", "blue"):
        (tmp_path / "pictures" / colour).mkdir(parents=True)
        for size in range(10, 30):
            Image.new("RGB", (size, 20), colour).save(tmp_path / f"pictures/{colour}/{size}.png")
    model, settings = save_vit("base"), {"lr": 0.02, "lora": lora}
    progress = graphmill.train(
        f"hf:{model}", "pictures", "tuned", client=client, name=name, **settings
    )
    assert (progress.status, progress.best.metrics["accuracy"]) == ("finished", 1)
    assert_losses_are_a_plain_loops(
        graphmill.Tuning(client, name), plan_of(model, "pictures", **settings)
    )
    graph = session.add_graph("g", "hf:./tuned")
    assert [graph.run(f"pictures/{c}/10.png")["label"] for c in ("red", "blue")] == ["red", "blue"]


def test_the_data_is_stored_once_and_the_run_can_be_cancelled(fleet, monkeypatch):
    fleet.start_scheduler()
    monkeypatch.setenv("GRAPHMILL_URL", fleet.url)
    model, rows, sizes = f"hf:{save_bert('base')}", list(reviews(800)), []
    for epochs in (1, 6):
        graphmill.start_training(
            fleet.client, model, rows, name=f"n{epochs}", epochs=epochs, batch_size=64
        )
        sizes.append(fleet.client.tenants()[0].stored_bytes)
    jobs = len(fleet.client.jobs("run-n6"))
    assert sizes[1] - sizes[0] < 1000 * jobs < 800 * 12 * 4 * 3
    with pytest.raises(graphmill.Conflict, match="another model, data or settings"):
        graphmill.start_training(fleet.client, model, rows, name="n1")
    assert "has done 0 of" in command("result", "n6", "-o", "out").err
    assert command("cancel", "n6").status == 0
    assert graphmill.Tuning(fleet.client, "n6").wait().status == "cancelled"
    assert "no evaluation with a score" in command("result", "n6", "-o", "out").err


def test_a_run_stops_early_and_one_that_diverges_says_so(client, name):
    model, rows = f"hf:{save_bert('base')}", list(reviews())
    opposite = [
        row | {"label": "praise" if row["label"] != "praise" else "complaint"} for row in rows
    ]
    progress = graphmill.train(
        model, rows, "out", eval=opposite, client=client, lr=0.01, epochs=30, patience=2
    )
    assert progress.status == "stopped early"
    assert progress.evaluations[-3] == progress.best
    assert progress.steps < progress.total_steps / 2

    broken = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    broken.bert.pooler.dense.bias.data[0] = torch.nan
    broken.save_pretrained("base")
    with pytest.raises(
        graphmill.JobFailed, match=r"after 0 of 21 steps, because .*the loss is nan"
    ):
        graphmill.train(model, rows, "out", client=client, name=name)


def test_after_a_kill_of_every_process_the_same_command_gives_the_same_bits(tmp_path, monkeypatch):
    arguments = ["train", f"hf:{save_bert('base')}", write_csv("a.csv", list(reviews(1200)))]
    arguments += ["--epochs", 6, "--patience", 9, "--batch-size", 8, "--lr", 0.001]
    assert command(*arguments, "-o", "whole").status == 0
    monkeypatch.delenv("GRAPHMILL_URL")
    with spawn(*arguments, "-o", "resumed") as process:
        next(line for line in process.stderr if line.startswith("Epoch 1"))
        for member in family(process.pid):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    again = command(*arguments, "-o", "resumed")
    assert (again.status, "Carrying on" in again.err) == (0, True), again.err
    whole, resumed = (
        (tmp_path / f / "model.safetensors").read_bytes() for f in ("whole", "resumed")
    )
    assert whole == resumed or not ON_CPU
