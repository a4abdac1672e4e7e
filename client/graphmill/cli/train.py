"""`graphmill train`, and what `result` and `cancel` do with a fine-tuning."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import graphmill
from graphmill.cli.display import say
from graphmill.cli.flags import Encoding, Format, Priority, Quotes, Token, Url

if TYPE_CHECKING:
    from graphmill.tuning.runs import TuningProgress


def _number(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N", help=help)
    return option


def train(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="hf:NAME, a hub name or a folder.")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Tables with `text` and `label`, with `messages`, or with `prompt` and "
            "`completion`. Or a folder with a folder of images for each class.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FOLDER", help="For the tuned model.")
    ] = None,
    eval: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT", help="What to evaluate on. Default: a tenth, held out."),
    ] = None,
    epochs: Annotated[int | None, _number("Default: 3.")] = None,
    lr: Annotated[float | None, _number("The highest learning rate. Default: by task.")] = None,
    batch_size: Annotated[int | None, _number("Default: 16, or 8 for a language model.")] = None,
    seed: Annotated[int | None, _number("Default: 0.")] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="P", help="exact, bf16 or fp16. Default: exact.")
    ] = None,
    patience: Annotated[
        int | None, _number("Stop after so many epochs in a row that are no better. Default: 3.")
    ] = None,
    lora: Annotated[int | None, _number("Train only a LoRA adapter of this rank.")] = None,
    max_length: Annotated[int | None, _number("The most tokens in a row.")] = None,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Save memory by computing each layer twice.")
    ] = False,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", "-c", metavar="C", help="The text or image. Twice for a pair."),
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="C", help="The column of labels.")] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Leave them out, instead of refusing to start.")
    ] = False,
    format: Format = None,
    encoding: Encoding = "utf-8",
    quotes: Quotes = None,
    priority: Priority = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Upload, print the run's name, and leave.")
    ] = False,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Name the run, and keep it on the server."),
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Fine-tune a classifier or a language model, and keep its best epoch.

    Without --url, on a temporary server. After an interruption, the same command carries on.
    """
    from graphmill.cli.progress import reporting
    from graphmill.files.readers import Dialect
    from graphmill.tuning import commands
    from graphmill.tuning.settings import Request, Settings

    if detach == bool(output):
        raise typer.BadParameter("give either -o FOLDER, or --detach and later `graphmill result`")
    settings = Settings.of({name: context.params[name] for name in Settings.__struct_fields__})
    dialect = Dialect(encoding, quotes)
    request = Request(model, inputs, eval or [], settings, name, priority, format, dialect)
    if output is None:
        with graphmill.connect(url, token) as client, reporting() as reporter:
            name = commands.detach(request, client, reporter).name
        typer.echo(name)
        say(f"Collect it with: graphmill result {name} --wait -o FOLDER")
        return
    server = graphmill.connect(url, token) if url or name else nullcontext()
    with server as remote, reporting() as reporter:
        progress = commands.run(request, remote, output, reporter)
    _conclude(progress, output)


def find(client: "graphmill.Client", name: str) -> "graphmill.Tuning | None":
    try:
        return graphmill.Tuning(client, name)
    except graphmill.NotFound:
        return None


def collect(tuning: "graphmill.Tuning", output: Path | None, wait: bool, delete: bool) -> None:
    from graphmill.cli.progress import reporting
    from graphmill.tuning import commands

    if output is None:
        raise typer.BadParameter(f"{tuning.name} is a fine-tuning, so give -o FOLDER")
    with reporting() as reporter:
        progress = commands.collect(tuning, output, wait, reporter)
    if delete:
        tuning.delete()
    _conclude(progress, output)


def cancel(tuning: "graphmill.Tuning", delete: bool) -> str:
    """Says what became of it."""
    if delete:
        tuning.delete()
        return f"Deleted the run {tuning.name} and its checkpoints"
    if (status := tuning.progress().status) not in ("running", "cancelled"):
        raise graphmill.Conflict(
            f"the run {tuning.name} was not cancelled: it has {status}. --delete removes it"
        )
    tuning.cancel()
    return f"Cancelled the run {tuning.name}. `graphmill result` gives its best epoch so far"


def _conclude(progress: "TuningProgress", output: Path) -> None:
    from graphmill.tuning.runs import describe

    assert progress.best is not None
    epoch = progress.evaluations.index(progress.best) + 1
    if progress.status != "finished":
        done = f"{progress.steps:,} of {progress.total_steps:,} steps"
        say(f"{progress.status.capitalize()} after {done}")
    say(f"Wrote epoch {epoch} to {output}: {describe(progress.best.metrics)}")
