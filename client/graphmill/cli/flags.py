"""Flags that many commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

import graphmill

if TYPE_CHECKING:
    from graphmill import Client

Url = Annotated[
    str | None,
    typer.Option(
        "--url", envvar="GRAPHMILL_URL", metavar="URL", help="The scheduler, as http://HOST:8470."
    ),
]
Token = Annotated[
    str | None,
    typer.Option("--token", envvar="GRAPHMILL_TOKEN", metavar="TOKEN", help="An access token."),
]
Tenant = Annotated[
    str | None,
    typer.Option(
        "--tenant",
        envvar="GRAPHMILL_TENANT",
        metavar="NAME",
        help="For operators: act in this one.",
    ),
]
AllTenants = Annotated[
    bool, typer.Option("--all-tenants", "-A", help="For operators: list every tenant's.")
]
By = Annotated[
    str | None,
    typer.Option("--by", metavar="TOKEN", help="Only that token's, named by its label or id."),
]
Limit = Annotated[int, typer.Option("--limit", "-n", min=0, help="0 lists them all.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Format = Annotated[
    str | None, typer.Option(metavar="F", help="The input's format, if not that of its suffix.")
]
Encoding = Annotated[str, typer.Option(metavar="E", help="The encoding of a text input.")]
Quotes = Annotated[
    bool | None,
    typer.Option(
        "--quotes/--no-quotes",
        help="Whether quotes enclose the cells of a CSV or TSV. Default: told from the file.",
        show_default=False,
    ),
]
Priority = Annotated[
    int | None,
    typer.Option(metavar="N", min=-(2**31), max=2**31 - 1, help="Higher runs first. Default: 0."),
]


def connect(
    context: typer.Context,
    url: str | None,
    token: str | None,
    tenant: str | None = None,
    patience: float | None = None,
) -> "Client":
    """A client for the rest of the command. These flags may also precede a subcommand."""
    above = context.parent.params if context.parent else {}
    if above.get("all_tenants"):
        raise typer.BadParameter(
            "it is for listings; name one with --tenant", param_hint="--all-tenants"
        )
    url, token = nearest(context, "url", url), nearest(context, "token", token)
    tenant = nearest(context, "tenant", tenant)
    return context.with_resource(graphmill.connect(url, token, patience=patience, tenant=tenant))


def nearest(context: typer.Context, name: str, own: str | None) -> str | None:
    """A flag's value, whether it came before the subcommand or after."""
    above = context.parent.params if context.parent else {}
    return own if is_typed(context, name) else above.get(name) or own


def is_typed(context: typer.Context, name: str) -> bool:
    """Whether the flag was on the command line, and not in the environment."""
    source = context.get_parameter_source(name)
    return bool(source and source.name == "COMMANDLINE")
