"""`graphmill doctor`."""

from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphmill.cli.display import print_json, printable, say
from graphmill.cli.flags import Json, Token, Url, is_typed
from graphmill.cli.servers import Blobs, Broker, Database, Devices, Home, read_settings

if TYPE_CHECKING:
    from graphmill_models.api.health import Check

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}
_REPORT = "graphmill-doctor.txt"

Verify = Annotated[bool, typer.Option("--verify", help="Also check every stored blob's hash.")]
Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="Instead, test one device, as in cuda:0, with real jobs that are checked on the CPU.",
    ),
]
Report = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Where --device writes its report.", show_default=_REPORT),
]


def doctor(
    context: typer.Context,
    url: Url = None,
    token: Token = None,
    home: Home = None,
    database: Database = None,
    broker: Broker = None,
    blobs: Blobs = None,
    devices: Devices = None,
    json: Json = False,
    verify: Verify = False,
    device: Device = None,
    report: Report = None,
) -> None:
    """Check database, broker, blobs, devices and versions.

    A running scheduler reports on its own. Without one, the flags and variables of `graphmill up`
    say what to check. The exit status is 1 if there is a fault.
    """
    flags = dict(locals())
    if device is not None:
        _refuse_flags_for_a_fleet(context)
        return _test_device(device, report or Path(_REPORT), json)
    if report is not None:
        raise typer.BadParameter("--report needs --device")
    from graphmill.cli.diagnosis import diagnose, verify_blobs
    from graphmill_models.settings import SchedulerSettings, WorkerSettings

    settings = read_settings(SchedulerSettings, flags)
    parts = diagnose(url, settings, read_settings(WorkerSettings, flags))
    return _show(chain(parts, verify_blobs(url, settings) if verify else ()), json)


def _refuse_flags_for_a_fleet(context: typer.Context) -> None:
    for name in sorted(context.params.keys() - {"device", "report", "json"}):
        if is_typed(context, name):
            raise typer.BadParameter(f"--device starts a fleet of its own, so it takes no --{name}")


def _test_device(device: str, file: Path, as_json: bool) -> None:
    from graphmill.files.writers import atomically, check_writable
    from graphmill.selftest.reports import BugReport
    from graphmill.selftest.runs import run_tests
    from graphmill_models.settings import WorkerSettings

    names = read_settings(WorkerSettings, {"devices": device or "none"}).device_names or []
    if len(names) != 1:
        raise typer.BadParameter(f"--device is one device, such as cuda:0 or cpu; got {device!r}")
    check_writable(file)
    say(f"Testing {names[0]} against the CPU. This takes a minute or two.")
    report = BugReport(names[0])
    try:
        with closing(run_tests(names[0], report)) as checks:
            _show(checks, as_json)
    finally:
        # Even after an interrupt, since a test that hangs is worth a bug too.
        with atomically(file) as out:
            out.write(report.text().encode(errors="replace"))
        say(f"The report is in {file}. It holds no secrets, and can be attached to a bug.")


def _show(checks: Iterable["Check"], as_json: bool) -> None:
    if as_json:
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
