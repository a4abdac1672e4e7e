"""Sharing, formats, checkpoints and the log."""

import pytest

from graphmill_models.api.protocol import Report, Save
from graphmill_models.api.variables import Checkpoint, Fork, Get, Load, Restore
from graphmill_models.errors import Conflict, InvalidGraph
from graphmill_scheduler.commands import graphs
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.fleet import tasks
from graphmill_scheduler.sessions import checkpoints
from tests.scheduler.store.stage import TRAINING

CONV = {"conv": 1.0, "bias": 2.0}


def changes(stage):
    return {name: v.changes for name, v in stage.variables().items()}


def marks(stage, *names):
    return [stage.graph(name).needs_rebuild for name in names]


def value_of(stage, name="w"):
    job = stage.command(Get(name))
    stage.play()
    return stage.result(job).outputs["output"]


def test_a_format_change_is_counted_once_and_marks_only_its_holders(stage, database_url):
    stage.add("a", CONV, layout="contiguous")
    stage.add("b", CONV, layout="channels_last")
    stage.add("apart", {"other": 0.0})
    stage.join()
    assert marks(stage, "a", "b", "apart") == [True, True, True]
    stage.ready("a", "apart", "b")
    assert changes(stage) == {"conv": 1, "bias": 0, "other": 0}
    assert marks(stage, "a", "b", "apart") == [True, False, False]

    stage.submit("a")
    stage.play()
    assert marks(stage, "a", "b") == [False, False]
    stage.change(graphs.remove, "b")
    stage.database = Database(database_url)
    assert (changes(stage)["conv"], stage.variables()["conv"].layout) == (1, "channels_last")
    stage.database.close()


@pytest.mark.parametrize(
    ("limit", "layout"), [(0, "contiguous"), (2, "contiguous"), (3, "channels_last")]
)
def test_two_graphs_flip_a_variable_only_up_to_the_limit(stage, limit, layout):
    stage.session = "limited"
    stage.open(max_format_changes=limit).join()
    stage.add("a", CONV, layout="channels_last")
    stage.add("b", CONV, layout="contiguous")
    for name in "ababab":
        stage.ready(name)
    assert (changes(stage)["conv"], stage.variables()["conv"].layout) == (limit, layout)


def test_a_build_keeps_the_mark_that_another_set_meanwhile(stage):
    stage.session = "limited"
    stage.open(max_format_changes=2)
    stage.add("a", CONV, layout="contiguous")
    stage.add("b", CONV, layout="channels_last")
    stage.join(), stage.join()
    stage.ready("a", "b")
    stage.ready("a")
    assert marks(stage, "a", "b") == [False, True]

    stage.session = "racing"
    stage.open(max_format_changes=9)
    stage.add("a", CONV, layout="contiguous")
    stage.add("b", CONV, layout="channels_last")
    stage.ready("a", "b")
    stage.build("a"), stage.build("b")
    first, second = stage.take(), stage.take()
    stage.finish(*second), stage.finish(*first)
    assert marks(stage, "a", "b") == [True, False]


def test_a_graph_added_after_a_change_is_not_marked_by_it(stage):
    stage.add("low", CONV, precision="bf16", layout="contiguous")
    stage.join()
    stage.ready("low")
    stage.add("exact", CONV)
    stage.ready("exact")
    assert marks(stage, "low", "exact") == [False, False]
    assert {v.resident_dtype for v in stage.variables().values()} == {"bfloat16"}
    assert {v.dtype for v in stage.variables().values()} == {"float32"}


def test_auto_layout_leaves_alone_what_any_graph_writes(stage):
    both = {"conv_trained": 1.0, "conv_frozen": 2.0}
    stage.add("train", both, trainable=("*trained",), **TRAINING)
    stage.add("eval", both)
    stage.join()
    stage.ready("train", "eval")
    assert changes(stage) == {"conv_trained": 0, "conv_frozen": 1}


def test_a_change_waits_for_unsaved_writes_to_be_checkpointed(stage):
    stage.add("train", {"w": 0.0, **CONV}, **TRAINING)
    stage.add("last", CONV, layout="channels_last")
    stage.submit("train")
    stage.join()
    stage.play()
    stage.build("last")
    assert ([lease.kind for lease in stage.leases], changes(stage)["conv"]) == (["checkpoint"], 0)
    stage.play()
    assert changes(stage)["conv"] == 1


