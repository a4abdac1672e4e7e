"""A tenant that runs one tiny job after another, in a process that no other load shares."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

import graphmill

SESSION, GRAPH = "bystander", "echo"
PAUSE_SECONDS = 0.005


class Wait(NamedTuple):
    seconds: float
    worker: str


class Bystander:
    def __init__(self, url: str, token: str) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        spawning = multiprocessing.get_context("spawn")
        self._process = spawning.Process(target=_serve, args=(url, token, theirs), daemon=True)
        self._process.start()
        theirs.close()

    @contextmanager
    def working(self) -> Iterator[list[Wait]]:
        """The list is filled at the end. Its first job ended before the block began."""
        waits: list[Wait] = []
        self._pipe.send("start")
        self._pipe.recv()
        yield waits
        self._pipe.send("stop")
        waits += self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(url: str, token: str, pipe: Connection) -> None:
    graph = graphmill.connect(url, token).session(SESSION).graph(GRAPH)
    while pipe.recv():
        waits = [_one_job(graph)]
        pipe.send("started")
        while not pipe.poll(PAUSE_SECONDS):
            waits.append(_one_job(graph))
        pipe.recv()
        pipe.send(waits)


def _one_job(graph: graphmill.Graph) -> Wait:
    began = time.perf_counter()
    job = graph.submit(np.ones((1, 1), np.float32))
    answer = job.result()["output"]
    seconds = time.perf_counter() - began
    np.testing.assert_equal(answer, [[2]])
    return Wait(seconds, job.info().worker or "")
