"""`graphmill deploy`."""

import json
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

import graphmill
from graphmill.cli.display import say
from graphmill.cli.flags import Token, Url

if TYPE_CHECKING:
    from graphmill import Graph

_OUTCOMES = {
    "added": "Added {target}, from {model}",
    "replaced": "Replaced {target} with {model}. Jobs that were already accepted keep the old one",
    "unchanged": "{target} is already {model}. Nothing changed",
}


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def deploy(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A .pt2 file, or hf:NAME (hub name or folder).")
    ],
    target: Annotated[str, typer.Argument(metavar="SESSION.GRAPH", help="What to call it.")],
    max_batch: Annotated[
        int | None, _option("N", "The most rows to compute together. Set for you for hf:.")
    ] = None,
    pad: Annotated[
        list[str] | None,
        _option("INPUT=VALUE", "Pads that input, so that jobs of any length share a batch."),
    ] = None,
    precision: Annotated[str | None, _option("P", "exact (the default), bf16 or fp16.")] = None,
    compile: Annotated[str | None, _option("WHEN", "auto (the default), never or always.")] = None,
    layout: Annotated[
        str | None, _option("L", "auto (the default), contiguous or channels_last.")
    ] = None,
    device: Annotated[str | None, _option("KIND", "The session's: cpu, cuda or any.")] = None,
    priority: Annotated[int | None, _option("N", "Its jobs' default. Higher runs first.")] = None,
    deadline: Annotated[float | None, _option("SECONDS", "How long a job may wait.")] = None,
    time_limit: Annotated[float | None, _option("SECONDS", "How long a job may compute.")] = None,
    keep_for: Annotated[float | None, _option("SECONDS", "How long a result is kept.")] = None,
    prefix: Annotated[
        str | None,
        _option("TEXT", "Starts its variables' names. Default: GRAPH. if the session has others."),
    ] = None,
    strip_prefix: Annotated[str | None, _option("TEXT", "Is taken off those names.")] = None,
    variables: Annotated[
        str | None,
        _option("WHICH", "keep the session's values, or replace them even if they are trained."),
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Add a model to a server under a name, or replace the one that has it.

    The same command again changes nothing. Trained weights are overwritten only if you say so.
    """
    from graphmill.bulk import deploying
    from graphmill.cli.progress import reporting

    options = {
        "max_batch": max_batch,
        "pad": dict(map(_padding, pad)) if pad else None,
        "precision": precision,
        "compile": compile,
        "layout": layout,
        "device": device,
        "priority": priority,
        "deadline": deadline,
        "time_limit": time_limit,
        "keep_for": keep_for,
        "prefix": prefix,
        "strip_prefix": strip_prefix,
        "variables": variables,
    }
    given = {name: value for name, value in options.items() if value is not None}
    with graphmill.connect(url, token) as client, reporting() as reporter:
        done = deploying.deploy(client, model, target, given, reporter)
    for line in (_OUTCOMES[done.outcome].format(target=target, model=model), *done.notices):
        say(line)
    session = target.removeprefix("graph:").partition(".")[0]
    header = ' -H "Authorization: Bearer $GRAPHMILL_TOKEN"' * bool(token)
    route = f"{client.url}/v1/sessions/{session}/graphs/{done.graph.name}/run"
    say("Call it with:")
    say(f"  graphmill run {target} FILE -o OUT --url {client.url}")
    say(f"  curl {route}{header} -d {shlex.quote(_example(done.graph))}")


def _padding(pair: str) -> tuple[str, Any]:
    name, _, value = pair.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise typer.BadParameter(f"expected --pad INPUT=NUMBER; got {pair!r}") from None


def _example(graph: "Graph") -> str:
    """The body of a request, with words in place of what is too large to show."""
    codec = graph.open_codec() if graph.codec else None
    if codec is None or not codec.recipe.is_whole:
        inputs = ", ".join(f'"{name}": <{port}>' for name, port in graph.inputs.items())
        return f'{{"inputs": {{{inputs}}}}}'
    parts = [{p: "<base64>"} if p in ("image", "audio") else f"a {p}" for p in codec.parts]
    return json.dumps({"item": parts[0] if len(parts) == 1 else parts})
