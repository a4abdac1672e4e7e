"""The `graphmill` command, run in the test's own process."""

import json
from types import SimpleNamespace

import pytest

from graphmill.cli import main


def run_command(capsys, arguments, status):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert exit.value.code == status, err
    return SimpleNamespace(out=out, err=err, json=lambda: json.loads(out))
