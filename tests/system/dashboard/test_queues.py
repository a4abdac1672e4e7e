"""What waits and runs, what stands in its way, and cancelling it."""

import re

import pytest
from playwright.sync_api import expect

from graphmill_models.api import protocol
from tests.cluster import Fleet
from tests.scheduler.http.scripted import OWNER, EchoWorker, User, session_of
from tests.services import wait_until
from tests.system.dashboard.browsing import (
    button,
    card,
    confirm,
    link,
    notice,
    tile,
    visit,
)

pytestmark = pytest.mark.slow

OP = {"call": {"op": "aten.ones.default", "args": [[2]]}, "item": {}}


def statuses(user, *jobs):
    return [user.ok("GET", f"/v1/jobs/{job}")["status"] for job in jobs]


def submit_many(user, graph, count, **options):
    request = {"items": [{"inputs": {"x": [1, 2]}}] * count, "options": options}
    return user.ok("POST", f"{graph}/jobs", request)["ids"]


def test_a_queued_job_says_why_it_waits_and_is_cancelled_alone(page, user):
    kept, lone = submit_many(user, user.add_echo(), 2)
    visit(page, user, "jobs")
    link(page, lone).click()
    expect(page.get_by_role("status")).to_contain_text("waiting for a worker: none is connected")
    expect(page.get_by_role("main")).to_contain_text(f"Submitted by{user.token_id}")
    button(page, "Cancel job").click()
    confirm(page, "Cancel job")
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    assert statuses(user, kept, lone) == ["queued", "cancelled"]


def test_cancelling_takes_what_is_typed_and_only_the_jobs_that_it_counted(page, owner, user):
    graph = user.add_echo()
    tagged, others = submit_many(user, graph, 5, tags=["c&d"]), submit_many(user, graph, 34)
    visit(page, owner, f"jobs?status=queued&tenant={user.tenant}")
    page.get_by_placeholder("Tag").fill("c&d")
    button(page, "Cancel these jobs").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        f"Cancel 5 jobs in the tenant {user.tenant}?That is every queued job with the tag “c&d”"
    )
    late = user.submit(graph, tags=["c&d"])
    confirm(page, "Cancel 5 jobs")
    expect(notice(page, "Cancelled 5 jobs")).to_be_visible()
    expect(page.locator("tbody tr td:first-child")).to_have_text([late])
    assert statuses(user, *tagged, *others) == ["cancelled"] * 5 + ["queued"] * 34

    page.get_by_placeholder("Tag").fill("typo")
    button(page, "Cancel these jobs").click()
    expect(notice(page, "Nothing to cancel")).to_contain_text("the tag “typo”")
    page.get_by_placeholder("Session").fill("missing")
    button(page, "Cancel these jobs").click()
    expect(notice(page, "That did not work")).to_contain_text("No session is named 'missing'")
    assert statuses(user, late) == ["queued"]


def test_jobs_can_be_cancelled_from_a_page_that_shows_only_ended_ones(page, user):
    graph = user.add_echo()
    oldest = user.submit(graph)
    user.ok("POST", "/v1/cancellations", {"ids": submit_many(user, graph, 50)})
    visit(page, user, "jobs?graph=echo")
    expect(page.locator("tbody .badge")).to_have_text(["cancelled"] * 50)
    button(page, "Cancel these jobs").click()
    confirm(page, "Cancel 1 job")
    expect(notice(page, "Cancelled 1 job")).to_be_visible()
    assert statuses(user, oldest) == ["cancelled"]


def test_a_running_write_shows_that_it_is_being_cancelled_and_how_that_ended(page, user, worker):
    job = user.submit(user.add_echo())
    [build] = wait_until(worker.arrivals)
    report = protocol.Report([protocol.Outcome(build.jobs[0].id, "succeeded")], written=["w"])
    worker.call(protocol.REPORT, report, task=build.id)
    step = worker.next_run()

    visit(page, user, "jobs")
    button(page, "Cancel these jobs").click()
    confirm(page, "Cancel 1 job")
    expect(notice(page, "Still cancelling 1 running write")).to_be_visible()
    expect(page.locator("tbody .badge")).to_have_text(["cancelling"])
    link(page, job).click()
    expect(notice(page, "Cancelling")).to_contain_text("when its worker gives it up")
    expect(button(page, "Cancel job")).to_have_count(0)
    worker.finish(step)
    expect(notice(page, "Too late to cancel")).to_be_visible()


def test_a_refresh_brings_new_jobs_and_leaves_typing_alone(page, user):
    graph = user.add_echo()
    visit(page, user, "jobs")
    field = page.get_by_placeholder("Graph")
    field.fill("half a wo")
    expect(link(page, user.submit(graph))).to_be_visible()
    expect(field).to_have_value("half a wo")
    expect(field).to_be_focused()


