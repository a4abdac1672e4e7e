"""Dumps, overflow checks and profiles, from Python and from the command line."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import graphmill
from tests import pretrained
from tests.system.batches import command
from tests.system.learners import (
    Loop,
    add_evaluation,
    add_training,
    assert_trained_as,
    batch,
    submit_steps,
)

LAYER = "distilbert.transformer.layer.3.ffn.lin1"


@pytest.fixture
def cli(cluster):
    def run(*arguments):
        outcome = command(*arguments, "--url", cluster.url)
        assert outcome.status == 0, outcome.err
        return outcome.out

    return run


def has_dump(job):
    try:
        return bool(job.dump())
    except graphmill.NotFound:
        return False


@pytest.mark.slow
def test_distilberts_dump_is_what_hooks_see_and_a_planted_nan_is_traced(session, cli, tmp_path):
    model, tokens, hooked = pretrained.distilbert(), pretrained.tokens(2, 8), []
    graph = session.add_graph("g", pretrained.distilbert_program(), compile="never")
    hook = model.get_submodule(LAYER).register_forward_hook(lambda *call: hooked.extend(call[1:]))
    with hook, torch.no_grad():
        logits = model(**tokens).logits
    session.set_dump(mode="all", layers="*.3.ffn.lin1", overflow=True)
    clean = graph.submit(tokens)
    np.testing.assert_allclose(clean.result()["logits"], logits, atol=1e-4)
    [parts] = clean.dump()[LAYER].values()
    np.testing.assert_allclose(parts["input_0"], hooked[0][0], atol=1e-4)
    np.testing.assert_allclose(parts["output"], hooked[1], atol=1e-4)

    bias = session.get_variable(f"{LAYER}.bias").copy()
    bias[5] = np.nan
    session.set_variable(f"{LAYER}.bias", bias)
    session.set_dump(overflow=True, layers=[])
    poisoned = graph.submit(tokens)
    with pytest.raises(graphmill.JobFailed, match=f"in layer '{LAYER}' made a NaN from input_2"):
        poisoned.result()
    cli("jobs", "dump", poisoned.id, "-o", tmp_path / "dump.safetensors")
    saved = load_file(tmp_path / "dump.safetensors")
    [output] = [array for name, array in saved.items() if name.endswith("/output")]
    assert np.isnan(output).any((0, 1)).nonzero()[0].tolist() == [5]

    session.clear_dump()
    assert np.isnan(graph.run(tokens)["logits"]).all()


def test_dumps_choose_steps_and_graphs_and_leave_training_as_it_was(session):
    train, evaluate = add_training(session), add_evaluation(session)
    session.set_dump(steps="0|2-3", graphs="train", layers="model.1")
    jobs = [*submit_steps(train, range(5), profile=True), evaluate.submit(batch(0)[0])]
    assert list(map(has_dump, jobs)) == [True, False, True, True, False, False]
    assert list(jobs[0].dump()) == ["model.1"]
    assert_trained_as(session, Loop().train(range(5)))


def test_a_step_that_overflows_fails_and_spoils_no_weight(session):
    train, (x, labels) = add_training(session), batch(0)
    session.set_dump(overflow=True, layers=[])
    submit_steps(train, range(2))
    spoilt = train.submit((x / 0, labels))
    submit_steps(train, range(2, 4))
    with pytest.raises(graphmill.JobFailed, match=r"overflow: .* in layer 'model\.0'"):
        spoilt.result()
    assert_trained_as(session, Loop().train(range(4)))


def test_a_single_op_is_dumped_and_checked_too(session):
    session.set_dump(mode="input", overflow=True)
    assert session.submit_op("exp", np.ones(1, "f")).dump() == {"": {"exp": {"input_0": 1}}}
    with pytest.raises(graphmill.JobFailed, match="overflow: node 'exp'"):
        session.run_op("exp", np.full(1, 100, "f"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": "1,2"}, r"0\|5\|10-20"),
        ({"steps": "|".join(map(str, range(101)))}, "100"),
        ({"layers": "encoder.*"}, "matches none"),
        ({"mode": "outputs"}, "mode"),
    ],
)
def test_a_malformed_dump_is_refused(session, arguments, message):
    add_evaluation(session)
    with pytest.raises(graphmill.InvalidInput, match=message):
        session.set_dump(**arguments)
    assert session.info().dump is None


def test_a_steps_profile_is_shown_by_layer_and_saved_as_a_trace(session, cli, tmp_path):
    job = add_training(session).submit(batch(0), profile=True)
    table = cli("jobs", "profile", job.id, "-o", tmp_path / "trace.json")
    assert {f"model.{n}" for n in range(7)} < {line.split()[0] for line in table.splitlines()}
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    nodes = [event for event in events if event["ph"] == "X" and event["tid"] == 2]
    assert [event["args"]["node"] for event in nodes] == [node.node for node in job.profile()]
    assert sum(event["dur"] for event in nodes) == pytest.approx(job.profile().seconds * 1e6)
