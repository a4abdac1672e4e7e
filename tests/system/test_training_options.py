"""Kept outputs, mixed optimisers, flushing, loss scaling and recomputing, against plain loops."""

import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphmill
from tests.system.batches import command
from tests.system.learners import (
    ADAMW,
    ON_CPU,
    Loop,
    WithLoss,
    add_training,
    assert_same,
    assert_trained_as,
    batch,
    network,
    submit_steps,
    values,
)


class Talkative(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 20_000)

    def forward(self, x):
        logits = self.fc(x)
        return {"logits": logits, "loss": logits.square().mean(), "most": logits.max()}


def test_outputs_are_kept_unless_some_are_named(session):
    model, x = Talkative(), torch.ones(2, 2)
    with pytest.warns(UserWarning, match=r"take 156.3 KiB .* outputs=\['loss'\]"):
        train = session.add_graph("train", model, example=x, optimizer=ADAMW)
    assert train.run(x).keys() == {"logits", "loss", "most"}
    quiet = session.copy_graph("train", "quiet", outputs="loss", summary="most")
    assert list(quiet.outputs) == list(quiet.run(x)) == ["loss", "most"]
    reader = session.copy_graph("train", "reader", optimizer=None, outputs="logits", max_batch=4)
    assert [list(result) for result in reader.map([x] * 3)] == [["logits"]] * 3
    with pytest.raises(graphmill.InvalidGraph, match="no output is named 'los'"):
        session.copy_graph("train", "wrong", outputs="los")


def test_deleted_results_are_gone_but_leave_the_curve(cluster, client, session):
    graph = session.add_graph("g", Talkative(), example=torch.ones(2, 2), summary="loss")
    jobs = graph.submit_many([torch.rand(2, 2) for _ in range(4)])
    jobs[-1].wait()
    jobs[0].delete_result()
    assert (
        command("jobs", "delete-results", "--session", session.name, "--url", cluster.url).err
        == "Deleted 3 results.\n"
    )
    assert client.delete_results(session.name) == 0
    with pytest.raises(graphmill.NotFound, match="or was deleted"):
        client.job(jobs[1].id).result()
    assert len(graph.summaries()) == 4
    session.pause()
    with pytest.raises(graphmill.Conflict, match="still queued"):
        graph.submit(torch.ones(2, 2)).delete_result()


