"""The file to attach to a bug. It names the box's parts, and neither its people nor its secrets."""

import getpass
import os
import platform
import re
import socket
import subprocess
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from graphmill_models.api.health import Check
from graphmill_models.logs import redact

_PACKAGES = re.compile(
    r"graphmill|torch|triton|transformers|numpy|nvidia-(cu(blas|dnn)|cuda-run).*"
)
_VARIABLES = """
    CUBLAS_WORKSPACE_CONFIG CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING
    CUDA_VISIBLE_DEVICES GRAPHMILL_MEMORY NVIDIA_TF32_OVERRIDE OMP_NUM_THREADS PYTORCH_ALLOC_CONF
    PYTORCH_CUDA_ALLOC_CONF
"""
"""The only ones that are shown. They change how a device computes."""
_GPU_FACTS = "index,name,compute_cap,driver_version,memory.total,memory.used,compute_mode"
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY|HEADERS", re.IGNORECASE)
_SHORTEST_SECRET = 6
"""A shorter value, such as `false`, is a setting, and hiding it would garble the text."""
_LOG_LINES = 200


class BugReport:
    def __init__(self, device: str) -> None:
        self.secrets = [text for name, text in os.environ.items() if _SECRET_VARIABLE.search(name)]
        self._sections = {
            f"graphmill doctor --device {device}": _versions(),
            "GPUs": _gpus(),
            "Environment": [f"{n}={os.environ[n]}" for n in _VARIABLES.split() if n in os.environ],
            "Tests": [],
        }

    def add(self, check: Check, seconds: float | None = None, trace: str = "") -> Check:
        took = "" if seconds is None else f" [{seconds:.1f} s]"
        self._sections["Tests"].append(f"{check.status:8} {check.detail}{took}")
        if trace:
            self._sections.setdefault("Tracebacks", []).append(trace)
        return check

    def add_log(self, file: Path) -> None:
        with suppress(OSError):
            lines = file.read_text(errors="replace").splitlines()
            self._sections["The end of the private fleet's log"] = lines[-_LOG_LINES:]

    def text(self) -> str:
        sections = self._sections.items()
        text = "\n".join(f"# {title}\n" + "\n".join([*lines, ""]) for title, lines in sections)
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return _anonymous(redact(text))


def _versions() -> list[str]:
    found = {f"{each.name} {each.version}" for each in distributions() if _is_shown(each.name)}
    return [f"Python {platform.python_version()} on {platform.platform()}", *sorted(found)]


def _is_shown(package: str | None) -> bool:
    return bool(_PACKAGES.fullmatch((package or "").replace("_", "-")))


def _gpus() -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={_GPU_FACTS}", "--format=csv"]
    try:
        said = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [f"nvidia-smi gave no answer: {error}"]
    return (said.stdout + said.stderr).splitlines()


def _anonymous(text: str) -> str:
    """Paths have the user's name in them, and a worker's id begins with the box's."""
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        text = re.sub(rf"{re.escape(home)}\b", "~", text)
    with suppress(KeyError, OSError):  # A container's user may have no name.
        text = re.sub(rf"(?<=/){re.escape(getpass.getuser())}(?=/)", "USER", text)
    text = re.sub(r"\b[A-Za-z0-9-]+(?=-(cpu|cuda\d+)-[0-9a-f]{10}\b)", "HOST", text)
    text = re.sub(r"\b(GPU|MIG)-[0-9a-f-]{8,}", r"\1-***", text)
    # A box may well be named `gpu` or `worker`, so only a name that is no plain word is sought.
    host = socket.gethostname()
    return text if host.isalpha() else re.sub(rf"\b{re.escape(host)}\b", "HOST", text)
