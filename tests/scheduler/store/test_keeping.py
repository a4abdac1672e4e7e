"""Keys, groups, listings, limits, retention and the collection of blobs."""

import pytest

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import (
    ExtendDraft,
    Item,
    ListJobs,
    OpenGroup,
    ReadFeed,
    ReadGroup,
    Retry,
    Submit,
)
from graphmill_models.api.variables import Checkpoint
from graphmill_models.errors import Conflict, InvalidInput, NotFound, Overloaded
from graphmill_models.sql.tables import metadata
from graphmill_models.tensors import Output, Tensor
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.jobs import cancellations, drafts, groups, retention, submissions
from graphmill_scheduler.pipeline import sweeps
from graphmill_scheduler.queries import jobs
from graphmill_scheduler.tenants import blobs, tenants
from tests.scheduler.store.stage import TRAINING, Stage, floats, plain

DAY = 24 * 3600


@pytest.fixture(autouse=True)
def graph(stage):
    stage.add("g", max_batch=8, priority=1, tags=("graph",))


def submit(stage, *items, **more):
    return stage.change(submissions.submit, "g", Submit(list(items), **more))


def item(value, **more):
    return Item({"x": floats(value)}, **more)


def test_a_key_names_one_job_and_one_content(stage):
    first, second, again = submit(stage, item(1, key="a"), item(2, key="b"), item(1, key="a"))
    assert first == again != second
    assert submit(stage, item(3, key="c"), item(2, key="b"))[1] == second
    with pytest.raises(Conflict, match="'a'"):
        submit(stage, item(4, key="d"), item(9, key="a"))
    assert len(stage.read(jobs.listing, "default", ListJobs()).jobs) == 3


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (Tensor("int32", (1,), bytes(4)), "dtype float32"),
        (Tensor("float32", (65,), bytes(260)), "at most 64"),
        (Tensor("float32", (2,), bytes(4)), "takes 8 bytes"),
        (Tensor("float32", (1,)), "either data or a blob"),
        (Tensor("float32", (1,), blob="0" * 64), "upload it first"),
    ],
)
def test_a_wrong_input_refuses_the_request_or_fails_in_its_place(stage, tensor, message):
    with pytest.raises(InvalidInput, match=f"item 1: .*{message}"):
        submit(stage, item(1), Item({"x": tensor}))
    assert stage.state().queued == 0
    good, bad = submit(stage, item(1), Item({"x": tensor}, note=b"row"), invalid="fail")
    assert stage.statuses(good, bad) == ["queued", "failed"]
    assert message in stage.result(bad).error.error
    assert stage.result(bad).note == b"row"


def test_an_operation_that_raises_takes_no_other_in_its_commit_with_it(stage):
    def submitting(*items):
        return submissions.submit, "default", "s", "g", Submit(list(items))

    outcomes = stage.commit(
        submitting(item(1)),
        submitting(item(2, key="k"), Item({})),
        [lambda tx: tx.run(plain("INSERT INTO tenants (name) VALUES ('default')"))],
        [lambda tx: setattr(tenants.ensure(tx, "default"), "max_bytes", 2**64)],
        submitting(item(3, key="k")),
    )
    assert [at for at, outcome in enumerate(outcomes) if isinstance(outcome, Exception)] == [
        1,
        2,
        3,
    ]
    assert stage.state().queued == 2


def test_a_jobs_options_come_before_its_graphs_and_its_sessions(stage):
    stage.session = "defaults"
    stage.open(priority=3, tags=("session",), max_batch=4)
    assert stage.add("g", priority=2).options.max_batch is None  # Its loss has no batch axis.
    infos = [stage.info(job) for job in (stage.submit("g"), stage.submit("g", priority=0))]
    assert [(info.priority, info.tags) for info in infos] == [(2, ("session",)), (0, ("session",))]
    with pytest.raises(Conflict, match="priority=3; got 4"):
        stage.open(priority=4)


def test_a_tag_matches_only_as_a_whole(stage):
    odd = stage.submit("g", tags=("a%", 'b"\n', ","))
    stage.submit("g", tags=("ab", "b"))

    def tagged(*tags):
        return [
            job.id for job in stage.read(jobs.listing, "default", ListJobs(tags=list(tags))).jobs
        ]

    assert tagged("a%") == tagged(",") == tagged('b"\n', ",") == [odd]
    assert tagged("a") == tagged("a%", "b") == []
    assert stage.info(odd).tags == ("a%", 'b"\n', ",")


def test_the_feed_gives_each_ended_job_once_in_the_order_of_ending(stage):
    ids = submit(stage, *map(item, range(5)))
    for job in reversed(ids):
        stage.write(cancellations.cancel, "default", job)
    seen, after = [], None
    while (page := stage.read(jobs.feed, "default", ReadFeed("s", after, limit=2))).jobs:
        seen, after = seen + [job.id for job in page.jobs], page.next
    assert seen == ids[::-1]


