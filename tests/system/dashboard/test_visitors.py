"""Who sees what, and finding the way between pages."""

import re

import pytest
from playwright.sync_api import expect

from graphmill_models.api import protocol
from graphmill_models.errors import Failure
from graphmill_models.jobs import NodeTime
from tests.scheduler.http.scripted import OWNER, User, session_of
from tests.system.dashboard.browsing import (
    MARKUP,
    button,
    card,
    confirm,
    enter,
    hidden_columns,
    link,
    visit,
)

pytestmark = pytest.mark.slow


def test_the_files_need_no_token_and_come_with_a_strict_policy(served):
    stranger = User(served.url)
    index = stranger.send("GET", "/")
    policy = index.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    unchanged = stranger.send("GET", "/", headers={"If-None-Match": index.headers["ETag"]})
    assert (index.status, unchanged.status, unchanged.body) == (200, 304, b"")
    assert stranger.send("GET", "/static/../__init__.py").status == 404


def test_signing_in_takes_a_good_token_and_revoking_it_signs_out(page, owner, user):
    page.goto(user.url)
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown, or was revoked")
    enter(page, owner.invite("worker").token)
    expect(page.get_by_role("alert")).to_contain_text("role client or operator; got worker")
    enter(page, user.token)
    expect(page.get_by_text(f"The tenant {user.tenant}")).to_be_visible()
    expect(page.get_by_text("No worker is connected")).to_be_visible()

    owner.ok("DELETE", f"/v1/tokens/{user.token_id}")
    link(page, "Jobs").click()
    enter(page, OWNER)
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_client_sees_no_other_tenant_and_cannot_drain(page, owner, user, worker):
    contexts = [
        protocol.Context(protocol.ContextKey(number), tenant, name, "net", 3 << 20)
        for number, (tenant, name) in enumerate([(user.tenant, "mine"), ("rival", "secret")])
    ]
    worker.call(protocol.HEARTBEAT, protocol.Heartbeat([], contexts))
    visit(page, user, "workers")
    expect(card(page, worker.id).get_by_role("listitem")).to_have_text([re.compile("mine.*3 MiB")])
    expect(button(page, "Drain")).to_have_count(0)
    page.goto(f"{user.url}/#/sessions?tenant=rival")
    expect(page.get_by_role("alert")).to_contain_text("acts only in its own tenant")
    link(page, "Sessions").click()
    expect(page.get_by_text("No sessions here")).to_be_visible()


def test_an_operator_drains_resumes_and_looks_into_any_tenant(page, owner, user, worker):
    def state():
        return owner.ok("GET", "/v1/workers")["workers"][0]["state"]

    user.add_echo(session="theirs")
    visit(page, owner, "workers")
    button(page, "Drain").click()
    confirm(page, "Go back")
    button(page, "Drain").click()
    page.goto(f"{owner.url}/#/workers?elsewhere")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert state() == "active"
    button(page, "Drain").click()
    confirm(page, "Drain")
    expect(card(page, worker.id)).to_contain_text("draining")
    button(page, "Resume").click()
    expect(button(page, "Drain")).to_be_visible()
    assert state() == "active"

    link(page, "Sessions").click()
    page.get_by_role("combobox").select_option(user.tenant)
    link(page, "theirs").click()
    button(page, "Pause").click()
    expect(button(page, "Resume")).to_be_visible()
    assert user.ok("GET", "/v1/sessions/theirs")["paused"]


def test_a_client_who_follows_an_operator_in_one_tab_is_left_nothing_of_theirs(page, owner, user):
    operator = owner.invite("operator")
    owner.invite("client", "rival")
    visit(page, operator, "jobs?tenant=rival")
    expect(page.get_by_role("combobox")).to_have_value("rival")
    owner.ok("DELETE", f"/v1/tokens/{operator.token_id}")
    enter(page, user.token)
    expect(page.get_by_text(f"The tenant {user.tenant}")).to_be_visible()
    assert "rival" not in page.content() + page.url

    page.goto(f"{user.url}/#/jobs?tenant=other")
    expect(page.get_by_role("alert")).to_contain_text("acts only in its own tenant")
    assert "rival" not in page.content()


def test_an_operators_chosen_tenant_lasts_across_pages_and_reloads(page, owner, user):
    job = user.submit(user.add_echo())
    visit(page, owner, "sessions")
    page.get_by_role("combobox").select_option(user.tenant)
    expect(page.get_by_text(f"The tenant {user.tenant}")).to_be_visible()
    for name in ("Workers", "Overview"):
        link(page, name).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
    page.reload()
    link(page, "Jobs").click()
    expect(link(page, job)).to_be_visible()


