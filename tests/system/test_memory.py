"""A worker with room for three models of a mebibyte, and what comes and goes on it."""

from functools import cache

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from graphmill_models.limits import MIB
from tests.cluster import Fleet, wait_until
from tests.system.learners import assert_same
from tests.system.toys import row, scale

WIDTH = 512
BUDGET = 4 * MIB
X = torch.linspace(-1, 1, WIDTH)[None]
MOMENTUM = {"name": "SGD", "lr": 0.01, "momentum": 0.9}


class Adapted(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.base = nn.Parameter(weight(0, width))
        self.down = nn.Parameter(torch.full((WIDTH, 1), 0.01))
        self.up = nn.Parameter(torch.zeros(1, width))

    def forward(self, x):
        y = x @ self.base + x.abs() @ self.down @ self.up
        return {"y": y, "loss": y.square().mean()}


def weight(seed, width=WIDTH):
    return torch.randn(WIDTH, width, generator=torch.Generator().manual_seed(seed)) / 16


@cache
def program(width=WIDTH):
    return torch.export.export(Adapted(width), (X,))


def serve(client, name, seed):
    session = client.session(name)
    graph = session.add_graph("g", program())
    session.set_variable("base", weight(seed), wait=False)
    return session, graph


def assert_serves(graph, seed):
    np.testing.assert_allclose(graph.run(X)["y"], X @ weight(seed), atol=1e-5)


def descend(model, optimizer, x=X):
    loss = model(x)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def worker_of(client):
    [worker] = client.workers()
    return worker


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("small"), lease_seconds=60) as fleet:
        fleet.start_scheduler()
        fleet.start_worker(memory="4MiB")
        yield fleet


@pytest.fixture
def client(small):
    yield small.client
    for session in small.client.sessions():
        session.delete()
    wait_until(lambda: not worker_of(small.client).contexts, "the registry to be empty")


@pytest.mark.slow
def test_100_rounds_leave_the_registry_empty_and_the_workers_memory_level(client):
    process, resident = psutil.Process(worker_of(client).pid), []
    for seed in range(100):
        session, graph = serve(client, f"round-{seed}", seed)
        assert_serves(graph, seed)
        session.remove_graph("g")
        session.close()
        resident.append(process.memory_info().rss)
    wait_until(lambda: not worker_of(client).contexts, "the registry to be empty")
    # A tenth of what keeping each round's weights would have added.
    assert np.median(resident[-10:]) - np.median(resident[20:30]) < 7 * MIB


@pytest.mark.slow
def test_ten_sessions_in_three_times_the_budget_answer_in_rotation(client):
    served = {seed: serve(client, f"serves-{seed}", seed)[1] for seed in range(1, 10)}
    learner, model = client.session("trains"), Adapted()
    train = learner.add_graph("train", program(), optimizer=MOMENTUM)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    assert sum(graph.info().bytes for graph in [train, *served.values()]) >= 3 * BUDGET
    for _ in range(3):
        for _ in range(2):
            assert_same(train.run(X)["loss"].item(), descend(model, optimizer))
        for seed, graph in served.items():
            assert_serves(graph, seed)
            assert sum(context.bytes for context in worker_of(client).contexts) <= BUDGET
        assert learner.info().unsaved == 0
    assert_same(torch.tensor(learner.get_variable("base")), model.base.detach())
    wait_until(lambda: worker_of(client).counters.get("evictions", 0) >= 27, "the evictions")


def test_twenty_forks_that_train_hold_and_store_one_base_model(client):
    source = client.session("base")
    source.add_graph("train", program(), optimizer=MOMENTUM, trainable=["down", "up"])
    [before] = client.tenants()
    forks = [source.fork(f"fork-{n}") for n in range(20)]
    for n, fork in enumerate(forks):
        fork.graph("train").submit_many([X + n / 20] * 2)
    for n, fork in enumerate(forks):
        model = Adapted()
        optimizer = torch.optim.SGD([model.down, model.up], 0.01, momentum=0.9)
        for _ in range(2):
            descend(model, optimizer, X + n / 20)
        assert_same(torch.tensor(fork.get_variable("up")), model.up.detach())

    def all_resident():
        contexts = worker_of(client).contexts
        return len({context.session for context in contexts}) == 20 and contexts

    assert MIB < sum(context.bytes for context in wait_until(all_resident)) < 1.5 * MIB
    [after] = client.tenants()
    assert 0 < after.stored_bytes - before.stored_bytes < MIB / 2


def test_a_checkpoint_uploads_only_what_changed(client):
    session = client.session("adapter")
    train = session.add_graph("train", program(), optimizer=MOMENTUM, trainable="up")
    stored = []
    for _ in range(3):
        train.run(X + 0.123)
        assert session.checkpoint().bytes > MIB
        stored.append(client.tenants()[0].stored_bytes)
    # `up` and its momentum.
    assert np.diff(stored).tolist() == [2 * 4 * WIDTH] * 2


@pytest.mark.parametrize(
    ("width", "options", "size"),
    [(5 * WIDTH, {}, "5.0"), (2 * WIDTH, {"optimizer": MOMENTUM}, "6.0")],
)
def test_a_graph_that_fits_no_worker_says_so_and_can_be_given_up(client, width, options, size):
    session = client.session("large")
    job = session.add_graph("large", program(width), **options).submit(X)
    behind = session.add_graph("small", scale()).submit(row(1))
    reason = f"no worker fits, as the graph needs {size} MiB and the largest budget is 4.0 MiB"
    assert reason in job.info().waiting_for
    if options:  # It trains, so the job behind it must see its write.
        wait_until(lambda: reason in behind.info().waiting_for, "the job behind to say why")
    else:
        assert behind.wait(60) == "succeeded"
    assert job.cancel()
    assert behind.result(60)["output"] == 2
    session.close()


def test_a_session_for_a_device_that_no_worker_has_says_so(client):
    job = client.session("elsewhere", device="sm_1").add_graph("g", scale()).submit(row(1))
    assert "a worker with the device 'sm_1': no worker fits" in job.info().waiting_for
    here = client.session("here", device=worker_of(client).arch)
    assert here.add_graph("g", scale()).run(row(1))["output"] == 2
    assert job.status() == "queued"


def test_a_matmul_larger_than_the_budget_runs_in_tiles(client):
    a, b = weight(1, 2048).T, weight(2, 256)
    np.testing.assert_allclose(client.session("op").run_op("matmul", a, b), a @ b, atol=1e-5)
    wait_until(lambda: worker_of(client).counters.get("op_tiles", 0) > 1, "the tiles' count")
