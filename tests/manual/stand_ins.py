"""What the manual's examples assume, and what must be true once they have run.

A page's Python runs from top to bottom in one namespace, in an empty folder. It starts with
`graphmill`, `np`, `torch`, a `client` of a real cluster, and a new `session`. An example that needs
no more than those, and what the examples above it made, needs nothing here.

For any other, write a function under `@around("PAGE.md#SECTION")`. It is given the page's names, as
attributes. Up to its `yield` it makes what the section assumes, and after it checks what the
section claims.
"""

import copy
import os
import tomllib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import graphmill
from tests import generators, pretrained
from tests.cluster import DEVICE, wait_until
from tests.manual import models
from tests.manual.models import Classifier, WithLoss, labelled, text_program, tokens
from tests.manual.pages import ROOT, code, sections

AROUND = {}
ADAMW = {"name": "AdamW", "lr": 1e-3}


def around(section):
    assert section not in AROUND, f"{section} has two stand-ins"
    return lambda function: AROUND.setdefault(section, contextmanager(function))


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected.detach(), atol=1e-5)


def logits(inputs):
    return text_program().module()(**inputs)["logits"]


def add_training(session, model, batch):
    options = {"strip_prefix": "model.", "optimizer": ADAMW}
    return session.add_graph("train", WithLoss(model), example=batch, **options)


@around("concepts.md#order")
def _(page):
    model, page.batches, page.held_out = Classifier(), labelled(102), torch.ones(1, 4)
    page.evaluate = page.session.add_graph("evaluate", model, example=page.held_out)
    page.train = add_training(page.session, model, page.batches[0])
    start = page.session.info().version
    yield
    page.halfway.result()
    assert page.halfway.info().version == start + 100


@around("debugging.md#dumps")
def _(page):
    page.graph, page.inputs = page.session.add_graph("classify", text_program()), tokens()
    yield
    assert list(page.job.dump()) == ["encoder.layer.0.ffn"]


@around("debugging.md#finding-a-nan")
def _(page):
    page.session.checkpoint("healthy")
    page.session.set_variable("encoder.layer.0.ffn.weight", np.full((2, 2), np.nan))
    with pytest.raises(graphmill.JobFailed, match="made a NaN from input_1, already not finite"):
        yield
    page.session.restore("healthy")


@around("debugging.md#single-ops")
def _(page):
    page.a, page.b, page.x = torch.randn(2, 3), torch.randn(3, 4), torch.randn(2, 8)
    yield
    assert_close(page.values, page.x.topk(5).values)
    np.testing.assert_array_equal(page.indices, page.x.topk(5).indices)
    assert_close(page.job.result()["output"], page.x.softmax(-1))