def test_a_link_or_an_id_takes_an_operator_to_any_tenants_job(page, owner, user):
    job, own = user.submit(user.add_echo(session="theirs")), owner.submit(graph := owner.add_echo())
    visit(page, user, "sessions")
    address = link(page, "theirs").get_attribute("href")
    page.goto(f"{user.url}/#/jobs/{own}")
    expect(page.get_by_role("alert")).to_contain_text(f"{own!r} in the tenant {user.tenant}")
    button(page, "Sign out").click()

    enter(page, OWNER)
    expect(button(page, "Sign out")).to_be_visible()
    page.goto(f"{owner.url}/{address}")
    expect(page.get_by_text(f"In the tenant {user.tenant}")).to_be_visible()
    link(page, "Jobs").click()
    page.get_by_label("Job id").fill(f" {own.upper()} ")
    button(page, "Open").click()
    expect(card(page, "Details")).to_contain_text("Tenantdefault")
    page.go_back()
    expect(link(page, job)).to_be_visible()

    page.goto(f"{owner.url}/#/jobs/{job}")
    expect(card(page, "Details")).to_contain_text(f"Tenant{user.tenant}")
    page.goto(f"{owner.url}/#/jobs/1f")
    expect(page.get_by_role("alert")).to_have_text("Not foundNo job has the id '1f'")
    owner.ok("DELETE", session_of(graph))


def test_going_back_from_a_job_keeps_the_filters(page, user):
    graph = user.add_echo()
    job, _ = user.submit(graph, tags=["mine"]), user.submit(graph)
    visit(page, user, "jobs")
    page.get_by_placeholder("Tag").fill("mine")
    link(page, "Queued").click()
    ways = [link(page.get_by_role(role), re.compile("Jobs")) for role in ("navigation", "main")]
    for go_back in (*(way.click for way in ways), page.go_back):
        link(page, job).click()
        expect(card(page, "Details")).to_be_visible()
        go_back()
        expect(page.locator("tbody tr td:first-child")).to_have_text([job])
        expect(page.get_by_placeholder("Tag")).to_have_value("mine")
        expect(link(page, "Queued")).to_have_attribute("aria-current", "true")


def test_users_text_stays_text_and_long_names_hide_no_column(page, owner, worker):
    user = owner.invite("client", tenant := "T" * 64)
    session = "s" * 64
    graph = user.add_echo(session=session, name="g" * 64)
    job = user.submit(graph, tags=[MARKUP, "t" * 256])
    task = worker.next_run()
    profile = [NodeTime(MARKUP, MARKUP, MARKUP, 0.0, 0.25), NodeTime(*["n" * 200] * 3, 0.25, 0.5)]
    error = Failure(MARKUP + "e" * 500)
    outcome = protocol.Outcome(task.jobs[0].id, "failed", error=error, profile=profile)
    worker.call(protocol.REPORT, protocol.Report([outcome], notice=MARKUP), task=task.id)
    held = protocol.Context(protocol.ContextKey(task.session), tenant, session, "g" * 64, 1 << 20)
    worker.call(protocol.HEARTBEAT, protocol.Heartbeat([], [held]))
    user.submit(graph)
    user.ok("PUT", f"/v1/sessions/{'u' * 64}", {"options": {"device": "d" * 32}})
    user.submit(user.add_echo(session="u" * 64))

    visit(page, owner)
    showing = {f"jobs/{job}": 5, "jobs": 2, f"sessions/{session}": 1}
    for address in (*showing, "sessions", "workers", "overview"):
        page.goto(f"{user.url}/#/{address}?tenant={tenant}")
        expect(page).to_have_title(re.compile(address.rpartition("/")[2], re.IGNORECASE))
        expect(page.locator(".page")).to_be_visible()
        assert page.locator("main").text_content().count(MARKUP) == showing.get(address, 0)
        assert page.locator("main img").count() == 0
        for width in (360, 760, 1060, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address
            assert hidden_columns(page) == [], (address, width)
    for name in (session, "u" * 64):
        user.ok("DELETE", f"/v1/sessions/{name}")


def test_the_theme_follows_the_system_until_it_is_switched(page, owner):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0]) < 128

    page.emulate_media(color_scheme="dark")
    visit(page, owner, "nowhere")
    expect(page.get_by_role("alert")).to_contain_text("Not found")
    assert is_dark()
    button(page, "Switch between light and dark").click()
    page.reload()
    expect(button(page, "Sign out")).to_be_visible()
    assert not is_dark()
