"""Formats, versions, rollouts, streams and chains, where a job may go to either of two workers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise

import numpy as np
import pytest
import torch

import graphmill
from tests.cluster import DEVICE, Fleet, wait_until
from tests.system import toys
from tests.system.learners import (
    CONVOLUTIONS,
    PROBE,
    Loop,
    add_evaluation,
    assert_close,
)
from tests.system.toys import row


class Tally(torch.nn.Module):
    def __init__(self, adds):
        super().__init__()
        self.adds = adds
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return self.total.add_(x).clone() if self.adds else self.total + x


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("pair"), lease_seconds=60) as fleet:
        fleet.scheduler = fleet.start_scheduler()
        boxes = [fleet.start_worker(DEVICE, wait=False, memory="1GiB") for _ in range(2)]
        for box in boxes:
            box.wait_ready()
        yield fleet


@contextmanager
def frozen(fleet):
    """What is leased meanwhile stays running."""
    pids = [worker.pid for worker in fleet.workers()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextmanager
def only(fleet, chosen):
    [other] = [worker.id for worker in fleet.workers() if worker.id != chosen.id]
    fleet.client.drain(other)
    yield
    fleet.client.resume(other)


def changes(session):
    return {name: v.changes for name, v in session.variables().items() if v.changes}


@pytest.mark.slow
def test_a_change_of_layout_is_counted_once_across_workers_removal_and_a_restart(pair):
    session, once = pair.client.session("formats"), dict.fromkeys(CONVOLUTIONS, 1)
    a = add_evaluation(session, "a", layout="contiguous")
    apart = add_evaluation(session, "apart", layout="contiguous", prefix="other.")
    b = add_evaluation(session, "b", layout="channels_last")
    answer = a.run(PROBE)["output"]
    apart.build().result()
    assert changes(session) == {}

    b.build().result()
    assert changes(session) == once
    assert (a.needs_rebuild, b.needs_rebuild, apart.needs_rebuild) == (True, False, False)
    for worker in pair.workers():
        with only(pair, worker):
            np.testing.assert_array_equal(a.run(PROBE)["output"], answer)
            assert_close(b.run(PROBE), Loop().evaluate())
    assert (changes(session), a.needs_rebuild, b.needs_rebuild) == (once, False, False)

    session.remove_graph("b")
    pair.scheduler.restart()
    np.testing.assert_array_equal(a.run(PROBE)["output"], answer)
    assert (changes(session), session.variables()["0.weight"].layout) == (once, "channels_last")


def test_two_workers_that_build_at_once_change_a_variable_once(pair):
    session = pair.client.session("race", max_format_changes=10)
    rivals = [add_evaluation(session, name, layout="contiguous") for name in "ab"]
    other = add_evaluation(session, "other", layout="channels_last")
    for graph in [*rivals, other]:
        graph.build().result()
    with frozen(pair):
        builds = [graph.build() for graph in rivals]
        assert {job.info().worker for job in builds} == {worker.id for worker in pair.workers()}
    assert [job.wait() for job in builds] == ["succeeded"] * 2
    assert changes(session) == dict.fromkeys(CONVOLUTIONS, 2)
    assert [graph.needs_rebuild for graph in [*rivals, other]] == [False, False, True]


def test_two_clients_read_the_version_that_each_job_was_submitted_after(pair):
    session = pair.client.session("versions", checkpoint_every=4)
    session.add_graph("add", Tally(adds=True), example=torch.ones(1))
    session.add_graph("read", Tally(adds=False), example=torch.ones(1))

    def work(_):
        with graphmill.connect(pair.url) as client:
            mine, jobs = client.session("versions"), []
            add, read = mine.graph("add"), mine.graph("read")
            for turn in range(15):
                jobs.append((add.submit([1.0]), True))
                jobs += [(job, False) for job in read.submit_many([([0.0],)] * 2, priority=turn)]
                if turn % 3 == 0:
                    mine.checkpoint()
            return [(job.id, writes, job.result()["output"], job.info()) for job, writes in jobs]

    ended = []
    with ThreadPoolExecutor(2) as pool:
        for worker in pair.workers():
            both = pool.map(work, range(2))
            # Its unsaved writes then move to the other, under load.
            with only(pair, worker):
                ended += [job for jobs in both for job in jobs]
    written = 0
    for _, writes, total, info in sorted(ended, key=lambda job: int(job[0], 16)):
        assert (info.version, total) == (written, written + writes)
        written += writes
    assert len({info.worker for *_, info in ended}) == 2


def test_during_a_rollout_under_load_every_job_sees_all_old_weights_or_all_new(pair):
    session, x = pair.client.session("rollout"), torch.ones(1, 4)
    graph = session.add_graph("g", toys.mlp_program(), max_batch=4)
    releases = [{n: v + at for n, v in toys.mlp().state_dict().items()} for at in range(5)]
    answers = [torch.func.functional_call(toys.mlp(), release, x) for release in releases]
    for worker in pair.workers():
        with only(pair, worker):
            graph.run(x)
    done, seen = threading.Event(), []

    def load():
        with graphmill.connect(pair.url) as client:
            served = client.session("rollout").graph("g")
            while not done.is_set():
                for job in [served.submit(x) for _ in range(6)]:
                    result, info = job.result(), job.info()
                    assert_close(result, answers[info.version])
                    seen.append((info.version, info.worker))

    def served(version):
        return version in dict(seen.copy()) or any(loader.done() for loader in loaders)

    with ThreadPoolExecutor(2) as pool:
        loaders = [pool.submit(load) for _ in range(2)]
        try:
            for version, release in enumerate(releases):
                if version:
                    session.load_variables(release)
                wait_until(lambda version=version: served(version), "the release to be served")
        finally:
            done.set()
    for loader in loaders:
        loader.result()
    assert {version for version, _ in seen} == set(range(5))
    assert len({worker for _, worker in seen}) == 2


def test_a_streams_jobs_run_one_after_another_on_one_worker(pair):
    session = pair.client.session("stream")
    graph = session.add_graph("g", toys.scale())
    graph.run(row(0))
    session.pause()
    with session.stream() as stream:
        jobs = [graph.submit(row(n), stream=stream, priority=n) for n in range(6)]
    session.resume()
    assert toys.values(job.result() for job in jobs) == toys.doubled(6)
    records = [job.info() for job in jobs]
    assert all(a.ended_at <= b.started_at for a, b in pairwise(records))
    assert len({record.worker for record in records}) == 1


def test_a_three_graph_chain_is_right_when_the_worker_is_killed_in_its_middle(pair):
    head, tail = pair.client.session("head"), pair.client.session("tail")
    graphs = [
        session.add_graph(f"times{n}", toys.scale(float(n)), prefix=f"{n}.")
        for session, n in [(head, 2), (tail, 3), (tail, 5)]
    ]
    for graph in graphs:
        graph.build().result()
    tail.pause()
    x = np.arange(20_000, dtype="f").reshape(-1, 1)
    first = graphs[0].submit(x)
    middle = graphs[1].submit(first.output())
    last = graphs[2].submit(middle.output())
    first.wait()
    with frozen(pair):
        tail.resume()
        victim = pair.kill_worker_process(wait_until(lambda: middle.info().worker))
    np.testing.assert_array_equal(last.result()["output"], 30 * x)
    assert [job.info().attempts for job in (first, middle, last)] == [1, 2, 1]
    assert middle.info().worker != victim.id
    wait_until(lambda: len({w.id for w in pair.workers()} - {victim.id}) == 2, "a new worker")
