"""From an export's symbols, ranges and guards to a signature's sizes and conditions."""

import re
from functools import partial, reduce
from typing import NamedTuple

from graphmill.convert import formulas
from graphmill.convert.blocks import value_name
from graphmill.convert.exports import Export, ExportedNode, Range, SymInt, TensorMeta, dtype_name
from graphmill.convert.trees import Leaf, Path
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph.expressions import (
    Expression,
    FunctionCall,
    call,
    evaluate,
    names,
    substitute,
    text,
)
from graphmill_models.graph.signatures import UNKNOWN_SIZE, Port, Signature, Size

_UNBOUNDED = 1 << 62
_ABOUT_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")
"""Such guards describe the example's memory. A job's inputs are always contiguous."""

_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


class ExportedInput(NamedTuple):
    leaf: Leaf
    value: TensorMeta | SymInt
    """A tensor, or an integer that was exported as dynamic."""


class Shapes:
    """Names each dynamic size after the first axis that has it, as in `x.shape[0]`."""

    def __init__(self, export: Export, inputs: list[ExportedInput]) -> None:
        self._body, self._ranges = export.body, export.ranges
        self._symbols: dict[str, Expression] = {}
        self._sizes: dict[str, Size] = {}
        self._conditions: list[Expression] = []
        self._sources: dict[Path, Port] = {}
        self.integers = [leaf.name for leaf, value in inputs if isinstance(value, SymInt)]
        self._bind_symbols(inputs)
        self.inputs = [self._input(*given) for given in inputs]
        for guard in export.guards:
            if not _ABOUT_LAYOUT.search(guard):
                self._conditions.append(self._guard(guard))

    def signature(self, outputs: list[Port]) -> Signature:
        norms = dict.fromkeys(filter(None, map(self._several_values, self._body.nodes)))
        guards = [g for g in (*self._needed(), *norms) if self._sizes.keys() >= set(names(g))]
        return Signature(self.inputs, outputs, self._sizes, guards)

    def conditions_on_values(self) -> list[Expression]:
        """Those that mention an integer input, which only a run can check."""
        return [guard for guard in self._needed() if not self._sizes.keys() >= set(names(guard))]

    def output(self, name: str, meta: TensorMeta) -> Port:
        return Port(name, dtype_name(meta.dtype), tuple(map(self._output_size, meta.sizes)))

    def _bind_symbols(self, inputs: list[ExportedInput]) -> None:
        axes = [
            (f"{leaf.name}.shape[{axis}]", size)
            for leaf, value in inputs
            if isinstance(value, TensorMeta)
            for axis, size in enumerate(value.sizes)
        ]
        parsed = [(label, size, _formula(label, size)) for label, size in axes]
        # A symbol that is some axis outright is named for it, before any is solved for.
        for label, size, formula in sorted(parsed, key=lambda axis: not isinstance(axis[2], str)):
            unbound = [symbol for symbol in names(formula) if symbol not in self._symbols]
            if unbound and (line := _line(formula)) and line[0] > 0:
                self._solve(label, size, unbound[0], *line)
        for leaf, value in inputs:
            if isinstance(value, SymInt):
                self._bind_integer(leaf.name, _formula(leaf.name, value))

    def _solve(self, label: str, size: SymInt, symbol: str, scale: int, offset: int) -> None:
        """Binds a symbol to an axis whose size is `scale * symbol + offset`."""
        least, most = self._range(symbol)
        value: Expression = call("-", label, offset) if offset else label
        if scale != 1:
            self._conditions.append(call("==", call("%", value, scale), 0))
            value = call("//", value, scale)
        self._symbols[symbol] = value
        self._sizes[label] = Size(
            example=_hint(size, scale * max(least, 2) + offset),
            min=max(scale * least + offset, 0),
            max=None if most is None else scale * most + offset,
        )

    def _bind_integer(self, name: str, formula: Expression) -> None:
        if isinstance(formula, str) and formula not in self._symbols:
            self._symbols[formula] = name
            least, most = self._range(formula)
            self._conditions.append(call(">=", name, least))
            if most is not None:
                self._conditions.append(call("<=", name, most))
        else:
            self._conditions.append(call("==", name, self._resolved(name, formula)))

    def _range(self, symbol: str) -> tuple[int, int | None]:
        bounds = self._ranges.get(symbol, Range())
        least, most = bounds.min_val or 0, bounds.max_val
        # Export reasons as if every size were at least 2, and records that as a bound.
        return 0 if least == 2 else least, None if most is None or most >= _UNBOUNDED else most

    def _resolved(self, label: str, formula: Expression) -> Expression:
        if not self._symbols.keys() >= set(names(formula)):
            raise InvalidGraph(
                f"{label} is {text(formula)}, which does not follow from any other size. "
                "Give that axis a Dim of its own in dynamic_shapes"
            )
        return substitute(formula, self._symbols)

    def _input(self, leaf: Leaf, value: TensorMeta | SymInt) -> Port:
        if isinstance(value, SymInt):
            port = Port(leaf.name, "int64", ())
        else:
            labels = (f"{leaf.name}.shape[{axis}]" for axis in range(len(value.sizes)))
            shape = tuple(map(self._input_size, labels, value.sizes))
            port = Port(leaf.name, dtype_name(value.dtype), shape)
        self._sources[leaf.sources[0]] = port
        for path in leaf.sources[1:]:
            self._sources.setdefault(path, port)
        return port

    def _input_size(self, label: str, size: SymInt) -> int | str:
        if label in self._sizes:
            return label
        formula = self._resolved(label, _formula(label, size))
        if isinstance(formula, int | str):
            return formula
        if not self._sizes.keys() >= set(names(formula)):
            raise InvalidGraph(f"{label} follows from an integer input; give it a Dim of its own")
        example = evaluate(formula, {name: known.example for name, known in self._sizes.items()})
        self._sizes.setdefault(text(formula), Size(int(example or 0), formula=formula))
        return text(formula)

    def _output_size(self, size: SymInt) -> int | str:
        if size.as_expr is None:
            return size.as_int
        formula = self._in_input_sizes(size)
        return UNKNOWN_SIZE if formula is None else text(formula)

    def _in_input_sizes(self, size: SymInt) -> Expression | None:
        """None for a size that depends on values."""
        if size.as_expr is None:
            return size.as_int
        try:
            formula = formulas.parse(size.as_expr.expr_str)
        except formulas.Unreadable:
            return None
        known = self._symbols.keys() >= set(names(formula))
        return substitute(formula, self._symbols) if known else None

    def _several_values(self, node: ExportedNode) -> Expression | None:
        """What a norm needs to take statistics. Torch checks it in Python, so export loses it."""
        given = {argument.name: argument.arg for argument in node.inputs}
        by_batch = "batch_norm" in node.target and given.get("training") == {"as_bool": True}
        if not by_batch and given.get("use_input_stats") != {"as_bool": True}:
            return None
        meta = self._body.tensor_values.get(value_name(given.get("input")) or "")
        sizes = meta.sizes[:by_batch] + meta.sizes[2:] if meta else []
        varying = [self._in_input_sizes(size) for size in sizes if size.as_int != 1]
        known = [size for size in varying if size is not None and not isinstance(size, int)]
        if not known or len(known) < len(varying):
            return None
        return call(">", reduce(partial(call, "*"), known), 1)

    def _guard(self, code: str) -> Expression:
        try:
            return formulas.parse(code, self._source)
        except formulas.Unreadable:
            raise InvalidGraph(
                f"the export holds only where {code[:300]}, which Graphmill cannot check. "
                "Export with those axes static"
            ) from None

    def _source(self, path: Path, axis: int | None) -> Expression:
        # The second form is `**anything`, whose name the export does not record.
        port = self._sources.get(path) or self._sources.get(("kwargs", *path[1:]))
        if port and axis is None and port.name in self.integers:
            return port.name
        if port and axis is not None and axis < len(port.shape):
            size = port.shape[axis]
            return (self._sizes[size].formula or size) if isinstance(size, str) else size
        raise formulas.Unreadable

    def _needed(self) -> list[Expression]:
        return [guard for guard in dict.fromkeys(self._conditions) if not self._is_idle(guard)]

    def _is_idle(self, guard: Expression) -> bool:
        """Whether a guard says nothing, or only repeats that sizes are at least 2."""
        if not isinstance(guard, FunctionCall) or guard.function not in _COMPARISONS:
            return guard is True
        if guard.function == "==" and guard.args[0] == guard.args[1]:
            return True
        if not (line := _line(call("-", *guard.args))) or names(guard)[0] not in self._sizes:
            return False
        scale, offset = line
        turning_point = -offset // scale if scale else 2
        trials = (2, max(turning_point, 2), _UNBOUNDED)
        return all(evaluate(guard, {names(guard)[0]: size}) for size in trials)


