"""What lets a client walk away: checkpoints that say what they are, the best of them, and stops."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import graphmill
from tests.system.batches import command
from tests.system.learners import (
    CLASSES,
    PROBE,
    Loop,
    add_evaluation,
    add_training,
    assert_close,
    assert_same,
    assert_trained_as,
    batch,
    submit_steps,
)


class Echo(nn.Module):
    def forward(self, accuracy, loss):
        return {"accuracy": accuracy + 0, "loss": loss + 0, "table": accuracy[None] + 0}


@pytest.fixture
def score(session):
    """Gives jobs whose outputs are whatever the test says."""
    graph = session.add_graph("echo", Echo(), example=(torch.ones(2), torch.tensor(1.0)))
    return lambda *rows, loss=1.0: graph.submit_many(
        [(torch.tensor(r), torch.tensor(loss)) for r in rows]
    )


def named(session):
    return {saved.name: saved for saved in session.checkpoints() if not saved.automatic}


def test_a_checkpoint_has_its_step_metrics_and_notes(cluster, session, tmp_path):
    train, evaluate = add_training(session), add_evaluation(session)
    submit_steps(train, range(3))
    first = session.checkpoint("loss-0.31", metrics={"loss": torch.tensor(0.25)}, notes="a\nb")
    assert (first.step, first.metrics, first.notes) == (3, {"loss": 0.25}, "a\nb")
    submit_steps(train, range(3, 8))
    session.restore("loss-0.31")
    submit_steps(train, range(3, 5))
    assert (session.checkpoint("v1.later").step, train.steps) == (5, 10)
    assert session.fork(f"{session.name}-fork", "loss-0.31").info().steps == 3

    session.pause()
    evaluate.submit(PROBE), submit_steps(train, [5])
    loop, at = Loop().train(range(3)), ["--url", cluster.url]
    assert command("checkpoints", session.name, "loss-0.31", "-o", tmp_path / "a", *at).status == 0
    assert_same(load_file(tmp_path / "a"), dict(loop.model.state_dict()))
    with session.at("loss-0.31") as past:
        assert_close(past.graph("evaluate").run(PROBE, timeout=60), loop.evaluate())
    with pytest.raises(graphmill.NotFound):
        past.info()
    assert "loss-0.31 3 loss=0.25" in " ".join(
        command("checkpoints", session.name, *at).out.split()
    )
    [listed] = json.loads(command("checkpoints", session.name, "v1.later", "--json", *at).out)
    assert listed["step"] == 5

    session.resume()
    for name, steps in (("v1.later", 5), ("loss-0.31", 3)):
        session.load_variables(name)
        assert_trained_as(session, Loop().train(range(steps)))
    for name in ("..", ".hidden", "a/b"):
        with pytest.raises(graphmill.InvalidInput, match="a checkpoint's name"):
            session.checkpoint(name)


def test_the_server_keeps_the_best_and_stops_when_patience_runs_out(session, score, tmp_path):
    train, queued = add_training(session), []
    session.pause()
    # The mean is over rows. The third is a tie, which the loss breaks.
    epochs = [
        ([[0.0], [1.0] * 3], 2.0),
        ([[0.5]], 0.1),
        ([[0.75]], 1.0),
        ([[torch.nan]], 0.0),
        ([[0.75]], 1.0),
        ([[1.0]], 0.0),
    ]
    for epoch, (rows, loss) in enumerate(epochs):
        steps = submit_steps(train, range(2 * epoch, 2 * epoch + 2))
        scores = score(*rows, loss=loss)
        judged = session.keep_best(
            scores, highest="accuracy", lowest="loss", patience=2, wait=False
        )
        queued = [*steps, *scores, judged]
    session.resume()
    assert [job.wait() for job in queued] == ["cancelled"] * 4
    found = session.evaluations()
    assert [(one.step, one.best) for one in found] == [
        (2, True),
        (4, False),
        (6, True),
        (8, False),
        (10, False),
    ]
    assert [one.metrics["accuracy"] for one in found] == [0.75, 0.5, 0.75, None, 0.75]
    assert (named(session)["best"].step, named(session)["best"].metrics) == (
        6,
        {"accuracy": 0.75, "loss": 1},
    )
    assert session.info().stopped.startswith("out of patience")
    saved = load_file(session.save_variables(tmp_path / "best", checkpoint="best"))
    assert_same(saved, dict(Loop().train(range(6)).model.state_dict()))
    assert_trained_as(session, Loop().train(range(10)))


def test_an_evaluation_that_could_mislead_is_refused(session, score):
    train, jobs = add_training(session), score([1.0])
    for goals, reason in [({}, "which output decides"), ({"highest": "table"}, "one for each row")]:
        with pytest.raises(graphmill.InvalidInput, match=reason):
            session.keep_best(jobs, **goals)
    session.checkpoint("best")
    with pytest.raises(graphmill.Conflict, match="no such metrics to beat"):
        session.keep_best(jobs, lowest="loss")
    assert session.keep_best(jobs, lowest="loss", name="other").best
    jobs[0].delete_result()
    with pytest.raises(graphmill.JobFailed, match="no outputs to score"):
        session.keep_best(jobs, lowest="loss", name="other")
    jobs = score([1.0])
    session.restore("other")
    with pytest.raises(graphmill.Conflict, match="changed the variables after these jobs"):
        session.keep_best(jobs, lowest="loss", name="other")
    submit_steps(train, [0])
    with pytest.raises(graphmill.InvalidInput, match="a training step was submitted after"):
        session.keep_best(jobs, lowest="loss")


@pytest.mark.parametrize("fault", ["raises", "nan", "wrong input"])
def test_training_stops_at_a_failed_step_until_it_is_resumed(session, fault):
    train, evaluate, (x, labels) = (
        add_training(session, stop_on_failure=True),
        add_evaluation(session),
        batch(0),
    )
    list(train.map(map(batch, range(2)), seed=range(2)))  # So that one task takes all the rest.
    session.pause()
    bad = {"raises": (x, labels + CLASSES), "nan": (x * torch.nan, labels), "wrong input": (x,)}
    group = train.submit_all([batch(2), bad[fault], batch(3), batch(4)], seed=[2, 0, 3, 4])
    saving, reader = session.checkpoint("epoch", wait=False), evaluate.submit(PROBE)
    session.resume()
    assert (group.wait().succeeded, group.snapshot.failed, group.snapshot.cancelled) == (1, 1, 2)
    assert saving.wait() == "cancelled"
    assert_close(reader.result(), Loop().train(range(3)).evaluate())
    session.resume()
    submit_steps(train, [3])
    assert_trained_as(session, Loop().train(range(4)))


def test_steps_that_are_submitted_after_a_stop_are_cancelled_too(session):
    train, (x, labels) = add_training(session, stop_on_failure=True), batch(0)
    with pytest.raises(graphmill.JobFailed, match="the loss is nan"):
        train.run((x * torch.nan, labels))
    assert "the loss is nan" in session.info().stopped
    with pytest.raises(
        graphmill.JobCancelled, match=r"until session.resume\(\): .*the loss is nan"
    ):
        train.run(batch(0))
    session.resume()
    assert session.info().stopped is None
    submit_steps(train, [0])
    assert_trained_as(session, Loop().train([0]))


@pytest.mark.parametrize("how", ["filter", "groups", "last steps"])
def test_cancelling_steps_cancels_the_checkpoints_queued_behind_them(client, session, how):
    train = add_training(session)
    session.pause()
    session.checkpoint("start", wait=False)
    groups = []
    for epoch in range(3):
        groups.append(train.submit_all(map(batch, range(2))))
        if how == "groups":
            train.flush()
        session.checkpoint(f"epoch-{epoch}", wait=False)
    session.restore("start", wait=False)
    if how == "filter":
        client.cancel_jobs(session.name, "train")
    for cancellable in {
        "groups": groups,
        "last steps": client.jobs(session.name, "train")[::2],
    }.get(how, ()):
        cancellable.cancel()
    after = session.checkpoint("after", wait=False)
    session.resume()
    assert after.result().step == 0
    assert list(named(session)) == ["start", "after"]


def test_a_sessions_option_spares_readers_and_a_closed_one_stays_stopped(client, session):
    strict, (x, labels) = client.session(f"{session.name}-strict", stop_on_failure=True), batch(0)
    train = add_training(strict)
    with pytest.warns(UserWarning, match="training mode"):
        reader = strict.copy_graph("train", "reader", optimizer=None)
    assert reader.submit((x, labels + CLASSES)).wait() == "failed"
    assert strict.info().stopped is None
    assert train.submit((x, labels + CLASSES)).wait() == "failed"
    strict.close(), strict.resume()
    assert "failed" in strict.info().stopped
    strict.delete()


def test_a_callback_never_reads_a_later_best_under_an_earlier_step(session, score):
    train, heard = add_training(session), []
    subscription = session.on("save", lambda name, saved: name == "best" and heard.append(saved))
    for step in range(2):
        submit_steps(train, [step])
        session.keep_best(score([float(step)]), highest="accuracy")
    subscription.catch_up()
    assert [saved.step for saved in heard] == [1, 2]
    assert len(heard[1]) > 0
    with pytest.raises(graphmill.NotFound, match="has since been replaced"):
        len(heard[0])
