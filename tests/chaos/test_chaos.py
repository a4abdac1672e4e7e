"""A short chaos run, and proof that its checker can fail."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.chaos import faults
from tests.chaos.checker import Verdict, check
from tests.chaos.runs import Run

pytestmark = pytest.mark.slow

JOBS = 1500


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    plan = faults.plan(np.random.default_rng(1), len(faults.KINDS))
    return Run(1, JOBS, plan).perform(tmp_path_factory.mktemp("chaos"))


@pytest.fixture
def ledger(run):
    return copy.deepcopy(run.ledger)


def succeeded(ledger, session, graph):
    records = ledger.accounts[session].records
    return [record for record in records if (record.graph, record.status) == (graph, "succeeded")]


def test_no_job_is_lost_doubled_or_wrong_after_a_fault_of_every_kind(run):
    assert check(run.ledger) == Verdict()
    assert len(run.ledger.feed) == JOBS
    assert {strike.kind for strike in run.strikes} == set(faults.KINDS)
    assert {ending.status for ending in run.ledger.feed} == {"succeeded", "failed", "cancelled"}
    assert sum(this.rotted for this in run.ledger.rounds) >= 4


def test_checker_finds_a_job_that_never_ended(ledger):
    del ledger.feed[0], ledger.final_feed[0]
    assert check(ledger).lost


def test_checker_finds_answers_that_changed_places(ledger):
    for session, graph in (("map", "score"), ("train-a", "evaluate")):
        first, second, *_ = succeeded(ledger, session, graph)
        first.output, second.output = second.output, first.output
    assert len(check(ledger).wrong) == 4


def test_checker_finds_a_stream_that_repeated_itself_and_a_token_that_was_skipped(ledger):
    first, second, *_ = (
        r for r in succeeded(ledger, "generate", "generate") if len(r.streamed) > 9
    )
    first.streamed += first.streamed[-1]
    assert len(check(ledger).wrong) == 1
    del second.output["tokens"][0]
    assert "is not PyTorch's answer" in "".join(check(ledger).wrong)


def test_checker_finds_a_step_that_took_effect_although_it_was_cancelled(ledger):
    last = succeeded(ledger, "train-a", "train")[-1]
    last.status, last.cancelled = "cancelled", True
    verdict = check(ledger)
    assert all([verdict.doubled, verdict.wrong, verdict.unequal_weights])


def test_checker_finds_a_weight_that_is_one_bit_off(ledger):
    ledger.accounts["train-b"].weights["net.0.bias"].view(np.uint32)[0] ^= 1
    assert check(ledger) == Verdict(unequal_weights=["train-b: net.0.bias"])


def test_checker_finds_rot_that_reached_a_client(ledger):
    ledger.rounds[1].values["variable"].view(np.uint32)[0] ^= 1
    assert check(ledger) == Verdict(wrong=["the variable of round 1 is not PyTorch's answer"])


def test_checker_fails_a_scheduler_that_trusts_stored_blobs(tmp_path):
    run = Run(1, 100, [faults.Fault("rot stored blobs", 0, 0, 0)])
    trusting = [sys.executable, "-P", str(Path(__file__).with_name("trusting.py"))]
    verdict = check(run.perform(tmp_path, 1, trusting).ledger)
    assert verdict.errors == []
    assert verdict.unmended


def test_checker_fails_a_scheduler_without_fencing(tmp_path):
    run = Run(1, 600, [])
    unfenced = [sys.executable, "-P", str(Path(__file__).with_name("unfenced.py"))]
    verdict = check(run.perform(tmp_path, 2, unfenced).ledger)
    assert verdict.errors == []
    assert verdict.doubled
