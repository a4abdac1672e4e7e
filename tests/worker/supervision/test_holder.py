"""A supervisor knows which task held the device, however its worker process died."""

import signal
import subprocess
import sys

import pytest

from graphmill_models.settings import WorkerSettings
from graphmill_worker.supervision.supervisor import Supervisor

DYING = """
import resource, signal, sys
from graphmill_models.api.protocol import Task
from graphmill_worker.execution.watches import Watch
from graphmill_worker.supervision.holder import DeviceHolder

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
watch = Watch(Task(2**60, "run", "acme", 1, "s", 0, 0, 0), DeviceHolder(int(sys.argv[-1])).set)
with watch.holding_device():
    signal.raise_signal({inside})
signal.raise_signal(signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("inside", "task"), [(signal.SIGKILL, 2**60), (signal.SIGFPE, 2**60), (0, None)]
)
def test_farewell_names_the_task_that_held_the_device(monkeypatch, inside, task):
    popen, farewells = subprocess.Popen, []

    def start(command, **options):
        script = DYING.format(inside=int(inside))
        return popen([sys.executable, "-c", script, command[-1]], **options)

    supervisor = Supervisor(WorkerSettings(devices="cpu"))
    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(supervisor._transport, "call", lambda _, said, **__: farewells.append(said))
    supervisor._run_process("cpu")
    assert [(farewell.crashed, farewell.task) for farewell in farewells] == [(True, task)]
