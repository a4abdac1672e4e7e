"""The benchmark must notice a wrong answer, and its page must say what was stored."""

import shutil

import pytest

from benchmarks import pages, races, workloads
from benchmarks.findings import Figure, Findings, Record, Target
from benchmarks.plans import ROOT, Plan


@pytest.fixture
def workload(tmp_path):
    return workloads.tiny(Plan("cpu", 1, True, True, tmp_path, 1))


def record(label, ratio):
    findings = Findings(
        "", [Figure(label, "jobs/s", [1, 9, 2])], [Target(label, ratio, "", least=4)]
    )
    return Record("command", "date", "machine", 1, findings)


def test_a_lap_with_answers_out_of_order_is_refused(workload):
    honest = races.by_hand(races.one_by_one(workload.eager.run), 7)
    races.checked(workload, honest, 600)
    with pytest.raises(AssertionError):
        races.checked(workload, lambda jobs: honest(jobs[::-1]), 600)


def test_a_run_replaces_only_its_own_figures(tmp_path):
    pages.update(tmp_path, {"tiny": record("stale", 1), "text": record("kept", 3.9)})
    pages.update(tmp_path, {"tiny": record("fresh", 4)})
    page = (tmp_path / pages.PAGE).read_text()
    assert "| fresh | at least 4 | 4 | met |\n| kept | at least 4 | 3.9 | **missed** |" in page
    assert "| fresh | 2 jobs/s | 1 to 9 |" in page
    assert "stale" not in page + (tmp_path / pages.CHART).read_text()


def test_a_target_that_this_machine_cannot_measure_is_neither_met_nor_missed(tmp_path):
    pages.update(tmp_path, {"tiny": record("bf16", None)})
    assert "| bf16 | at least 4 | not measured |  |" in (tmp_path / pages.PAGE).read_text()


def test_a_models_arithmetic_is_two_operations_a_weight(workload):
    assert workload.eager.operations(workload.pool[:3]) == 2 * (256 * 256 + 256 * 10)


def test_the_page_shows_the_stored_figures(tmp_path):
    for path in (ROOT / "docs").glob(pages.FIGURES):
        shutil.copy(path, tmp_path)
    pages.update(tmp_path, {})
    assert (tmp_path / pages.PAGE).read_text() == (ROOT / "docs" / pages.PAGE).read_text()
