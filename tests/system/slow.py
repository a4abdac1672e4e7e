"""A graph whose running time is chosen by the length of its input."""

from functools import cache

import numpy as np
import psutil
import torch

from tests.cluster import wait_until

QUICK, A_SECOND, MINUTES = (np.linspace(0, 1, size, dtype="f") for size in (4, 1100, 6000))


class Slow(torch.nn.Module):
    def forward(self, x):
        square = torch.outer(x, x)
        for _ in range(30):
            square = torch.tanh(square @ square + 0.5)
        return square.mean() + x.sum()


@cache
def program():
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}}
    return torch.export.export(Slow(), (torch.ones(4),), dynamic_shapes=shapes)


@cache
def _answer(data):
    return Slow()(torch.frombuffer(bytearray(data), dtype=torch.float32))


def check(result, x):
    np.testing.assert_allclose(result["output"], _answer(x.tobytes()), rtol=1e-5)


def submit_and_see_it_compute(graph, x, worker, **options):
    graph.run(QUICK)
    process = psutil.Process(worker.pid)
    idle = process.cpu_times().user
    job = graph.submit(x, **options)
    wait_until(lambda: process.cpu_times().user > idle + 0.1, "the worker to compute")
    assert job.status() == "running"
    return job
