"""A release of torch on which compiling is untested is announced."""

from pathlib import Path

import torch
from torch import nn

from graphmill_worker import torch_internals
from tests.worker.harness import Store, exported


def test_the_newest_release_that_is_said_to_be_tested_is_the_one_that_the_script_installs():
    script = (Path(__file__).parents[2] / ".ci/newest-torch").read_text()
    assert f"torch=={torch_internals.TESTED_RELEASES[-1]}." in script


def test_an_untested_release_gives_eagers_answer_a_notice_and_a_line_in_the_log(
    monkeypatch, caplog
):
    model, x, store = nn.Linear(4, 2), torch.ones(2, 4), Store()
    converted = exported(model, x)
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    graph = store.session(store.executor()).add(converted, compile="always")
    assert "this worker has 3.0.0" in graph.build().notice
    assert "this worker has 3.0.0" in caplog.text
    assert torch.equal(graph.run(x), model(x))