@around("debugging.md#plug-ins")
def _(page):
    yield
    # Installed as the page says, beside a worker whose budget calls for tiles.
    manual = ROOT / "docs/debugging.md"
    groups = tomllib.loads("".join(code(manual, "toml")))["project"]["entry-points"]
    [(group, entries)] = groups.items()
    files = {
        "mylib/plugin.py": "".join(dict(sections(manual))["plug-ins"]),
        "mylib-1.dist-info/METADATA": "Name: mylib\nVersion: 1\n",
        "mylib-1.dist-info/entry_points.txt": f"[{group}]\nmylib = {entries['mylib']}\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    x = torch.randn(1000, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
        patch.setenv("GRAPHMILL_MEMORY", "1MiB")
        with graphmill.local(devices=[DEVICE]) as client:
            centred = client.session("ops").run_op("mylib.center", x)
            wait_until(lambda: client.workers()[0].counters.get("op_tiles"), "tiles")
    assert_close(centred, page.center(x))


@around("graphs.md#exporting-it-yourself")
def _(page):
    page.model, page.example, inputs = models.TextClassifier(), tokens(2), tokens(3, 9)
    yield
    graph = page.session.add_graph("net", "model.pt2", max_batch=8)
    assert_close(graph.run(inputs)["logits"], page.model(**inputs)["logits"])


def deploy_embedder(page):
    """Returns the vectors of the two texts that the pages use."""
    from sentence_transformers import SentenceTransformer

    from tests.client.hf.tiny import save_bert

    embedder = SentenceTransformer(save_bert("bert", "BertModel"))
    embedder.save("embedder")
    page.client.session("demo").add_graph("embed", "hf:./embedder", compile="never")
    return embedder.encode(["Superb.", "Dull."])


@around("openai.md#embeddings-and-reranking")
def _(page):
    vectors = deploy_embedder(page)
    yield
    np.testing.assert_allclose(page.vectors, vectors, atol=1e-4)


@around("openai.md#chats-and-completions")
def _(page):
    page.model = generators.save_generator("llama")
    page.client.session("demo").add_graph("chat", "hf:./llama")
    yield
    tokens = generators.generated(page.model, {"messages": page.messages}, 9)
    assert page.answer == generators.spelled(page.model, tokens)


@around("openai.md#batches")
def _(page):
    yield
    with page.api as api:
        done = wait_until(lambda: api.batches.retrieve(page.batch.id).output_file_id)
        [choice] = api.files.content(done).json()["response"]["body"]["choices"]
    assert choice["message"]["content"] == page.answer


@around("generation.md#generating-text-and-transcripts")
def _(page):
    name = pretrained.available("HuggingFaceTB/SmolLM2-135M-Instruct")
    yield
    greedy = page.graph.run(page.question, params={"max_tokens": 20})
    assert greedy["tokens"] == generators.generated(name, page.question, 20)
    assert page.job.result()["text"].endswith(page.text)


@around("http.md#the-open-inference-protocol")
def _(page):
    page.client.session("demo").add_graph("scale", models.Doubler(), example=torch.ones(1, 2))
    yield
    assert page.y.tolist() == [[2, 2]]


@around("http.md#texts-and-images-as-bytes")
def _(page):
    vectors = deploy_embedder(page)
    yield
    page.server.close()
    np.testing.assert_allclose(page.embeddings, vectors[:, :8], atol=1e-4)


@around("huggingface.md#hugging-face-models")
def _(page):
    pretrained.available(pretrained.DISTILBERT)
    page.texts = ["Superb.", "A waste of an evening."]
    yield
    assert [answer["label"] for answer in page.answers] == ["POSITIVE", "NEGATIVE"]


@around("python.md#python-api")
def _(page):
    torch.export.save(text_program(), "model.pt2")
    shared, inputs = page.client, tokens()
    page.ids, page.mask = inputs.values()
    yield
    assert_close(page.logits, logits(inputs))
    # The example closed its own cluster. The rest of the page is about one that stays.
    page.client, page.session = shared, shared.session("reviews")
    page.graph = page.session.add_graph("classify", "model.pt2", max_batch=32)


@around("python.md#groups")
def _(page):
    rows = [tokens() for _ in range(3)]
    page.read_rows = lambda: iter(rows)
    yield
    assert_close(page.result["logits"], logits(rows[-1]))


@around("python.md#asyncio")
def _(page):
    page.a, page.b, *page.rows = (tokens() for _ in range(5))
    yield
    assert_close(page.second["logits"], logits(page.b))
    assert_close(page.result["logits"], logits(page.rows[-1]))


@around("training.md#training")
def _(page):
    page.model, page.batches, page.held_out = Classifier(), labelled(4), torch.ones(1, 4)
    page.x, page.labels = page.batches[0]
    yield
    page.model.load_state_dict(safetensors.torch.load_file("tuned.safetensors"))
    assert_close(page.scores.result()["output"], page.model(page.held_out))
    assert page.train.steps == 12


@around("training.md#options")
def _(page):
    yield
    grouped = page.session.copy_graph("train", "grouped", optimizer=page.optimizer)
    grouped.run(page.batches[0])
    assert page.train.steps == 16


@around("training.md#summaries-and-callbacks")
def _(page):
    printed = []
    page.print = lambda first, *_: printed.append(first)
    yield
    page.train.submit(page.batches[0])
    page.session.checkpoint("last")
    page.session.close()
    assert list(page.curve) == list(range(16))
    assert {"train", "last"} <= set(printed)
    page.client.session(page.session.name)


@around("training.md#checkpoints")
def _(page):
    yield
    page.model.load_state_dict(safetensors.torch.load_file("earlier.safetensors"))
    assert_close(page.before["output"], page.model(page.held_out))


@around("training.md#keeping-the-best-and-stopping-early")
def _(page):
    page.validation = [(x, 1 - labels) for x, labels in page.batches]
    yield
    assert page.session.info().stopped.startswith("out of patience")
    page.model.load_state_dict(safetensors.torch.load_file("best.safetensors"))
    losses = [WithLoss(page.model)(*batch)["loss"] for batch in page.validation]
    assert_close(page.session.evaluations()[-4].metrics["loss"], torch.stack(losses).mean())


@around("training.md#crashes-and-replay")
def _(page):
    model, session = Classifier(), page.client.session("replay")
    train = add_training(session, copy.deepcopy(model), page.batches[0])
    train.submit_many(page.batches, seed=range(len(page.batches)))
    page.model, page.optimizer = WithLoss(model), torch.optim.AdamW(model.parameters(), lr=1e-3)
    yield
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(session.get_variable(name), value)


@around("tuning.md#from-python")
def _(page):
    from tests.client.hf.tiny import save_bert

    save_bert("base")
    page.rows = [{"text": f"the film was {word}", "label": word} for word in ["good", "bad"] * 10]
    yield
    assert (page.progress.status, page.progress.steps) == ("finished", 4)
    assert Path("adapter/adapter_model.safetensors").is_file()


@around("variables.md#variables")
def _(page):
    page.model, page.WithLoss, [(page.x, page.y)] = Classifier(), WithLoss, labelled(1)
    yield
    assert page.session.get_variable("fc.bias").tolist() == [0, 0]


@around("variables.md#rollouts")
def _(page):
    page.tuning, page.serving = page.session, page.session.fork("serving")
    safetensors.torch.save_file(Classifier().state_dict(), "weights.safetensors")
    yield
    assert_close(page.serving.get_variable("fc.bias"), page.model.fc.bias)


@around("variables.md#saving-to-a-file")
def _(page):
    yield
    assert list(safetensors.torch.load_file("adapter.safetensors")) == ["head.lora_scale"]
    WithLoss(Classifier()).load_state_dict(safetensors.torch.load_file("wrapped.safetensors"))
    assert page.model.fc.bias.tolist() == [0, 0]


@around("variables.md#forks")
def _(page):
    page.session.checkpoint("epoch-1")
    page.session.set_variable("fc.bias", [1, 1])
    yield
    assert page.trial.get_variable("fc.bias").tolist() == [1, 1]
    assert page.earlier.get_variable("fc.bias").tolist() == [0, 0]


@around("variables.md#formats")
def _(page):
    page.x = torch.randn(1, 3, 5, 5)
    page.program = torch.export.export(models.Convolution(), (page.x,))
    yield
    assert page.session.variables()["conv.weight"].changes == 1
    assert (page.a.needs_rebuild, page.b.needs_rebuild) == (False, False)


@around("worker.md#batching")
def _(page):
    page.program, page.inputs = text_program(), [tokens() for _ in range(8)]
    yield
    assert_close(page.jobs[0].result()["logits"], logits(page.inputs[0]))
