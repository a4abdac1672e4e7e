"""The Prometheus metrics. Every label's values are listed here, so no user can add a series."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import get_args

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from graphmill_models.api.fleet import WorkerState
from graphmill_models.api.monitoring import Outage
from graphmill_models.jobs import Status
from graphmill_scheduler.monitoring.histograms import Histogram
from graphmill_scheduler.monitoring.tallies import Tallies
from graphmill_scheduler.queries.surveys import Survey

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS = [float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 2.5, 5)]
_ENDINGS = [status for status in Status if status.ended]
_TASKS = ("build", "run", "op", "checkpoint")
_DEVICES = ("cpu", "cuda")
_WANTED = ("any", "cpu", "cuda", "other")
_CPU_ARCHES = ("x86_64", "aarch64", "arm64")


class Scrape(Collector):
    def __init__(
        self, tallies: Tallies, untraced: int, survey: Survey | None, outages: list[Outage]
    ) -> None:
        """`survey` is None while the database cannot be read."""
        self._tallies, self._untraced, self._survey = tallies, untraced, survey
        self._down = {outage.part for outage in outages}

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from PROCESS_COLLECTOR.collect()
        yield from _of_commits(self._tallies)
        yield _counter("untraced_jobs", "Jobs past the limit on spans", self._untraced)
        up = self._survey is not None
        yield _gauge("database_up", "Whether this scrape could read the database", up)
        yield _gauge("broker_up", "Whether the broker answers", "broker" not in self._down)
        yield _gauge("blobs_up", "Whether the blob store answers", "blobs" not in self._down)
        if self._survey is not None:
            yield from _of_queues(self._survey)
            yield from _of_workers(self._survey)
            yield from _of_sessions(self._survey)


def _of_commits(tallies: Tallies) -> Iterator[Metric]:
    ended = {(status.value,): tallies.total.ended[status] for status in _ENDINGS}
    yield _counter("jobs_ended", "Jobs that this scheduler ended", ended, "status")
    tasks = {(kind,): tallies.tasks[kind] for kind in _TASKS}
    yield _counter("tasks", "Tasks that this scheduler leased", tasks, "kind")
    yield _counter("worker_departures", "Workers that left, died or expired", tallies.departures)
    yield _histogram("job_latency_seconds", "From submit to success", tallies.total.latency)
    yield _histogram("job_queued_seconds", "From submit to the lease", tallies.queued)
    yield _histogram("job_running_seconds", "From the lease to success", tallies.running)


def _of_queues(survey: Survey) -> Iterator[Metric]:
    jobs = {("queued",): 0, ("paused",): 0, ("running",): 0}
    waiting = {(device,): 0.0 for device in _WANTED}
    for load in survey.sessions:
        jobs["running",] += load.running
        jobs["paused" if load.paused else "queued",] += load.queued
        if not load.paused:
            waiting[_wanted(load.device),] += load.waiting_seconds
    yield _gauge("jobs", "Jobs that have not ended", jobs, "state")
    unfit = sum(load.unfit for load in survey.sessions)
    yield _gauge("unfit_jobs", "Queued jobs that no active worker could run", unfit)
    yield _gauge("waiting_device_seconds", "Device time that queued jobs need", waiting, "device")


def _of_workers(survey: Survey) -> Iterator[Metric]:
    found = Counter((worker.device, worker.state) for worker in survey.workers)
    workers = {pair: found[pair] for pair in product(_DEVICES, get_args(WorkerState))}
    yield _gauge("workers", "Live workers", workers, "device", "state")
    budgets: dict[str, int] = defaultdict(int)
    uses: dict[str, int] = defaultdict(int)
    for worker in survey.workers:
        budgets[worker.device] += worker.budget_bytes
        uses[worker.device] += worker.used_bytes
    for name, what, sums in (("budget", "may hold", budgets), ("used", "hold", uses)):
        values = {(device,): sums[device] for device in _DEVICES}
        yield _gauge(f"memory_{name}_bytes", f"What the workers {what}", values, "device")
    yield _counter("device_seconds", "Device time that the fleet has used", survey.device_seconds)


def _of_sessions(survey: Survey) -> Iterator[Metric]:
    yield _gauge("broken_sessions", "Sessions whose log cannot be replayed", survey.broken_sessions)
    yield _gauge("drifted_sessions", "Sessions whose replay differed", survey.drifted_sessions)
    yield _gauge("unsaved_writes", "Writes that are in no checkpoint yet", survey.unsaved_writes)
    yield _gauge("stored_bytes", "The tenants' blobs", survey.stored_bytes)


def _wanted(device: str) -> str:
    """A session may name any architecture, so each counts under its kind of device."""
    if device.startswith("sm_"):
        return "cuda"
    if device in _CPU_ARCHES:
        return "cpu"
    return device if device in _WANTED else "other"


Values = float | Mapping[tuple[str], float] | Mapping[tuple[str, str], float]


def _gauge(name: str, summary: str, values: Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"graphmill_{name}", summary, labels=labels), values)


def _counter(name: str, summary: str, values: Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"graphmill_{name}", summary, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    series: Iterable[tuple[tuple[str, ...], float]]
    series = values.items() if isinstance(values, Mapping) else [((), values)]
    for labels, value in series:
        family.add_metric(labels, value)
    return family


def _histogram(name: str, summary: str, histogram: Histogram) -> Metric:
    counts = histogram.cumulative(_BUCKETS)
    buckets = [*zip(map(str, _BUCKETS), counts, strict=True), ("+Inf", histogram.count)]
    return HistogramMetricFamily(f"graphmill_{name}", summary, buckets, histogram.sum)
