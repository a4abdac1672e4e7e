"""Torch's private names stay in one module of each package that uses torch."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOT_TORCHS = {"_exit", "_replace"}
DOCUMENTED = {"_check"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Private names that the module did not define itself, and assignments into torch."""
    nodes = list(ast.walk(ast.parse(source)))
    own = NOT_TORCHS | DOCUMENTED
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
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


@pytest.mark.parametrize("package", ["client", "worker"])
def test_no_other_module_uses_a_private_name_of_torch(package):
    paths = (ROOT / package).rglob("*.py")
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