def test_muon_works_beside_adamw_through_a_schedule_and_a_restore(session):
    muon = {"name": "Muon", "lr": 0.04, "momentum": 0.9}
    train = add_training(
        session, optimizer=ADAMW | {"betas": (0.8, 0.9), "groups": {"*6.weight": muon}}
    )
    loop = Loop(model := network())
    rest = [p for p in model.parameters() if p is not model[6].weight]
    optimizers = [
        torch.optim.AdamW(rest, 0.005, betas=(0.8, 0.9)),
        torch.optim.Muon([model[6].weight], 0.02, momentum=0.9),
    ]
    submit_steps(train, range(3), lr=0.005)
    session.restore(session.checkpoint())
    submit_steps(train, range(3, 6), lr=0.005)
    for step in range(6):
        loop.backward(step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_trained_as(session, loop)
    with pytest.raises(graphmill.InvalidGraph, match=r"Muon trains only matrices; got '.*6\.bias'"):
        add_training(session, "wrong", optimizer=ADAMW | {"groups": {"*6.*": muon}})


def test_a_flush_applies_the_mean_of_what_has_accumulated_and_is_no_step(session):
    train, loop = add_training(session, accumulate=4), Loop()
    submit_steps(train, range(6))
    train.flush(), train.flush()
    for steps in (range(4), range(4, 6)):
        for step in steps:
            loop.backward(step, share=len(steps))
        loop.optimizer.step()
        loop.optimizer.zero_grad()
    assert_trained_as(session, loop)
    assert (train.steps, session.checkpoint().step) == (6, 6)
    assert [summary.lr for summary in train.summaries().values()] == [None] * 3 + [0.01, None, None]
    with pytest.raises(graphmill.InvalidInput, match="a flush is for a graph with an optimizer"):
        session.copy_graph("train", "plain", optimizer=None).flush()


class Faint(nn.Module):
    """Its gradients are too small for fp16."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1, bias=False)

    def forward(self, x):
        return self.fc(x).float().sum() * 1e-9


@pytest.mark.parametrize("scale", [2.0**20, 2.0**48])
def test_loss_scaling_equals_gradscalers_through_overflows_and_a_restore(session, scale):
    model, x = Faint(), torch.ones(2, 4)
    options = {"optimizer": {"name": "SGD", "lr": 1e6}, "precision": "fp16"}
    with pytest.warns(UserWarning, match="loss_scale=True"):
        session.add_graph("unscaled", model, example=x, **options).run(x)
    assert_same(values(session), dict(model.state_dict()))
    train = session.copy_graph("unscaled", "scaled", loss_scale=scale, stop_on_failure=True)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e6), torch.amp.GradScaler("cpu", scale)
    before = model.fc.weight.clone()
    for step in range(8):
        train.run(x)
        if step == 1:
            session.restore(session.checkpoint())
        with torch.autocast("cpu", torch.float16):
            loss = model(x)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert not before.equal(model.fc.weight)
    assert_same(values(session), dict(model.state_dict()))


class WithSum(WithLoss):
    def forward(self, x):
        return self.model(x).sum()


class Checkpointed(WithLoss):
    reentrant = False

    def forward(self, x, labels):
        hidden = self.model[:3](x)
        logits = checkpoint(self.model[3:], hidden, use_reentrant=self.reentrant)
        return {"loss": nn.functional.cross_entropy(logits, labels)}


@pytest.mark.parametrize("how", ["option", "call", "reentrant call"])
def test_recomputing_changes_no_weight_statistic_or_random_number(session, how):
    if how == "option":
        train = add_training(session, recompute="model")
    else:
        module = Checkpointed(network())
        module.reentrant = how != "call"
        train = session.add_graph(
            "train", module, example=batch(0), optimizer=ADAMW, strip_prefix="model."
        )
    submit_steps(train, range(4))
    assert_trained_as(session, Loop().train(range(4)))


def test_a_layer_that_overwrites_its_input_is_not_recomputed(session):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 1), nn.Flatten(0))
    train = session.add_graph(
        "train", WithSum(model), example=torch.ones(2, 2), optimizer=ADAMW, recompute="model.1"
    )
    with pytest.raises(graphmill.Error, match=r"layer 'model\.1' changes its input in place"):
        train.run(torch.ones(2, 2))


def test_summaries_know_their_step_time_rate_norm_and_restores(cluster, session, tmp_path):
    train, loop, heard, began = add_training(session, clip_norm=0.1), Loop(), [], time.time()
    subscriptions = [
        session.on(kind, lambda name, got: heard.append((name, got.step)))
        for kind in ("summary", "save")
    ]
    submit_steps(train, range(2), lr=[0.01, 0.02])
    session.restore(session.checkpoint("two"))
    submit_steps(train, [2])[0].wait()
    curve = train.summaries()
    loop.backward(0)
    norm = torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1).item()
    assert curve[0].gradient_norm == pytest.approx(norm, rel=0 if ON_CPU else 1e-2)
    assert [(s.step, s.lr, s.restored, list(s)) for s in curve.values()] == [
        (0, 0.01, None, ["loss"]),
        (1, 0.02, None, ["loss"]),
        (2, 0.01, "two", ["loss"]),
    ]
    assert began < curve[0].time < curve[1].time < curve[2].time < time.time()
    for subscription in subscriptions:
        subscription.catch_up()
    assert set(heard) >= {("train", 0), ("train", 2), ("two", 2)}

    session.export_tensorboard(tmp_path)
    assert command("tensorboard", session.name, "-o", tmp_path, "--url", cluster.url).status == 0
    board = EventAccumulator(str(tmp_path)).Reload()
    assert [(p.step, p.value, p.wall_time) for p in board.Scalars("train/loss")] == [
        (step, summary["loss"].item(), summary.time) for step, summary in curve.items()
    ]
    assert [point.step for point in board.Scalars("train/restored")] == [2]
    assert len(board.Scalars("train/lr")) == len(board.Scalars("train/gradient_norm")) == 3
