import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from torch import nn

from graphmill_models.api.protocol import ContextKey
from graphmill_models.errors import Overloaded
from graphmill_models.graph import optimizers
from graphmill_models.graph.optimizers import ParameterGroup
from graphmill_models.jobs import Dump
from graphmill_worker.data.upstream import LeaseLost
from tests.worker.harness import Store, Watch, exported

ADAMW = {"name": "AdamW", "lr": 0.01, "betas": [0.8, 0.9]}


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)
        )

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.net(x), y)


class Lookup(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(8, 4, sparse=sparse)

    def forward(self, ids):
        return self.table(ids).square().mean()


def ids(step):
    return (torch.tensor([step % 8, 1, step % 3]),)


@cache
def lookup(sparse):
    return (model := Lookup(sparse)), exported(model, *ids(0))


def example(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(8, 6, generator=generator), torch.randint(3, (8,), generator=generator)


def bad_example():
    """It fails in the loss, after BatchNorm has updated its statistics."""
    return example(0)[0] + 5, torch.full((8,), 99)


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    model = Loss()
    return model, exported(model, *example(0))


@pytest.fixture
def model(original):
    return copy.deepcopy(original[0])


@pytest.fixture
def converted(original):
    return original[1]


@pytest.fixture
def session():
    store = Store()
    return store.session(store.executor())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.8, 0.9))


def plain_loop(model, optimizer, steps, accumulate=1, clip_norm=None, data=example):
    losses = []
    for count, step in enumerate(steps, 1):
        torch.manual_seed(step)
        loss = model(*data(step))
        (loss / accumulate).backward()
        if count % accumulate == 0:
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def works(graph, steps, data=example, **options):
    return [graph.work(data(step), seed=step, **options) for step in steps]


def train(graph, steps, **options):
    report = graph.submit(*works(graph, steps, **options))
    assert report.drift is None
    return [loss.item() for loss in graph.session.answers(report)]


def assert_bit_equal(session, model):
    torch.testing.assert_close(session.values(), dict(model.state_dict()), rtol=0, atol=0)


def test_200_steps_are_bit_equal_to_a_plain_loop_through_kills(session, model, converted):
    graph, losses = session.add(converted, optimizer=ADAMW), []
    for start in range(0, 200, 10):
        losses += train(graph, range(start, start + 10))
        if start in (20, 70, 80, 150):
            session.checkpoint()
        if start in (0, 40, 70, 110, 190):
            session.move()
    assert losses == plain_loop(model, adamw(model), range(200))
    assert_bit_equal(session, model)


@pytest.mark.parametrize("name", optimizers.ARGUMENTS)
def test_every_optimizer_resumes_from_a_checkpoint_half_way_through_accumulating(session, name):
    original, converted = lookup(sparse=name == "SparseAdam")
    model = copy.deepcopy(original)
    arguments = {"momentum": 0.5} if name in ("SGD", "RMSprop") else {}
    graph = session.add(converted, optimizer={"name": name, **arguments}, accumulate=3)
    train(graph, range(8), data=ids)
    session.checkpoint()
    session.move()
    train(graph, range(8, 15), data=ids)
    optimizer = getattr(torch.optim, name)(model.parameters(), **arguments)
    plain_loop(model, optimizer, range(15), accumulate=3, data=ids)
    assert_bit_equal(session, model)


def test_clipping_and_accumulating_match_a_plain_loop(session, model, converted):
    graph = session.add(converted, optimizer=ADAMW, clip_norm=0.1, accumulate=4)
    assert train(graph, range(12)) == plain_loop(model, adamw(model), range(12), 4, 0.1)
    assert_bit_equal(session, model)


def test_a_steps_rate_keeps_the_groups_ratios_for_that_step_only(session, model, converted):
    groups = [
        ParameterGroup(["net.0.weight"], {}),
        ParameterGroup(["net.4.weight"], {"lr": 0.025, "momentum": 0.9}),
    ]
    graph = session.add(converted, optimizer={"name": "SGD", "lr": 0.1}, groups=groups)
    optimizer = torch.optim.SGD(
        [{"params": [model.net[0].weight]}, {"params": [model.net[4].weight], "momentum": 0.9}]
    )
    for step, lr in enumerate([None, 0.4, 0.0, None]):
        train(graph, [step], lr=lr)
        for group, ratio in zip(optimizer.param_groups, (1, 0.25), strict=True):
            group["lr"] = (0.1 if lr is None else lr) * ratio
        plain_loop(model, optimizer, [step])
    assert_bit_equal(session, model)


def test_a_job_without_a_seed_is_seeded_with_its_id(session, model, converted):
    graph = session.add(converted, optimizer=ADAMW)
    work = graph.work(example(0))
    (loss,) = graph.map(work)
    torch.manual_seed(work.id)
    assert loss == model(*example(0))


