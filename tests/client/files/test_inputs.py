"""Several files, folders of shards and gzip, read as one input."""

import gzip
import io
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from graphmill.bulk.cells import notations_of
from graphmill.files.inputs import check_paths, open_input
from graphmill.files.media import MediaFiles
from graphmill.files.snapshots import InputChanged
from graphmill.files.writers import Destination
from graphmill_models.errors import InvalidInput

ONE, TWO = "id,text\n1,a\n", "id,text\n2,b\n"
ROWS = [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]
PACKED = gzip.compress(ONE.encode())


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, name)
        elif isinstance(content, dict):
            np.savez(name, **content)
        else:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(*names, format=None):
    with open_input(names, format) as source:
        return source.read()


def values(table):
    rows = [row.values for row in table.rows()]
    assert len(rows) == table.count
    return rows


def test_files_go_in_the_order_given_and_their_columns_by_name():
    save({"b.csv": PACKED, "a.csv.gz": "Text;ID\nb;2\n", "c.csv": "", "d.csv": "other\n"})
    assert values(read("c.csv", "b.csv", "d.csv", "a.csv.gz")) == ROWS


def test_a_folder_gives_its_shards_in_natural_order_without_markers():
    save({"d/part-2.csv.gz": PACKED, "d/part-10.csv": TWO, "d/README.md": "Hello"})
    save(dict.fromkeys(["d/_SUCCESS", "d/.part-2.csv.crc", "d/_temporary/part-3.csv"], TWO))
    table = read("d")
    assert values(table) == ROWS
    assert table.notices == ["d: skipped other files (1 .md, 1 .csv)"]


def test_format_picks_among_a_folders_files_and_names_those_with_no_suffix():
    save({"d/1.csv": ONE, "d/2.csv": TWO, "d/info.json": "{}", "d/plot.png": ""})
    save({"h/part-00000.gz": PACKED, "h/part-00001": TWO, "h/_SUCCESS": ""})
    assert values(read("d", format="csv")) == values(read("h", format="csv")) == ROWS
    assert values(read("d")) == [{"path": "plot.png"}]


def test_images_of_several_places_keep_their_paths():
    save(dict.fromkeys(["cats/_1.png", "dogs/_1.png", "x.jpg"], ""))
    table = read("dogs", "x.jpg", "cats")
    paths = [str(table.folder / row["path"]) for row in values(table)]
    assert (paths, table.of_media) == (["dogs/_1.png", "x.jpg", "cats/_1.png"], True)


def test_relative_paths_in_tables_of_several_folders_are_refused():
    save({"a/in.csv": "path\nx.png\n", "b/in.csv": "path\nx.png\n"})
    with pytest.raises(InvalidInput, match="several folders"):
        MediaFiles(read("a", "b").folder, ["x.png"])


def test_json_shards_may_have_other_keys():
    save({"a.jsonl": '{"a": 1}\n', "b.json": '[{"b": 2, "a": 3}]'})
    table = read("a.jsonl", "b.json")
    assert (table.columns, values(table)) == (["a", "b"], [{"a": 1}, {"a": 3, "b": 2}])


def test_parquet_shards_keep_the_types_on_which_they_agree():
    first = pa.table({"n": [1], "small": pa.array([1], pa.int8()), "late": [None]})
    save({"d/1.parquet": first, "d/2.parquet": first.set_column(0, "n", [[2.5]])})
    save({"3.parquet.gz": first.set_column(2, "late", [["x"]])})
    table = read("d", "3.parquet.gz")
    Destination.file(Path("out.parquet")).write_rows(table.columns, values(table), table.schema)
    out = pq.read_table("out.parquet")
    assert out.schema.types == [pa.float64(), pa.int8(), pa.string()]
    assert out.to_pydict() == {"n": [1, 2.5, 1], "small": [1] * 3, "late": [None, None, "x"]}


def test_arrays_are_joined_along_their_rows():
    save({"a.npz": {"x": np.ones((1, 2)), "id": ["a"], "scale": 2}})
    save({"b.npz": {"scale": 2, "id": ["long", "b"], "x": np.zeros((2, 2))}})
    joined = {name: lazy.whole().tolist() for name, lazy in read("a.npz", "b.npz").arrays.items()}
    assert joined == {"x": [[1, 1], [0, 0], [0, 0]], "id": ["a", "long", "b"], "scale": 2}


