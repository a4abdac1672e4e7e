import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import graphmill
from graphmill import Item
from graphmill_models.api.jobs import ListGroups
from tests.cluster import wait_until
from tests.system import learners, toys
from tests.system.toys import row


@pytest.fixture
def graph(session):
    return session.add_graph("g", toys.scale(), max_batch=256)


def test_a_killed_client_carries_on_and_another_collects_each_result_once(cluster, session, graph):
    script = f"""
import sys, graphmill
def rows():
    for index in range(3000):
        if index == 1500:
            sys.stdin.read()
        yield [[index]]
graph = graphmill.connect({cluster.url!r}).session({session.name!r}).graph("g")
graph.submit_all(rows(), name="night")
"""

    def submitted():
        with suppress(graphmill.NotFound):
            return session.group("night").progress().submitted

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as first:
        try:
            wait_until(submitted, "the first jobs")
        finally:
            first.kill()
    assert 0 < submitted() <= 1500
    assert not session.group("night").progress().sealed
    subprocess.run([sys.executable, "-c", script], input=b"", check=True, timeout=120)

    group = session.group("night")
    assert toys.values(group.results()) == toys.doubled(3000)
    progress = group.progress()
    assert (progress.submitted, progress.succeeded, progress.sealed) == (3000, 3000, True)
    assert graph.steps == 3000


def test_what_was_read_before_the_source_failed_is_kept_and_then_skipped(session, graph):
    with pytest.raises(ZeroDivisionError):
        graph.submit_all((row(index) if index < 5 else 1 / 0 for index in range(9)), "run")
    assert session.group("run").progress().submitted == 5
    group = graph.submit_all(toys.rows(7), "run")
    assert toys.values(group.results()) == toys.doubled(7)
    assert toys.values(group.results(start=5)) == [10, 12]
    assert graph.steps == 7


def interrupt(graph, items, name="run", **options):
    """Leaves a group that has those items, and is not sealed."""

    def source():
        yield from items
        raise InterruptedError

    with pytest.raises(InterruptedError):
        graph.submit_all(source(), name, **options)


def test_the_same_call_gives_a_finished_group_and_runs_nothing(session, graph):
    items = [row(1), Item(row(2), b"note"), "bad", np.ones((20_000, 1), np.float32)]
    ids = [entry.id for entry in graph.submit_all(items, "run", seed=range(4)).entries()]
    session.close()
    with warnings.catch_warnings(action="error"):
        again = graph.submit_all([[[1]], *items[1:]], "run", seed=[0, 1, 2, 3])
    assert [entry.id for entry in again.entries()] == ids


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("items", "options", "reason"),
    [
        ([row(0), row(1), row(9)], {}, "item 2 had other inputs"),
        ([row(0), Item(row(1), b"note"), row(2)], {}, "item 1 had other inputs"),
        ([row(0), "bad", row(2)], {}, "item 1 had other inputs"),
        ([row(0), row(1)], {}, "has 3 items; got only 2"),
        ([], {}, "has 3 items; got only 0"),
        (list(toys.rows(4)), {"seed": 1}, "item 0 had other inputs or options"),
        (list(toys.rows(3)), {"seed": [None, None, 1]}, "item 2 had other inputs or options"),
        (list(toys.rows(3)), {"priority": 1}, "item 0 had other inputs or options"),
    ],
)
def test_other_items_or_options_are_a_conflict(session, graph, finished, items, options, reason):
    interrupt(graph, toys.rows(3))
    if finished:
        graph.submit_all(toys.rows(3), "run")
    with pytest.raises(graphmill.Conflict, match=reason):
        graph.submit_all(items, "run", **options)
    assert toys.values(graph.submit_all(toys.rows(3), "run").results()) == toys.doubled(3)


