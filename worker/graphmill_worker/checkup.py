"""Checks that this box could run workers, and prints the result as JSON for `graphmill doctor`.

Each device is tried by a process of its own, pinned as its worker would be.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from graphmill_models import limits
from graphmill_models.api.health import Check
from graphmill_models.errors import InvalidInput
from graphmill_models.settings import WorkerSettings
from graphmill_worker.supervision import pinning

_PATIENCE_SECONDS = 120
_MEND_CPU = "Reinstall torch, and any plug-in that adds operators."
_MEND_GPU = "Once that is mended, `graphmill doctor --device {}` tests the GPU in full."
_ACCEPT_CPU = "If the CPU is what you want, say so with --devices cpu."


def check_box(settings: WorkerSettings) -> list[Check]:
    warnings: list[str] = []
    devices = pinning.chosen_devices(settings, warnings.append)
    checks = [_check_device(device, devices) for device in dict.fromkeys(devices)]
    checks += [Check("devices", "warning", detail, _ACCEPT_CPU) for detail in warnings]
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        detail = f"there is no C++ compiler {compiler!r}, so no graph is compiled"
        checks.append(Check("devices", "warning", detail, "Install g++, or name another in CXX."))
    return checks + _check_cache(settings.cache)


def _check_device(device: str, devices: Sequence[str]) -> Check:
    command = [sys.executable, "-P", "-m", "graphmill_worker.checkup", device]
    try:
        environment = pinning.pinned(device, devices, os.environ)
        trial = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
        )
    except InvalidInput as error:
        reason = str(error)
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_PATIENCE_SECONDS} s"
    else:
        if trial.returncode == 0:
            return Check("devices", "ok", f"{device}: {trial.stdout.splitlines()[-1]}")
        reason = trial.stderr.strip().rpartition("\n")[2] or f"exit status {trial.returncode}"
    remedy = _MEND_CPU if device == "cpu" else _MEND_GPU.format(device)
    return Check("devices", "fault", f"{device}: {reason}", remedy)


def _check_cache(folder: Path) -> list[Check]:
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        detail = f"the workers' cache {folder} cannot be written: {error.strerror}"
        return [Check("devices", "fault", detail, "Set GRAPHMILL_CACHE to a folder that can be.")]
    return []


def _try_device(device: str) -> str:
    try:
        import torch

        from graphmill_worker.devices.opening import open_device
        from graphmill_worker.ops import plugins

        plugins.operators()
        opened = open_device(device.partition(":")[0])
        ones = opened.copy_in(torch.ones(8, 8))
        opened.copy_out([ones @ ones])
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    return f"{opened.arch}, {limits.size_text(opened.memory_bytes)}, torch {torch.__version__}"


def main(device: str | None = None) -> None:
    if device:
        print(_try_device(device))
    else:
        print(msgspec.json.encode(check_box(WorkerSettings.from_environment())).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