def test_unrelated_weights_under_one_name_are_a_conflict(stage):
    stage.add("a", {"w": 1.0})
    with pytest.raises(Conflict, match=r"'w'.*variables=\"keep\".*variables=\"replace\""):
        stage.add("b", {"w": 2.0})
    with pytest.raises(Conflict, match=r"float32\[1, 1, 1, 1\].*prefix="):
        stage.add("b", {"w": 1.0}, shape=(2, 1, 1, 1), variables="replace")
    assert stage.add("b", {"w": 2.0}, variables="keep").variables == ["w"]
    assert value_of(stage) == stage.value(1.0)
    assert stage.add("c", {"w": 2.0}, prefix="c.").variables == ["c.w"]
    stage.add("d", {"w": 2.0}, variables="replace")
    assert value_of(stage) == stage.value(2.0)


def test_a_graph_joins_with_the_first_upload_or_the_latest_checkpoint(stage):
    stage.add("train", **TRAINING)
    stage.submit("train")
    stage.join()
    assert value_of(stage) == stage.value(1.0)
    stage.add("original", {"w": 0.0})
    stage.add("trained", {"w": 1.0})
    assert value_of(stage) == stage.value(1.0)


def test_a_wrapped_model_is_warned_that_it_shares_nothing(stage):
    stage.add("eval", {"fc.weight": 1.0})
    [warning] = stage.add("train", {"model.fc.weight": 1.0}).warnings
    assert "strip_prefix='model.'" in warning
    assert not stage.add("right", {"model.fc.weight": 1.0}, strip_prefix="model.").warnings


def test_a_model_with_one_name_in_common_is_not_told_to_share(stage):
    stage.add("one", {"norm": 1.0, "a": 1.0, "b": 1.0})
    assert not stage.add("other", {"bert.norm": 1.0, "bert.c": 1.0}).warnings


def test_replacing_a_graph_switches_its_weights_between_two_jobs(stage):
    stage.add("g", {"w": 1.0})
    stage.submit("g")
    with pytest.raises(Conflict, match=r"other weights.*prefix=.*replace=True.*resets trained"):
        stage.add("g", {"w": 2.0})
    stage.add("g", {"w": 2.0}, replace=True, shape=(2, 1, 1, 1))
    stage.submit("g")
    stage.join()
    seen = []
    while stage.leases:
        worker, task = stage.take()
        if task.kind == "run":
            seen.append(stage.read(tasks.state, worker, task.id, False).variables["w"])
        stage.finish(worker, task)
    assert seen == [stage.value(1.0), stage.value(2.0, (2, 1, 1, 1))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": {"lr": 1}}, "needs a name"),
        ({"optimizer": {"name": "Adam", "momentum": 1}}, "momentum"),
        ({"optimizer": {"name": "SGD", "groups": {"*.bias": {}}}}, "matches none"),
        ({"optimizer": {"name": "SGD", "groups": {"w": {"lr": -1}}}}, "lr"),
        ({**TRAINING, "trainable": ("lora*",)}, "matches none"),
        ({**TRAINING, "loss": "output"}, "one floating-point number"),
        ({"clip_norm": 1.0}, "needs an optimizer"),
        ({"summary": ("nope",)}, "no output is named"),
        ({"pad": {"x": 0}}, "needs max_batch"),
        ({"pad": {"x": 0}, "max_batch": 2}, "dynamic length"),
        ({"strip_prefix": "model."}, "starts none"),
    ],
)
def test_options_that_do_not_fit_the_graph_are_refused(stage, options, message):
    with pytest.raises(InvalidGraph, match=message):
        stage.add("g", **options)
    assert stage.variables() == {}


def test_writers_pause_at_twice_the_interval_and_old_checkpoints_go(stage):
    stage.session = "often"
    stage.open(checkpoint_every=2).add("train", **TRAINING)
    for _ in range(24):
        stage.submit("train")
    stage.join()
    while runs := [at for at, lease in enumerate(stage.leases) if lease.kind != "checkpoint"]:
        stage.finish(*stage.take(runs[0]))
    assert (stage.state().unsaved, stage.state().queued) == (4, 20)
    stage.play()
    kept = stage.look(checkpoints.listing).checkpoints
    assert (len(kept), kept[-1].version) == (checkpoints.AUTOMATIC_KEPT, 24)
    assert stage.sql("SELECT count(*) FROM log") == [(0,)]


