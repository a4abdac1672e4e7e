"""Progress and notices on standard error: a bar on a terminal, and now and then a line in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskID, TextColumn
from rich.text import Text

from graphmill.cli.display import printable

REDRAW_SECONDS = 0.1
LOG_SECONDS = 15.0


class RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        if task.total is None:
            return Text(str(timedelta(seconds=round(task.elapsed or 0))))
        unit = task.fields["unit"]
        parts = [f"{task.completed:,.0f}/{task.total:,.0f} {unit}"]
        if speed := task.speed:
            parts.append(f"{speed:,.{0 if speed >= 10 else 1}f} {unit}/s")
            parts.append(f"{timedelta(seconds=round(task.time_remaining or 0))} left")
        return Text(", ".join(filter(None, [*parts, task.fields["news"]])))


class RichReporter:
    """Shows one stage at a time."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._stage, self._task = "", TaskID(-1)
        self._redrawn = self._logged = time.monotonic()

    def notify(self, message: str) -> None:
        self._progress.console.out(printable(message), highlight=False)

    def show(
        self,
        stage: str,
        done: int = 0,
        total: int | None = None,
        unit: str = "rows",
        news: str = "",
    ) -> None:
        now, progress = time.monotonic(), self._progress
        if stage != self._stage:
            if self._stage:
                progress.remove_task(self._task)
            # Rows that an earlier run finished must not count towards this one's rate.
            self._task = progress.add_task(
                printable(stage), total=total, completed=done, unit=unit, news=news
            )
            self._stage = stage
        elif done != total and now - self._redrawn < REDRAW_SECONDS:
            return
        self._redrawn = now
        progress.update(self._task, completed=done, news=printable(news))
        due = now - self._logged > LOG_SECONDS or (stage == "Running" and done == total)
        if progress.disable and total and due:
            self._logged = now
            self.notify(f"{stage}: {RateColumn().render(progress.tasks[0])}")

    def stop(self) -> None:
        """Takes the bar away, before something else writes to the terminal."""
        self._progress.stop()


@contextmanager
def reporting() -> Iterator[RichReporter]:
    console = Console(stderr=True)
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        RateColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    with progress:
        yield RichReporter(progress)
