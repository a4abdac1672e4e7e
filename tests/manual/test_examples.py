"""The manual's Python runs, against a real cluster. `stand_ins.py` has what each page assumes."""

import ast
import asyncio
import re
import subprocess
import sys
from contextlib import nullcontext
from types import ModuleType

import numpy as np
import pytest
import torch

import graphmill
from tests.manual.pages import MANUAL, README, code, sections
from tests.manual.stand_ins import AROUND

SERVER = re.compile(r"[\w.-]+:8470")
"""The manual's server, under any name. Here it is the tests' cluster."""
SLOW = re.compile(r"hf:\w|graphmill\.train")
"""A pretrained model, or a fine-tuning."""


def pages_with_python():
    for page in MANUAL:
        if python := "".join(code(page, "python")):
            marks = [pytest.mark.slow] if SLOW.search(python) else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.fixture
def names(cluster, client, session, tmp_path, monkeypatch):
    """What every page starts with. The sessions that it makes are deleted afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHMILL_URL", cluster.url)
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    module, before = ModuleType("manual"), set(client.sessions())
    vars(module).update(graphmill=graphmill, np=np, torch=torch, client=client, session=session)
    yield module
    for made in set(client.sessions()) - before:
        made.delete()


def run(source, page, names):
    compiled = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(compiled, vars(names)):
        asyncio.run(coroutine)


@pytest.mark.parametrize("page", list(pages_with_python()))
def test_a_pages_python_runs(page, names, cluster):
    address = cluster.url.removeprefix("http://")
    for anchor, blocks in sections(page):
        with AROUND.get(f"{page.name}#{anchor}", nullcontext)(names):
            while blocks:
                run(SERVER.sub(address, blocks.pop(0)), page, names)
        assert not blocks, f"an error that #{anchor} expects kept its later blocks from running"


def test_each_stand_in_belongs_to_a_section_with_python():
    with_python = {
        f"{page.name}#{anchor}" for page in MANUAL for anchor, blocks in sections(page) if blocks
    }
    assert set(AROUND) <= with_python


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_no_python_is_fenced_in_a_way_that_would_not_run(page):
    fences = re.findall(r"(?:```|~~~) *py", page.read_text(), re.IGNORECASE)
    assert len(fences) == len(code(page, "python"))


@pytest.mark.slow
def test_readmes_python_runs_as_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text("\n".join(code(README, "python")))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    logits, count = done.stdout.splitlines()
    assert re.fullmatch(r"\[\[ *\S+ +\S+ *\]\]", logits)
    assert 0 <= int(count) <= 1000
