"""The links, commands and flags of the README and the manual exist."""

import ast
import re
import shlex

import pytest
import typer

from graphmill.cli import app
from tests.manual.pages import MANUAL, README, ROOT, anchors, code, prose

each_page = pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def commands(page):
    """The words after each `graphmill` that starts a command, in a block or in a sentence."""
    blocks = "".join(code(page, "sh", "console")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|\$ |\$\(|=\S+ )graphmill ([^\n#|&;)>]*)", blocks, re.MULTILINE)
    lines += re.findall(r"`graphmill ([^`|]*)`", prose(page))
    return [shlex.split(line) for line in lines]


@each_page
def test_links_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_readme_leads_to_every_page():
    assert {str(page.relative_to(ROOT)) for page in MANUAL} <= set(links(README))


@each_page
def test_commands_and_their_flags_exist(page):
    for words in commands(page):
        command, flags = typer.main.get_command(app), {"--help"}
        for word in words:
            flags |= {flag for p in command.params for flag in p.opts + p.secondary_opts}
            if word.startswith("-") and word != "-":
                assert word.partition("=")[0] in flags, words
            elif word in getattr(command, "commands", ()):
                command = command.commands[word]
            else:
                assert command.name != "graphmill", words


@each_page
def test_python_is_well_formed(page):
    for text in code(page, "python"):
        compile(text, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | ast.PyCF_ONLY_AST)
