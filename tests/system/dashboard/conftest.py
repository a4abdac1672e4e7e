"""The dashboard in Chromium: on a scheduler with tokens, and on a whole system with none."""

import shutil
import uuid

import pytest
from playwright.sync_api import expect, sync_playwright

from graphmill_models.api import protocol
from tests.scheduler.http.scripted import OWNER, EchoWorker, User, open_fleet
from tests.services import require

FLAGS = ["--disable-gpu", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, so it must be gone before another file's tests."""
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
