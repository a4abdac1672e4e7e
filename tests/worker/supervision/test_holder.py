"""A supervisor knows which task held the device, however its worker process ended."""

import subprocess
import sys

import pytest

from graphmill_models.settings import WorkerSettings
from graphmill_worker.supervision import templates
from graphmill_worker.supervision.holder import new_holder
from graphmill_worker.supervision.supervisor import Supervisor

TASK = 2**60
TEMPLATE = """
import ctypes, os, resource, signal, sys, threading, time
from graphmill_models.api.protocol import Task
from graphmill_worker.execution.watches import Watch
from graphmill_worker.supervision import templates
from graphmill_worker.supervision.exits import Exit, end_if_frozen, leave
from graphmill_worker.supervision.holder import DeviceHolder

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ids, news, descriptor = map(int, sys.argv[1:4])

def keep_the_gil():
    threading.Thread(target=end_if_frozen, args=[0.1]).start()
    while True:
        ctypes.PyDLL(None).sleep(1)
        time.sleep(0.01)

def work(_):
    holder = DeviceHolder(descriptor)
    with Watch(Task(2**60, "run", "acme", 1, "s", 0, 0, 0), holder.set).holding_device():
        {inside}
    signal.raise_signal(signal.SIGKILL)

templates.serve(ids, news, work)
"""


@pytest.mark.parametrize(
    ("inside", "crashed", "task"),
    [
        ("signal.raise_signal(signal.SIGKILL)", True, TASK),
        ("signal.raise_signal(signal.SIGFPE)", True, TASK),
        ("ctypes.string_at(0)", True, TASK),
        ("keep_the_gil()", True, TASK),
        ("pass", True, None),
        ("holder.set(None); signal.raise_signal(signal.SIGTERM)", False, None),
        ("holder.pin(7); holder.set(8); leave(Exit.RESTART, 'a time limit')", False, 7),
        ("os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)", False, TASK),
    ],
)
def test_farewell_names_the_task_that_held_the_device(monkeypatch, inside, crashed, task):
    supervisor, farewells = Supervisor(WorkerSettings(devices="cpu")), []
    script = TEMPLATE.format(inside=inside)
    monkeypatch.setattr(templates, "COMMAND", [sys.executable, "-c", script])
    monkeypatch.setattr(supervisor._transport, "call", lambda _, said, **__: farewells.append(said))
    with new_holder() as holder:
        for _ in range(2):
            supervisor._run_process("cpu", holder)
        supervisor._close_template(holder)
    assert [(farewell.crashed, farewell.task) for farewell in farewells] == [(crashed, task)] * 2


def test_what_a_template_imports_starts_no_thread_and_leaves_the_gpu_alone():
    """Either would break the processes that it forks."""
    script = """
import sys, threading, torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda.init = None
import graphmill_worker.process.incarnation
assert "torch._dynamo" not in sys.modules, "a CPU's worker would start half as slowly again"
import graphmill_worker.devices.cuda
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
