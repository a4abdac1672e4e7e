"""Parses torch's text for sizes and guards into expressions. The text is never evaluated."""

import ast
from collections.abc import Callable
from functools import reduce

from graphmill.convert.trees import Path
from graphmill_models.graph.expressions import FUNCTIONS, Expression, call

_LONGEST = 100_000

_SIGNS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "pow",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.And: "and",
    ast.Or: "or",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}

_SPELLINGS = {
    "+": "Add",
    "*": "Mul",
    "/": "Rational IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "pow": "pow Pow PowByNatural FloatPow",
    "min": "min Min sym_min",
    "max": "max Max sym_max",
    "not": "sym_not",
    "abs": "abs Abs",
    "floor": "floor FloorToInt",
    "ceil": "ceil ceiling CeilToInt",
    "trunc": "trunc int sym_int TruncToInt",
    "round": "round RoundToInt",
    "float": "float sym_float ToFloat",
    "sqrt": "sqrt _sym_sqrt OpaqueUnaryFn_sqrt",
    "log2": "log2 OpaqueUnaryFn_log2",
    "where": "sym_ite",
}
"""What Python source and SymPy's `srepr` call each function."""
_NAMED = {word: name for name, words in _SPELLINGS.items() for word in words.split()}

Source = Callable[[Path, int | None], Expression]
"""The size of an axis of the input at a path, or with no axis that integer input itself."""


class Unreadable(Exception):
    """The text is not arithmetic that Graphmill knows."""


def parse(text: str, source: Source | None = None) -> Expression:
    if len(text) > _LONGEST:
        raise Unreadable
    try:
        return _expression(ast.parse(text.strip(), mode="eval").body, source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Unreadable from None


def _expression(node: ast.expr, source: Source | None) -> Expression:
    def applied(function: str, *operands: ast.expr) -> Expression:
        args = [_expression(operand, source) for operand in operands]
        if FUNCTIONS[function].arity == 2 and len(args) >= 2:
            return reduce(lambda left, right: _simplified(function, left, right), args)
        if FUNCTIONS[function].arity != len(args):
            raise Unreadable
        return call(function, *args)

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.UnaryOp(ast.USub(), operand):
            return call("*", -1, _expression(operand, source))
        case ast.UnaryOp(ast.Not(), operand):
            return applied("not", operand)
        case ast.BinOp(a, sign, b) | ast.Compare(a, [sign], [b]) if type(sign) in _SIGNS:
            return applied(_SIGNS[type(sign)], a, b)
        case ast.BoolOp(sign, operands):
            return applied(_SIGNS[type(sign)], *operands)
        case ast.IfExp(test, then, otherwise):
            return applied("where", test, then, otherwise)
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]) if not source:
            return symbol
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return float(digits)
        case ast.Call(ast.Name("Integer" | "Identity"), [operand]):
            return _expression(operand, source)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands) if name in _NAMED:
            return applied(_NAMED[name], *operands)
        case ast.Subscript(
            ast.Call(ast.Attribute(tensor, "size"), []), ast.Constant(int(axis))
        ) if source:
            return source(_path(tensor), axis)
        case ast.Subscript() | ast.Attribute() if source:
            return source(_path(node), None)
    raise Unreadable


def _simplified(function: str, left: Expression, right: Expression) -> Expression:
    """SymPy writes `n - 1` as `(-1) + n`, which people do not."""
    if function == "+" and isinstance(left, int):
        left, right = right, left
    if function == "+" and isinstance(right, int) and right < 0:
        return call("-", left, -right)
    return call(function, left, right)


def _path(node: ast.expr) -> Path:
    match node:
        case ast.Name("L"):
            return ()
        case ast.Subscript(inner, ast.Constant(str() | int() as key)) | ast.Attribute(inner, key):
            return (*_path(inner), key)
    raise Unreadable
