"""Compares a graph's outputs and state with its module's, over several calls.

An export is one call, frozen. Whatever the module keeps or draws in Python is the same in every
job, and that shows from the second call on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphmill.convert.modules.closeness import close, folded
from graphmill.convert.modules.examples import Arguments, tensors, varied
from graphmill.convert.modules.snapshots import MISSING, Change, put
from graphmill.convert.modules.subjects import Candidate
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph.nodes import Node

_MORE_CALLS = 24
"""For a module that counts, collects or draws in Python, and agrees at first all the same."""

_MUCH_LATER = 720_720_000
"""A count past any warm-up, that every likely period divides."""

SKIP = "check=False adds the graph as it is"


@dataclass
class CallLog:
    """What one side did over a series of calls."""

    outputs: list[list[Tensor]] = field(default_factory=list)
    error: Exception | None = None
    """What ended the series early."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """The variables that it may have changed."""
    changes: list[Change] = field(default_factory=list)
    restless: list[Change] = field(default_factory=list)
    """The numbers and lists in Python that the last call still changed. A cache is not one."""
    draws: list[str] = field(default_factory=list)


def check_calls(candidate: Candidate, example: Arguments) -> list[str]:
    """Raises `InvalidGraph` on a difference. Gives warnings of what it could not rule out."""
    original = candidate.original
    small = candidate.cut(candidate.few_rows()) or example
    calls = [example, varied(small, 1), varied(small, 2)]
    expected = _compare(candidate, calls)
    if len(expected.outputs) < 2:
        expected = _compare(candidate, calls := [example] * 3)
    if not expected.outputs:
        return [
            f"the graph was not compared with {original.name}, which fails on its example: "
            f"{_first_line(expected.error)}"
        ]
    if not (expected.restless or expected.draws):
        return []
    _compare(candidate, [varied(calls[-1], seed) for seed in range(_MORE_CALLS)])
    _compare(candidate, calls, partial(_fast_forward, expected.restless))
    return [
        f"{original.name}'s forward {_habits(expected.restless, expected.draws)}, which a graph "
        "does not do. That changed no answer in the calls that were tried. If it ever can, keep "
        "the state in a buffer, and draw random numbers with torch"
    ]


def run_module(
    candidate: Candidate, calls: Sequence[Arguments], prepare: Callable[[], object] | None = None
) -> CallLog:
    original, record = candidate.original, CallLog()
    with original.borrowed():
        if prepare:
            prepare()
        for seed, arguments in enumerate(calls):
            before = {(c.name, c.key): c.new for c in record.changes}
            if not _call(original, arguments, seed, record):
                break
            record.changes, record.draws = original.snapshot.changes(), original.snapshot.draws()
            record.restless = [c for c in record.changes if _moves(c, before)]
        for variable in candidate.converted.graph.variables:
            value = original.attribute(variable.name) if variable.kind != "constant" else None
            if isinstance(value, Tensor) and original.snapshot.written(value):
                record.state[variable.name] = value.detach().clone()
    return record


def run_graph(
    candidate: Candidate,
    calls: Sequence[Arguments],
    observer: Callable[[Node, Any], None] | None = None,
) -> CallLog:
    original, record = candidate.original, CallLog()
    with original.borrowed():
        variables = candidate.variables()
        run = candidate.runner(variables, observer)
        for seed, arguments in enumerate(calls):
            if not _call(run, arguments, seed, record):
                break
        for variable in candidate.converted.graph.variables:
            held = original.attribute(variable.name)
            if variable.kind == "buffer" or (
                variable.kind == "parameter" and original.snapshot.written(held)
            ):
                record.state[variable.name] = variables[variable.name].clone()
    return record


def same_outputs(got: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return len(got) == len(expected) and all(map(close, got, expected))


def _call(
    run: Callable[[Arguments, int], list[Tensor]], arguments: Arguments, seed: int, record: CallLog
) -> bool:
    try:
        record.outputs.append([output.detach().clone() for output in run(arguments, seed)])
    except Exception as error:
        # Without its frames, which hold every tensor of the call.
        record.error = error.with_traceback(None)
    return record.error is None


def _compare(
    candidate: Candidate, calls: Sequence[Arguments], prepare: Callable[[], object] | None = None
) -> CallLog:
    """Gives the module's record. Where the module fails, PyTorch has no answer to compare."""
    expected = run_module(candidate, calls, prepare)
    got = run_graph(candidate, calls[: len(expected.outputs)])
    when = "after many calls" if prepare else "in call {}"
    for at, outputs in enumerate(expected.outputs):
        if at == len(got.outputs):
            fault = f"the graph fails with {_first_line(got.error)}"
        elif not same_outputs(got.outputs[at], outputs):
            fault = _output_fault(candidate, got.outputs[at], outputs)
        else:
            continue
        layer = _first_differing_layer(candidate, calls[: at + 1], prepare)
        where = f"layer {layer!r}" if layer else "its own forward"
        raise _refusal(candidate, f"{when.format(at + 1)}, {fault}, starting in {where}", expected)
    if expected.error is None and (name := _differing_variable(candidate, got, expected)):
        raise _refusal(candidate, f"after {len(calls)} calls, {name!r} has other values", expected)
    return expected


