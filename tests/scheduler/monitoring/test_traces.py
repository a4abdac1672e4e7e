import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.monitoring import traces
from tests.scheduler.http.scripted import EchoWorker, User, open_fleet
from tests.scheduler.monitoring.endings import ended
from tests.services import PATIENCE


class Collector(ThreadingHTTPServer):
    """An OTLP receiver on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.paths, self.services = [], set(), set()
        self.answering = threading.Event()
        self.answering.set()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answering.wait(PATIENCE)
        self.server.paths.add(self.path)
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.services.add(attributes(group.resource)["service.name"])
            self.server.spans += [span for scope in group.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


def trace(collector, *commits, path=""):
    tracer = traces.Tracer(collector.url + path)
    for jobs in commits:
        tracer.on_commit(Effects(jobs))
    tracer.close(PATIENCE)
    return tracer


def test_a_job_is_traced_from_submit_to_result_across_a_restart(tmp_path, collector):
    with open_fleet(tmp_path, otel_endpoint=collector.url) as fleet:
        scheduler, user = fleet.start_scheduler(), User(fleet.url)
        job = user.submit(user.add_echo(session="s"))
        scheduler.restart()
        with EchoWorker(fleet).serving() as worker:
            user.result(job)
        info = user.ok("GET", f"/v1/jobs/{job}")
        assert scheduler.stop() == 0

    root, queued, running = sorted(collector.spans, key=lambda span: span.name)
    assert (root.name, queued.name, running.name) == ("job run", "queued", "running")
    assert (collector.paths, collector.services) == ({"/v1/traces"}, {"graphmill-scheduler"})
    assert attributes(root)["graphmill.job.id"] == job
    assert attributes(running)["graphmill.worker"] == worker.id
    for child in (queued, running):
        assert (child.trace_id, child.parent_span_id) == (root.trace_id, root.span_id)
    for span, start, end in (
        (root, "submitted_at", "ended_at"),
        (queued, "submitted_at", "started_at"),
        (running, "started_at", "ended_at"),
    ):
        times = [span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9]
        assert times == pytest.approx([info[start], info[end]], abs=1e-5, rel=0)


def test_a_job_that_fails_unstarted_has_an_error_and_no_running_span(collector):
    trace(collector, ended(ran=None, error="too late"), path="/v1/traces")
    root, queued = sorted(collector.spans, key=lambda span: span.name)
    assert (root.status.code, root.status.message) == (Status.STATUS_CODE_ERROR, "too late")
    assert (queued.name, collector.paths) == ("queued", {"/v1/traces"})


def test_a_flood_is_thinned_and_its_failures_are_kept(collector, monkeypatch):
    monkeypatch.setattr(traces, "BURST", 20)
    monkeypatch.setattr(traces, "JOBS_A_SECOND", 0)
    tracer = trace(collector, ended(500) + ended(2, error="no"), ended(500) + ended(error="no"))
    roots = [attributes(span) for span in collector.spans if not span.parent_span_id]
    statuses = [root["graphmill.job.status"] for root in roots]
    assert (statuses.count("succeeded"), statuses.count("failed")) == (18, 3)
    assert tracer.untraced == 1003 - 21


def test_the_standard_variables_name_the_service(collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mill")
    trace(collector, ended())
    assert collector.services == {"mill"}


@pytest.mark.slow
def test_a_collector_that_hangs_holds_up_neither_jobs_nor_a_stop(tmp_path, collector):
    collector.answering.clear()
    with open_fleet(tmp_path, otel_endpoint=collector.url) as fleet:
        scheduler, user = fleet.start_scheduler(), User(fleet.url)
        with EchoWorker(fleet).serving():
            assert user.result(user.submit(user.add_echo()))["status"] == "succeeded"
        assert scheduler.stop() == 0
    assert collector.spans == []


def test_an_endpoint_that_is_no_url_is_refused_at_the_start(tmp_path):
    with open_fleet(tmp_path, otel_endpoint="collector") as fleet:
        scheduler = fleet.start_scheduler(wait=False)
        assert scheduler.wait() == 1
        assert "GRAPHMILL_OTEL_ENDPOINT is the URL of an OTLP/HTTP" in scheduler.output()
