"""Commands and first builds overtake the readers ahead of them, which keep their values."""

import pytest

from graphmill_models.api.protocol import Context, ContextKey, Outcome, Report, earlier
from graphmill_models.api.variables import Assign, Checkpoint, Close, Fork, Get, Load, Restore
from graphmill_models.errors import Failure
from graphmill_models.tensors import Output
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.fleet import tasks
from graphmill_scheduler.jobs import cancellations
from graphmill_scheduler.policy.overtaking import MOST_PINS
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import blobs
from tests.scheduler.store.stage import TRAINING, Stage, ids_of


@pytest.fixture
def built(stage):
    """`w` is 0. A reading and a training graph are built, and there is no worker."""
    stage.add("read", max_batch=8)
    stage.add("train", **TRAINING)
    worker = stage.join()
    stage.ready("read", "train")
    stage.kill(worker, crashed=False)
    return stage


def assign(stage, number):
    return stage.command(Assign({"w": stage.value(number)}))


def state_of(stage, worker, task):
    state = stage.read(tasks.state, worker, task.id, True)
    assert state.last_write_id == task.last_write_id
    return state


def play(stage):
    """The `w` that each run was given, in the order of their leases."""
    seen = {}
    while stage.leases:
        worker, task = stage.take()
        if task.kind == "run":
            seen |= dict.fromkeys(ids_of(task), state_of(stage, worker, task).variables["w"])
        stage.finish(worker, task, seconds=0.001)
    return list(seen.items())


def unnamed_manifests(stage):
    return stage.sql("SELECT count(*) FROM manifests WHERE name IS NULL")[0][0]


@pytest.mark.parametrize("how", ["assign", "load", "restore", "replace"])
def test_an_urgent_job_goes_first_on_new_values_and_the_backlog_keeps_the_old(built, how):
    assign(built, 7.0), built.command(Checkpoint("seven")), assign(built, 0.0)
    backlog = [built.submit("read", priority=-1) for _ in range(20)]
    {
        "assign": lambda: assign(built, 7.0),
        "load": lambda: built.command(Load("s", "seven")),
        "restore": lambda: built.command(Restore("seven")),
        "replace": lambda: built.add("read", {"w": 7.0}, replace=True, max_batch=8),
    }[how]()
    urgent, later = built.submit("read", priority=5), built.submit("read", priority=-1)
    built.join()
    old, new = built.value(0.0), built.value(7.0)
    assert play(built) == [(urgent, new), (later, new), *((job, old) for job in backlog)]
    assert [built.info(job).version for job in (backlog[-1], urgent)] == [2, 3]
    assert unnamed_manifests(built) == 1


def test_commands_that_write_nothing_neither_wait_nor_pin(built):
    built.submit("read")
    ids = [built.command(command) for command in (Get("w"), Checkpoint("c"), Fork("twin", None))]
    assert built.statuses(*ids) == ["succeeded"] * 3
    assert unnamed_manifests(built) == 2  # The session's and the fork's.
    assert built.statuses(built.command(Close())) == ["queued"]


def test_a_fork_after_a_rollout_has_the_new_values(built):
    built.submit("read")
    assign(built, 7.0), built.command(Fork("twin", None))
    built.session = "twin"
    assert built.result(built.command(Get("w"))).outputs["output"] == built.value(7.0)


def test_a_reader_keeps_its_values_on_a_worker_and_after_its_death(built):
    reader, doomed = built.submit("read"), built.join()
    _, task = built.take()
    assert built.statuses(assign(built, 7.0)) == ["succeeded"]
    assert state_of(built, doomed, task).variables["w"] == built.value(0.0)
    built.kill(doomed)
    built.join()
    assert play(built) == [(reader, built.value(0.0))]


def test_a_cancelled_reader_keeps_its_values_until_its_task_ends(built):
    reader, worker = built.submit("read"), built.join()
    _, task = built.take()
    built.write(cancellations.cancel, "default", reader)
    assign(built, 7.0)
    assert state_of(built, worker, task).variables["w"] == built.value(0.0)
    built.finish(worker, task)
    assert unnamed_manifests(built) == 1


def test_chains_and_streams_cross_a_rollout_in_their_order(built):
    built.change(sessions.open_stream, "line")
    first, second = (built.submit("read", stream="line") for _ in range(2))
    assign(built, 1.0)
    chained = built.submit("read", Output(second, "output"))
    assign(built, 2.0)
    last = built.submit("read", Output(chained, "output"), stream="line", priority=5)
    built.join()
    values = map(built.value, (0.0, 0.0, 1.0, 2.0))
    assert play(built) == list(zip((first, second, chained, last), values, strict=True))


