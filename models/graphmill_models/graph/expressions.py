"""Arithmetic on dynamic sizes, held as data so that it can be checked without `eval`."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct


class FunctionCall(Struct, frozen=True, array_like=True):
    """One of `FUNCTIONS`, applied."""

    function: str
    args: "tuple[Expression, ...]"


Expression = bool | int | float | str | FunctionCall
"""A number, the name of a dynamic size, or a call."""

_LARGEST = 1 << 256


def _power(base: float, exponent: float) -> float:
    if abs(exponent) > 256:
        raise OverflowError
    return base**exponent if isinstance(exponent, int) else math.pow(base, exponent)


class Function(NamedTuple):
    apply: Callable[..., Any]
    arity: int
    precedence: int | None = None
    """Set for a function that is written between its arguments."""


FUNCTIONS = {
    "or": Function(lambda a, b: a or b, 2, 1),
    "and": Function(lambda a, b: a and b, 2, 2),
    "==": Function(operator.eq, 2, 3),
    "!=": Function(operator.ne, 2, 3),
    "<": Function(operator.lt, 2, 3),
    "<=": Function(operator.le, 2, 3),
    ">": Function(operator.gt, 2, 3),
    ">=": Function(operator.ge, 2, 3),
    "+": Function(operator.add, 2, 4),
    "-": Function(operator.sub, 2, 4),
    "*": Function(operator.mul, 2, 5),
    "/": Function(operator.truediv, 2, 5),
    "//": Function(operator.floordiv, 2, 5),
    "%": Function(operator.mod, 2, 5),
    "pow": Function(_power, 2),
    "min": Function(min, 2),
    "max": Function(max, 2),
    "bitwise_and": Function(operator.and_, 2),
    "bitwise_or": Function(operator.or_, 2),
    "not": Function(operator.not_, 1),
    "abs": Function(abs, 1),
    "floor": Function(math.floor, 1),
    "ceil": Function(math.ceil, 1),
    "trunc": Function(math.trunc, 1),
    "round": Function(round, 1),
    "float": Function(float, 1),
    "sqrt": Function(math.sqrt, 1),
    "log2": Function(math.log2, 1),
    "where": Function(lambda test, a, b: a if test else b, 3),
}


def call(function: str, *args: Expression) -> FunctionCall:
    return FunctionCall(function, args)


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> float | None:
    """The value for these sizes, or None where there is none, as after a division by zero."""
    try:
        return _value(expression, sizes)
    except (ArithmeticError, TypeError, ValueError):
        return None


def _value(expression: Expression, sizes: Mapping[str, int]) -> float:
    if isinstance(expression, str):
        return sizes[expression]
    if not isinstance(expression, FunctionCall):
        return expression
    apply = FUNCTIONS[expression.function].apply
    value: float = apply(*[_value(arg, sizes) for arg in expression.args])
    if abs(value) > _LARGEST:
        raise OverflowError
    return value


def terms(expression: Expression) -> Iterator[tuple[Expression, int]]:
    """Every part of an expression, left to right, with its depth."""
    pending = [(expression, 0)]
    while pending:
        term, depth = pending.pop()
        yield term, depth
        if isinstance(term, FunctionCall):
            pending.extend((arg, depth + 1) for arg in reversed(term.args))


def names(expression: Expression) -> list[str]:
    """The sizes that an expression mentions, in order."""
    return list(dict.fromkeys(term for term, _ in terms(expression) if isinstance(term, str)))


def substitute(expression: Expression, values: Mapping[str, Expression]) -> Expression:
    if isinstance(expression, FunctionCall):
        return FunctionCall(
            expression.function, tuple(substitute(a, values) for a in expression.args)
        )
    return values.get(expression, expression) if isinstance(expression, str) else expression


def text(expression: Expression, context: int = 0) -> str:
    """As a person would write it, such as `x.shape[1] % 2 == 0`."""
    if not isinstance(expression, FunctionCall):
        return str(expression)
    precedence = FUNCTIONS[expression.function].precedence
    if precedence is None:
        return f"{expression.function}({', '.join(map(text, expression.args))})"
    left, right = expression.args
    written = f"{text(left, precedence)} {expression.function} {text(right, precedence + 1)}"
    return f"({written})" if precedence < context else written
