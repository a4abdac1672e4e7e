"""Like jobs share rows, and yet each has its own id, outcome and place in the feed."""

import random

import pytest

from graphmill_models.api import stacks
from graphmill_models.api.jobs import (
    Item,
    ListJobs,
    OpenGroup,
    ReadFeed,
    ReadGroup,
    Selection,
    Submit,
)
from graphmill_models.api.protocol import Outcome, Report
from graphmill_models.api.variables import Checkpoint
from graphmill_models.errors import Conflict, Error, Failure, InvalidInput
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Output, Tensor
from graphmill_scheduler.jobs import bodies, cancellations, groups, results, retention, submissions
from graphmill_scheduler.pipeline.commits import Joinable, Pipeline
from graphmill_scheduler.policy.batching import MIXED_JOBS
from graphmill_scheduler.queries import jobs
from graphmill_scheduler.sessions import sessions
from tests.scheduler.store.stage import floats, ids_of


def submit(stage, values, **request):
    items = [Item({"x": floats(value)}) for value in values]
    return stage.change(submissions.submit, "g", Submit(items, **request))


def rows(stage):
    counts = (f"SELECT count(*) FROM {table}" for table in ("jobs", "inputs", "outcomes"))
    return [stage.sql(sql)[0][0] for sql in counts]


def in_pages(stage, read, request):
    found = []
    while True:
        page = stage.read(read, stage.tenant, request)
        found += [job for job in page.jobs if job.kind == "run"]
        if not page.jobs or (after := page.next) is None:
            return found
        request.after = after


@pytest.fixture
def graph(stage):
    stage.add("g", max_batch=64)
    worker = stage.join()
    stage.ready("g")
    stage.kill(worker, crashed=False)


def test_a_request_takes_one_row_and_then_one_for_each_task(stage, graph):
    before = rows(stage)
    ids = submit(stage, range(256))
    assert rows(stage) == [before[0] + 1, before[1] + 1, before[2]]
    stage.join()
    tasks = len(stage.play())
    assert tasks < 20
    assert rows(stage) == [before[0] + tasks, before[1], before[2] + tasks]
    assert [stage.result(job).outputs["output"] for job in ids] == list(map(floats, range(256)))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_befalls_some_jobs_leaves_their_neighbours_alone(stage, graph, monkeypatch, seed):
    monkeypatch.setattr(bodies, "SHARED_BYTES", [700, 60][seed % 2])
    chance = random.Random(seed)
    stage.change(groups.open, "all", OpenGroup("g"))
    ids = submit(stage, range(150), group="all")
    cancelled, failing, sources = (set(chance.sample(ids, 8)) for _ in range(3))
    for job in cancelled:
        stage.write(cancellations.cancel, stage.tenant, job)
    chained = {job: stage.submit("g", Output(job, "output")) for job in sorted(sources)}
    stage.join()
    while stage.leases:
        worker, task = stage.take()
        outcomes = [
            Outcome(work.id, "failed", error=Failure(job))
            if job in failing
            else Outcome(work.id, "succeeded", {"output": work.inputs["x"]})
            for job, work in zip(ids_of(task), task.jobs, strict=True)
            if chance.random() < 0.9 or work is task.jobs[0]  # The others are queued again.
        ]
        stage.report(worker, task, Report(outcomes[5:] + outcomes[:5], 0.01))
        stage.inline_bytes()

    def due(job):
        return "cancelled" if job in cancelled else "failed" if job in failing else "succeeded"

    found = stage.look(groups.read, "all", ReadGroup(start=3, limit=140)).results
    assert [(result.id, result.status) for result in found] == [(j, due(j)) for j in ids[3:143]]
    for value, job in enumerate(ids):
        for result in map(stage.result, [job, chained.get(job, job)]):
            assert result.status == due(job)
            assert result.error or result.outputs["output"].data == floats(value).data
    everyone = [*ids, *chained.values()]
    listed = in_pages(stage, jobs.listing, ListJobs(limit=7))
    assert [job.id for job in listed] == everyone[::-1]
    some = in_pages(stage, jobs.listing, ListJobs(ids=ids[5::9], limit=3))
    assert [job.id for job in some] == ids[5::9][::-1]
    feed = in_pages(stage, jobs.feed, ReadFeed(limit=7))
    assert feed == sorted(listed, key=lambda job: job.cursor)
    assert len({job.cursor for job in feed}) == len(everyone)