def test_a_step_that_fails_after_batchnorm_changes_nothing(session, model, converted):
    graph = session.add(converted, optimizer=ADAMW, accumulate=2)
    report = graph.submit(*works(graph, [0, 1, 2]), graph.work(bad_example()), *works(graph, [3]))
    assert [o.status for o in report.outcomes] == ["succeeded"] * 3 + ["failed", "succeeded"]
    assert "Target 99 is out of bounds" in report.outcomes[3].error.error
    plain_loop(model, adamw(model), range(4), accumulate=2)
    assert_bit_equal(session, model)
    assert "replayed_writes" not in session.executor.counters()


def test_a_step_that_fails_in_backward_spares_the_accumulated_gradients(
    session, model, converted, monkeypatch
):
    def backward_then_fail(loss):
        real(loss)
        raise RuntimeError("late")

    graph, real = session.add(converted, optimizer=ADAMW, accumulate=2), torch.autograd.backward
    train(graph, [0])
    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd, "backward", backward_then_fail)
        assert graph.submit(example(7)).outcomes[0].status == "failed"
    train(graph, [1])
    plain_loop(model, adamw(model), range(2), accumulate=2)
    assert_bit_equal(session, model)


@pytest.mark.parametrize("error", [RuntimeError("broken"), torch.OutOfMemoryError("full")])
def test_a_failure_inside_the_optimizer_replays_the_tasks_earlier_steps_too(
    session, model, converted, monkeypatch, error
):
    def step_then_fail(optimizer):
        real(optimizer)
        if optimizer.param_groups[0]["lr"] == 9.0:
            raise error

    graph, real = session.add(converted, optimizer=ADAMW), torch.optim.AdamW.step
    train(graph, [0, 1])
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.AdamW, "step", step_then_fail)
        report = graph.submit(*works(graph, [2]), *works(graph, [7], lr=9.0), *works(graph, [3]))
    assert [o.status for o in report.outcomes] == ["succeeded", "failed", "succeeded"]
    assert str(error) in report.outcomes[1].error.error
    plain_loop(model, adamw(model), range(4))
    assert_bit_equal(session, model)


def test_a_cancelled_step_is_skipped(session, model, converted):
    graph = session.add(converted, optimizer=ADAMW)
    steps = works(graph, [0, 7, 1])
    report = graph.submit(*steps, watch=Watch(steps[1].id))
    assert [o.status for o in report.outcomes] == ["succeeded", "cancelled", "succeeded"]
    plain_loop(model, adamw(model), range(2))
    assert_bit_equal(session, model)


def test_dumping_and_profiling_a_step_does_not_change_it(session, model, converted):
    graph = session.add(converted, optimizer=ADAMW)
    report = graph.submit(*works(graph, [0, 1], dump=Dump(layers=("net.4",)), profile=True))
    assert all(outcome.dump and outcome.profile for outcome in report.outcomes)
    plain_loop(model, adamw(model), range(2))
    assert_bit_equal(session, model)


def test_steps_whose_report_is_refused_or_lost_are_forgotten(session, model, converted):
    def lose_the_lease():
        raise LeaseLost("gone")

    graph = session.add(converted, optimizer=ADAMW)
    train(graph, [0])
    graph.submit(example(7), accept=False)
    train(graph, [1])
    with pytest.raises(LeaseLost):
        graph.submit(example(8), meanwhile=lose_the_lease)
    plain_loop(model, adamw(model), range(2))
    assert_bit_equal(session, model)


@pytest.mark.parametrize("accept", [True, False])
@pytest.mark.parametrize("chore", ["checkpoint", "evict"])
def test_nothing_is_saved_between_a_steps_compute_and_its_verdict(
    session, model, converted, chore, accept
):
    graph = session.add(converted, optimizer=ADAMW)
    train(graph, [0])
    executor, task = session.executor, session.task("checkpoint")
    thread = threading.Thread(
        target=lambda: (
            executor.evict(session.id)
            if chore == "evict"
            else executor.perform(task, Watch().over(task))
        )
    )
    waiting, committed = threading.Event(), executor._memory.sessions[session.id].committed
    wait = committed.wait
    committed.wait = lambda *timeout: waiting.set() or wait(*timeout)

    def meanwhile():
        thread.start()
        assert waiting.wait(30)
        assert session.store.saves == []

    graph.submit(*works(graph, [1]), accept=accept, meanwhile=meanwhile)
    thread.join()
    assert all(save.saved_write_id == session.state.last_write_id for save in session.store.saves)
    plain_loop(model, adamw(model), range(1 + accept))
    assert_bit_equal(session, model)


def test_training_is_bit_equal_beside_checkpoints_evictions_and_refusals(model, converted):
    def learn(session):
        graph, chance = session.add(converted, optimizer=ADAMW), random.Random(session.id)
        for step in range(0, 60, 2):
            if chance.random() < 0.2:
                graph.submit(example(99), accept=False)
            chores.append(pool.submit(chance.choice([save, save, evict]), session))
            train(graph, [step, step + 1])

    def save(session):
        executor.perform(task := session.task("checkpoint"), Watch().over(task))

    def evict(session):
        executor.evict(session.id)

    store, chores = Store(), []
    executor = store.executor(budget=9000)  # Two of the three sessions fit.
    sessions = [store.session(executor) for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(learn, sessions))
    assert [chore.exception() for chore in chores] == [None] * 90
    assert {(report.drift, report.replay_error) for report in store.reports} == {(None, None)}
    plain_loop(model, adamw(model), range(60))
    for session in sessions:
        assert_bit_equal(session, model)


