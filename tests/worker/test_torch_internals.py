"""Torch's private names stay in one module, and an untested release is announced."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import graphmill_worker
from graphmill_worker import torch_internals
from tests.worker.harness import Store, exported

NOT_TORCHS = {"_exit", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Private names that the module did not define itself, and assignments into torch."""
    nodes = list(ast.walk(ast.parse(source)))
    own = NOT_TORCHS | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= set(re.findall(r"\bself\.(_\w+)", source))
    for node in nodes:
        match node:
            case ast.Import() | ast.ImportFrom():
                text = ast.unparse(node)
                if re.search(r"\btorch\b", text) and any(map(is_private, re.split(r"\W", text))):
                    yield text
            case ast.Attribute(attr=name) if is_private(name) and name not in own:
                yield ast.unparse(node)
            case ast.Attribute(ctx=ast.Store()):
                if re.match(r"torch\.(?!backends\.)", ast.unparse(node)):
                    yield ast.unparse(node)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                if is_private(name):
                    yield ast.unparse(node)


def test_no_other_module_of_the_worker_uses_a_private_name_of_torch():
    paths = Path(graphmill_worker.__file__).parent.rglob("*.py")
    found = {path.name: uses for path in paths if (uses := [*private_uses(path.read_text())])}
    assert found.pop("torch_internals.py")
    assert found == {}


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "torch._C.anything()",
        "op._schema",
        "getattr(op, '_schema')",
        "torch.nn.functional.relu = patched",
    ],
)
def test_each_way_to_reach_a_private_name_is_noticed(line):
    assert [*private_uses(line)]


def test_the_newest_release_that_is_said_to_be_tested_is_the_one_that_the_script_installs():
    script = (Path(__file__).parents[2] / ".ci/newest-torch").read_text()
    assert f"torch=={torch_internals.TESTED_RELEASES[-1]}." in script


def test_an_untested_release_gives_eagers_answer_a_notice_and_a_line_in_the_log(
    monkeypatch, caplog
):
    model, x, store = nn.Linear(4, 2), torch.ones(2, 4), Store()
    converted = exported(model, x)
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    graph = store.session(store.executor()).add(converted, compile="always")
    assert "this worker has 3.0.0" in graph.build().notice
    assert "this worker has 3.0.0" in caplog.text
    assert torch.equal(graph.run(x), model(x))
