"""What `graphmill train` does, apart from parsing and printing, and its twins in Python."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import graphmill
from graphmill.bulk.homes import claim_home
from graphmill.bulk.progress import Reporter
from graphmill.bulk.runs import Run
from graphmill.files.inputs import check_paths
from graphmill.hf.repositories import Repository, installed
from graphmill.tuning import folders
from graphmill.tuning.runs import Logged, Tuning, TuningProgress
from graphmill.tuning.settings import Request
from graphmill_models.errors import Conflict, InvalidInput, NotFound

if TYPE_CHECKING:
    from graphmill.tuning.plans import Plan


def train(
    model: str,
    data: Any,
    output: str | os.PathLike[str],
    *,
    eval: Any = None,
    client: graphmill.Client | None = None,
    **settings: Any,
) -> TuningProgress:
    """Fine-tunes an `hf:` model, and writes its best epoch to the folder `output`.

    `data` and `eval` are paths, or rows as mappings. The settings are `graphmill train`'s flags.
    Without a `client`, it runs on a temporary server. The same call again carries on.
    """
    return run(Request.of(model, data, eval, settings), client, Path(output).expanduser(), Logged())


def start_training(
    client: graphmill.Client, model: str, data: Any, *, eval: Any = None, **settings: Any
) -> Tuning:
    """As `train`, but it returns once the server has all that it needs."""
    return detach(Request.of(model, data, eval, settings), client, Logged())


def run(
    request: Request, client: graphmill.Client | None, output: Path, reporter: Reporter
) -> TuningProgress:
    if request.name and not client:
        raise InvalidInput("a name keeps a run on a server, so it needs a client of one")
    folders.check(output)
    plan = _plan(request, reporter, output)

    def dropped(version: str) -> None:
        if client:
            with suppress(NotFound):
                name = Tuning(client, plan.name_at(version)).name
                reporter.notify(
                    f"The server still has that run: `graphmill result {name}` gives its model, "
                    f"and `graphmill cancel {name} --delete` removes it"
                )

    with claim_home(plan.command, plan.version, reporter.notify, dropped) as home:
        try:
            if client:
                tuning = _start(client, plan, request, bool(request.name), reporter)
                return _complete(tuning, output, reporter)
            reporter.show("Starting a temporary server")
            with graphmill.local(home) as temporary:
                return _complete(
                    _start(temporary, plan, request, False, reporter), output, reporter
                )
        except KeyboardInterrupt:
            reporter.notify("Interrupted. The same command carries on from here")
            if client:
                undo = f"graphmill cancel {request.name or plan.name} --delete"
                reporter.notify(f"What was uploaded keeps training, unless you run: {undo}")
            raise


def detach(request: Request, client: graphmill.Client, reporter: Reporter) -> Tuning:
    return _start(client, _plan(request, reporter), request, True, reporter)


def collect(tuning: Tuning, output: Path, wait: bool, reporter: Reporter) -> TuningProgress:
    """A run that failed still gives its best epoch, and then raises."""
    folders.check_is_not_base(output, tuning.record.about["model"])
    folders.check(output)
    if not wait and (progress := tuning.progress()).status == "running":
        raise Conflict(
            f"the run {tuning.name} has done {progress.steps:,} of {progress.total_steps:,} steps. "
            "Add --wait to wait for the rest"
        )
    tuning.wait(reporter)
    reporter.show("Writing the model")
    progress = tuning.save(output)
    if failure := tuning.failure(progress):
        reporter.notify(f"Wrote the best epoch before the failure to {output}")
        raise failure
    return progress


def _complete(tuning: Tuning, output: Path, reporter: Reporter) -> TuningProgress:
    progress = collect(tuning, output, True, reporter)
    if not tuning.record.lasting:
        tuning.delete()
    return progress


def _plan(request: Request, reporter: Reporter, output: Path | None = None) -> "Plan":
    if not (isinstance(request.model, str) and request.model.startswith("hf:")):
        raise InvalidInput(f"the model to train is hf:NAME or hf:FOLDER; got {request.model!r:.80}")
    check_paths(request.paths, request.format, None)
    installed("torch", "transformers")
    # The hub draws a bar for every file, which would tear ours apart.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    reporter.show("Loading the model's settings")
    repository = Repository.find(request.model.removeprefix("hf:"))
    if output:
        folders.check_is_not_base(output, repository.name)
    from graphmill.tuning.plans import make_plan

    plan = make_plan(request, repository, reporter)
    for notice in dict.fromkeys(plan.task.notices):
        reporter.notify(notice)
    return plan


def _start(
    client: graphmill.Client, plan: "Plan", request: Request, lasting: bool, reporter: Reporter
) -> Tuning:
    from graphmill.tuning import uploads

    name = request.name or plan.name
    if Run.find(client, name):
        raise Conflict(f"a run over a file is already named {name}; choose another --name")
    if not _carries_on(client, plan, name, reporter):
        uploads.install(client, plan, name, lasting, request.priority, reporter)
    tuning = Tuning(client, name)
    if tuning.session.snapshot.state == "open":
        uploads.queue(tuning.session, plan, reporter)
    return tuning


def _carries_on(client: graphmill.Client, plan: "Plan", name: str, reporter: Reporter) -> bool:
    try:
        earlier = Tuning(client, name)
    except NotFound:
        return False
    progress, is_same = earlier.progress(), earlier.record.version == plan.version
    if is_same and progress.status not in ("failed", "cancelled"):
        reporter.notify(f"Carrying on: {progress.steps:,} steps are already done")
        return True
    ending = "has failed" if progress.status == "failed" else "was cancelled"
    problem = ending if is_same else "has another model, data or settings"
    if earlier.record.lasting:
        raise Conflict(
            f"the run {name} {problem}. Choose another --name, or remove it with "
            f"`graphmill cancel {name} --delete`"
        )
    reporter.notify(f"The earlier run {problem}. Starting anew")
    return False
