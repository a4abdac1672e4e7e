"""No message shows a regular expression."""

import ast
import re
from pathlib import Path

import pytest

from graphmill.requests.arguments import checked
from graphmill_models import options
from graphmill_models.api.blobs import Offer
from graphmill_models.errors import InvalidInput

ROOT = Path(__file__).parents[2]
PACKAGES = ("client", "models", "scheduler", "worker")
REGEX = re.compile(r"regex|\[\^|\w-\w[\w.:@+-]*\][*+{]|\{\d+,\d*\}|\(\?")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: options.parse(options.JobOptions, {"stream": "a b"}), "1 to 64 letters.*stream"),
        (lambda: options.parse(options.JobOptions, {"tags": "a\0"}), "null character.*tags"),
        (lambda: checked(Offer, digests=["ABC"]), "SHA-256.*digests"),
    ],
)
def test_a_refused_text_is_told_its_form_in_words(call, words):
    with pytest.raises(InvalidInput, match=words) as refusal:
        call()
    assert not REGEX.search(str(refusal.value))


def faults(tree):
    """Patterns that have no words, and errors that quote a pattern."""
    patterns = {
        target.id
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        for target in node.targets
        if isinstance(target, ast.Name) and REGEX.search(str(node.value.value))
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Meta"):
            yield from (node for keyword in node.keywords if keyword.arg == "pattern")
        for part in ast.walk(node) if isinstance(node, ast.Raise) else ():
            match part:
                case ast.Constant(str(text)) if REGEX.search(text):
                    yield node
                case ast.Name(name) if name in patterns:
                    yield node
                case ast.Attribute(attr="pattern"):
                    yield node


def test_every_pattern_has_words_and_no_error_quotes_one():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for package in PACKAGES
        for path in (ROOT / package).glob("graphmill*/**/*.py")
        if path.name != "patterns.py" and re.search(r"pattern|\br[f]?\"", text := path.read_text())
        for node in faults(ast.parse(text))
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        'Name = Annotated[str, Meta(pattern="^a$")]',
        'LABEL = r"[a-z]{1,9}"\nraise InvalidInput(f"a key matches {LABEL}")',
        'raise InvalidInput("a key matches [a-z]+")',
        'raise InvalidInput(f"a key matches {_KEY.pattern}")',
    ],
)
def test_the_search_finds_each_way_of_showing_one(source):
    assert list(faults(ast.parse(source)))
