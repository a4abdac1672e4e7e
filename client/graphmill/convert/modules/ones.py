"""Tries a graph at sizes of 1, which export assumes away.

It records the path that larger sizes take, and leaves no guard. So the branch of `if len(x) == 1`
is lost, as is the shorter result of a slice such as `x[:, :2]`, and only a run shows it.
"""

from collections.abc import Iterator
from functools import partial, reduce

from msgspec.structs import replace

from graphmill.convert.modules.calls import run_graph, run_module, same_outputs
from graphmill.convert.modules.examples import Arguments
from graphmill.convert.modules.subjects import Candidate
from graphmill_models.graph.expressions import Expression, call


def agrees(candidate: Candidate, arguments: Arguments) -> bool:
    """Whether these arguments take the path through the module that was exported."""
    expected, got = run_module(candidate, [arguments]), run_graph(candidate, [arguments])
    if expected.error or got.error:
        return bool(expected.error and got.error)
    return same_outputs(got.outputs[0], expected.outputs[0])


def refuse_ones_that_differ(candidate: Candidate) -> None:
    """Narrows the signature, so that a job which would get a wrong answer is refused at submit."""
    few = candidate.few_rows()
    for group in _groups(candidate):
        arguments = candidate.cut(few | dict.fromkeys(group, 1))
        if arguments is None or agrees(candidate, arguments):
            continue
        # A graph that differs at every size has another fault, which the check will name.
        if not agrees(candidate, candidate.cut(few) or candidate.arguments):
            return
        signature, rows = candidate.signature, candidate.row_sizes()
        if len(group) == 1 and group[0] in rows and group != rows:
            # One row beside several says nothing of a job of one row, which was tried first.
            same = [call("==", name, 1) for name in rows if name not in group]
            guard: Expression = call(
                "or", call(">", group[0], 1), reduce(partial(call, "and"), same)
            )
            candidate.restrict(replace(signature, guards=[*signature.guards, guard]))
        elif len(group) == 1 or group == rows:
            raised = {name: replace(signature.sizes[name], min=2) for name in group}
            candidate.restrict(replace(signature, sizes=signature.sizes | raised))
        else:
            larger: list[Expression] = [call(">", name, 1) for name in group]
            guard = reduce(lambda left, right: call("or", left, right), larger)
            candidate.restrict(replace(signature, guards=[*signature.guards, guard]))


def _groups(candidate: Candidate) -> Iterator[list[str]]:
    """The sizes to make 1 together. Those that were equal in the example may have to stay so."""
    free = {name: s.example for name, s in candidate.signature.sizes.items() if not s.formula}
    rows = candidate.row_sizes()
    alike = [[name for name in free if free[name] == n and name not in rows] for n in free.values()]
    groups = [rows, *([name] for name in free), *alike, list(free)]
    return map(list, dict.fromkeys(tuple(group) for group in groups if group))