def _formula(label: str, size: SymInt) -> Expression:
    if size.as_expr is None:
        return size.as_int
    try:
        return formulas.parse(size.as_expr.expr_str)
    except formulas.Unreadable:
        raise InvalidGraph(
            f"{label} is {size.as_expr.expr_str[:300]}, which Graphmill cannot check. "
            "Export with that axis static"
        ) from None


def _hint(size: SymInt, otherwise: int) -> int:
    hint = size.as_expr.hint if size.as_expr else None
    return otherwise if hint is None or hint.as_int is None else hint.as_int


def _line(formula: Expression) -> tuple[int, int] | None:
    """The scale and offset, if the formula is `scale * size + offset` of just one size."""
    if len(sizes := names(formula)) != 1 or _degree(formula) > 1:
        return None
    at_zero, at_one = (evaluate(formula, {sizes[0]: size}) for size in (0, 1))
    return (at_one - at_zero, at_zero) if type(at_zero) is type(at_one) is int else None


def _degree(formula: Expression) -> int:
    """As a polynomial; anything else counts as 2."""
    if not isinstance(formula, FunctionCall):
        return int(isinstance(formula, str))
    if formula.function in ("+", "-"):
        return max(map(_degree, formula.args))
    return sum(map(_degree, formula.args)) if formula.function == "*" else 2
