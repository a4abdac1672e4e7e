"""Blobs on the worker's own disk, by tenant and hash. The least recently used make way."""

import fcntl
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from graphmill_models import tensors
from graphmill_models.tensors import Digest

_TRIM_TO = 0.9
"""Trimming lists every file, so it frees some room to spare."""

log = logging.getLogger(__name__)


class BlobCache:
    """The processes of one box share a folder, and its limit. A failing disk costs only speed."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._files, self._limit = folder / "blobs", limit
        self._ledger_path = folder / "blobs.size"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(OSError), self._ledger() as ledger:
            _note(ledger, self._trim(limit))

    def path(self, tenant: str, digest: Digest) -> Path:
        return self._files / f"{tenant}.{digest}"

    def get(self, tenant: str, digest: Digest) -> bytearray | None:
        path = self.path(tenant, digest)
        try:
            with path.open("rb") as file:
                data = bytearray(os.fstat(file.fileno()).st_size)
                file.readinto(data)
            if tensors.digest(memoryview(data)) == digest:
                os.utime(path)
                return data
            log.warning("dropping the damaged file %s", path)
            path.unlink()
        except OSError:
            pass
        return None

    def put(self, tenant: str, digest: Digest, data: bytearray) -> None:
        if len(data) > self._limit:
            return
        try:
            with self._ledger() as ledger:
                used = int.from_bytes(ledger.read())
                if used + len(data) > self._limit:
                    used = self._trim(int(self._limit * _TRIM_TO) - len(data))
                _note(ledger, used + len(data))
                self._write(self.path(tenant, digest), data)
        except OSError as error:
            log.warning("cannot cache a blob: %s", error)

    def _write(self, path: Path, data: bytearray) -> None:
        descriptor, draft = tempfile.mkstemp(dir=self._files)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise

    def _trim(self, target: int) -> int:
        """Removes files until at most `target` bytes are left, and says how many are."""
        files = []
        for entry in os.scandir(self._files):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, Path(entry)))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    @contextmanager
    def _ledger(self) -> Iterator[BinaryIO]:
        """The locked count of bytes in use. It errs high, until the next trim corrects it."""
        self._files.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(self._ledger_path, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger


def _note(ledger: BinaryIO, used: int) -> None:
    ledger.seek(0)
    ledger.write(used.to_bytes(8))
