"""The `graphmill` command. Data goes to stdout, and messages to stderr.

Exit status: 0 done, 1 failed, 2 wrong use.
"""

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import graphmill
from graphmill.cli import (
    accounts,
    batch,
    checkpoints,
    deploy,
    doctor,
    fleet,
    jobs,
    servers,
    sessions,
    top,
    train,
)
from graphmill.cli.display import say

app = typer.Typer(
    name="graphmill",
    no_args_is_help=True,
    # Plain help starts without importing Rich, and leaves brackets in users' text alone.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"graphmill {graphmill.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A durable job queue for PyTorch graphs."""


for _command in (
    batch.run,
    train.train,
    batch.submit,
    batch.result,
    batch.cancel,
    deploy.deploy,
    servers.up,
    servers.scheduler,
    servers.worker,
    sessions.graphs,
    sessions.variables,
    checkpoints.checkpoints,
    checkpoints.tensorboard,
    top.top,
    accounts.audit,
    accounts.usage,
    doctor.doctor,
):
    app.command()(_command)
for _group in (sessions.sessions, jobs.jobs, fleet.workers, fleet.tokens, fleet.tenants):
    app.add_typer(_group)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        # It has the process to itself. Collections are a third of the time to load torch and leave.
        gc.set_threshold(50_000, 20, 20)
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *args, **kwargs: say(f"Warning: {message}")
            app(arguments, prog_name="graphmill")
    except (graphmill.Error, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
