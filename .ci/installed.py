"""Checks an install with no extras against the checkout that is named on the command line."""

import sys
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

EXTRAS = {
    "graphmill.hf.exports": "hf",
    "graphmill.hf.generation_settings": "hf",
    "graphmill.hf.generators": "hf",
    "graphmill.hf.served": "hf",
    "graphmill.hf.steps": "hf",
    "graphmill.tuning.classifiers": "hf",
    "graphmill.tuning.datasets": "hf",
    "graphmill.tuning.models": "hf",
    "graphmill.tuning.plans": "hf",
    "graphmill.tuning.uploads": "hf",
    "graphmill.files.parquet": "parquet",
    "graphmill_scheduler.storage.buckets": "s3",
    "graphmill_scheduler.monitoring.traces": "otel",
}
"""The modules that are imported only for a feature whose extra the user has installed."""

sources = {
    str(file.relative_to(package.parent))
    for package in Path(sys.argv[1]).glob("*/graphmill*/")
    for file in package.rglob("*")
    if (package / "__init__.py").exists() and file.is_file() and "__pycache__" not in file.parts
}
installed = {
    str(file)
    for file in distribution("graphmill").files
    if file.parts[0] != ".." and not file.parts[0].endswith(".dist-info") and file.suffix != ".pyc"
}
assert installed == sources, f"missing: {sources - installed}; stray: {installed - sources}"
for needed in ("graphmill/py.typed", "static/index.html", "0001_first_schema.py"):
    assert any(name.endswith(needed) for name in installed), f"{needed} is not installed"

for name in sorted(installed):
    module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    is_script = module.endswith("__main__") or ".migrations." in module
    if name.endswith(".py") and not is_script and module not in EXTRAS:
        import_module(module)
