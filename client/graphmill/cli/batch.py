"""The batch commands. Each imports its work when called, so that `--help` starts at once."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

import graphmill
from graphmill.cli import train
from graphmill.cli.display import say
from graphmill.cli.flags import Encoding, Format, Priority, Quotes, Token, Url
from graphmill_models.options import Precision

if TYPE_CHECKING:
    from graphmill.bulk.outputs import Summary

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .pt2 file, hf:NAME (a hub name or a folder), or a deployed SESSION.GRAPH.",
    ),
]
Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="CSV, TSV, JSON, Parquet, text lines, .npy, .npz or safetensors; text and .npy may "
        "be gzipped. Also images or recordings, a folder of them or of shards, or - for "
        "standard input.",
    ),
]
Target = Annotated[str, typer.Argument(metavar="ID", help="A job's id, or a detached run's name.")]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="OUT",
        help="A .csv, .tsv, .jsonl, .parquet, .npz or .safetensors file. Default: standard output.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", "-c", metavar="C", help="The column or array to read. Repeat it for several."
    ),
]


def _decimal_mark(mark: str | None) -> str | None:
    if mark not in (None, ".", ","):
        raise typer.BadParameter(f"expected . or , but got {mark!r}")
    return mark


Decimal = Annotated[
    str | None,
    typer.Option(
        metavar="MARK",
        callback=_decimal_mark,
        help="The decimal mark, a point or a comma. Default: told from the file.",
    ),
]


def _precision(name: str | None) -> Precision | None:
    known: tuple[Precision, ...] = get_args(Precision)
    if name is None or name in known:
        return name
    raise typer.BadParameter(f"--precision is one of {', '.join(known)}; got {name!r}")


PrecisionName = Annotated[
    str | None,
    typer.Option(
        metavar="P",
        help="exact, or bf16 or fp16 for the matrix products. Default: exact, or as deployed.",
    ),
]
Params = Annotated[
    list[str] | None,
    typer.Option(
        "--param",
        metavar="KEY=VALUE",
        help="A setting of an hf: model's task, such as top_k=3. A list is a,b,c or JSON. "
        "Repeat it for several.",
    ),
]
PromptText = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT",
        help="What to ask a model that generates, with {COLUMN} for a row's cell. It is a user's "
        "message if the model has a chat template.",
    ),
]
System = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A system message, to go before --prompt.")
]
Truncated = Annotated[
    bool | None,
    typer.Option(
        "--truncated/--no-truncated",
        help="Whether a last column says which texts were cut. Default: only if any was.",
        show_default=False,
    ),
]
Encode = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:F", help="Your function from a row to the model's inputs. Or MODULE:F."
    ),
]
Decode = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:F", help="Your function from a row's outputs to its columns. Or MODULE:F."
    ),
]
Delete = Annotated[bool, typer.Option("--delete", help="Also remove the run from the server.")]


def run(
    model: Model,
    inputs: Inputs,
    output: Output = None,
    columns: Columns = None,
    format: Format = None,
    encoding: Encoding = "utf-8",
    quotes: Quotes = None,
    decimal: Decimal = None,
    batch_size: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=2**20, help="The most rows to compute together."),
    ] = None,
    priority: Priority = None,
    precision: PrecisionName = None,
    params: Params = None,
    prompt: PromptText = None,
    system: System = None,
    encode: Encode = None,
    decode: Decode = None,
    truncated: Truncated = None,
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
    """Run a model over every row of some files.

    Without --url, on a temporary server, unless the model is deployed. After an interruption, the
    same command carries on.
    """
    from graphmill.bulk import commands
    from graphmill.bulk.deployed import needs_server
    from graphmill.bulk.outputs import OutputArguments
    from graphmill.bulk.plans import RunArguments
    from graphmill.bulk.prompts import Prompt
    from graphmill.cli.progress import reporting
    from graphmill.files.readers import Dialect

    if detach and (output or decode or truncated is not None):
        flag = "-o" if output else "--decode" if decode else "--truncated or --no-truncated"
        raise typer.BadParameter(f"with --detach, give {flag} to `graphmill result` instead")
    dialect = Dialect(encoding, quotes, decimal)
    request = RunArguments(
        model,
        inputs,
        columns or [],
        format,
        dialect,
        batch_size,
        name,
        priority,
        _precision(precision),
        encode,
        params or [],
        Prompt.of(prompt, system),
    )
    if detach:
        with graphmill.connect(url, token) as client, reporting() as reporter:
            name = commands.detach(request, client, reporter)
        typer.echo(name)
        say(f"Collect it with: graphmill result {name} --wait -o OUT")
        return
    out = OutputArguments.of(_file(output), decode, truncated)
    server = graphmill.connect(url, token) if url or name or needs_server(model) else nullcontext()
    with server as remote, reporting() as reporter:
        summary = commands.run(request, remote, out, reporter)
    _conclude(summary, _file(output))


def submit(
    model: Model,
    inputs: Inputs,
    columns: Columns = None,
    format: Format = None,
    encoding: Encoding = "utf-8",
    quotes: Quotes = None,
    decimal: Decimal = None,
    priority: Priority = None,
    precision: PrecisionName = None,
    params: Params = None,
    prompt: PromptText = None,
    system: System = None,
    encode: Encode = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Queue some files on a server, and print the id that `graphmill result` takes."""
    from graphmill.bulk import commands
    from graphmill.bulk.plans import RunArguments
    from graphmill.bulk.prompts import Prompt
    from graphmill.cli.progress import reporting
    from graphmill.files.readers import Dialect

    dialect = Dialect(encoding, quotes, decimal)
    request = RunArguments(
        model,
        inputs,
        columns or [],
        format,
        dialect,
        None,
        None,
        priority,
        _precision(precision),
        encode,
        params or [],
        Prompt.of(prompt, system),
    )
    with graphmill.connect(url, token) as client, reporting() as reporter:
        name = commands.submit(request, client, reporter)
    typer.echo(name)


def result(
    target: Target,
    output: Output = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it has ended.")] = False,
    decode: Decode = None,
    truncated: Truncated = None,
    delete: Delete = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Collect the result of a job, or of a detached run or fine-tuning."""
    from graphmill.bulk import commands
    from graphmill.bulk.outputs import OutputArguments
    from graphmill.cli.progress import reporting

    with graphmill.connect(url, token) as client:
        if tuning := train.find(client, target):
            if decode or truncated is not None:
                raise typer.BadParameter("a fine-tuning takes no --decode or --truncated")
            train.collect(tuning, _file(output), wait, delete)
            return
        out = OutputArguments.of(_file(output), decode, truncated)
        with reporting() as reporter:
            summary = commands.collect(client, target, out, wait, delete, reporter)
    _conclude(summary, _file(output))


def cancel(target: Target, delete: Delete = False, url: Url = None, token: Token = None) -> None:
    """Cancel a job, or what is left of a run or fine-tuning."""
    from graphmill.bulk import commands

    with graphmill.connect(url, token) as client:
        tuning = train.find(client, target)
        say(train.cancel(tuning, delete) if tuning else commands.cancel(client, target, delete))


def _file(output: Path | None) -> Path | None:
    return None if output == Path("-") else output


def _conclude(summary: "Summary", output: Path | None) -> None:
    if output:
        rows = f"{summary.rows:,} {'row' if summary.rows == 1 else 'rows'} to "
        say(f"Wrote {rows if summary.rows else ''}{output}")
    if summary.problems:
        raise graphmill.JobFailed("; ".join(summary.problems))
