"""OpenTelemetry spans, made once a job has ended from the times that SQL kept.

So a trace is whole even if the job outlived the scheduler that accepted it. This module needs the
extra `otel`.
"""

import queue
import threading
import time
from importlib.metadata import version

from msgspec.structs import asdict
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import StatusCode, set_span_in_context

from graphmill_models.jobs import Status
from graphmill_scheduler.db.effects import Effects, Ended

JOBS_A_SECOND = 200
"""A job's spans take several times as long to make as the job takes to schedule."""

BURST = 1000
QUEUED_SPANS = 8192
PATH = "/v1/traces"


class Tracer:
    def __init__(self, endpoint: str) -> None:
        self.untraced = 0
        own = {"service.name": "graphmill-scheduler", "service.version": version("graphmill")}
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix(PATH) + PATH)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=QUEUED_SPANS))
        self._tracer = self._provider.get_tracer("graphmill")
        self._allowance, self._allowed_at = float(BURST), time.monotonic()
        self._waiting: queue.SimpleQueue[Ended | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
        self._thread.start()

    def on_commit(self, effects: Effects) -> None:
        jobs = everyone = [job for ended in effects.ended for job in ended.each()]
        if not jobs:
            return
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + (now - self._allowed_at) * JOBS_A_SECOND)
        self._allowed_at = now
        if len(jobs) > self._allowance:
            # Failures may borrow from the future, or a flood of successes would hide them all.
            failed = Status.FAILED
            failures = [job for job in jobs if job.result.status is failed]
            failures = failures[: int(self._allowance + BURST)]
            room = max(0, int(self._allowance) - len(failures))
            jobs = failures + [job for job in jobs[:room] if job.result.status is not failed]
        self._allowance -= len(jobs)
        self.untraced += len(everyone) - len(jobs)
        for job in jobs:
            self._waiting.put(job)

    def close(self, timeout: float = 2.0) -> None:
        """Sends what is waiting, unless the collector hangs."""
        self._waiting.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        while (job := self._waiting.get()) is not None:
            self._trace(job)
        self._provider.shutdown()

    def _trace(self, job: Ended) -> None:
        submitted, ended = _nanoseconds(job.submitted_at), _nanoseconds(job.ended_at)
        started = ended if job.started_at is None else _nanoseconds(job.started_at)
        about = {
            "graphmill.job.id": job.result.id,
            "graphmill.job.status": job.result.status.value,
            "graphmill.tenant": job.tenant,
            "graphmill.session": job.session,
        }
        root = self._tracer.start_span(f"job {job.kind}", attributes=about, start_time=submitted)
        parent = set_span_in_context(root)
        self._tracer.start_span("queued", parent, start_time=submitted).end(started)
        if job.started_at is not None:
            running = self._tracer.start_span("running", parent, start_time=started)
            running.set_attribute("graphmill.worker", job.worker or "")
            for phase, seconds in (asdict(job.timings) if job.timings else {}).items():
                if phase != "queued":
                    running.set_attribute(f"graphmill.{phase}.seconds", seconds)
            running.end(ended)
        if job.result.status is Status.FAILED and job.result.error:
            root.set_status(StatusCode.ERROR, job.result.error.error)
        root.end(ended)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e6) * 1000
