"""How a run tells whoever started it what it is doing."""

from typing import Protocol


class Reporter(Protocol):
    def notify(self, message: str) -> None:
        """Says something once."""

    def show(self, stage: str, done: int = 0, total: int | None = None) -> None:
        """Shows the current stage, with how many of its rows are done."""

    def stop(self) -> None:
        """Shows no more progress, because the results are about to go to the terminal."""
