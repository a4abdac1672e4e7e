"""Searches give what listings give, and counts what cancellations do, from a bounded read."""

from itertools import product

import pytest
from msgspec.structs import replace

from graphmill_models.api.jobs import Item, ListJobs, Selection, Submit
from graphmill_models.errors import InvalidInput
from graphmill_models.jobs import Status
from graphmill_models.options import JobOptions
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.jobs import cancellations, submissions
from graphmill_scheduler.queries import jobs, searches
from tests.scheduler.store.stage import Stage, floats


def submit(stage, graph, count, tag, note=b""):
    """Without a note they share a row."""
    request = Submit([Item({"x": floats(1.0)}, note=note)] * count, JobOptions(tags=(tag,)))
    return stage.change(submissions.submit, graph, request)


@pytest.fixture
def mixed(stage):
    """Two sessions and another tenant take turns, and their jobs have every status but one."""
    stages = [stage, Stage(stage.database, session="t"), Stage(stage.database, "other")]
    for each, graph in product(stages, "gh"):
        each.open().add(graph)
    for note, tag, each, graph in product((b"", b"note"), "ab", stages, "gh"):
        ids = submit(each, graph, 3, tag, note)
        each.write(cancellations.cancel, each.tenant, ids[0])
    stage.join()
    for _ in range(9):
        stage.finish(*stage.take())
    return stage


def selections(kind, **more):
    choices = product((None, "t"), (None, "h"), (None, *Status), ([], ["a"]))
    return [kind(*choice, **more) for choice in choices]


def listed(stage, request):
    return stage.read(jobs.listing, "default", replace(request, limit=1000)).jobs


@pytest.mark.parametrize("most_rows", [5, 1000])
def test_the_pages_of_a_search_add_up_to_the_listing(mixed, monkeypatch, most_rows):
    monkeypatch.setattr(searches, "MOST_ROWS", most_rows)
    for request in selections(ListJobs, limit=4):
        found = (page := mixed.read(searches.page, "default", request)).jobs
        while page.next:
            page = mixed.read(searches.page, "default", replace(request, after=page.next))
            found += page.jobs
        assert found == listed(mixed, request), request
    assert len({job.status for job in listed(mixed, ListJobs())}) == 4


def test_a_count_is_of_the_jobs_that_have_not_ended(mixed):
    some = [job.id for job in listed(mixed, ListJobs())][::2]
    for request in [*selections(ListJobs), ListJobs(ids=some), ListJobs(before=some[-4])]:
        expected = sum(not job.status.ended for job in listed(mixed, request))
        counted = mixed.read(searches.unended, "default", request)
        assert (counted.jobs, counted.exact) == (expected, True), request


def test_a_cancellation_spares_what_came_after_its_count(stage):
    stage.add("g")
    counted_ids = submit(stage, "g", 4, "a")
    counted = stage.read(searches.unended, "default", Selection(tags=["a"]))
    late = stage.submit("g", tags=("a",))
    chosen = Selection(tags=["a"], before=counted.before)
    assert stage.write(cancellations.cancel_some, "default", chosen, None) == (counted.jobs, None)
    assert stage.statuses(*counted_ids, late) == ["cancelled"] * 4 + ["queued"]
    with pytest.raises(InvalidInput, match="before takes a cursor"):
        stage.write(cancellations.cancel_some, "default", Selection(before=""), None)


def test_the_cost_does_not_grow_with_the_rows_of_this_tenant_or_another(tmp_path, monkeypatch):
    def steps(tx, read, tenant, request):
        counted, connection = [], tx._cursor.connection
        connection.set_progress_handler(lambda: counted.append(1), 1)
        reply = read(tx, tenant, request)
        connection.set_progress_handler(None, 1)
        return len(counted), reply

    monkeypatch.setattr(searches, "MOST_ROWS", 20)
    database = Database(f"sqlite:///{tmp_path}/graphmill.db")
    quiet, busy = Stage(database, "quiet").open(), Stage(database, "busy").open()
    for stage in (quiet, busy):
        stage.add("g")
    lone = quiet.submit("g")
    early = submit(busy, "g", 30, "a", b"note")[-1]
    asked = [
        (searches.page, "quiet", ListJobs()),
        (searches.unended, "busy", Selection(tags=["a"])),
        (searches.page, "busy", ListJobs(after=early)),
        *((searches.page, "busy", ListJobs(status=s, tags=["rare"])) for s in (None, *Status)),
    ]
    costs = []
    for count in (50, 500):
        submit(busy, "g", count, "a", b"note")
        unwanted = Selection(ids=submit(busy, "g", count, "a", b"note"))
        busy.write(cancellations.cancel_some, "busy", unwanted, None)
        cost, (page, at_least, *_) = zip(*(busy.read(steps, *each) for each in asked), strict=True)
        costs.append(sum(cost))
    database.close()
    assert costs[1] < 1.2 * costs[0]
    assert [job.id for job in page.jobs] == [lone]
    assert 0 < at_least.jobs <= 20
    assert not at_least.exact