def test_a_checkpoint_holds_only_what_changed_since_the_last(session, converted):
    graph = session.add(converted, optimizer=ADAMW, groups=[ParameterGroup(["net.4.bias"], {})])
    train(graph, [0])
    session.checkpoint()
    session.checkpoint()
    first, second = session.store.saves
    statistics = {f"net.1.{n}" for n in ("running_mean", "running_var", "num_batches_tracked")}
    assert first.variables.keys() == {"net.4.bias", *statistics}
    assert (second.variables, second.trainers) == ({}, {})
    train(graph, [1])
    assert "replayed_writes" not in session.executor.counters()


def test_steps_made_during_a_checkpoints_upload_are_in_the_next(session, model, converted):
    graph, store = session.add(converted, optimizer=ADAMW), session.store
    train(graph, [0])

    def write_after_a_step(tenant, data):
        del store.write
        train(graph, [1])
        return store.write(tenant, data)

    store.write = write_after_a_step
    session.checkpoint()
    assert len(session.state.log) == 1
    session.move()
    train(graph, [2])
    plain_loop(model, adamw(model), range(3))
    assert_bit_equal(session, model)


def test_a_restore_brings_back_the_optimizer_too(session, model, converted):
    graph = session.add(converted, optimizer=ADAMW)
    train(graph, [0, 1])
    session.checkpoint()
    saved = copy.deepcopy(session.state)
    train(graph, [7, 8])
    session.assign()
    session.state.variables, session.state.trainers = saved.variables, saved.trainers
    train(graph, [2])
    plain_loop(model, adamw(model), range(3))
    assert_bit_equal(session, model)


def test_a_removed_graphs_steps_are_kept_until_they_are_saved(session, model, converted):
    graph = session.add(converted, optimizer=ADAMW)
    train(graph, [0, 1])
    session.executor.release(ContextKey(session.id, graph.revision))
    assert session.held() > 0
    plain_loop(model, adamw(model), range(2))
    assert_bit_equal(session, model)
    assert session.held() == 0


def test_a_replay_that_gives_other_outputs_is_reported_as_drift(session, converted):
    graph = session.add(converted, optimizer=ADAMW)
    train(graph, [0, 1])
    session.state.log[1].fingerprint = "other"
    session.move()
    report = graph.submit(example(2))
    assert f"replaying job {session.state.log[1].work.id:x}" in report.drift
    assert report.outcomes[0].status == "succeeded"


def test_a_log_that_cannot_be_replayed_runs_no_job(session, converted):
    graph, store = session.add(converted, optimizer=ADAMW), session.store
    x, y = example(0)
    graph.run((stored := store.pack("default", x, blob=True), y))
    del store.blobs["default", stored.blob]
    session.move()
    for report in (graph.submit(example(1)), session.checkpoint()):
        assert "could not be replayed" in report.replay_error
        assert (report.outcomes, report.damaged) == ([], [stored.blob])
    assert store.saves == []


def test_a_step_whose_outputs_are_refused_fails_and_later_ones_are_left_out(
    session, model, converted
):
    def refuse(tenant, data):
        raise Overloaded("over the quota")

    graph, store = session.add(converted, optimizer=ADAMW), session.store
    large = graph.work((torch.randn(2000, 6), torch.zeros(2000).long()), dump=Dump())
    first = works(graph, [0])[0]
    large.id, last = next(store.ids), graph.work(example(7))
    store.write = refuse
    report = graph.submit(first, large, last)
    del store.write
    assert [o.status for o in report.outcomes] == ["succeeded", "failed"]
    assert "over the quota" in report.outcomes[1].error.error
    plain_loop(model, adamw(model), [0])
    assert_bit_equal(session, model)


def test_training_in_bf16_keeps_exact_master_weights(session, model, converted):
    graph = session.add(converted, optimizer={"name": "SGD", "lr": 1e-5}, precision="bf16")
    loss = graph.run(example(0), seed=0)
    (expected,) = plain_loop(copy.deepcopy(model), adamw(model), [0])
    assert loss.dtype == torch.float32
    assert loss.item() != expected
    assert loss.item() == pytest.approx(expected, rel=0.05)
    values = session.values()
    # Far less than bf16 could hold.
    assert 0 < (values["net.4.weight"] - model.net[4].weight).abs().max() < 2e-5
    assert values["net.1.running_mean"].dtype == torch.float32
    assert values["net.1.running_mean"].any()


def test_a_build_reports_what_is_written_under_the_sessions_names(session, converted):
    graph = session.add(
        converted, optimizer=ADAMW, groups=[ParameterGroup(["net.4.bias"], {})], prefix="a."
    )
    assert graph.build().written == [
        "a.net.1.num_batches_tracked",
        "a.net.1.running_mean",
        "a.net.1.running_var",
        "a.net.4.bias",
    ]
    assert graph.submit(example(0)).written == graph.build().written
