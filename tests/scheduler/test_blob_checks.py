import asyncio

from graphmill_models.tensors import digest
from graphmill_scheduler.storage import checks
from graphmill_scheduler.storage.objects import Folder
from graphmill_scheduler.tenants.blobs import Blob


class HeldFolder(Folder):
    """Reading `slow` waits until it is let go."""

    def __init__(self, root):
        super().__init__(root)
        self.opened, self.go = [], asyncio.Event()

    async def open(self, location):
        self.opened.append(location)
        if location == "slow":
            await self.go.wait()
        return await super().open(location)


def test_a_check_that_outlasts_a_request_is_joined_by_the_next_and_used_once(tmp_path, monkeypatch):
    (tmp_path / "slow").write_bytes(b"good")
    stored = [Blob("slow", "t", digest(b"good"), 4)]

    async def main():
        checker = checks.Checker(folder := HeldFolder(tmp_path), "mark")
        with monkeypatch.context() as hurried:
            hurried.setattr(checks, "PATIENCE_SECONDS", 0.01)
            assert await checker.check(stored) == []
        folder.go.set()
        assert await checker.check(stored) == [None]
        assert folder.opened == ["slow"]
        (tmp_path / "slow").write_bytes(b"g00d")
        assert (await checker.check(stored))[0].certain

    asyncio.run(main())
