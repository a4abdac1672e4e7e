"""The screen of `graphmill top`."""

import time
from contextlib import suppress
from typing import Any

import typer
from msgspec import Struct
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from graphmill import Client, NotFound, Unavailable
from graphmill.cli import fleet, jobs, sessions
from graphmill.cli.display import Columns, printable, table
from graphmill.cli.scopes import Scope
from graphmill_models.api.fleet import TenantInfo, WorkerInfo
from graphmill_models.api.jobs import JobInfo
from graphmill_models.api.sessions import SessionInfo

_SESSIONS = 10
_TENANTS = 5
_FAILURES = 5


class Update(Struct):
    tenant: str | None
    """The one whose sessions and jobs these are, or None for all."""
    queued: int
    running: int
    workers: list[WorkerInfo]
    tenants: list[TenantInfo]
    """For an operator, those that have jobs. The busiest come first, as do the sessions."""
    sessions: list[SessionInfo]
    failed: list[JobInfo]


class Screen:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._steps: dict[tuple[str, str], tuple[float, int]] = {}

    def read(self) -> Update:
        scope = self._scope
        infos = [session.snapshot for session in scope.gather(Client.sessions)]
        return Update(
            None if scope.all_tenants else scope.tenant,
            sum(info.queued for info in infos),
            sum(info.running for info in infos),
            scope.client.workers(),
            sorted((t for t in scope.tenants() if t.jobs), key=lambda tenant: -tenant.jobs),
            sorted(infos, key=lambda info: (-info.running - info.queued, info.state != "open")),
            jobs.newest(scope, _FAILURES, status="failed"),
        )

    def lines(self) -> list[Text]:
        scope, now = self._scope, self.read()
        rates, reasons = {}, {}
        for info in now.sessions[:_SESSIONS]:
            with suppress(NotFound), scope.acting_in(info.tenant) as client:
                rates[_key(info)] = self._rate(client, info)
                reasons[_key(info)] = _waiting_for(client, info)
        columns: Columns[Any] = {
            **sessions.COLUMNS,
            "jobs/s": lambda info: rates.get(_key(info)),
            "waiting for": lambda info: reasons.get(_key(info)),
        }
        totals = (
            f"{scope.client.url}  {time.strftime('%H:%M:%S')}  workers {len(now.workers)}  "
            f"{scope}: sessions {len(now.sessions)}  queued {now.queued:,}  running {now.running:,}"
        )
        hint = scope.hint(now.tenants)
        failures = {"failed job": jobs.COLUMNS["job"]} | {
            key: jobs.COLUMNS[key] for key in ("session", "graph", "submitted", "by", "error")
        }
        return [
            Text(totals, style="bold"),
            *([Text(hint, style="yellow")] if hint else []),
            *_section(now.workers, fleet.worker_columns(scope.tenant)),
            *_section(now.tenants[:_TENANTS], fleet.TENANT_COLUMNS),
            *_section(now.sessions[:_SESSIONS], scope.columns(columns)),
            *_section(now.failed, scope.columns(failures)),
        ]

    def _rate(self, client: Client, info: SessionInfo) -> str | None:
        graphs = client.find_session(info.name).graphs()
        now, steps = time.monotonic(), sum(graph.snapshot.steps for graph in graphs)
        before, self._steps[_key(info)] = self._steps.get(_key(info)), (now, steps)
        return before and f"{max(0, steps - before[1]) / (now - before[0]):,.0f}"


def _key(info: SessionInfo) -> tuple[str, str]:
    return info.tenant, info.name


def _waiting_for(client: Client, info: SessionInfo) -> str | None:
    if info.running or not info.queued:
        return None
    newest = client.jobs(info.name, status="queued", limit=1)
    return newest[0].info().waiting_for if newest else None


def _section(records: list[Any], columns: Columns[Any]) -> list[Text]:
    if not records:
        return []
    heading, *rows = table(records, columns)
    return [Text(), Text(heading, style="bold cyan"), *map(Text, rows)]


def watch(screen: Screen, interval: float, once: bool) -> None:
    console, lines = Console(), screen.lines()
    if once or not console.is_terminal:
        typer.echo("\n".join(line.plain for line in lines))
        return
    with (
        suppress(KeyboardInterrupt),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            for line in lines:
                line.no_wrap, line.overflow = True, "ellipsis"
            live.update(Group(*lines), refresh=True)
            time.sleep(interval)
            try:
                lines = screen.lines()
            except Unavailable as error:
                lines = [Text(printable(f"Trying again: {error}"), style="bold red")]
