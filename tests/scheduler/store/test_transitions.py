"""One module changes a job's status, and the counts that follow from it."""

import ast
import re
from pathlib import Path

import pytest

import graphmill_scheduler
from graphmill_scheduler.db.rows import Ending
from graphmill_scheduler.db.statements import SQLITE
from graphmill_scheduler.jobs import cancellations, results, transitions
from graphmill_scheduler.jobs.transitions import IllegalTransition
from tests.scheduler.store.stage import named_statements

COUNTS = {"queued", "running", "waiting", "pending", "succeeded", "failed", "cancelled"}
PACKAGE = Path(graphmill_scheduler.__file__).parent


def test_a_job_that_has_ended_cannot_end_again(stage):
    stage.add("g")
    job = stage.submit("g")
    stage.write(cancellations.cancel, "default", job)

    def end_again(tx):
        transitions.end(tx, [Ending.failed(results.find(tx, "default", job), "late")])

    with pytest.raises(IllegalTransition, match="a job that is cancelled cannot become failed"):
        stage.write(end_again)
    assert stage.statuses(job) == ["cancelled"]


def test_a_stale_copy_of_a_job_changes_no_status_and_no_count(stage):
    stage.add("g")
    job, *_ = [stage.submit("g") for _ in range(5)]
    stale = stage.read(results.find, "default", job)
    stage.join()
    stage.finish(*stage.take())
    before = stage.state()
    with pytest.raises(IllegalTransition, match="0 of 1 rows"):
        stage.write(transitions.end, [Ending.cancelled(stale)])
    assert (stage.statuses(job), stage.state()) == (["running"], before)


def test_no_other_module_has_a_statement_that_sets_a_status_or_a_count():
    owners = set()
    for name, statement in named_statements().items():
        if change := re.match(r"UPDATE \w+ SET (.*?) WHERE", statement.compiled(SQLITE)[0]):
            columns = set(re.findall(r"(\w+)=", change[1]))
            if columns & {"status", *COUNTS}:
                owners.add(name.rpartition(".")[0])
    assert owners == {transitions.__name__}


def test_no_other_module_with_a_transaction_assigns_to_a_count():
    owners = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if "import Transaction" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in {"status", *COUNTS}
    }
    assert owners == {"jobs/transitions.py"}
