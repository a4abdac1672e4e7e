"""Jobs that run for exactly as long as a test wants, at no cost in processor time."""

import itertools
import os
from functools import cache
from pathlib import Path

import torch

from tests.services import wait_until
from tests.system import gates, toys

_numbers = itertools.count(1000)


class Reader(torch.nn.Module):
    def forward(self, x):
        return torch.ops.gates.through(x) * 2


class Writer(torch.nn.Module):
    """It has written by the time that it reaches the gate."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 1))

    def forward(self, x):
        self.total.add_(x)
        return torch.ops.gates.through(x) + 0 * self.total


@cache
def reader():
    return torch.export.export(Reader(), (torch.ones(2, 1),), dynamic_shapes=({0: toys.ROWS},))


@cache
def writer():
    return torch.export.export(Writer(), (torch.ones(1, 1),))


def environment(folder):
    """A worker with these variables finds the plug-in, and the gates in this folder."""
    (package := folder / "gates-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: gates\nVersion: 1\n")
    entry = f"[graphmill.plugins]\ngates = {gates.__name__}:register\n"
    (package / "entry_points.txt").write_text(entry)
    paths = filter(None, [Path(__file__).parents[2], folder, os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "GATES_FOLDER": str(folder)}


def install(folder, monkeypatch):
    """For all workers that start from now on."""
    for name, value in environment(folder).items():
        monkeypatch.setenv(name, value)


class Gate:
    """What becomes of the job whose input is `gate.row`: it is `closed`, or `deadly`."""

    def __init__(self, state="closed", folder=None):
        self.number = next(_numbers)
        self.row = toys.row(self.number)
        self._flag = Path(folder or os.environ["GATES_FOLDER"], f"{self.number}.{state}")
        self._flag.touch()

    def open(self):
        self._flag.unlink(missing_ok=True)

    def entries(self):
        """The process of each run that has reached it."""
        path = self._flag.with_suffix(".entered")
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def holder(self, job, client):
        """Waits until the job is at the gate under a lease that stands, and gives its worker."""

        def found():
            holder = job.info().worker
            return [w for w in client.workers() if w.id == holder and w.pid in self.entries()]

        return wait_until(found, "the job to reach its gate")[0]
