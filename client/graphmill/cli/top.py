"""`graphmill top`."""

from typing import Annotated

import typer

from graphmill.cli.flags import Token, Url, connect


def top(
    context: typer.Context,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")
    ] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one update, and leave.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Watch workers, sessions and jobs, live."""
    from graphmill.cli.screen import watch

    watch(connect(context, url, token, patience=0), interval, once)
