"""Autocast blocks for another device than the export's, such as `autocast("cuda")` on a CPU.

Such a block did nothing while the model was exported, so the export has none of its dtypes. To
apply it only on a GPU would make a job's answer depend on its worker. So it is left out, the user
is told, and the graph's `precision` can lower it on every device.
"""

import ast
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from graphmill.convert import exports
from graphmill.convert.exports import ExportedNode
from graphmill_models.graph.nodes import Argument, DType
from graphmill_models.options import PRECISION_DTYPES


class IdleAutocast(NamedTuple):
    device: str
    precision: str
    enabled: bool
    """As the export has it."""

    def is_on(self, call: ExportedNode) -> bool | None:
        """Whether the model asked for it around this call. None if the export cannot tell."""
        if self.enabled or self.device != "cuda":
            return self.enabled
        found = re.search(rf'"{exports.AUTOCAST}": (true|false)', call.metadata.custom)
        return found[1] == "true" if found else None

    def warning(self, call: ExportedNode, exported_on: str) -> str | None:
        block = f"torch.autocast({self.device!r}) block"
        portable = "torch.autocast(x.device.type), which every worker follows"
        if is_on := self.is_on(call):
            return (
                f"the model's {block} did nothing in an export for {exported_on!r}, so it lowers "
                f"nothing on any worker. Give the graph precision={self.precision!r}, or write "
                f"{portable}"
            )
        if is_on is None:
            return (
                f"the model's {block} is off in the export, so it stays exact on every worker, "
                "whatever the graph's precision. Torch turns such a block off on a box with no "
                f"GPU. If it was meant to be on, write {portable}"
            )
        return None


def idle_autocast(device: str, dtype: Argument, enabled: bool) -> IdleAutocast | None:
    """None unless its dtype is a lower precision."""
    names = (name for name, lower in PRECISION_DTYPES.items() if dtype == DType(lower))
    return next((IdleAutocast(device, name, enabled) for name in names), None)


def is_decorated_off(function: Callable[..., Any]) -> bool:
    """Whether it has autocast decorators, and its source gives each `enabled=False`.

    A decorator is made at import, and on a box with no GPU it keeps no sign of what was asked.
    """
    try:
        source = inspect.getsource(function)
        # A method is indented, and a string in it may not be.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return False
    decorators = next((n.decorator_list for n in ast.walk(tree) if type(n) is ast.FunctionDef), [])
    autocasts = [each for each in decorators if "autocast" in ast.unparse(each)]
    return bool(autocasts) and all(
        isinstance(each, ast.Call) and "enabled=False" in map(ast.unparse, each.keywords)
        for each in autocasts
    )
