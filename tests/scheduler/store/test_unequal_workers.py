"""A fleet in which only some workers have room for a session."""

from graphmill_models.api.protocol import VERSION, Registration
from graphmill_models.api.variables import Checkpoint
from graphmill_scheduler.fleet import workers
from graphmill_scheduler.jobs import cancellations
from graphmill_scheduler.pipeline import parking
from graphmill_scheduler.policy import placement
from tests.scheduler.store.stage import TRAINING, Stage, ids_of


def test_a_step_waits_for_a_worker_with_room_for_its_gradients(stage):
    stage.add("train", **TRAINING)
    stage.join(memory=4)
    step = stage.submit("train")
    assert "no worker fits" in stage.info(step).waiting_for
    large = stage.join(memory=8)
    stage.play()
    assert (stage.info(step).status, stage.info(step).worker) == ("succeeded", large)


def test_a_log_is_replayed_only_by_a_worker_with_room_for_its_graphs(stage):
    stage.add("train", **TRAINING)
    stage.add("read")
    home = stage.join(memory=8)
    stage.ready("read")
    stage.submit("train")
    stage.play()
    stage.kill(home)
    stage.join(memory=4)
    read = stage.submit("read")
    assert "no worker fits" in stage.info(read).waiting_for
    stage.write(cancellations.cancel, stage.tenant, read)
    saved = stage.command(Checkpoint("named"))
    assert stage.leases == []
    stage.join(memory=8)
    stage.play()
    assert stage.statuses(saved) == ["succeeded"]


LARGE = {"weights": {"large": 0.0}, "shape": (100, 1, 1, 1)}


def test_readers_pass_a_job_that_fits_no_worker_but_writers_do_not(stage, monkeypatch):
    monkeypatch.setattr(parking, "PAGE", 2)
    stage.add("large", **LARGE)
    stage.add("read")
    stage.add("train", **TRAINING)
    stage.join(memory=100)
    stuck = [stage.submit("large", priority=1) for _ in range(5)]
    reader, step = stage.submit("read"), stage.submit("train")
    first_build, *_ = stage.play()
    assert first_build.inspect_only
    stage.sweep()
    stage.play()
    assert stage.statuses(reader, step) == ["succeeded", "queued"]
    assert "no worker fits" in stage.info(stuck[-1]).waiting_for
    stage.join(memory=1000)
    stage.sweep()
    played = [job for task in stage.play() if task.kind == "run" for job in ids_of(task)]
    assert played == [*stuck, step]
    assert stage.sql("SELECT id FROM revisions WHERE parked") == []


def test_readers_pass_once_the_only_worker_that_fits_has_left(stage):
    stage.add("large", **LARGE)
    stage.add("read")
    roomy = stage.join(memory=1000)
    stage.ready("large", "read")
    stage.join(memory=100)
    for _ in range(3):
        stage.submit("large")
    reader = stage.submit("read")
    stage.kill(roomy, crashed=False)
    assert [ids_of(task) for task in stage.play()] == [[reader]]


def test_sessions_that_wait_for_other_hardware_are_not_read(stage, monkeypatch):
    stage.add("read")
    stage.join(memory=100)
    for name, device, graph in [("gpu", "cuda", {}), ("large", "any", LARGE)]:
        other = Stage(stage.database, session=name).open(device=device)
        other._publish = stage._publish
        other.add("g", **graph)
        other.submit("g")
    stage.play()
    idle = Registration(VERSION, "0", "box", 1, "cuda:0", "sm_90", "2", 1 << 30, polls=True)
    stage.write(workers.register, "theirs", idle, "another")
    considered, place = set(), placement.place

    def noting(snapshot):
        considered.update(demand.session for demand in snapshot.demands)
        return place(snapshot)

    monkeypatch.setattr(placement, "place", noting)
    stage.submit("read")
    assert considered == {stage.play()[0].session}


def test_a_sweep_looks_at_only_some_parked_graphs_and_all_get_their_turn(stage, monkeypatch):
    monkeypatch.setattr(parking, "GRAPHS_PER_SWEEP", 2)
    stage.join(memory=100)
    jobs = []
    for name in "abcde":
        stage.add(name, **LARGE)
        jobs.append(stage.submit(name))
    stage.play()
    stage.join()
    for parked in (3, 1, 0):
        assert stage.write(parking.release) is bool(parked)
        assert len(stage.sql("SELECT id FROM revisions WHERE parked")) == parked
    stage.play()
    assert stage.statuses(*jobs) == ["succeeded"] * 5