def test_the_tiles_share_a_named_window_in_which_every_job_counts(page, user, worker):
    graph = user.add_echo(max_batch=512)
    user.ok("POST", session_of(graph) + "/pause")
    slow = submit_many(user, graph, 500)

    def sampled(what):
        return wait_until(lambda: what(user.ok("GET", "/v1/history")), "a sample")

    sampled(lambda history: sum(sample["queued"] == 500 for sample in history["samples"]) > 1)
    with worker.serving():
        user.ok("POST", session_of(graph) + "/resume")
        sampled(lambda history: history["recent"]["succeeded"] == 500)
        user.result(user.submit(graph))
        sampled(lambda history: history["recent"]["succeeded"] == 501)

    visit(page, user)
    period = page.get_by_role("region", name=re.compile(r"^The last (minute|[\d.]+ s)$"))
    expect(tile(period, "Jobs a second")).to_contain_text("501 succeeded")
    middle = user.ok("GET", f"/v1/jobs/{slow[250]}")
    shown, unit = tile(period, "Median latency").locator("strong").text_content().split()
    took = middle["ended_at"] - middle["submitted_at"]
    assert (float(shown), unit) == (pytest.approx(took, rel=0.3), "s")


def test_the_overview_counts_no_first_build_and_names_work_that_fits_no_worker(
    page, owner, user, worker
):
    for name in "abc":
        user.ok("PUT", f"/v1/sessions/{name}", {"options": {"device": "cuda"}})
        user.submit(user.add_echo(session=name))
    visit(page, owner)
    expect(tile(page, "Queued")).to_have_text("Queued30 running")
    row = card(page, "Tenants").get_by_role("row", name=user.tenant)
    expect(row.get_by_role("cell").nth(2)).to_have_text("3")
    unfit = card(page, "3 jobs fit no worker")
    expect(unfit.locator("tbody tr")).to_contain_text(["'cuda': no worker fits"] * 3)
    link(unfit, "1").first.click()
    expect(page.locator("tbody .badge")).to_have_text(["queued"])


def test_a_frozen_broker_and_a_lost_blob_store_show_with_what_they_hold_up(page, tmp_path):
    with Fleet(tmp_path, token=OWNER, lease_seconds=600) as fleet:
        owner = User(fleet.start_scheduler().url, OWNER)
        user, worker = owner.invite("client"), EchoWorker(fleet)
        graph = user.add_echo()
        fleet.redis.freeze()
        job = user.ok("POST", session_of(graph) + "/ops", OP)["ids"][0]
        wait_until(lambda: worker.heartbeat() and owner.ok("GET", "/v1/outages")["unreached"])
        visit(page, user)
        expect(notice(page, "The broker does not answer")).to_be_visible()
        expect(tile(page, "Queued")).to_contain_text("0 running, 1 stalled")
        expect(tile(page, "Active workers")).to_contain_text("0 busy")
        expect(card(page, "Workers")).to_contain_text("unreachedHas not received")
        assert str(fleet.redis.port) not in page.locator("main").text_content()
        assert fleet.redis.url in owner.ok("GET", "/v1/outages")["services"][0]["detail"]
        assert b"graphmill_broker_up 0" in owner.send("GET", "/metrics").body

        fleet.redis.thaw()
        (fleet.home / "blobs").rename(fleet.home / "unmounted")
        page.goto(f"{user.url}/#/jobs/{job}")
        expect(page.get_by_role("heading", level=1)).to_contain_text("stalled")
        expect(notice(page, "Tasks do not reach 1 worker")).to_contain_text(worker.id)
        expect(notice(page, "The blob store cannot be read")).to_be_visible()
        expect(notice(page, "The broker does not answer")).to_have_count(0)
        worker.transport.close()


def test_a_fresh_page_charts_the_past_and_keeps_it_through_an_outage(page, served, user):
    graph = user.add_echo()
    for _ in range(3):
        user.submit(graph)
    queued = user.ok("GET", "/v1/workload")["queued"]
    wait_until(
        lambda: any(s["queued"] == queued for s in user.ok("GET", "/v1/history")["samples"]),
        "a sample of the queue",
    )
    visit(page, user)
    expect(page.get_by_role("status")).to_contain_text("no worker takes work")
    plot = card(page, "Queue depth").get_by_role("img").first
    plot.hover(position={"x": plot.bounding_box()["width"] - 1, "y": 20})
    expect(plot).to_contain_text(f"queued{queued}")

    served.scheduler.freeze()
    expect(notice(page, "The scheduler is slow to answer")).to_contain_text("out of date")
    served.scheduler.kill()
    expect(page.get_by_text("The scheduler does not answer")).to_be_visible()
    expect(page.get_by_role("group", name="Queued")).to_contain_text(str(queued))
    served.scheduler.start()
    expect(button(page, "Live")).to_be_visible()