def test_a_stretch_expires_a_page_at_a_time_and_gives_its_bytes_back(stage, graph):
    before = stage.inline_bytes()
    ids = submit(stage, range(50), options=JobOptions(keep_for=1))
    stage.join(), stage.play()
    stage.now += 2
    assert stage.write(retention.expire, 30) == 30
    assert sum(stage.result(job).error is not None for job in ids) == 30
    stage.sweep()
    assert stage.inline_bytes() == before


def test_single_submits_of_one_commit_share_a_row_unless_one_is_refused(stage, graph):
    def together(*requests):
        def change(tx, joined):
            tx.now = stage.now
            return submissions.submit_singles(tx, stage.tenant, stage.session, "g", joined)

        replies = []
        changes = [Joinable("key", change, request) for request in requests]
        Pipeline(stage.database, lambda _: None).commit(changes, lambda got, _: replies.extend(got))
        return replies

    first, second, third = (Submit([Item({"x": floats(n)})], key=str(n)) for n in range(3))
    before = rows(stage)[0]
    ids = together(first, second, Submit(first.items))
    assert (len({job for [job] in ids}), rows(stage)[0]) == (3, before + 1)
    again, refusal, new, twice = together(second, Submit([Item({})]), third, third)
    assert (again, isinstance(refusal, Error), new) == (ids[1], True, twice)
    assert stage.state().queued == 4


@pytest.mark.parametrize("options", [{}, {"stream": "line"}])
def test_a_stack_gives_the_jobs_that_its_items_would(stage, graph, options):
    stage.change(sessions.open_stream, "line")
    stack = stacks.of_items([Item({"x": floats(n, -n)}) for n in range(5)])
    ids = stage.change(submissions.submit, "g", Submit([stack], JobOptions(**options), count=5))
    stage.join(), stage.play()
    assert [stage.result(job).outputs["output"] for job in ids] == [floats(n, -n) for n in range(5)]
    assert stage.graph("g").steps == 5


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        (Item({"x": Tensor("float32", (1,), bytes(13))}), "the data of 3 jobs"),
        (Item({"x": Tensor("float32", (1,), bytes(12))}, seed=1), "only inline inputs"),
        (Item({"x": Tensor("float32", (1,), blob="0" * 64)}), "only inline inputs"),
        (Item({"x": Tensor("float32", (1,), bytes(24))}), "takes 4 bytes; got 8"),
        (Item({"y": Tensor("float32", (1,), bytes(12))}), "item 0: .*'x'"),
        (Item({}), "only inline inputs"),
    ],
)
def test_a_wrong_stack_is_refused(stage, graph, item, reason):
    with pytest.raises(InvalidInput, match=reason):
        stage.change(submissions.submit, "g", Submit([item], count=3))
    assert stage.state().queued == 0


@pytest.mark.parametrize(
    ("seconds", "pause", "small"), [(1e-4, 0, True), (1e-4, 1, False), (0.1, 0, False)]
)
def test_a_quick_backlog_takes_small_tasks_between_those_of_an_urgent_map(
    stage, graph, seconds, pause, small
):
    worker = stage.join()
    submit(stage, range(64))
    stage.finish(*stage.take(), seconds=seconds)
    submit(stage, range(64), options=JobOptions(priority=1))
    stage.finish(*stage.take(), seconds=seconds)
    stage.now += pause
    submit(stage, range(64))
    holder, task = stage.take()
    assert (holder, len(task.jobs)) == (worker, MIXED_JOBS if small else 64)


def test_scattered_results_are_deleted_and_read_a_few_shared_bodies_at_a_time(
    stage, graph, monkeypatch
):
    stage.join()
    ids = submit(stage, range(256))
    stage.play()
    [(body,)] = stage.sql("SELECT max(length(body)) FROM outcomes")
    monkeypatch.setattr(retention, "_BYTES_PER_COMMIT", body - 1)
    monkeypatch.setattr(results, "REPLY_BYTES", body - 1)
    assert len(stage.read(results.fetch, stage.tenant, ids[::32])) < 8

    chosen, counts, before = Selection(ids=ids[::32]), [], None
    while not counts or before:
        count, before = stage.write(retention.delete_results, stage.tenant, chosen, before)
        counts.append(count)
    assert (sum(counts), max(counts) < 8) == (8, True)
    kept = [stage.result(job).outputs.get("output") for job in ids]
    assert kept == [floats(n) if n % 32 else None for n in range(256)]


def test_a_cancelled_command_has_no_inputs_to_show(stage):
    stage.change(sessions.pause, True)
    stage.write(cancellations.cancel, stage.tenant, job := stage.command(Checkpoint("c")))
    with pytest.raises(Conflict, match="only a run or an op has inputs"):
        stage.read(results.inputs, stage.tenant, job)
