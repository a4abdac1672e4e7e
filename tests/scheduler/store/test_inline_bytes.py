"""What a tenant keeps in SQL counts towards its quota. `Stage.inline_bytes` checks the count."""

from pathlib import Path

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import ExtendDraft, Item, Retry, Submit
from graphmill_models.api.variables import Checkpoint
from graphmill_models.errors import Overloaded
from graphmill_models.sql import schema
from graphmill_models.tensors import Output
from graphmill_scheduler.commands import graphs
from graphmill_scheduler.db.engines import open_engine
from graphmill_scheduler.jobs import cancellations, drafts, submissions
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import TRAINING, floats

NOTED = Item({"x": floats(1.0)}, note=bytes(1000))


def submit(stage, *items, **more):
    return stage.change(submissions.submit, "g", Submit(list(items), **more))


def leave_one_of_everything(stage):
    stage.add("g")
    stage.add("train", summary=("loss",), **TRAINING)
    first, cancelled = submit(stage, NOTED, NOTED)
    stage.submit("g", Output(first, "output"))
    stage.write(cancellations.cancel, "default", cancelled)
    stage.write(submissions.retry, "default", Retry([cancelled]))
    stage.submit("train")
    stage.join()
    stage.play()


def test_the_count_is_exact_until_nothing_is_left(stage):
    leave_one_of_everything(stage)
    stage.change(drafts.extend, "g", "abandoned", ExtendDraft([NOTED]))
    assert stage.inline_bytes() > 4000
    stage.change(graphs.remove, "train")
    for _ in range(3):
        stage.sweep(after=30 * 24 * 3600)
        stage.play()
        left = stage.inline_bytes()
    assert left < 10  # The event of the checkpoint that cut the log.


def test_a_long_note_stays_out_of_commits_and_survives_a_retry(stage):
    stage.add("g")
    long = Item(NOTED.inputs, note=bytes(5000))
    ids = submit(stage, NOTED, long)
    for job in ids:
        stage.write(cancellations.cancel, "default", job)
    assert [(len(e.result.note), e.lacks_note) for e in stage.ended] == [(1000, False), (0, True)]
    [again] = stage.write(submissions.retry, "default", Retry(ids[1:]))
    stage.write(cancellations.cancel, "default", again)
    assert stage.result(again).note == long.note


def test_migrating_counts_what_is_there(stage, database_url):
    leave_one_of_everything(stage)
    before = stage.inline_bytes()
    revision = ScriptDirectory(str(Path(schema.__file__).with_name("migrations"))).get_revision(
        "0002"
    )
    engine = open_engine(database_url)
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        connection.exec_driver_sql("ALTER TABLE tenants DROP COLUMN inline_bytes")
        revision.module._count_inline_bytes()
    engine.dispose()
    assert stage.inline_bytes() == before


def test_past_the_quota_only_new_jobs_and_drafts_are_refused(stage):
    stage.add("g")
    [(in_blobs,)] = stage.sql("SELECT stored_bytes FROM tenants")
    stage.write(tenants.configure, "default", SetTenant(max_bytes=in_blobs + 3500))
    stage.change(drafts.extend, "g", "d", ExtendDraft([NOTED, NOTED]))
    last = Submit([NOTED], draft="d", start=2, key="k")
    ids = stage.submit_draft("g", last)
    with pytest.raises(Overloaded, match="may store"):
        submit(stage, NOTED)
    with pytest.raises(Overloaded, match="may store"):
        stage.change(drafts.extend, "g", "e", ExtendDraft([NOTED]))
    stage.write(tenants.configure, "default", SetTenant(max_bytes=0))
    assert stage.submit_draft("g", last) == ids
    ids.append(stage.command(Checkpoint("c")))
    stage.join()
    stage.play()
    assert stage.statuses(*ids) == ["succeeded"] * 4
    assert stage.inline_bytes() > 3000
