"""Reads the README and the manual: their prose, their code and their sections."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = [*sorted(ROOT.glob("docs/*.md")), ROOT / "CONTRIBUTING.md"]

_FENCED = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
_PART = re.compile(rf"{_FENCED.pattern}|^#+ (?P<heading>[^\n]+)$", _FENCED.flags)


def code(page, *languages):
    return [text for language, text in _FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return _FENCED.sub("", page.read_text())


def sections(page):
    """Each heading's anchor, as GitHub makes it, with the Python blocks under that heading.

    Blank lines before each block keep its line numbers, so that a traceback quotes the page.
    """
    text, found = page.read_text(), []
    for part in _PART.finditer(text):
        if heading := part["heading"]:
            found.append((re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"), []))
        elif part["language"] == "python":
            found[-1][1].append("\n" * text.count("\n", 0, part.start("code")) + part["code"])
    return found


def anchors(page):
    return {anchor for anchor, _ in sections(page)}
