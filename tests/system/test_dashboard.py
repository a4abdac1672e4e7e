"""The dashboard in Chromium: on a scheduler with tokens, and on a whole system with none."""

import re
import shutil
import uuid

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from graphmill_models.api import protocol
from graphmill_models.errors import Failure
from graphmill_models.jobs import NodeTime
from tests.scheduler.http.scripted import OWNER, EchoWorker, User, open_fleet
from tests.services import require, wait_until

pytestmark = pytest.mark.slow

FLAGS = ["--disable-gpu", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> & ${1+1}"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = require(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, as a new one costs more than most tests do."""
    return browser.new_page()


@pytest.fixture
def page(tab):
    """Fails its test if a script raises, the page's policy refuses something, or it goes abroad."""
    faults, origins = [], set()
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Policy" in line.text and faults.append(line.text),
        "request": lambda request: origins.add(request.url.split("/")[2]),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 800})
    yield tab
    tab.evaluate("sessionStorage.clear(); localStorage.clear()")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []
    assert len(origins) == 1


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("dashboard"), token=OWNER) as fleet:
        fleet.scheduler = fleet.start_scheduler()
        yield fleet


@pytest.fixture
def owner(served):
    return User(served.url, OWNER)


@pytest.fixture
def user(owner):
    """A client, alone in its tenant."""
    tenant = f"team-{uuid.uuid4().hex[:8]}"
    user = owner.invite("client", tenant)
    user.tenant = tenant
    yield user
    owner.headers["Graphmill-Tenant"] = tenant
    for session in owner.ok("GET", "/v1/sessions")["sessions"]:
        owner.ok("DELETE", f"/v1/sessions/{session['name']}")


@pytest.fixture
def worker(served):
    worker = EchoWorker(served)
    yield worker
    worker.call(protocol.FAREWELL, protocol.Farewell(False, "done"))
    worker.transport.close()


def enter(page, token):
    page.get_by_label("Token").fill(token)
    button(page, "Sign in").click()


def visit(page, user, address=""):
    page.goto(f"{user.url}/#/{address}")
    enter(page, user.token)
    expect(button(page, "Sign out")).to_be_visible()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def confirm(page, name):
    button(page.get_by_role("dialog"), name).click()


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


def test_queued_jobs_say_why_they_wait_and_are_cancelled_alone_or_by_filter(page, user):
    graph = user.add_echo()
    kept, lone, *tagged = [user.submit(graph, tags=[tag]) for tag in ("a", "b", "c&d", "c&d")]

    def statuses(*jobs):
        return [user.ok("GET", f"/v1/jobs/{job}")["status"] for job in jobs]

    visit(page, user, "jobs")
    link(page, lone).click()
    expect(page.get_by_role("status")).to_contain_text("waiting for a worker: none is connected")
    button(page, "Cancel job").click()
    confirm(page, "Cancel job")
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")

    page.go_back()
    page.get_by_placeholder("Tag").fill("c&d")
    button(page, "Filter").click()
    expect(page.locator("tbody tr td:first-child")).to_have_text(tagged[::-1])
    button(page, "Cancel these jobs").click()
    confirm(page, "Cancel these jobs")
    expect(page.locator("tbody .badge")).to_have_text(["cancelled"] * 2)
    assert statuses(kept, lone, *tagged) == ["queued", *["cancelled"] * 3]

    page.get_by_placeholder("Session").fill("missing")
    button(page, "Filter").click()
    expect(page.get_by_text("No session is named 'missing'")).to_be_visible()


def test_a_refresh_brings_new_jobs_and_leaves_typing_alone(page, user):
    graph = user.add_echo()
    visit(page, user, "jobs")
    field = page.get_by_placeholder("Graph")
    field.fill("half a wo")
    expect(link(page, user.submit(graph))).to_be_visible()
    expect(field).to_have_value("half a wo")
    expect(field).to_be_focused()


def test_users_text_stays_text_and_fits_a_phone(page, user, worker):
    job = user.submit(user.add_echo(session="s" * 64), tags=[MARKUP, "t" * 256])
    task = worker.next_run()
    profile = [NodeTime(MARKUP, MARKUP, MARKUP, 0.0, 0.25)]
    error = Failure(MARKUP + "e" * 500)
    outcome = protocol.Outcome(task.jobs[0].id, "failed", error=error, profile=profile)
    worker.call(protocol.REPORT, protocol.Report([outcome], notice=MARKUP), task=task.id)

    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, user)
    showing = {f"jobs/{job}": 5, "jobs": 2, f"sessions/{'s' * 64}": 1}
    for address in (*showing, "sessions", "workers", "overview"):
        page.goto(f"{user.url}/#/{address}")
        expect(page).to_have_title(re.compile(address.rpartition("/")[2], re.IGNORECASE))
        expect(page.locator(".page")).to_be_visible()
        assert page.locator("main").text_content().count(MARKUP) == showing.get(address, 0)
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address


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

    served.scheduler.kill()
    expect(page.get_by_text("The scheduler does not answer")).to_be_visible()
    expect(page.get_by_role("group", name="Queued")).to_contain_text(str(queued))
    served.scheduler.start()
    expect(button(page, "Live")).to_be_visible()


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


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fit = torch.nn.Linear(3, 1)

    def forward(self, x):
        return {"loss": self.fit(x).square().mean()}


def test_a_real_session_shows_its_curve_formats_marks_and_profile(page, cluster, session):
    x, image = torch.ones(2, 3), torch.ones(2, 3, 4, 4)
    optimizer = {"name": "SGD", "lr": 0.05}
    train = session.add_graph(
        "train", Regression(), example=(x,), optimizer=optimizer, loss="loss", summary="loss"
    )
    losses = [float(result["loss"]) for result in train.map([x] * 5)]
    session.checkpoint("five")
    convolution = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 2))
    see = session.add_graph("see", convolution, example=(image,), layout="channels_last")
    session.copy_graph("see", "stale")
    job = see.submit(image, profile=True)
    job.result()

    page.goto(f"{cluster.url}/#/sessions/{session.name}")
    curve = card(page, "train · loss")
    expect(curve).to_contain_text("at step 4")
    assert float(curve.locator(".aside b").text_content()) == pytest.approx(losses[-1], rel=0.06)
    assert curve.locator("path.line").get_attribute("d").count("L") == len(losses) - 1
    graphs = card(page, "Graphs")
    expect(graphs.locator("td:first-child a")).to_have_text(["see", "stale", "train"])
    expect(graphs.locator(".badge")).to_have_text(["built", "needs rebuild", "built"])
    expect(card(page, "Checkpoints").get_by_role("row", name="five")).to_contain_text("five5")
    page.get_by_label("Search variables").fill("0.w")
    expect(card(page, "Variables").locator("td")).to_have_text(
        ["0.weight", "float32[2, 3, 2, 2]", "channels_last", "1", "0"]
    )

    link(graphs, "see").click()
    link(page, job.id).click()
    expect(card(page, "Timeline")).to_contain_text("Compute")
    expect(card(page, "Profile")).to_contain_text("aten.conv2d")
