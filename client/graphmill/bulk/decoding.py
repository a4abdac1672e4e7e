"""The columns that the user's `--decode` function makes of a model's answers."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from graphmill.bulk.functions import UserFunction, load_function
from graphmill.files.tables import Values, plain
from graphmill.transport.values import is_tensor, to_array
from graphmill_models.errors import InvalidInput


def load_decoder(name: str | None) -> UserFunction | None:
    if name is None:
        return None
    function = load_function(name)
    if not (function.takes(2) or function.takes(1)):
        raise InvalidInput(f"{name} must take the model's outputs, and may also take the row")
    return function


def decoded(function: UserFunction, outputs: Values, row: Values, what: str) -> Values:
    """Raises if the function does. It costs little to mend, as the server keeps the answers."""
    arguments = (outputs,) if _wants_no_row(function) else (outputs, dict(row))
    try:
        given = function(*arguments)
        cells = given if isinstance(given, Mapping) else {"answer": given}
        return {str(column): _cell(function, column, cell) for column, cell in cells.items()}
    except InvalidInput as error:
        raise InvalidInput(
            f"cannot decode {what}: {error}. The model's answers are kept, so mend the function "
            "and give the same command again"
        ) from None


def _wants_no_row(function: UserFunction) -> bool:
    """A second argument with a default is a setting, such as `k=5`, unless it is called row."""
    return function.takes(1) and "row" not in function.parameters[1:2]


def _cell(function: UserFunction, column: object, value: Any) -> Any:
    what = f"the {column!r} that {function.name} gave"
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OU":
        value = value.tolist()
    if is_tensor(value) or isinstance(value, np.generic):
        return to_array(what, value)

    def nested(part: Any) -> Any:
        if not (is_tensor(part) or isinstance(part, np.generic)):
            raise TypeError(f"got a {type(part).__name__}")
        return plain(_cell(function, column, part))

    try:
        return msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=nested, str_keys=True)
    except TypeError as error:
        raise InvalidInput(f"{what} must be a tensor, or what JSON holds; {error}") from None
