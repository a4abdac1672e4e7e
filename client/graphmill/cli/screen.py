"""The screen of `graphmill top`."""

import time
from contextlib import suppress
from typing import Any

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from graphmill import Client, NotFound, Session, Unauthorized, Unavailable
from graphmill.cli import fleet, jobs, sessions
from graphmill.cli.display import Columns, printable, table

_SESSIONS = 10
_TENANTS = 5
_FAILURES = 5


class Screen:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._steps: dict[str, tuple[float, int]] = {}

    def lines(self) -> list[Text]:
        workers, found = self._client.workers(), self._client.sessions()
        found.sort(
            key=lambda s: (-s.snapshot.running - s.snapshot.queued, s.snapshot.state != "open")
        )
        rates, reasons = {}, {}
        for session in found[:_SESSIONS]:
            with suppress(NotFound):
                rates[session.name] = self._rate(session)
                reasons[session.name] = self._waiting_for(session)
        columns: Columns[Any] = {
            **sessions.COLUMNS,
            "jobs/s": lambda info: rates.get(info.name),
            "waiting for": lambda info: reasons.get(info.name),
        }
        infos = [session.snapshot for session in found]
        totals = (
            f"{self._client.url}  {time.strftime('%H:%M:%S')}  workers {len(workers)}  "
            f"sessions {len(infos)}  queued {sum(info.queued for info in infos):,}  "
            f"running {sum(info.running for info in infos):,}"
        )
        failed = [job.snapshot for job in self._client.jobs(status="failed", limit=_FAILURES)]
        failure_columns = {
            key: jobs.COLUMNS[key] for key in ("session", "graph", "submitted", "error")
        }
        return [
            Text(totals, style="bold"),
            *_section(workers, fleet.WORKER_COLUMNS),
            *_section(self._busiest_tenants(), fleet.TENANT_COLUMNS),
            *_section(infos[:_SESSIONS], columns),
            *_section(failed, {"failed job": jobs.COLUMNS["job"], **failure_columns}),
        ]

    def _busiest_tenants(self) -> list[Any]:
        """The sessions shown are one tenant's, so an operator is told where else work waits."""
        try:
            busy = [tenant for tenant in self._client.tenants() if tenant.waiting]
        except Unauthorized:
            return []
        return sorted(busy, key=lambda tenant: -tenant.waiting)[:_TENANTS]

    def _rate(self, session: Session) -> str | None:
        now, steps = time.monotonic(), sum(graph.snapshot.steps for graph in session.graphs())
        before, self._steps[session.name] = self._steps.get(session.name), (now, steps)
        return before and f"{max(0, steps - before[1]) / (now - before[0]):,.0f}"

    def _waiting_for(self, session: Session) -> str | None:
        if session.snapshot.running or not session.snapshot.queued:
            return None
        newest = self._client.jobs(session.name, status="queued", limit=1)
        return newest[0].info().waiting_for if newest else None


def _section(records: list[Any], columns: Columns[Any]) -> list[Text]:
    if not records:
        return []
    heading, *rows = table(records, columns)
    return [Text(), Text(heading, style="bold cyan"), *map(Text, rows)]


def watch(client: Client, interval: float, once: bool) -> None:
    screen, console = Screen(client), Console()
    lines = screen.lines()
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
