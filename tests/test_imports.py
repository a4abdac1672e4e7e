"""The rules that keep the four packages apart, and torch out of the scheduler and the client."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FORBIDDEN = {
    "models/graphmill_models": ["torch", "graphmill", "graphmill_scheduler", "graphmill_worker"],
    "scheduler/graphmill_scheduler": ["torch", "graphmill", "graphmill_worker"],
    "worker/graphmill_worker": ["graphmill", "graphmill_scheduler", "graphmill_models.sql"],
    "worker/graphmill_worker/execution": ["celery", "kombu", "graphmill_models.http.transport"],
    "client/graphmill": ["graphmill_scheduler", "graphmill_worker", "graphmill_models.sql"],
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_package_imports_nothing_that_it_must_not(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    breaches = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in imported_names(path)
        if any(f"{name}.".startswith(f"{banned}.") for banned in FORBIDDEN[folder])
    ]
    assert paths
    assert breaches == []


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("graphmill, graphmill.cli, graphmill.keeper", ["torch", "transformers", "sqlalchemy"]),
        ("graphmill_scheduler.__main__, graphmill_scheduler.app", ["torch"]),
        ("graphmill_worker.__main__", ["torch", "sqlalchemy"]),
    ],
)
def test_light_processes_load_nothing_heavy(modules, absent):
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert [name for name in absent if name in loaded] == []
