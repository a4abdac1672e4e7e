"""What tracing and Inductor assumed about the inputs' sizes, as data that a worker can check."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphmill_models.graph.expressions import Expression, call

_BINARY = {
    "Add": "+",
    "And": "and",
    "CleanDiv": "//",
    "Equality": "==",
    "FloatTrueDiv": "/",
    "FloorDiv": "//",
    "GreaterThan": ">=",
    "IntTrueDiv": "/",
    "LessThan": "<=",
    "Max": "max",
    "Min": "min",
    "Mod": "%",
    "Mul": "*",
    "Or": "or",
    "Pow": "pow",
    "PowByNatural": "pow",
    "PythonMod": "%",
    "StrictGreaterThan": ">",
    "StrictLessThan": "<",
    "Unequality": "!=",
}
_UNARY = {
    "Abs": "abs",
    "CeilToInt": "ceil",
    "FloorToInt": "floor",
    "Not": "not",
    "ToFloat": "float",
    "TruncToInt": "trunc",
}


def conditions_of(shapes: ShapeEnv, symbols: Mapping[Any, str]) -> list[Expression]:
    """`symbols` names the SymPy symbol of each dynamic size."""
    facts = [guard.expr for guard in shapes.guards]
    for asserts in shapes.deferred_runtime_asserts.values():
        # One about a size that depends on values is checked by the compiled code itself.
        facts += [fact.expr for fact in asserts if fact.expr.free_symbols <= symbols.keys()]
    conditions = [_expression(fact, symbols) for fact in facts]
    for symbol, name in symbols.items():
        bounds = shapes.var_to_range[symbol]
        conditions.append(call(">=", name, int(bounds.lower)))
        if bounds.upper.is_Integer:
            conditions.append(call("<=", name, int(bounds.upper)))
        if symbol in shapes.replacements:
            conditions.append(call("==", name, _expression(shapes.replacements[symbol], symbols)))
    return list(dict.fromkeys(conditions))


def _expression(term: Any, symbols: Mapping[Any, str]) -> Expression:
    kind = type(term).__name__
    if term in symbols:
        return symbols[term]
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(term)
    if term.is_Number:
        return int(term) if term.is_Integer else float(term)
    arguments = [_expression(argument, symbols) for argument in term.args]
    if kind in _UNARY:
        return call(_UNARY[kind], *arguments)
    if kind in _BINARY:
        return reduce(lambda left, right: call(_BINARY[kind], left, right), arguments)
    raise ValueError(f"the compiled code would assume {term}, which a worker cannot check")
