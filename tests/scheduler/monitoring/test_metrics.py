import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.scheduler.http.scripted import OWNER, EchoWorker, User, open_fleet
from tests.services import wait_until

ROOT = Path(__file__).parents[3]
SERIES = r"(graphmill_\w+)\b(?!\.\w)(?:\{([^}]*)\})?"


class Metrics:
    def __init__(self, user):
        reply = user.send("GET", "/metrics")
        assert reply.status == 200, reply.body
        families = text_string_to_metric_families(reply.body.decode())
        self.samples = [sample for family in families for sample in family.samples]
        self.series = [(sample.name, sample.labels) for sample in self.samples]

    def find(self, name, labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        [sample] = self.find(f"graphmill_{name}", labels)
        return sample.value


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("metrics"), token=OWNER, log_format="json") as fleet:
        service = fleet.start_scheduler()
        service.fleet = fleet
        yield service


@pytest.fixture
def owner(scheduler):
    return User(scheduler.url, OWNER)


def test_only_an_operator_may_scrape(owner):
    others = [User(owner.url), owner.invite("client"), owner.invite("worker")]
    assert [user.send("GET", "/metrics").status for user in others] == [401] * 3


def test_metrics_follow_jobs_from_an_empty_fleet_to_their_ends(scheduler, owner):
    before, graph = Metrics(owner), owner.add_echo()
    jobs = [owner.submit(graph) for _ in range(4)]
    owner.ok("POST", f"/v1/jobs/{jobs.pop()}/cancel")
    waiting = Metrics(owner)
    assert waiting("jobs", state="queued") == waiting("unfit_jobs") == 3
    assert waiting("broker_up") == waiting("blobs_up") == 1
    assert waiting("waiting_device_seconds", device="any") > 0
    assert waiting("workers", device="cpu", state="active") == 0

    with EchoWorker(scheduler.fleet).serving() as worker:
        assert {owner.result(job)["status"] for job in jobs} == {"succeeded"}
    owner.ok("POST", f"/v1/workers/{worker.id}/drain")
    after = Metrics(owner)

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert rise("jobs_ended_total", status="succeeded") == 3
    assert rise("jobs_ended_total", status="cancelled") == 1
    assert rise("job_latency_seconds_bucket", le="250.0") == rise("job_queued_seconds_count") == 3
    parts = rise("job_queued_seconds_sum") + rise("job_running_seconds_sum")
    assert rise("job_latency_seconds_sum") == pytest.approx(parts)
    assert after("jobs", state="queued") == after("waiting_device_seconds", device="any") == 0
    assert after("workers", device="cpu", state="draining") == 1
    assert after("memory_budget_bytes", device="cpu") == 1 << 30


def test_no_name_of_a_users_makes_a_series(owner):
    before, user = Metrics(owner), owner.invite("client", "acme")
    for device in ("sm_90", "made-up"):
        user.ok("PUT", f"/v1/sessions/{device}", {"options": {"device": device}})
        user.submit(user.add_echo(session=device))
    after = Metrics(owner)
    for device in ("sm_90", "made-up"):
        user.ok("DELETE", f"/v1/sessions/{device}")
    assert after.series == before.series
    assert after("waiting_device_seconds", device="cuda") > 0
    assert after("waiting_device_seconds", device="other") > 0


def test_a_client_sees_only_its_tenant_in_history_and_workload(owner):
    busy, idle = owner.invite("client", "busy"), owner.invite("client", "idle")
    busy.submit(busy.add_echo(session="private"))

    def deepest(user):
        return max((s["queued"] for s in user.ok("GET", "/v1/history")["samples"]), default=0)

    wait_until(lambda: deepest(busy) and deepest(owner), "a sample of the queue")
    assert (deepest(idle), idle.ok("GET", "/v1/workload")["sessions"]) == (0, [])
    assert [s["session"] for s in owner.ok("GET", "/v1/workload")["sessions"]] == ["private"]
    busy.ok("DELETE", "/v1/sessions/private")


def test_a_failure_is_logged_as_json_with_its_job(scheduler, owner):
    job = owner.submit(owner.add_echo(session="late"), deadline=0.001)
    assert owner.result(job)["status"] == "failed"
    [line] = [json.loads(line) for line in scheduler.output().splitlines() if job in line]
    assert (line["level"], line["jobs"], line["session"]) == ("warning", [job], "late")
    assert "deadline" in line["message"]
    owner.ok("DELETE", "/v1/sessions/late")


def test_alert_rules_and_the_manual_name_only_series_that_exist(owner):
    [group] = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"]
    texts = [rule["expr"] for rule in group["rules"]] + [(ROOT / "docs/monitoring.md").read_text()]
    named = {found for text in texts for found in re.findall(SERIES, text)}
    metrics = Metrics(owner)
    assert len(named) > 10
    for name, selector in named:
        labels = dict(re.findall(r'(\w+)="(\w+)"', selector))
        assert metrics.find(name, labels) or metrics.find(f"{name}_sum", labels), (name, labels)


def test_the_manual_describes_every_metric(owner):
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = {re.sub("_(bucket|count|sum)$", "", name) for name, _ in Metrics(owner).series}
    assert [n for n in names if n.startswith("graphmill") and f"`{n}`" not in manual] == []


def test_a_scrape_reports_a_database_that_is_gone(tmp_path, postgres, postgres_url):
    name = postgres_url.rpartition("/")[2]
    with open_fleet(tmp_path, database=postgres_url) as fleet:
        user = User(fleet.start_scheduler().url)
        assert Metrics(user)("database_up") == 1
        postgres.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        postgres.execute(
            f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
        )
        metrics = Metrics(user)
    assert metrics("database_up") == metrics("jobs_ended_total", status="failed") == 0
    # No figure is better than a false zero, on which an autoscaler would stop every worker.
    assert metrics.find("graphmill_waiting_device_seconds", {}) == []
