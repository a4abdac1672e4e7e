"""All that the executor needs from the scheduler, with no word of how it is reached."""

from pathlib import Path
from typing import Protocol

from graphmill_models.api.protocol import Progress, Renewal, Report, Revision, Save, State, Task
from graphmill_models.errors import Error
from graphmill_models.tensors import Digest


class LeaseLost(Error):
    """The task is no longer this worker's. It is dropped without a report."""


class HandedBack(LeaseLost):
    """The task gives up its lease, and those of its jobs that are still wanted are queued again."""


class ReportRejected(Error):
    """The scheduler could not take a report as it was, such as one that is too large."""


class DamagedBlob(Error):
    def __init__(self, digest: Digest) -> None:
        super().__init__(f"the stored blob {digest} is missing or damaged; upload it again")
        self.digest = digest


class Upstream(Protocol):
    """Every call is thread-safe, and waits out a scheduler that cannot be reached.

    One that is made for a task raises `LeaseLost` once that task should wait no longer.
    """

    def report(self, task_id: int, report: Report) -> bool:
        """Ends a task, and says whether its lease still stood."""

    def progress(self, task_id: int, progress: Progress) -> Renewal:
        """Tells what a generating task has done, which may end its lease."""

    def revision(self, revision: int) -> Revision: ...

    def state(self, task: Task, *, log: bool) -> State: ...

    def read(self, tenant: str, digest: Digest) -> bytearray:
        """A blob's verified bytes, in a buffer that is the caller's own."""

    def write(self, tenant: str, data: memoryview) -> Digest:
        """Stores a blob durably. One that is already stored, and sound, is not sent."""

    def find_damaged(self, tenant: str, digests: list[Digest]) -> list[Digest]:
        """Has the stored blobs checked, and gives those that are damaged or lost."""

    def save(self, save: Save) -> bool:
        """Commits a checkpoint, and says whether it was accepted."""

    def find_build(self, tenant: str, key: str) -> Path | None:
        """A compiled build that some worker has shared under this hex key, as a local file."""

    def share_build(self, tenant: str, key: str, path: Path) -> None: ...
