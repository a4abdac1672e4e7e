"""A fine-tuning on a server: a session of its own, with two graphs and the best checkpoint."""

import json
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from graphmill import Client
from graphmill.bulk.progress import Reporter
from graphmill.bulk.runs import POLL_SECONDS, STALL_SECONDS, TRAINING_GRAPH, session_name
from graphmill.hf.adapters import TRAINING_FILE
from graphmill.tuning import folders
from graphmill_models.api.variables import OUT_OF_PATIENCE, Evaluation, Metrics
from graphmill_models.errors import Conflict, InvalidInput, JobFailed, NotFound

RECORD_FILE = "run.json"
BEST = "best"

_LOSSES_SHOWN = 20
"""The progress bar has the mean of so many, since one batch's jumps about."""


class Record(msgspec.Struct, frozen=True):
    """Stored with a run, so that `graphmill result` needs neither the model nor the data."""

    version: str
    lasting: bool
    """Detached or named: the run stays on the server after its output is written."""
    epochs: int
    steps_per_epoch: int
    weights_file: str
    variables: dict[str, str]
    """From each name in that file to the session's."""
    about: dict[str, Any]
    """For the output's `training.json`."""


@dataclass(frozen=True)
class TuningProgress:
    steps: int
    total_steps: int
    evaluations: list[Evaluation]
    """One for each epoch so far."""
    status: str
    """`running`, `finished`, `stopped early`, `cancelled` or `failed`."""
    reason: str | None = None

    @property
    def best(self) -> Evaluation | None:
        return next((found for found in reversed(self.evaluations) if found.best), None)


class Logged:
    """A `Reporter` for Python callers."""

    def notify(self, message: str) -> None:
        logging.getLogger("graphmill").warning("%s", message)

    def show(self, *args: object, **kwargs: object) -> None:
        pass

    def stop(self) -> None:
        pass


class Tuning:
    """A handle on the fine-tuning of that name. Raises `NotFound` if the server has none."""

    def __init__(self, client: Client, name: str) -> None:
        self.name, self._client = name, client
        try:
            self.session = client.find_session(session_name(name))
            self._graph = self.session.graph(TRAINING_GRAPH)
            self.record = msgspec.json.decode(self._graph.file(RECORD_FILE), type=Record)
        except (NotFound, InvalidInput):
            raise NotFound(f"{client.url} has no fine-tuning called {name!r}") from None

    def __repr__(self) -> str:
        return f"<Tuning {self.name!r} at {self._client.url}>"

    def progress(self) -> TuningProgress:
        """Its `steps` of `total_steps`, its `evaluations` and the `best`, and its `status`."""
        info, record = self.session.info(), self.record
        evaluations, steps = self.session.evaluations(), self._graph.steps
        if len(evaluations) >= record.epochs:
            status = "finished"
        elif info.stopped:
            status = "stopped early" if info.stopped.startswith(OUT_OF_PATIENCE) else "failed"
        else:
            is_over = info.state == "closed" and not (info.queued or info.running)
            status = "cancelled" if is_over else "running"
        total = record.epochs * record.steps_per_epoch
        return TuningProgress(steps, total, evaluations, status, info.stopped)

    def wait(self, reporter: Reporter | None = None) -> TuningProgress:
        """Until it has ended, in whatever way."""
        reporter, told, steps = reporter or Logged(), 0, -1
        since, explained = time.monotonic(), False
        while True:
            progress = self.progress()
            for epoch, found in enumerate(progress.evaluations[told:], told + 1):
                best = ", the best so far" if found.best else ""
                reporter.notify(f"Epoch {epoch}: {describe(found.metrics)}{best}")
            told = len(progress.evaluations)
            if progress.steps != steps:
                steps, since, explained = progress.steps, time.monotonic(), False
                reporter.show(
                    "Training", steps, progress.total_steps, "steps", self._news(progress)
                )
            elif not explained and time.monotonic() - since > STALL_SECONDS:
                explained = True
                self._explain_stall(reporter)
            if progress.status != "running":
                return progress
            time.sleep(2 * POLL_SECONDS)

    def _news(self, progress: TuningProgress) -> str:
        after = progress.steps - 1 - _LOSSES_SHOWN
        losses = [
            s["loss"].item() for s in self._graph.summaries(after if after >= 0 else None).values()
        ]
        news = [f"loss {sum(losses) / len(losses):.4g}"] if losses else []
        if best := progress.best:
            news.append(f"held-out {describe(dict([min(best.metrics.items())]))}")
        return ", ".join(news)

    def _explain_stall(self, reporter: Reporter) -> None:
        info = self.session.info()
        if not info.running and (queued := self._client.jobs(info.name, status="queued", limit=1)):
            reason = queued[0].info().waiting_for or ""
            if reason.startswith("a worker") or info.paused:
                reporter.notify(f"Waiting for {reason}")
        elif not info.running and info.state == "open":
            reporter.notify("Not all of it is uploaded. If `graphmill train` stopped, run it again")

    def save(self, folder: str | os.PathLike[str]) -> TuningProgress:
        """Writes the model as it was at its best evaluation so far."""
        progress, record, folder = self.progress(), self.record, Path(folder).expanduser()
        folders.check_is_not_base(folder, record.about["model"])
        if progress.best is None:
            raise self.failure(progress) or Conflict(
                f"the run {self.name} has no evaluation with a score: it is {progress.status}, "
                f"after {progress.steps:,} of {progress.total_steps:,} steps"
            )
        names = [name for name in self._graph.snapshot.files if name != RECORD_FILE]
        if any(Path(name).name != name for name in (*names, record.weights_file)):
            raise InvalidInput(f"the run {self.name} names a file outside its folder")
        with folders.replacing(folder) as staged:
            weights, best = staged / record.weights_file, None
            while best != progress.best:  # A better epoch may end during the download.
                best = progress.best
                self.session.save_variables(weights, record.variables, checkpoint=BEST)
                progress = self.progress()
            assert best
            for name in names:
                (staged / name).write_bytes(self._graph.file(name))
            scores = [{"step": found.step, **found.metrics} for found in progress.evaluations]
            about = record.about | {"step": best.step, "metrics": best.metrics, "epochs": scores}
            about["files"] = sorted([*names, weights.name])
            (staged / TRAINING_FILE).write_text(json.dumps(about, indent=2) + "\n")
        return progress

    def failure(self, progress: TuningProgress) -> JobFailed | None:
        if progress.status != "failed":
            return None
        where = f"after {progress.steps:,} of {progress.total_steps:,} steps"
        return JobFailed(f"the training stopped {where}, because {progress.reason}")

    def cancel(self) -> None:
        """Its best checkpoint so far stays."""
        self._client.cancel_jobs(self.session.name)
        self.session.close(wait=False)

    def delete(self) -> None:
        self.session.delete()


def describe(metrics: Metrics) -> str:
    shown = {name: "not finite" if v is None else f"{v:.4g}" for name, v in metrics.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items())
