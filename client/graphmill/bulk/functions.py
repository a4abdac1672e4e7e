"""The user's own functions, which `--encode` and `--decode` name. They run only in the client."""

import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from graphmill.files.cache import file_digest
from graphmill_models.errors import InvalidInput, NotFound


@dataclass(frozen=True)
class UserFunction:
    name: str
    """As it was given."""
    function: Callable[..., Any]
    fingerprint: str
    """Of the file that holds it. What that imports or reads may change unseen."""
    signature: inspect.Signature | None
    """None for some built-ins."""

    @property
    def parameters(self) -> list[str]:
        return list(self.signature.parameters) if self.signature else []

    def takes(self, count: int) -> bool:
        if self.signature is None:
            return count == 1
        with suppress(TypeError):
            self.signature.bind(*range(count))
            return True
        return False

    def __call__(self, *arguments: Any) -> Any:
        return _guarded(self.name, self.function, *arguments)


def load_function(name: str) -> UserFunction:
    """From `file.py:function` or `module:function`."""
    place, _, path = name.rpartition(":")
    if not place or not all(map(str.isidentifier, path.split("."))):
        raise InvalidInput(f"expected FILE.py:FUNCTION or MODULE:FUNCTION; got {name!r}")
    if place.endswith(".py"):
        found: Any = _run_file(Path(place).expanduser())
    else:
        _search_also(Path.cwd())
        found = _guarded(f"importing {place}", importlib.import_module, place)
    file = getattr(found, "__file__", None)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise NotFound(f"{file or place} has no function {path!r}")
    signature = None
    with suppress(ValueError):
        signature = inspect.signature(found)
    return UserFunction(name, found, file_digest(Path(file)) if file else "", signature)


def _run_file(path: Path) -> ModuleType:
    """Once for both functions. From its source, as cached bytecode misses a quick edit."""
    if not path.is_file():
        raise NotFound(f"the file {path} does not exist")
    path, source = path.resolve(), path.read_bytes()
    name = f"graphmill_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        _search_also(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            _guarded(path.name, lambda: exec(compile(source, path, "exec"), vars(module)))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_also(folder: Path) -> None:
    # Last, so that a file of the user's never stands in for a library that is yet to be imported.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _guarded(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        # Standard output may be carrying the rows.
        with redirect_stdout(sys.stderr):
            return function(*arguments)
    except (Exception, SystemExit) as error:
        where = ""
        with suppress(StopIteration):
            frames = traceback.extract_tb(error.__traceback__)
            frame = next(
                f for f in frames if f.filename != __file__ and "importlib" not in f.filename
            )
            where = f" at {Path(frame.filename).name}:{frame.lineno}"
        raise InvalidInput(f"{what} raised {type(error).__name__}{where}: {error!s:.500}") from None
