"""A program that was written against a release finds all that it used."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def surfaces(release, today):
    script, manual = Path(__file__).with_name("surface.py"), release.root / "docs"
    return [json.loads(code.python(script, manual)) for code in (release, today)]


def test_every_name_argument_command_flag_route_and_field_is_still_there(surfaces):
    released, current = (set(surface["offers"]) for surface in surfaces)
    assert sorted(released - current) == []


def test_nothing_that_could_be_left_out_is_now_required(surfaces):
    released, current = (surface["needs"] for surface in surfaces)
    added = {name: set(current.get(name, ())) - set(released[name]) for name in released}
    assert {name: new for name, new in added.items() if new} == {}


def test_each_kind_of_promise_is_seen(surfaces):
    released = surfaces[0]
    assert set(released["offers"]) >= {
        "graphmill.Session.fork takes checkpoint at 1",
        "graphmill.connect has the default patience=None",
        "graphmill.NotFound derives from Error",
        "graphmill_worker.runtime.tiling.Tile takes region=",
        "graphmill workers drain --wait",
        "python -m graphmill_worker",
        "celery -A graphmill_worker.monitor is a Celery",
        "SchedulerSettings reads GRAPHMILL_LEASE_SECONDS",
        "GET /metrics is open to operator",
        "GET /v1/jobs takes tags",
        "POST /v1/sessions/{session}/graphs/{graph}/run takes body.options.priority",
        "GET /v1/jobs/{job} gives body.timings.compute",
    }
    assert released["needs"]["graphmill.Session.add_graph"] == ["name", "model"]
    assert released["needs"]["POST /v1/results takes body"] == ["ids"]
