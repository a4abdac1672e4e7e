"""Fixtures that run a test on the CPU, and again on a GPU where there is one."""

import pytest
import torch

from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.devices.events import EventManager
from graphmill_worker.devices.opening import open_device

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DEVICES = [pytest.param("cpu"), pytest.param("cuda", marks=needs_gpu)]


def make_device(name):
    """Opening the CPU would retune the allocator of the process that runs the tests."""
    return CpuDevice() if name == "cpu" else open_device(name)


def make_events(device):
    events = EventManager(device)
    events.init()
    return events