def _output_fault(candidate: Candidate, got: list[Tensor], expected: list[Tensor]) -> str:
    if len(got) != len(expected):
        return f"the graph gives {len(got)} outputs for the module's {len(expected)}"
    pairs = zip(candidate.signature.outputs, got, expected, strict=True)
    port, ours, theirs = next(pair for pair in pairs if not close(*pair[1:]))
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        forms = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in (ours, theirs)]
        return f"output {port.name!r} is {forms[0]} where the module's is {forms[1]}"
    ours, theirs = ours.cpu().flatten(), theirs.cpu().flatten()
    gaps = ours.to(torch.complex128) - theirs.to(torch.complex128)
    at = gaps.abs().where(theirs.isfinite(), 0).argmax()
    return (
        f"output {port.name!r} has {ours[at].item():.6g} for the module's {theirs[at].item():.6g}"
    )


def _differing_variable(candidate: Candidate, got: CallLog, expected: CallLog) -> str | None:
    for name in got.state | expected.state:
        unchanged = candidate.original.attribute(name)
        ours, theirs = got.state.get(name, unchanged), expected.state.get(name, unchanged)
        # A buffer that takes another shape is a cache, which the outputs have vouched for.
        if theirs is not None and ours.shape == theirs.shape and not close(ours, theirs):
            return name
    return None


def _refusal(candidate: Candidate, fault: str, record: CallLog) -> InvalidGraph:
    changes = record.restless or record.changes
    if record.draws:
        cure = (
            "Draw with torch's default generator, as in torch.rand(()), and choose with torch.where"
        )
    elif changes:
        cure = "Keep the state in a buffer (register_buffer) of one shape, and change it in place"
    else:
        cure = (
            "Look there for what an export freezes or drops: a global, a clock, random numbers "
            "from outside torch, or a branch on being exported"
        )
    habits = _habits(changes, record.draws)
    cause = f" Its forward {habits}, which an export cannot record." if habits else ""
    name = candidate.original.name
    return InvalidGraph(f"the graph would not do what {name} does: {fault}.{cause} {cure}. {SKIP}")


def _habits(changes: list[Change], draws: list[str]) -> str:
    names = list(dict.fromkeys(change.name for change in changes))
    habits = [f"changes {', '.join(map(repr, names[:4]))} in Python"] if names else []
    return " and ".join(habits + [f"draws from {source}" for source in draws])


def _moves(change: Change, before: dict[tuple[str, Any], Any]) -> bool:
    earlier = before.get((change.name, change.key), MISSING)
    if type(change.new) in (bool, int, float):
        return bool(change.new != (change.old if earlier is MISSING else earlier))
    grows = earlier is MISSING and not isinstance(change.container, dict)
    return grows or change.container is None


def _fast_forward(changes: list[Change]) -> None:
    for change in changes:
        if type(change.old) in (int, float) and type(change.new) in (int, float):
            direction = 1 if change.new > change.old else -1
            put(change.container, change.key, direction * (_MUCH_LATER - 1))


def _first_differing_layer(
    candidate: Candidate, calls: Sequence[Arguments], prepare: Callable[[], object] | None
) -> str | None:
    """The first of the module's layers to give a tensor that the graph never holds."""
    given: list[tuple[str, Tensor]] = []
    held: dict[str, list[Tensor]] = {"": []}
    module = candidate.original.module

    def hook(path: str, _: object, inputs: Any, outputs: Any) -> None:
        passed_on = set(map(id, [*tensors(inputs), *module.parameters(), *module.buffers()]))
        given.extend((path, folded(t)) for t in tensors(outputs) if id(t) not in passed_on)

    def watch() -> None:
        for path, layer in module.named_modules():
            layer.register_forward_hook(partial(hook, path))
        if prepare:
            prepare()

    def observe(node: Node, result: Any) -> None:
        values, path = [folded(tensor) for tensor in tensors(result)], node.layer
        held[""] += values
        while path:
            held.setdefault(path, []).extend(values)
            path = path.rpartition(".")[0]

    run_module(candidate, calls, watch)
    run_graph(candidate, calls, observe)
    for path, value in given:
        if not any(close(other, value) for other in reversed(held.get(path, held[""]))):
            return path
    return None


def _first_line(error: Exception | None) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
