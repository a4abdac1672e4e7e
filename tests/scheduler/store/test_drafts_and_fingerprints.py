"""What the scheduler keeps so that a long list is all or nothing, and a name means one thing."""

import pytest

from graphmill_models.api.fingerprints import under
from graphmill_models.api.jobs import ExtendDraft, Item, OpenGroup, Submit
from graphmill_models.api.variables import Assign, Checkpoint
from graphmill_models.errors import Conflict, InvalidInput, NotFound
from graphmill_models.options import JobOptions
from graphmill_scheduler.jobs import drafts, groups, submissions
from graphmill_scheduler.tenants import blobs
from tests.scheduler.store.stage import TRAINING, floats

DAY = 24 * 3600


@pytest.fixture(autouse=True)
def graph(stage):
    stage.add("g")


def items(*values):
    return [Item({"x": floats(value)}) for value in values]


def extend(stage, start, some):
    stage.change(drafts.extend, "g", "d", ExtendDraft(some, start))


def submit(stage, some, **more):
    if "draft" in more:
        return stage.submit_draft("g", Submit(some, **more))
    return stage.change(submissions.submit, "g", Submit(some, **more))


def test_a_draft_becomes_jobs_in_order_and_only_when_it_is_whole(stage):
    extend(stage, 0, items(1, 2))
    extend(stage, 2, items(3))
    extend(stage, 0, items(1, 2))
    for start in (0, 1, 4):
        with pytest.raises(Conflict, match=f"has 3 items; got start={start}"):
            extend(stage, start, items(9))
        with pytest.raises(Conflict, match=f"has 3 items; got start={start}"):
            submit(stage, items(9), draft="d", start=start)
    with pytest.raises(InvalidInput, match="item 3:"):
        submit(stage, [Item()], draft="d", start=3)
    assert stage.state().queued == 0

    ids = submit(stage, items(4), draft="d", start=3)
    stage.join()
    stage.play()
    assert [stage.result(job).outputs["output"] for job in ids] == list(map(floats, (1, 2, 3, 4)))
    assert submit(stage, items(4), draft="d", start=3) == ids
    with pytest.raises(Conflict, match="has been submitted"):
        submit(stage, items(5), draft="d", start=3)
    stage.sweep(after=drafts.KEEP_SECONDS + 1)
    assert stage.sql("SELECT id FROM drafts") == []


def test_two_parts_of_a_draft_cannot_give_one_key_to_different_items(stage):
    extend(stage, 0, [Item({"x": floats(1.0)}, key="k")])
    with pytest.raises(Conflict, match="already used"):
        submit(stage, [Item({"x": floats(2.0)}, key="k")], draft="d", start=1)
    assert stage.sql("SELECT id FROM jobs") == []


def test_a_draft_keeps_its_blobs_while_it_grows_and_then_expires(stage):
    value = stage.value(7.0, (1,))
    for start in range(3):
        extend(stage, start, items(1) if start else [Item({"x": value})])
        stage.sweep(after=0.9 * drafts.KEEP_SECONDS)
        assert stage.read(blobs.locate, "default", value.blob).size == 4
    stage.sweep(after=drafts.KEEP_SECONDS)
    stage.sweep(after=drafts.KEEP_SECONDS)
    with pytest.raises(Conflict, match="has 0 items"):
        submit(stage, items(1), draft="d", start=3)
    with pytest.raises(NotFound):
        stage.read(blobs.locate, "default", value.blob)


def test_filled_places_must_agree_however_the_requests_are_cut(stage):
    stage.change(groups.open, "run", OpenGroup("g"))
    ids = submit(stage, items(0, 1, 2), group="run")
    ids += submit(stage, items(3), group="run", start=3)
    with pytest.raises(Conflict, match="item 3 had"):
        submit(stage, items(2, 9, 4), group="run", start=2)
    with pytest.raises(Conflict, match="item 1 had"):
        submit(stage, items(1), group="run", start=1, options=JobOptions(seed=1))
    assert submit(stage, items(1), group="run", start=1) == ids[1:2]
    assert submit(stage, items(2, 3, 4), group="run", start=2)[:2] == ids[2:]
    stored = stage.look(groups.read_fingerprints, "run", 1).fingerprints
    assert stored == list(map(under(JobOptions()), items(1, 2, 3, 4)))


def test_fingerprints_go_with_the_records_of_their_jobs(stage):
    stage.change(groups.open, "run", OpenGroup("g"))
    submit(stage, items(0, 1), group="run")
    stage.join()
    stage.play()
    stage.sweep(after=8 * DAY)
    assert None not in stage.look(groups.read_fingerprints, "run", 0).fingerprints
    stage.sweep(after=8 * DAY)
    assert stage.look(groups.read_fingerprints, "run", 0).fingerprints == [None, None]


@pytest.mark.parametrize("later", ["own step", "reader", "checkpoint", "other step", "assignment"])
def test_only_a_later_write_from_elsewhere_is_reported(stage, later):
    stage.add("own", **TRAINING)
    stage.add("other", **TRAINING)
    stage.join()
    stage.ready("g")
    stage.change(groups.open, "run", OpenGroup("own"))
    stage.change(submissions.submit, "own", Submit(items(1), group="run"))
    {
        "own step": lambda: stage.submit("own"),
        "reader": lambda: stage.submit("g"),
        "checkpoint": lambda: stage.command(Checkpoint("c")),
        "other step": lambda: stage.submit("other"),
        "assignment": lambda: stage.command(Assign({"w": stage.value(5.0)})),
    }[later]()
    written = stage.look(groups.read_fingerprints, "run", 0).written_since
    assert written == (later in ("other step", "assignment"))


def test_stored_hashes_never_change(stage):
    item = Item({"x": floats(1.0)}, seed=3, lr=0.5, note=b"n")
    assert under(JobOptions(priority=1, tags=("a",)))(item).hex() == "d5468aebc7a2ef2e"
    stage.add("train", **TRAINING)
    stage.change(submissions.submit, "train", Submit([Item({"x": floats(1.0)}, key="k")]))
    assert stage.sql("SELECT content FROM keys")[0][0].endswith(":ecdc9952f87f9e9772c5674675c74398")