def test_unsaved_writes_are_checkpointed_in_time_even_without_their_worker(stage):
    stage.add("train", **TRAINING)
    stage.submit("train")
    worker = stage.join()
    stage.play()
    stage.kill(worker)
    stage.join()
    stage.sweep(after=299)
    assert not stage.leases
    stage.sweep(after=2)
    assert [task.kind for task in stage.play()] == ["checkpoint"]
    assert stage.state().unsaved == 0


def test_a_checkpoint_counts_only_from_the_home_at_a_committed_write(stage):
    stage.add("train", **TRAINING)
    first = int(stage.submit("train"), 16)
    home = stage.join()
    [*_, task] = stage.play()
    stranger, running = stage.join(), int(stage.submit("train"), 16)

    def save(worker, covers):
        message = Save(task.session, covers, {"w": stage.value(1.0)}, {})
        return stage.write(checkpoints.save, worker, message)

    assert [save(stranger, first), save(home, running), save(home, first)] == [False, False, True]


def test_three_failed_replays_break_the_session_until_a_restore(stage):
    stage.add("train", **TRAINING)
    stage.submit("train")
    stage.join()
    stage.play()
    doomed = stage.submit("train")
    for _ in range(3):
        stage.report(*stage.take(), Report(replay_error="a blob is damaged"))
    assert "a blob is damaged" in stage.result(doomed).error.error
    assert "'auto-0'" in stage.state().broken
    assert stage.statuses(stage.submit("train"), stage.command(Get("w"))) == ["failed", "failed"]
    stage.command(Restore("auto-0"))
    assert value_of(stage) == stage.value(0.0)
    again = stage.submit("train")
    stage.play()
    assert stage.statuses(again) == ["succeeded"]


def test_a_fork_and_a_rollout_store_nothing_new(stage):
    stage.add("train", **TRAINING)
    stage.command(Checkpoint("start"))
    stage.submit("train")
    stage.command(Checkpoint("tuned"))
    stage.join()
    stage.play()
    stored = stage.sql("SELECT count(*) FROM blobs")
    stage.command(Fork("child", "start"))
    stage.session = "child"
    assert (stage.graph("train").variables, value_of(stage)) == (["w"], stage.value(0.0))
    stage.command(Load("s", "tuned"))
    assert value_of(stage) == stage.value(1.0)
    assert stage.sql("SELECT count(*) FROM blobs") == stored


def test_a_fork_never_pairs_a_new_graph_with_the_old_weights(stage):
    stage.add("g", {"w": 1.0})
    stage.submit("g")
    forking = stage.command(Fork("child"))
    stage.add("g", {"w": 2.0}, replace=True)
    stage.join()
    stage.play()
    assert "fork again" in stage.result(forking).error.error


def test_a_rollout_goes_by_every_name_of_a_tied_weight(stage):
    stage.add("g", {"embed=head": 1.0})
    stage.command(Checkpoint("tied"))
    stage.session = "untied"
    stage.open().add("g", {"embed": 2.0, "head": 3.0})
    stage.command(Checkpoint("apart"))
    stage.command(Load("s", "tied"))
    assert [value_of(stage, "embed"), value_of(stage, "head")] == [stage.value(1.0)] * 2
    stage.session = "s"
    assert "values differ" in stage.result(stage.command(Load("untied", "apart"))).error.error
    assert value_of(stage, "head") == stage.value(1.0)


def test_another_codec_is_taken_by_a_replacement_and_otherwise_warned_of(stage):
    old, new = {"recipe": "old labels"}, {"recipe": "new labels"}
    stage.add("g", codec=old)
    assert stage.add("g", codec=old).warnings == []
    kept = stage.add("g", codec=new)
    assert (kept.codec, "replace=True" in kept.warnings[0]) == (old, True)
    replaced = stage.add("g", replace=True, codec=new)
    assert (replaced.codec, replaced.warnings) == (new, [])
