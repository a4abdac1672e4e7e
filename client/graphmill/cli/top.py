"""`graphmill top`."""

from typing import Annotated

import typer

from graphmill.cli.display import print_json
from graphmill.cli.flags import AllTenants, Tenant, Token, Url
from graphmill.cli.scopes import Scope


def top(
    context: typer.Context,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")
    ] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one update, and leave.")] = False,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    json: Annotated[bool, typer.Option("--json", help="Print one update as JSON.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Watch workers, sessions and jobs, live."""
    from graphmill.cli.screen import Screen, watch

    screen = Screen(Scope(context, url, token, tenant, all_tenants, patience=0))
    if json:
        print_json(screen.read())
    else:
        watch(screen, interval, once)
