"""Files of named arrays: .npy, .npz and safetensors. Rows lie along the first axis."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from graphmill.files.snapshots import FileSnapshot
from graphmill.files.tables import Row, Table, widened
from graphmill_models.arrays import Array, numpy_dtype, raw
from graphmill_models.errors import InvalidInput
from graphmill_models.limits import MIB
from graphmill_models.tensors import Shape

CHUNK_BYTES = MIB

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_SAFETENSORS_CODES = {name: code for code, name in _SAFETENSORS_DTYPES.items()}

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class LazyArray:
    """An array that arrives in pieces along its first axis. A scalar is one piece."""

    dtype: np.dtype[Any]
    shape: Shape
    chunks: Callable[[], Iterator[Array]]

    @classmethod
    def of(cls, array: Array) -> "LazyArray":
        return cls(array.dtype, array.shape, lambda: iter([array]))

    def whole(self) -> Array:
        chunks = list(self.chunks())
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


@dataclass(frozen=True)
class Arrays:
    name: str
    arrays: dict[str, LazyArray]
    notices: list[str] = field(default_factory=list)

    def rows_table(self) -> Table:
        """The rows of every array that is no scalar."""
        return self.table([name for name, array in self.arrays.items() if array.shape])

    def table(self, names: list[str]) -> Table:
        """The rows of these arrays, which must be equally long."""
        lengths = {self.arrays[name].shape[:1] for name in names}
        if len(lengths) != 1 or lengths == {()}:
            shapes = ", ".join(f"{name} {list(self.arrays[name].shape)}" for name in names)
            raise InvalidInput(
                f"{self.name}: expected arrays with the same number of rows; got {shapes}"
            )

        def rows() -> Iterator[Row]:
            columns = [(row for c in self.arrays[name].chunks() for row in c) for name in names]
            for cells in zip(*columns, strict=True):
                yield Row(dict(zip(names, cells, strict=True)))

        return Table(self.name, names, lengths.pop()[0], rows, notices=self.notices)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        raise InvalidInput(f"{name} is damaged, or is in another format: {error}") from None


def read_npy(snapshot: FileSnapshot) -> Arrays:
    return Arrays(
        snapshot.name, {"input": _npy_array(snapshot.name, snapshot.open, snapshot.length())}
    )


def read_npz(snapshot: FileSnapshot) -> Arrays:
    name = snapshot.name

    @contextmanager
    def member(info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with (
            snapshot.open() as whole,
            zipfile.ZipFile(whole) as archive,
            archive.open(info) as file,
        ):
            yield file

    with _reading(name), snapshot.open() as whole, zipfile.ZipFile(whole) as archive:
        members = {i.filename[:-4]: i for i in archive.infolist() if i.filename.endswith(".npy")}
    if not members:
        raise InvalidInput(f"{name} holds no arrays; expected a file that numpy.savez wrote")
    arrays = {
        key: _npy_array(f"{key!r} in {name}", partial(member, info), info.file_size)
        for key, info in members.items()
    }
    return Arrays(name, arrays)


def _npy_array(name: str, opener: Opener, size: int) -> LazyArray:
    with _reading(name), opener() as file:
        first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        start = file.tell()
    if dtype.kind in "OV":
        raise InvalidInput(
            f"{name} holds {'pickled objects' if dtype.hasobject else 'records or raw bytes'}; "
            "expected numbers or text. Use JSON Lines for rows of different lengths, "
            "and safetensors for bfloat16"
        )
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > size - start:
        raise InvalidInput(f"{name} is cut short: too few bytes for {dtype.name}{list(shape)}")
    if not column_major:
        return _stored(name, opener, start, dtype, shape)
    # No row of a column-major array is complete before the end of the file.
    transposed = _stored(name, opener, start, dtype, shape[::-1])
    return LazyArray(transposed.dtype, shape, lambda: iter([transposed.whole().T]))


def read_safetensors(snapshot: FileSnapshot) -> Arrays:
    name = snapshot.name
    # The library checks the header. It would map the values, which makes memory grow with them.
    with _reading(name), safe_open(snapshot.path, "numpy"), snapshot.open() as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    arrays = {}
    for key, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise InvalidInput(f"{key!r} in {name} has the unsupported dtype {entry['dtype']}")
        dtype = numpy_dtype(_SAFETENSORS_DTYPES[entry["dtype"]])
        offset = start + entry["data_offsets"][0]
        arrays[key] = _stored(name, snapshot.open, offset, dtype, tuple(entry["shape"]))
    if not arrays:
        raise InvalidInput(f"{name} holds no arrays")
    return Arrays(name, arrays)


def _stored(name: str, opener: Opener, start: int, dtype: np.dtype[Any], shape: Shape) -> LazyArray:
    native = dtype if dtype.isnative else dtype.newbyteorder()
    step = max(1, CHUNK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))

    def chunks() -> Iterator[Array]:
        count = shape[0] if shape else 1
        with _reading(name), opener() as file:
            file.seek(start)
            for row in range(0, max(count, 1), step):
                piece = (min(step, count - row), *shape[1:]) if shape else ()
                data = file.read(math.prod(piece) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(piece).astype(native, copy=False)

    return LazyArray(native, shape, chunks)


def write_npz(file: BinaryIO, arrays: Mapping[str, LazyArray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            dtype = widened(np.empty(0, array.dtype)).dtype
            header = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for chunk in array.chunks():
                    member.write(raw(widened(chunk)))


def write_safetensors(file: BinaryIO, arrays: Mapping[str, LazyArray]) -> None:
    # Widest items first, so that every array starts on a multiple of its item size.
    numeric = [(name, _as_numbers(array)) for name, array in arrays.items()]
    numeric.sort(key=lambda entry: -entry[1].dtype.itemsize)
    header, offset = {}, 0
    for name, array in numeric:
        if array.dtype.name not in _SAFETENSORS_CODES:
            raise InvalidInput(f"safetensors cannot hold {name!r}, a {array.dtype}; write a .npz")
        end = offset + math.prod(array.shape) * array.dtype.itemsize
        code = _SAFETENSORS_CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, array in numeric:
        for chunk in array.chunks():
            file.write(raw(chunk))


def _as_numbers(array: LazyArray) -> LazyArray:
    """safetensors has no text, so each string becomes a row of UTF-8 bytes, padded with zeros."""
    if array.dtype.kind != "U":
        return array
    width = max((np.char.encode(chunk).itemsize for chunk in array.chunks()), default=1)

    def chunks() -> Iterator[Array]:
        return (np.char.encode(chunk).astype(f"S{width}") for chunk in array.chunks())

    return LazyArray(np.dtype(np.uint8), (*array.shape, width), chunks)
