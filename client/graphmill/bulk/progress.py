"""How a run tells whoever started it what it is doing."""

from typing import Protocol


class Reporter(Protocol):
    def notify(self, message: str) -> None:
        """Says something once."""

    def show(
        self,
        stage: str,
        done: int = 0,
        total: int | None = None,
        unit: str = "rows",
        news: str = "",
    ) -> None:
        """Shows the current stage, with how much of it is done, and any `news` such as a loss."""

    def stop(self) -> None:
        """Shows no more progress, because the results are about to go to the terminal."""