def test_one_late_difference_among_thousands_is_found(session, graph):
    session.pause()
    graph.submit_all(toys.rows(9000), "run")
    assert graph.submit_all(toys.rows(9000), "run").snapshot.submitted == 9000
    with pytest.raises(graphmill.Conflict, match="item 8999 had"):
        graph.submit_all([*toys.rows(8999), row(-1)], "run")


def test_a_sealed_group_takes_no_more_items(session, graph):
    graph.submit_all(toys.rows(2), "run")
    with pytest.raises(graphmill.Conflict, match="ended with 2 items; got more"):
        graph.submit_all(toys.rows(3), "run")
    session.pause()
    interrupt(graph, toys.rows(2), "stopped")
    session.group("stopped").cancel()
    with pytest.raises(graphmill.Conflict, match="was cancelled with 2 items; got more"):
        graph.submit_all(toys.rows(3), "stopped")


def test_start_carries_on_without_reading_the_earlier_items(session, graph):
    interrupt(graph, toys.rows(3))
    with pytest.raises(graphmill.Conflict, match="has 3 jobs; got start=4"):
        graph.submit_all([row(4)], "run", start=4)
    with pytest.raises(graphmill.Conflict, match="item 2 had"):
        graph.submit_all([row(3)], "run", start=2)
    group = graph.submit_all([row(3), row(4)], "run", start=3)
    assert toys.values(group.results()) == toys.doubled(5)


def test_a_call_that_races_another_with_other_items_is_a_conflict(session, graph):
    def overtaken():
        interrupt(graph, toys.rows(2))
        yield from (row(0), row(7), row(2))

    with pytest.raises(graphmill.Conflict, match="item 1 had"):
        graph.submit_all(overtaken(), "run")
    assert session.group("run").progress().submitted == 2


def test_a_new_stream_resumes_the_group(session, graph):
    with session.stream() as stream:
        interrupt(graph, toys.rows(2), stream=stream)
    with session.stream() as stream:
        group = graph.submit_all(toys.rows(3), "run", stream=stream)
    assert toys.values(group.results()) == toys.doubled(3)


def test_another_model_is_a_conflict_for_a_name_and_for_a_key(session, graph):
    graph.submit_all(toys.rows(2), "run")
    job = graph.submit(row(1), key="one")
    session.add_graph("g", toys.scale(3.0), replace=True)
    with pytest.raises(graphmill.Conflict, match="another model"):
        graph.submit_all(toys.rows(2), "run")
    with pytest.raises(graphmill.Conflict, match=f"job {job.id}"):
        graph.submit(row(1), key="one")

    # The first model again, with an option that changes no answer.
    session.add_graph("g", toys.scale(), replace=True, max_batch=8)
    assert graph.submit(row(1), key="one") == job
    with pytest.warns(UserWarning, match="written after"):
        assert toys.values(graph.submit_all(toys.rows(2), "run").results()) == [0, 2]


def test_training_resumes_exactly_and_another_rate_is_a_conflict(session):
    train, batches = learners.add_training(session), list(map(learners.batch, range(4)))
    options = {"seed": range(4), "lr": learners.ADAMW["lr"]}
    interrupt(train, batches[:2], "epoch", **options)
    with pytest.raises(graphmill.Conflict, match="item 0 had other inputs or options"):
        train.submit_all(batches, "epoch", **options | {"lr": 0.5})
    with warnings.catch_warnings(action="error"):
        train.submit_all(batches, "epoch", **options)
        train.submit(learners.batch(4), seed=4)
        group = train.submit_all(batches, "epoch", **options)
    losses = [result["loss"].item() for result in group.results()]
    assert losses == pytest.approx(learners.Loop().train(range(4)).losses, rel=1e-4)

    learners.add_training(session, replace=True, optimizer={"name": "AdamW", "lr": 0.5})
    with pytest.raises(graphmill.Conflict, match="another model"):
        train.submit_all(batches, "epoch", **options)


