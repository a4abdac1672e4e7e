"""What `graphmill run`, `submit`, `result` and `cancel` do, apart from parsing and printing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import graphmill
from graphmill.bulk.homes import claim_home, keep_log
from graphmill.bulk.jobs import submit_arrays, write_job
from graphmill.bulk.models import Model, find_model
from graphmill.bulk.outputs import OutputArguments, OutputWriter, Summary
from graphmill.bulk.plans import RunArguments, RunPlan, make_plan
from graphmill.bulk.progress import Reporter
from graphmill.bulk.runs import Run, start
from graphmill.files.arrays import Arrays
from graphmill.files.inputs import Input, check_paths, open_input
from graphmill.files.readers import ARRAY_FORMATS
from graphmill_models.errors import Conflict, InvalidInput, NotFound


@contextmanager
def _opened(
    request: RunArguments,
    client: graphmill.Client | None,
    reporter: Reporter,
    output: Path | None = None,
) -> Iterator[tuple[Model, Input]]:
    check_paths(request.inputs, request.format, None)  # A model may take minutes to load.
    model = find_model(request.model, client, reporter)
    check_paths(request.inputs, request.format, output, model.media)
    reporter.show("Reading the input")
    wanted, dialect = request.header_names(model), asdict(request.dialect)
    with open_input(request.inputs, request.format, wanted, model.media, **dialect) as source:
        yield model, source
        if source.is_outdated():
            reporter.notify(f"{source.name} has changed since. The run has its rows as they were")


def run(
    request: RunArguments, client: graphmill.Client | None, out: OutputArguments, reporter: Reporter
) -> Summary:
    """Without a client, on a temporary server whose home outlives an interruption."""
    output = out.destination.path if out.destination else None
    with _opened(request, client, reporter, output) as (model, source):
        plan = make_plan(model, source, request)

        def dropped(version: str) -> None:
            if client and Run.find(client, name := plan.name_at(version)):
                reporter.notify(
                    f"The server still has that run: `graphmill result {name}` gives its answers, "
                    f"and `graphmill cancel {name} --delete` removes it"
                )

        with claim_home(plan.command, plan.version, reporter.notify, dropped) as home:
            try:
                if client:
                    return _complete(client, plan, request.name, out, reporter)
                reporter.show("Starting a temporary server")
                with graphmill.local(home) as temporary:
                    summary = _complete(temporary, plan, None, out, reporter)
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
    out: OutputArguments,
    reporter: Reporter,
) -> Summary:
    started = start(client, plan, name or plan.name, bool(name), reporter)
    started.wait(reporter)
    summary = OutputWriter(started, out, reporter).write()
    if not started.record.lasting:
        started.session.delete()
    return summary


def detach(request: RunArguments, client: graphmill.Client, reporter: Reporter) -> str:
    """Uploads a run, and gives its name."""
    with _opened(request, client, reporter) as (model, source):
        return _upload(request, client, model, source, reporter)


def submit(request: RunArguments, client: graphmill.Client, reporter: Reporter) -> str:
    """A file of arrays is one job if the model takes it whole. Other files are a detached run."""
    with _opened(request, client, reporter) as (model, source):
        if (
            not (model.codec or request.encode or request.params or request.prompt)
            and source.format in ARRAY_FORMATS
        ):
            file = source.read()
            assert isinstance(file, Arrays)
            if job := submit_arrays(client, model, file, request, reporter):
                for notice in file.notices:
                    reporter.notify(notice)
                return job.id
        return _upload(request, client, model, source, reporter)


def _upload(
    request: RunArguments,
    client: graphmill.Client,
    model: Model,
    source: Input,
    reporter: Reporter,
) -> str:
    plan = make_plan(model, source, request)
    return start(client, plan, request.name or plan.name, True, reporter).name


def collect(
    client: graphmill.Client,
    name: str,
    out: OutputArguments,
    wait: bool,
    delete: bool,
    reporter: Reporter,
) -> Summary:
    found = _find(client, name)
    if not isinstance(found, Run):
        write_job(found, out.destination, wait, out.decoder, reporter)
        return Summary()
    if not wait and not (progress := found.group.progress()).ended:
        raise Conflict(
            f"the run {name} has finished {found.rows_done(progress):,} of "
            f"{found.record.rows:,} rows. Add --wait to wait for the rest"
        )
    found.wait(reporter)
    summary = OutputWriter(found, out, reporter).write()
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
    if (progress := found.group.progress()).ended and not progress.cancelled:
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
