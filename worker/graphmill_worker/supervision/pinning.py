"""Finds a box's devices, and pins a process to one of them, without loading torch here."""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from graphmill_models.errors import InvalidInput
from graphmill_models.logs import ON_CPU_INSTEAD
from graphmill_models.settings import EVERY_GPU, WorkerSettings

log = logging.getLogger(__name__)


def has_gpu_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()


def chosen_devices(
    settings: WorkerSettings, warn: Callable[[str], object] = log.warning
) -> list[str]:
    if settings.devices != EVERY_GPU:
        return settings.device_names or find_devices(warn)
    found = find_devices(lambda _: None)
    return ["cuda:0"] if found == ["cpu"] else found  # Its failure will name the cause.


def find_devices(warn: Callable[[str], object] = log.warning) -> list[str]:
    """Every GPU that torch can use, or else the CPU."""
    if not has_gpu_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ["cpu"]
    # Only torch knows whether it was built for this driver.
    probe = "from graphmill_worker.devices.drivers import print_gpus; print_gpus()"
    answer = subprocess.run([sys.executable, "-P", "-c", probe], stdout=subprocess.PIPE, text=True)
    said = answer.stdout.strip().rpartition("\n")[2]
    if said.isdigit():
        return [f"cuda:{index}" for index in range(int(said))]
    warn(f"{ON_CPU_INSTEAD}: {said or 'torch cannot be loaded'}")
    return ["cpu"]


def pinned(device: str, devices: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The environment of the process that holds `device`, one of `devices` on this box."""
    # Celery would prefer its own variables to the broker that the scheduler names.
    inherited = {name: text for name, text in environment.items() if not name.startswith("CELERY_")}
    if len(devices) > 1:
        inherited.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // len(devices))))
    return inherited | {"CUDA_VISIBLE_DEVICES": _gpu(device, environment)}


def _gpu(device: str, environment: Mapping[str, str]) -> str:
    if device == "cpu":
        return ""
    index, visible = int(device.removeprefix("cuda:")), environment.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(index)
    gpus = [gpu.strip() for gpu in visible.split(",") if gpu.strip()]
    if index >= len(gpus):
        raise InvalidInput(
            f"there is no device {device}: CUDA_VISIBLE_DEVICES={visible!r} leaves {len(gpus)} GPUs"
        )
    return gpus[index]


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if sys.platform == "linux" else physical