def test_results_from_before_later_training_come_with_a_warning(session):
    train, evaluate = learners.add_training(session), learners.add_evaluation(session)
    before = next(evaluate.submit_all([learners.PROBE], "held-out").entries())
    session.pause()
    train.submit(learners.batch(0))
    with pytest.warns(UserWarning, match="variables were written after them") as caught:
        group = evaluate.submit_all([learners.PROBE], "held-out")
    assert (next(group.entries()).id, caught[0].filename) == (before.id, __file__)


def test_notes_and_errors_keep_their_places(session, graph):
    items = [
        Item(row(1), b"good"),
        Item(note=b"torn", error="line 2"),
        Item("text", b"odd"),
        row(4),
    ]
    graph.submit_all(items, "run", meta={"source": "rows.csv"})
    group = session.group("run")
    assert (group.graph, group.meta) == ("g", {"source": "rows.csv"})
    good, torn, odd, bare = entries = list(group.entries())
    assert [entry.note for entry in entries] == [b"good", b"torn", b"odd", b""]
    assert toys.values([good.result, bare.result]) == [2, 8]
    assert (good.error, torn.result, torn.reason) == (None, None, "line 2")
    assert "got a str" in str(odd.error)
    kinds = [type(result) for result in group.results(errors="return")]
    assert kinds == [dict, graphmill.JobFailed, graphmill.JobFailed, dict]
    with pytest.raises(graphmill.JobFailed, match="line 2"):
        list(group.results())


def test_other_work_under_a_groups_name_is_a_conflict(session, graph):
    graph.submit_all([], "run", meta={"source": "a"})
    assert list(session.group("run").results()) == []
    with pytest.raises(graphmill.Conflict, match="other work"):
        graph.submit_all([], "run", meta={"source": "b"})
    with pytest.raises(graphmill.Conflict, match="runs the graph 'g'"):
        session.copy_graph("g", "h").submit_all([], "run")


def test_a_group_is_cancelled_and_deleted(session, graph):
    session.pause()
    group = graph.submit_all(toys.rows(5))
    assert group.cancel() == group.progress().cancelled == 5
    assert {type(error) for error in group.results(errors="return")} == {graphmill.JobCancelled}
    group.delete()
    with pytest.raises(graphmill.NotFound, match=group.name):
        session.group(group.name)


def test_writers_keep_their_order_across_requests(session):
    graph = session.add_graph("count", toys.counter())
    group = graph.submit_all([[index % 2] for index in range(20)], "steps")
    total, totals = 0, []
    for index in range(20):
        totals.append(total := 2 * total + index % 2)
    assert toys.values(group.results()) == totals


def test_a_sessions_groups_are_listed_by_name_across_pages(session, graph, monkeypatch):
    monkeypatch.setattr("graphmill.api.sessions.ListGroups", partial(ListGroups, limit=2))
    assert session.groups() == []
    for size, name in enumerate("cab", 1):
        graph.submit_all(toys.rows(size), name)
    listed = [(group.name, group.snapshot.submitted) for group in session.groups()]
    assert listed == [("a", 2), ("b", 3), ("c", 1)]


def test_waiting_for_a_group_outlasts_its_jobs_and_raises_for_none_of_them(session, graph):
    session.pause()
    group = graph.submit_all([row(1), "no tensor", row(2)], "night")
    with pytest.raises(TimeoutError, match="goes on"):
        group.wait(0.05)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(group.wait)
        session.resume()
    assert (waiting.result().succeeded, waiting.result().failed) == (2, 1)
    group.delete()
    with pytest.raises(graphmill.NotFound):
        group.wait()


def test_a_group_that_its_client_left_unsealed_ends_only_when_cancelled(session, graph):
    def rows():
        yield row(1)
        raise EOFError

    with pytest.raises(EOFError):
        graph.submit_all(rows(), "night")
    with pytest.raises(TimeoutError, match="not sealed"):
        session.group("night").wait(0)
    session.group("night").cancel()
    assert session.group("night").wait().sealed
