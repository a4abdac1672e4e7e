"""`graphmill deploy`, and files run through what it deployed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from graphmill.bulk.feeds import Feed
from tests.exported import Function
from tests.system.batches import BATCH, command, save_export

X = torch.arange(18.0).reshape(6, 3)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two with the same names and shapes of variables, and one with other shapes."""
    torch.manual_seed(0)
    folder, found = tmp_path_factory.mktemp("models"), []
    for index, width in enumerate((2, 2, 4)):
        module, path = torch.nn.Linear(3, width), folder / f"{index}.pt2"
        module.path = save_export(path, module, torch.ones(2, 3), dynamic=[{0: BATCH}])
        found.append(module.requires_grad_(False))
    return found


@pytest.fixture(autouse=True)
def workplace(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_URL", cluster.url)
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", X)


def deploy(model, target, *flags):
    outcome = command("deploy", model.path, target, *flags)
    assert outcome.status == 0, outcome.err
    return outcome.err


def outputs(outcome):
    assert outcome.status == 0, outcome.err
    return torch.tensor([json.loads(line)["output"] for line in outcome.out.splitlines()])


def assert_answers(graph, expected):
    torch.testing.assert_close(torch.tensor(graph.run(X)["output"]), expected)


def test_deploying_adds_replaces_or_changes_nothing_and_keeps_models_apart(models, session):
    first, second, wide = models
    a, b = f"{session.name}.a", f"{session.name}.b"
    said = deploy(first, a, "--max-batch", 8)
    assert said.startswith(f"Added {a}")
    assert f"/v1/sessions/{session.name}/graphs/a/run" in said
    assert "Nothing changed" in deploy(first, a, "--max-batch", 8)
    assert "start with 'b.'" in deploy(first, b)
    assert session.info().version == 0
    assert "Its max_batch is now unset, and was 8" in deploy(second, a)
    assert deploy(wide, b).startswith("Replaced")
    assert_answers(session.graph("a"), second(X))
    assert_answers(session.graph("b"), wide(X))


def test_trained_or_shared_weights_are_overwritten_only_on_request(models, session):
    first, second, _ = models
    deploy(first, target := f"{session.name}.a")
    session.copy_graph("a", "twin")
    assert "the weights of 'twin' too" in command("deploy", second.path, target).err
    session.remove_graph("twin")
    session.set_variable("bias", first.bias + 1)
    assert "not the weights in" in deploy(first, target, "--max-batch", 4)
    refused = command("deploy", second.path, target)
    assert (refused.status, "trained or set in the session" in refused.err) == (1, True)
    assert_answers(session.graph("a"), first(X) + 1)
    assert "not the weights in" not in deploy(second, target, "--variables", "replace")
    assert_answers(session.graph("a"), second(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("shop",), "expected SESSION.GRAPH"),
        (("model.pt2",), "write graph:model.pt2"),
        (("run-x.a",), "belongs to `graphmill run`"),
        (("shop.a", "--compile", "yes"), "compile is one of"),
        (("shop.a", "--max-batch", "0"), "max_batch"),
    ],
)
def test_a_wrong_deployment_leaves_no_session(models, client, arguments, message):
    before = {session.name for session in client.sessions()}
    assert message in command("deploy", models[0].path, *arguments).err
    assert {session.name for session in client.sessions()} == before


def test_a_run_uses_the_sessions_values_and_leaves_it_as_it_was(models, session, client):
    model, target = models[0], f"{session.name}.a"
    deploy(model, target, "--deadline", 0.000001)
    session.set_variable("bias", model.bias + 1)
    session.close()
    names, state = {s.name for s in client.sessions()}, session.info()
    torch.testing.assert_close(outputs(command("run", target, "in.npy")), model(X) + 1)
    lowered = command("submit", target, "in.npy", "--precision", "bf16").out.strip()
    error = outputs(command("result", lowered, "--wait", "--delete")) - model(X) - 1
    assert 1e-5 < error.abs().max() < 0.2
    assert ({s.name for s in client.sessions()}, session.info()) == (names, state)
    assert [graph.name for graph in session.graphs()] == ["a"]


def test_a_replacement_never_mixes_two_models_in_one_file(models, session, monkeypatch):
    first, second, _ = models
    deploy(first, target := f"{session.name}.a")
    items = Feed.items

    def run_with(interruption):
        def interrupted(feed, skipped):
            yield from list(items(feed, skipped))[:3]
            interruption()
            yield from items(feed, 3)

        with monkeypatch.context() as patch:
            patch.setattr(Feed, "items", interrupted)
            return command("run", target, "in.npy")

    def replace():
        session.add_graph("a", second.path, replace=True)

    def fail():
        raise OSError("the disk went away")

    torch.testing.assert_close(outputs(run_with(replace)), first(X))
    assert run_with(fail).status == 1
    resumed = command("run", target, "in.npy")
    assert "Carrying on" in resumed.err
    torch.testing.assert_close(outputs(resumed), second(X))

    assert run_with(fail).status == 1
    session.set_variable("bias", second.bias + 1)
    anew = command("run", target, "in.npy")
    assert "Starting anew" in anew.err
    torch.testing.assert_close(outputs(anew), second(X) + 1)
    assert command(*anew.err.split("`")[3].split()[1:]).status == 0


def test_a_graph_that_trains_or_writes_is_refused(models, session, client):
    counter = Function(lambda self, x: x + self.count.add_(1))
    counter.register_buffer("count", torch.zeros(()))
    session.add_graph("counts", save_export("counter.pt2", counter, X))
    loss = Function(lambda self, x: (x * self.scale).sum())
    loss.scale = torch.nn.Parameter(torch.ones(()))
    session.add_graph("trains", save_export("loss.pt2", loss, X), optimizer={"name": "SGD"})
    names = {s.name for s in client.sessions()}
    for verb in ("run", "submit"):
        assert "changes its variables" in command(verb, f"{session.name}.counts", "in.npy").err
        assert "would be a step" in command(verb, f"{session.name}.trains", "in.npy").err
    assert "trains" in command("deploy", models[0].path, f"{session.name}.trains").err
    assert (session.info().version, {s.name for s in client.sessions()}) == (0, names)


def test_a_file_and_a_graph_of_one_name_are_told_apart(models, session):
    first, second, _ = models
    deploy(first, name := f"{session.name}.a")
    deploy(first, f"graph:{session.name}.pt2")
    assert "does not exist" in command("run", f"{session.name}.pt2", "in.npy").err
    assert "is no file" in command("run", f"{session.name}.b", "in.npy").err
    Path(name).write_bytes(second.path.read_bytes())
    assert "both a file and a graph" in command("run", name, "in.npy").err
    for spelling, model in ((f"./{name}", second), (f"graph:{name}", first)):
        job = command("submit", spelling, "in.npy").out.strip()
        torch.testing.assert_close(outputs(command("result", job, "--wait"))[0], model(X))
