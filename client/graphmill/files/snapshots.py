"""A file that gives the same bytes each time it is read, or else an error.

A run reads its input several times, over hours. Copying it first would need its size in free disk,
so each block's checksum is noted on the first reading and compared on every later one.
"""

import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from graphmill_models.errors import Conflict, InvalidInput

BLOCK_BYTES = 256 * 1024


class InputChanged(Conflict):
    """What was read so far cannot be joined to what is there now."""

    @classmethod
    def of(cls, name: object) -> "InputChanged":
        return cls(
            f"{name} changed while it was being read, so the rows would be a mix of old and new. "
            "Run the command again once nothing writes to it, or on a copy"
        )


class FileSnapshot:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self._stamp = _stamp(path.stat())
        self.size = self._stamp[0]
        self._checksums: dict[int, int] = {}

    def open(self) -> BinaryIO:
        try:
            return io.BufferedReader(_CheckedFile(self, self.path.open("rb", buffering=0)))
        except FileNotFoundError:
            raise InputChanged.of(self.name) from None

    def length(self) -> int:
        """Of what `open` gives."""
        with self.open() as file:
            return file.seek(0, os.SEEK_END)

    def is_gzipped(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(3) == b"\x1f\x8b\x08"

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self.open() as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    def is_outdated(self) -> bool:
        return self.path.exists() and _stamp(self.path.stat()) != self._stamp

    def block(self, file: io.FileIO, index: int) -> bytes:
        start = index * BLOCK_BYTES
        data = os.pread(file.fileno(), min(BLOCK_BYTES, self.size - start), start)
        # Times and sizes miss some changes, but they are all there is for a block not seen before.
        if index not in self._checksums and _stamp(os.fstat(file.fileno())) == self._stamp:
            self._checksums[index] = zlib.crc32(data)
        elif self._checksums.get(index) != zlib.crc32(data):
            raise InputChanged.of(self.name)
        return data


class GzipSnapshot(FileSnapshot):
    """Unpacked anew at each reading, so that it needs no disk."""

    def open(self) -> BinaryIO:
        return io.BufferedReader(_UnpackedFile(super().open(), self.name), BLOCK_BYTES)


def _stamp(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


class _CheckedFile(io.RawIOBase):
    def __init__(self, snapshot: FileSnapshot, file: io.FileIO) -> None:
        self._snapshot, self._file = snapshot, file
        self._position, self._index, self._block = 0, -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._snapshot.size)[whence] + offset
        self._position = self._file.seek(position)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._snapshot.size:
            return 0
        index, start = divmod(self._position, BLOCK_BYTES)
        if index != self._index:
            self._index, self._block = index, self._snapshot.block(self._file, index)
        data = memoryview(self._block)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


class _UnpackedFile(io.RawIOBase):
    def __init__(self, packed: BinaryIO, name: str) -> None:
        self._packed, self._name, self._file = packed, name, gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._naming_damage():
            return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._naming_damage():
            return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        self._packed.close()
        super().close()

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InvalidInput(f"{self._name} is damaged or cut short: {error}") from None