def test_a_group_skips_the_places_that_it_has_and_reads_in_order(stage):
    stage.change(groups.open, "all", OpenGroup("g"))
    first = submit(stage, item(0), item(1), group="all")
    assert submit(stage, item(1), item(2), group="all", start=1)[0] == first[1]
    with pytest.raises(Conflict, match="cannot take places 5"):
        submit(stage, item(5), group="all", start=5)
    stage.write(cancellations.cancel, "default", first[1])
    assert stage.look(groups.read, "all", ReadGroup()).results == []
    stage.change(groups.seal, "all", 3)
    stage.join()
    stage.play()
    page = stage.look(groups.read, "all", ReadGroup())
    assert [result.status for result in page.results] == ["succeeded", "cancelled", "succeeded"]
    assert page.done
    progress = stage.look(groups.describe, "all")
    assert (progress.succeeded, progress.cancelled) == (2, 1)


def test_a_retry_is_a_new_job_with_the_old_inputs(stage):
    old = stage.submit("g", floats(4.0), tags=("mine",))
    with pytest.raises(Conflict, match="queued"):
        stage.write(submissions.retry, "default", Retry([old]))
    stage.write(cancellations.cancel, "default", old)
    [new] = stage.write(submissions.retry, "default", Retry([old]))
    stage.join()
    stage.play()
    assert stage.statuses(old, new) == ["cancelled", "succeeded"]
    assert (stage.result(new).outputs["output"], stage.info(new).tags) == (floats(4.0), ("mine",))


def test_a_tenant_is_held_to_its_limits(stage):
    stage.write(tenants.configure, "default", SetTenant(max_waiting=3, max_bytes=2000))
    first, _ = submit(stage, item(1), item(2))
    with pytest.raises(Overloaded, match="3 jobs waiting"):
        submit(stage, item(3))
    stage.write(cancellations.cancel, "default", first)
    assert len(submit(stage, item(3))) == 1
    with pytest.raises(Overloaded, match="may store"):
        stage.upload(bytes(2000))


def test_another_tenant_finds_no_job_and_no_blob(stage):
    job, secret = stage.submit("g"), stage.value(5.0, (1,))
    stranger = Stage(stage.database, "stranger").open()
    stranger.add("g")
    for attempt in (
        stranger.info,
        stranger.result,
        lambda j: stranger.submit("g", Output(j, "output")),
    ):
        with pytest.raises(NotFound, match="no job has the id"):
            attempt(job)
    with pytest.raises(InvalidInput, match="upload it first"):
        stranger.submit("g", secret)
    assert stranger.write(blobs.offer, "stranger", [secret.blob]) == [secret.blob]


def test_a_result_expires_and_says_so_and_its_blob_is_collected(stage):
    big = stage.value(5.0, (1,))
    job = stage.submit("g", big, key="k", keep_for=DAY)
    stage.sweep(after=2 * DAY)
    stage.join()
    stage.play()
    stage.sweep(after=DAY - 1)
    assert stage.read(blobs.locate, "default", big.blob)
    stage.sweep(after=2)
    assert (stage.result(job).status, stage.result(job).outputs) == ("succeeded", {})
    assert "expired" in stage.result(job).error.error
    assert stage.submit("g", big, key="k", keep_for=DAY) == job
    stage.sweep(after=blobs.LINGER_SECONDS)
    assert [big.blob in location for location in stage.garbage] == [True]
    stage.sweep(after=retention.REMEMBER_SECONDS)
    with pytest.raises(NotFound):
        stage.info(job)


def test_a_blob_that_was_offered_or_uploaded_again_is_safe_from_collection(stage):
    blob = stage.upload(b"abcd")
    first = stage.read(blobs.locate, "default", blob).location
    stage.now += blobs.HOLD_SECONDS - 1
    assert stage.write(blobs.offer, "default", [blob]) == []
    stage.sweep(after=2)
    assert first not in stage.garbage
    stage.sweep(after=blobs.HOLD_SECONDS)
    stage.upload(b"abcd")
    assert first in stage.garbage
    assert stage.read(blobs.locate, "default", blob).location not in stage.garbage


def test_a_deleted_session_leaves_no_row_and_no_blob(stage, monkeypatch):
    monkeypatch.setattr(sweeps, "LIMIT", 3)
    stage.add("train", summary=("loss",), **TRAINING)
    stage.change(groups.open, "all", OpenGroup("g"))
    submit(stage, *map(item, range(7)), group="all")
    stage.command(Checkpoint("c"), key="k")
    stage.submit("train", stage.value(5.0, (1,)))
    worker = stage.join()
    stage.play()
    running = stage.submit("g")
    stage.submit("g", Output(running, "output"))
    _, task = stage.take()
    stage.change(drafts.extend, "g", "d", ExtendDraft([Item({"x": stage.value(6.0, (1,))})]))
    stage.write(blobs.offer, "default", [name for (name,) in stage.sql("SELECT digest FROM refs")])

    stage.change(deletion.delete_session)
    with pytest.raises(NotFound):
        stage.info(running)
    assert not stage.finish(worker, task)
    stage.sweep()
    stage.sweep(after=blobs.LINGER_SECONDS)
    left = {t for t in metadata.tables if stage.sql(f"SELECT count(*) FROM {t}") != [(0,)]}
    assert left == {"clock", "tenants", "usage", "workers"}
    assert stage.sql("SELECT waiting, stored_bytes, inline_bytes FROM tenants") == [(0, 0, 0)]
