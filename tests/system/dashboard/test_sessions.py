"""A session's page, on a real worker."""

import pytest
import torch
from playwright.sync_api import expect

from tests.services import wait_until
from tests.system import learners
from tests.system.dashboard.browsing import (
    MARKUP,
    card,
    hidden_columns,
    link,
)

pytestmark = pytest.mark.slow


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fit = torch.nn.Linear(3, 1)

    def forward(self, x):
        return {"loss": self.fit(x).square().mean()}


def test_a_run_shows_its_progress_restores_evaluations_and_best_checkpoint(page, cluster, session):
    train = learners.add_training(session)
    score = session.copy_graph("train", "score", optimizer=None, summary=None)
    learners.submit_steps(train, range(20))
    session.checkpoint("loss-0.9", metrics={"loss": 0.9}, notes=MARKUP)
    for epoch in range(3):
        learners.submit_steps(train, range(10), lr=0.01 if epoch == 0 else 0.0)
        job = score.submit(learners.batch(0 if epoch == 0 else 99), seed=0)
        session.keep_best([job], lowest="loss", patience=1, wait=False)
        session.restore("loss-0.9")

    page.goto(f"{cluster.url}/#/sessions/{session.name}")
    expect(page.get_by_role("group", name="Steps of train")).to_contain_text("40 of 50")
    expect(page.get_by_role("group", name="Checkpoint best")).to_contain_text("step 30")
    expect(page.get_by_role("status")).to_contain_text("Out of patience")
    expect(card(page, "train · loss").locator(".mark")).to_have_text(["restored loss-0.9"])
    expect(card(page, "train · learning rate")).to_contain_text("0 at step 39")
    expect(card(page, "Evaluations").locator("tbody tr")).to_have_count(2)
    expect(card(page, "Evaluations").locator("tbody tr").last).to_contain_text("best kept")
    expect(card(page, "Checkpoints")).to_contain_text(f"loss-0.9loss 0.9{MARKUP}20")
    page.get_by_role("button", name="Resume").click()
    wait_until(lambda: session.info().stopped is None)


def test_a_real_session_shows_its_curve_formats_marks_and_profile(page, cluster, session):
    x, image = torch.ones(2, 3), torch.ones(2, 3, 4, 4)
    optimizer = {"name": "SGD", "lr": 0.05}
    train = session.add_graph(
        "train", Regression(), example=(x,), optimizer=optimizer, loss="loss", summary="loss"
    )
    losses = [float(result["loss"]) for result in train.map([x] * 5)]
    session.checkpoint("five")
    convolution = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 2))
    see = session.add_graph("see", convolution, example=(image,), layout="channels_last")
    session.copy_graph("see", "stale")
    job = see.submit(image, profile=True)
    job.result()

    page.goto(f"{cluster.url}/#/sessions/{session.name}")
    curve = card(page, "train · loss")
    expect(curve).to_contain_text("at step 4")
    assert float(curve.locator(".aside b").text_content()) == pytest.approx(losses[-1], rel=0.06)
    assert curve.locator("path.line").get_attribute("d").count("L") == len(losses) - 1
    graphs = card(page, "Graphs")
    expect(graphs.locator("td:first-child a")).to_have_text(["see", "stale", "train"])
    expect(graphs.locator(".badge")).to_have_text(["built", "not built yet", "built"])
    # Four float32 values, and a gradient for each.
    expect(graphs.get_by_role("row", name="train")).to_contain_text("2 · 16 B32 Bwith gradients")
    trained = card(page, "Variables").get_by_role("row", name="fit.weight")
    expect(trained).to_contain_text("set by write 5")
    expect(card(page, "Checkpoints").get_by_role("row", name="five")).to_contain_text("five5")
    page.get_by_label("Search variables").fill("0.w")
    expect(card(page, "Variables").locator("td")).to_have_text(
        ["0.weight", "float32[2, 3, 2, 2]", "as uploaded", "channels_last converted 1 time"]
    )

    for width in (360, 760, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        assert hidden_columns(page) == [], width

    link(graphs, "see").click()
    link(page, job.id).click()
    expect(card(page, "Timeline")).to_contain_text("Compute")
    expect(card(page, "Profile")).to_contain_text("aten.conv2d")
