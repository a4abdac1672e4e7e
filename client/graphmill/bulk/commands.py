"""What `graphmill run`, `submit`, `result` and `cancel` do, apart from parsing and printing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import graphmill
from graphmill.bulk.homes import claim_home, keep_log
from graphmill.bulk.jobs import submit_arrays, write_job
from graphmill.bulk.models import Model, load_model
from graphmill.bulk.outputs import OutputWriter, Summary
from graphmill.bulk.plans import RunPlan, make_plan
from graphmill.bulk.progress import Reporter
from graphmill.bulk.runs import Run, is_complete, start
from graphmill.files.arrays import Arrays
from graphmill.files.readers import ARRAY_FORMATS, Dialect, Source, open_source
from graphmill.files.writers import Destination
from graphmill_models.errors import Conflict, InvalidInput, NotFound


@dataclass(frozen=True)
class RunArguments:
    model: str
    input: str
    columns: list[str]
    format: str | None = None
    dialect: Dialect = field(default_factory=Dialect)
    batch_size: int | None = None
    name: str | None = None


@contextmanager
def _opened(request: RunArguments, reporter: Reporter) -> Iterator[tuple[Model, Source]]:
    if request.input != "-" and not Path(request.input).exists():
        raise NotFound(f"the input {request.input} does not exist")
    # The hub draws a bar for every file, which would tear ours apart.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    first_use = " (its first use downloads and exports it)" * request.model.startswith("hf:")
    reporter.show(f"Loading the model{first_use}")
    model = load_model(request.model)
    reporter.show("Reading the input")
    wanted = request.columns or model.usual_columns
    with open_source(request.input, request.format, wanted, **asdict(request.dialect)) as source:
        yield model, source
        if source.is_outdated():
            reporter.notify(f"{source.name} has changed since. The run has its rows as they were")


def run(
    request: RunArguments, client: graphmill.Client | None, output: Path | None, reporter: Reporter
) -> Summary:
    """Without a client, on a temporary server whose home outlives an interruption."""
    destination = Destination.file(output) if output else None
    if output and output.exists() and output.resolve() == Path(request.input).resolve():
        raise InvalidInput(f"the output {output} is the input; choose another name")
    with _opened(request, reporter) as (model, source):
        plan = make_plan(model, source, request.columns, request.batch_size)
        with claim_home(plan.command, plan.version, reporter.notify) as home:
            try:
                if client:
                    return _complete(client, plan, request.name, destination, reporter)
                reporter.show("Starting a temporary server")
                with graphmill.local(home) as temporary:
                    summary = _complete(temporary, plan, None, destination, reporter)
                if summary.failed:
                    reporter.notify(f"The server's log is in {keep_log(home)}")
                return summary
            except KeyboardInterrupt:
                reporter.notify("Interrupted. The same command carries on from here")
                if client:
                    undo = f"graphmill cancel {request.name or plan.name} --delete"
                    reporter.notify(f"The uploaded rows keep running, unless you run: {undo}")
                raise


def _complete(
    client: graphmill.Client,
    plan: RunPlan,
    name: str | None,
    destination: Destination | None,
    reporter: Reporter,
) -> Summary:
    started = start(client, plan, name or plan.name, bool(name), reporter)
    started.wait(reporter)
    summary = OutputWriter(started, destination, reporter).write()
    if not started.record.lasting:
        started.session.delete()
    return summary


def detach(request: RunArguments, client: graphmill.Client, reporter: Reporter) -> str:
    """Uploads a run, and gives its name."""
    with _opened(request, reporter) as (model, source):
        return _upload(request, client, model, source, reporter)


def submit(request: RunArguments, client: graphmill.Client, reporter: Reporter) -> str:
    """A file of arrays is one job if the model takes it whole. Other files are a detached run."""
    with _opened(request, reporter) as (model, source):
        if not model.codec and source.format in ARRAY_FORMATS:
            file = source.read()
            assert isinstance(file, Arrays)
            if job := submit_arrays(client, model, file, request.columns):
                return job.id
        return _upload(request, client, model, source, reporter)


def _upload(
    request: RunArguments,
    client: graphmill.Client,
    model: Model,
    source: Source,
    reporter: Reporter,
) -> str:
    plan = make_plan(model, source, request.columns, request.batch_size)
    return start(client, plan, request.name or plan.name, True, reporter).name


def collect(
    client: graphmill.Client,
    name: str,
    output: Path | None,
    wait: bool,
    delete: bool,
    reporter: Reporter,
) -> Summary:
    destination = Destination.file(output) if output else None
    found = _find(client, name)
    if not isinstance(found, Run):
        write_job(found, destination, wait, reporter)
        return Summary()
    if not wait and not is_complete(progress := found.group.progress()):
        raise Conflict(
            f"the run {name} has finished {found.rows_done(progress):,} of "
            f"{found.record.rows:,} rows. Add --wait to wait for the rest"
        )
    found.wait(reporter)
    summary = OutputWriter(found, destination, reporter).write()
    if delete:
        found.session.delete()
    return summary


def cancel(client: graphmill.Client, name: str, delete: bool) -> str:
    """Says what became of the job or run."""
    found = _find(client, name)
    if not isinstance(found, Run):
        if not found.cancel():
            raise Conflict(f"job {name} was not cancelled: its status is {found.status()}")
        return f"Cancelled job {name}"
    if delete:
        found.session.delete()
        return f"Deleted the run {name} and its results"
    if is_complete(progress := found.group.progress()) and not progress.cancelled:
        raise Conflict(f"the run {name} was not cancelled: it is complete. --delete removes it")
    found.group.cancel()
    return f"Cancelled the run {name}. `graphmill result {name}` gives the rows that had finished"


def _find(client: graphmill.Client, name: str) -> Run | graphmill.Job:
    try:
        if found := Run.find(client, name):
            return found
        job = client.job(name)
        job.status()
    except (NotFound, InvalidInput):
        raise NotFound(f"{client.url} has no job or run called {name!r}") from None
    return job
