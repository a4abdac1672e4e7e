"""What packages installed on a worker add to it: custom operators, and tiling functions.

A package names a function in the entry-point group `graphmill.plugins`. It is called once in
each process with the `PluginRegistry`.
"""

import logging
from functools import cache
from importlib.metadata import entry_points

from graphmill_models.errors import Conflict, InvalidInput
from graphmill_models.graph import operators as names
from graphmill_worker.graphs.schemas import resolve_operator
from graphmill_worker.ops.tiling import TILERS, Tiler

log = logging.getLogger(__name__)

GROUP = "graphmill.plugins"


class PluginRegistry:
    def __init__(self) -> None:
        self.operators: set[str] = set()
        self.tilers: dict[str, Tiler] = dict(TILERS)

    def allow(self, operator: str) -> None:
        """Lets graphs and single ops use an operator that the package has defined in torch."""
        if not names.is_custom(operator) or names.family(operator) != operator:
            raise InvalidInput(f"expected a custom operator, as 'mylib.foo'; got {operator!r}")
        resolve_operator(operator)
        self.operators.add(operator)

    def tile(self, operator: str, tiler: Tiler) -> None:
        """Says how to split an allowed operator, such as `aten.softmax` or `mylib.foo`."""
        if not names.is_allowed(operator, self.operators) or names.family(operator) != operator:
            raise InvalidInput(f"expected an allowed operator, as 'aten.softmax'; got {operator!r}")
        if operator in self.tilers:
            raise Conflict(f"{operator} already has a tiling function")
        self.tilers[operator] = tiler


@cache
def registry() -> PluginRegistry:
    found = PluginRegistry()
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        try:
            entry.load()(found)
        except Exception:
            # Graphs that need it wait for a worker that reports its operators. Others still run.
            log.exception("the plug-in %s (%s) failed to load", entry.name, entry.value)
    return found


def operators() -> list[str]:
    """The custom operators that this process allows, as `library.name`."""
    return sorted(registry().operators)
