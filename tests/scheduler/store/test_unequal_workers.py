"""A fleet in which only some workers have room for a session."""

from graphmill_models.api.variables import Checkpoint
from graphmill_scheduler.jobs import cancellations
from tests.scheduler.store.stage import TRAINING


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
