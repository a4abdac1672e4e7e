"""The load: one client for each way of submitting jobs, each with a session of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import graphmill
from tests.chaos import models
from tests.chaos.ledgers import Account, Record

BAD, CANCELLED, LARGE = 0.01, 0.04, 0.005
LARGE_ROWS = 2500
"""Enough for inputs and outputs to travel as blobs."""


class Pace:
    """The share of their jobs that clients may have submitted. It ties the load to the faults."""

    def __init__(self):
        self._share, self._raised = 0.0, threading.Condition()

    def allow(self, share):
        with self._raised:
            self._share = share
            self._raised.notify_all()

    def bursts(self, records):
        """Cuts the records into lists, and yields each once it is allowed."""
        done = 0
        while done < len(records):
            with self._raised:
                while (allowed := round(self._share * len(records))) <= done:
                    self._raised.wait()
            yield records[done:allowed]
            done = allowed


class Scoring:
    """A client of an inference graph."""

    large = 0.0

    def __init__(self, session, rng, count):
        self.rng = rng
        program = models.scorer_program()
        self.graph = session.add_graph("score", program, max_batch=64, compile="never")
        self.account = Account([self._record() for _ in range(count)])

    def inputs(self, pace):
        return (record.inputs for burst in pace.bursts(self.account.records) for record in burst)

    def _record(self):
        rows = LARGE_ROWS if self.rng.random() < self.large else self.rng.integers(1, 4)
        bad = self.rng.random() < BAD
        return Record("score", models.words(self.rng, rows, bad), bad)


class Mapping(Scoring):
    def run(self, pace):
        results = self.graph.map(self.inputs(pace), errors="return")
        for record, result in zip(self.account.records, results, strict=True):
            _note(record, result)


class Grouping(Scoring):
    """It reads nothing until all is submitted, so its results must outlast later faults."""

    def run(self, pace):
        results = self.graph.submit_all(self.inputs(pace), "all").results(errors="return")
        for record, result in zip(self.account.records, results, strict=True):
            _note(record, result)


class Submitting(Scoring):
    large = LARGE

    def run(self, pace):
        _submit_and_collect({"score": self.graph}, self.account.records, self.rng, pace)


class Training:
    """Steps, with an evaluation after about every sixth."""

    def __init__(self, session, rng, count):
        self.session, self.rng = session, rng
        self.graphs = {graph.name: graph for graph in models.add_learner(session)}
        self.account = Account([self._record(seed) for seed in range(count)])

    def run(self, pace):
        _submit_and_collect(self.graphs, self.account.records, self.rng, pace)
        self.account.weights = models.weights_of(self.session)
        self.account.steps = self.graphs["train"].steps

    def _record(self, seed):
        graph = "evaluate" if self.rng.random() < 0.15 else "train"
        bad = self.rng.random() < BAD
        return Record(graph, models.examples(self.rng, bad), bad, seed)


class Generating:
    """It follows each answer as it is written."""

    def __init__(self, session, rng, count):
        self.graph, self.rng = session.add_graph("generate", models.talker()[0]), rng
        bad = rng.random(count) < BAD
        self.account = Account([Record("generate", models.prompt(rng, b), b) for b in bad.tolist()])

    def run(self, pace):
        with ThreadPoolExecutor(8) as followers:
            streams = []
            for record in (r for burst in pace.bursts(self.account.records) for r in burst):
                params = {"max_tokens": int(self.rng.integers(1, 200))}
                job = self.graph.submit(*record.inputs, params=params)
                record.id = job.id
                streams.append(followers.submit(self._follow, record, job))
                if self.rng.random() < CANCELLED:
                    record.cancelled = job.cancel()
            for stream in streams:
                stream.result()

    def _follow(self, record, job):
        try:
            for text in job.follow():
                record.streamed += text
            record.status, record.output = "succeeded", job.result()
        except (graphmill.JobFailed, graphmill.JobCancelled) as error:
            _note(record, error)


MIX = {
    "generate": (Generating, 0.02),
    "map": (Mapping, 0.53),
    "group": (Grouping, 0.30),
    "submit": (Submitting, 0.07),
    "train-a": (Training, 0.04),
    "train-b": (Training, 0.04),
}
"""Each session's client, and its share of the jobs."""


def _submit_and_collect(graphs, records, rng, pace):
    doomed = iter(rng.random(len(records)) < CANCELLED)
    with ThreadPoolExecutor(1) as collector:
        collections = []
        for burst in pace.bursts(records):
            jobs = []
            for name, run in groupby(burst, lambda record: record.graph):
                inputs, seeds = zip(*((record.inputs, record.seed) for record in run), strict=True)
                options = {} if name == "score" else {"seed": list(seeds)}
                jobs += graphs[name].submit_many(inputs, **options)
            for record, job in zip(burst, jobs, strict=True):
                record.id = job.id
                if next(doomed):
                    record.cancelled = job.cancel()
            collections.append(collector.submit(_collect, burst, jobs))
        for collection in collections:
            collection.result()


def _collect(records, jobs):
    for record, job in zip(records, jobs, strict=True):
        try:
            _note(record, job.result())
        except (graphmill.JobFailed, graphmill.JobCancelled) as error:
            _note(record, error)


def _note(record, result):
    if isinstance(result, graphmill.Error):
        record.status = "cancelled" if isinstance(result, graphmill.JobCancelled) else "failed"
    else:
        record.status, record.output = "succeeded", result["output"]