def test_no_command_passes_a_writer_and_no_writer_a_pinned_reader(built):
    reader = built.submit("read", priority=-1)
    assign(built, 1.0)
    step, write = built.submit("train", priority=5), assign(built, 2.0)
    assert built.statuses(write) == ["queued"]
    built.join()
    assert play(built) == [(reader, built.value(0.0)), (step, built.value(1.0))]
    assert built.statuses(write) == ["succeeded"]


def test_unsaved_steps_are_saved_beside_the_backlog_and_then_pinned(built):
    built.submit("train")
    built.join()
    built.play()
    backlog = [built.submit("read", priority=-1) for _ in range(40)]
    write, urgent = assign(built, 7.0), built.submit("read", priority=5)
    assert [lease.kind for lease in built.leases] == ["run", "run", "checkpoint"]
    built.finish(*built.take(2))
    assert built.statuses(write) == ["succeeded"]
    seen = play(built)
    assert seen.pop(2) == (urgent, built.value(7.0))
    assert seen == [(job, built.value(1.0)) for job in backlog]


def test_a_restore_waits_for_the_readers_of_the_steps_that_it_discards(built):
    built.command(Checkpoint("start")), built.submit("train")
    built.join()
    built.play()
    built.submit("read")
    restore = built.command(Restore("start"))
    assert built.statuses(restore) == ["queued"]
    assert [task.kind for task in built.play()] == ["run"]
    assert built.statuses(restore) == ["succeeded"]


def test_a_pin_keeps_its_blobs_for_as_long_as_its_own_readers(built):
    def stored():
        built.sweep(after=blobs.HOLD_SECONDS + 1), built.sweep(after=blobs.HOLD_SECONDS + 1)
        return [bool(built.read(blobs.find, "default", [value.blob])) for value in values]

    values, readers = [built.value(number) for number in (1.0, 2.0, 3.0)], []
    for value in values:
        built.command(Assign({"w": value}))
        readers.append(built.submit("read"))
    assert stored() == [True, True, True]
    built.write(cancellations.cancel, "default", readers[1])
    assert stored() == [True, False, True]
    built.change(deletion.delete_session)
    assert stored() == [False, False, False]


def test_past_the_most_pins_a_write_waits_for_one_to_go(built):
    readers, writes = zip(
        *((built.submit("read"), assign(built, at + 1.0)) for at in range(MOST_PINS + 1)),
        strict=True,
    )
    assert built.statuses(*writes) == ["succeeded"] * MOST_PINS + ["queued"]
    built.join()
    assert play(built) == [(job, built.value(float(at))) for at, job in enumerate(readers)]


def test_a_worker_holds_pinned_values_apart_until_their_readers_end(built):
    built.submit("read"), assign(built, 7.0), built.submit("read")
    worker = built.join()
    (_, old), (_, new) = built.take(), built.take()
    assert old.session == earlier(new.session)
    held = [Context(ContextKey(task.session), "default", "s", None, 1) for task in (old, new)]
    assert built.beat(worker, [old.id, new.id], held).release == []
    built.finish(worker, old)
    assert built.beat(worker, [new.id], held).release == [held[0].key]


def test_a_first_build_passes_only_less_urgent_readers(built):
    built.add("new", max_batch=8)
    built.add("idle", max_batch=8)
    worker = built.join()
    built.ready("idle")
    built.kill(worker, crashed=False)
    pressing, idle = built.submit("read", priority=5), built.submit("idle", priority=-1)
    job = built.submit("new", priority=5)
    built.join()
    played = [ids_of(task) if task.kind == "run" else task.kind for task in built.play()]
    assert played == [[pressing], "build", [job], [idle]]


def test_a_graph_that_proves_to_write_still_waits_for_the_readers_that_its_build_passed(built):
    built.add("counter")
    reader, step = built.submit("read", priority=-1), built.submit("counter", priority=5)
    built.join()
    worker, task = built.take()
    assert (task.kind, built.leases) == ("build", [])
    built.finish(worker, task, written=["w"])
    assert [ids_of(task) for task in built.play()] == [[reader], [step]]


def test_a_second_try_at_a_build_passes_no_job_that_the_first_left_behind(built):
    """Found to be a writer, that job would come after a write that was submitted after it."""
    other = Stage(built.database, session="other").open()
    other.add("g"), other.change(sessions.pause, True)
    built.add("counter")
    left = built.submit("counter", Output(other.submit("g"), "output"))
    built.join()
    worker, task = built.take()
    built.report(worker, task, Report([Outcome(task.jobs[0].id, "failed", error=Failure("no"))]))
    assign(built, 7.0), built.submit("counter", priority=5)
    assert built.leases == []
    other.change(sessions.pause, False)
    other.play()
    assert built.statuses(left) == ["failed"]