def test_gzip_is_read_from_an_array_and_from_a_pipe(monkeypatch):
    np.save("x.npy", np.arange(100_000))
    save({"y.npy.gz": gzip.compress(Path("x.npy").read_bytes(), 1)})
    assert read("y.npy.gz").arrays["input"].whole().tolist() == list(range(100_000))
    joined = io.BytesIO(PACKED + gzip.compress(TWO.encode()))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=joined))
    with open_input(["-"], wanted=["text"]) as source:
        assert values(source.read()) == ROWS


def seconds(unit):
    return pa.table({"t": pa.array([1], pa.duration(unit))})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"d/1.csv": ONE, "d/2.csv": "id,body\n2,b\n"}, "2.csv does not have the columns of d/1"),
        ({"d/1.csv": ONE, "d/2.csv": "2,b\n3,c\n"}, "2.csv does not have the columns of d/1"),
        ({"d/1.csv": ONE, "d/info.json": "{}"}, "holds csv and jsonl files.*--format"),
        ({"d/1.csv": ONE, "d/1.csv.gz": PACKED}, "would run twice"),
        ({"d/1.csv": ONE, "d/2.csv.zst": ""}, "2.csv.zst.*Unpack it"),
        ({"d/1.csv.gz": PACKED[:-4]}, "1.csv.gz is damaged or cut short"),
        ({"d/1.csv.gz": PACKED[:-8] + bytes(8)}, "1.csv.gz is damaged"),
        ({"d/1.npz.gz": PACKED}, "while it is gzipped"),
        ({"d/part-0": ONE, "d/_SUCCESS": ""}, "no files in a known format"),
        ({"d/1.parquet": seconds("s"), "d/_delta_log/0.json": ""}, "Delta table"),
        ({"d/1.parquet": seconds("s"), "d/2.parquet": seconds("ms")}, r"'t' is duration\[s\] in"),
        ({"d/1.npz": {"x": [[1]]}, "d/2.npz": {"x": [[1, 2]]}}, "cannot be joined to d/1.npz"),
        ({"d/1.npz": {"x": [1]}, "d/2.npz": {"x": [1.0]}}, "cannot be joined to d/1.npz"),
        ({"d/1.npz": {"x": [1], "t": 1}, "d/2.npz": {"x": [1], "t": 2}}, "scalar 't' differs"),
        ({f"d/{n}.npz": {"x": [1], "w": [1, 2]} for n in (1, 2)}, "no rows in common"),
    ],
)
def test_shards_that_do_not_line_up_are_refused(files, message):
    save(files)
    with pytest.raises(InvalidInput, match=message):
        read("d")


def test_files_of_two_formats_or_two_decimal_marks_are_refused():
    save({"a.csv": "id;x\n1;1,5\n", "b.csv": "id,x\n2,2.5\n", "c.txt": "x"})
    with pytest.raises(InvalidInput, match="one format"):
        read("a.csv", "c.txt")
    with pytest.raises(InvalidInput, match=r"a\.csv has decimal commas, and b\.csv has points"):
        notations_of(read("a.csv", "b.csv"), ["x"], None)


def test_an_output_never_replaces_or_joins_the_input():
    save({"d/1.csv": ONE, "photos/a.png": ""})
    for names, output in (
        (["d"], "d/1.csv"),
        (["d"], "d/new/o.npz"),
        (["-", "d/1.csv"], "d/1.csv"),
    ):
        with pytest.raises(InvalidInput, match="the output"):
            check_paths(names, None, Path(output))
    check_paths(["d"], None, Path("d/_scored.csv"))
    check_paths(["photos"], None, Path("photos/scored.csv"))


def test_a_shard_that_is_added_or_rewritten_shows():
    def fingerprint(files):
        save(files)
        with open_input(["d"]) as source:
            return source.fingerprint()

    first = fingerprint({"d/1.csv.gz": PACKED})
    assert fingerprint({"d/_SUCCESS": "", "d/_scored.csv": ONE}) == first
    assert len({first, fingerprint({"d/2.csv": TWO}), fingerprint({"d/2.csv": ONE})}) == 3
    table = read("d")
    save({"d/1.csv.gz": gzip.compress(TWO.encode())})
    with pytest.raises(InputChanged):
        values(table)
