"""An input that is rewritten between two readings, or during one."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from graphmill.files import arrays, snapshots
from graphmill.files.media import MediaFiles
from graphmill.files.readers import open_source
from graphmill.files.snapshots import InputChanged

ROWS = 5000
WRITERS = {
    "csv": lambda path, n: path.write_text("x\n" + f"{n}000\n" * ROWS),
    "txt": lambda path, n: path.write_text(f"{n}000\n" * ROWS),
    "jsonl": lambda path, n: path.write_text(f'{{"x": {n}}}\n' * ROWS),
    "json": lambda path, n: path.write_text("[" + ",".join([f'{{"x": {n:20}}}'] * ROWS) + "]"),
    "npy": lambda path, n: np.save(path, np.full(ROWS, n)),
    "npz": lambda path, n: np.savez(path, x=np.full(ROWS, n)),
    "safetensors": lambda path, n: save_file({"x": np.full(ROWS, n)}, path),
    "parquet": lambda path, n: pq.write_table(pa.table({"x": [n] * ROWS}), path, 500),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(snapshots, "BLOCK_BYTES", 64)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 64)


def table_of(source):
    data = source.read()
    return data.table(list(data.arrays)) if isinstance(data, arrays.Arrays) else data


@pytest.mark.parametrize("suffix", WRITERS)
def test_rewritten_file_gives_no_new_row_even_with_its_size_and_time_kept(tmp_path, suffix):
    path, other = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    WRITERS[suffix](path, 1)
    WRITERS[suffix](other, 2)
    with open_source(str(path)) as source:
        rows, before = table_of(source).rows(), path.stat()
        source.fingerprint()
        seen = [next(rows)]
        path.write_bytes(other.read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(InputChanged, match=f"a.{suffix} changed while it was being read"):
            seen.extend(rows)
    assert all(row.values == seen[0].values for row in seen)


@pytest.mark.parametrize("change", [lambda path: path.write_text("x\n"), os.remove])
def test_file_that_is_emptied_or_removed_is_not_taken_for_a_shorter_one(tmp_path, change):
    WRITERS["csv"](path := tmp_path / "a.csv", 1)
    with open_source(str(path)) as source:
        table = source.read()
        change(path)
        with pytest.raises(InputChanged):
            list(table.rows())


def test_file_that_grows_is_refused_until_it_has_been_read_once(tmp_path):
    (path := tmp_path / "a.txt").write_text("one\n")
    with open_source(str(path)) as early, open_source(str(path)) as source:
        table = source.read()
        assert not source.is_outdated()
        path.write_text("one\ntwo\n")
        assert [row.values["text"] for row in table.rows()] == ["one"]
        assert source.is_outdated()
        with pytest.raises(InputChanged):
            early.read()


def test_folder_keeps_its_rows_and_notices_a_replaced_image(tmp_path):
    for name in ("b.png", "c.png"):
        (tmp_path / name).write_text("old")
    with open_source(str(tmp_path)) as source:
        table = source.read()
    files = MediaFiles(tmp_path, names := ["b.png", "c.png"])
    (tmp_path / "a.png").touch()
    assert [row.values["path"] for row in table.rows()] == names
    assert MediaFiles(tmp_path, names).digest() == files.digest()
    with pytest.raises(InputChanged, match=r"c\.png changed"), files.unchanged("c.png") as path:
        path.write_text("newer")
    assert MediaFiles(tmp_path, names).digest() != files.digest()
