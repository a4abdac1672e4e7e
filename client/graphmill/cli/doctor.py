"""`graphmill doctor`."""

from itertools import chain
from typing import Annotated

import typer

from graphmill.cli.display import print_json, printable
from graphmill.cli.flags import Json, Token, Url
from graphmill.cli.servers import Blobs, Broker, Database, Devices, Home, read_settings

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}

Verify = Annotated[bool, typer.Option("--verify", help="Also check every stored blob's hash.")]


def doctor(
    url: Url = None,
    token: Token = None,
    home: Home = None,
    database: Database = None,
    broker: Broker = None,
    blobs: Blobs = None,
    devices: Devices = None,
    json: Json = False,
    verify: Verify = False,
) -> None:
    """Check database, broker, blobs, devices and versions.

    A running scheduler reports on its own. Without one, the flags and variables of `graphmill up`
    say what to check. The exit status is 1 if there is a fault.
    """
    flags = dict(locals())
    from graphmill.cli.diagnosis import diagnose, verify_blobs
    from graphmill_models.settings import SchedulerSettings, WorkerSettings

    settings = read_settings(SchedulerSettings, flags)
    parts = diagnose(url, settings, read_settings(WorkerSettings, flags))
    checks = chain(parts, verify_blobs(url, settings) if verify else ())
    if json:
        print_json(found := list(checks))
        statuses = {check.status for check in found}
    else:
        statuses = set()
        for check in checks:
            statuses.add(check.status)
            status = typer.style(f"{check.status:8}", fg=_COLOURS[check.status])
            typer.echo(f"{status} {check.part:10} {printable(check.detail)}")
            if check.remedy:
                typer.echo(f"{'':19} {printable(check.remedy)}")
    if "fault" in statuses:
        raise typer.Exit(1)
