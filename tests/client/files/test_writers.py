import csv
import datetime
import json
import tracemalloc
from decimal import Decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from graphmill.files import spool
from graphmill.files.readers import open_source
from graphmill.files.tables import pack, unpack
from graphmill.files.writers import FORMATS, Destination, atomically
from graphmill_models.errors import InvalidInput

COLUMNS = ["id", "vector", "error"]
ROWS = [
    {"id": 1, "error": "né"},
    {"id": 2, "vector": np.array([0.1, -2], np.float32)},
    {"id": 3, "vector": np.array([3, 4], np.float32)},
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "CHUNK_ROWS", 1)

    def write(name, columns, rows, schema=""):
        Destination.file(tmp_path / name).write_rows(columns, iter(rows), schema)
        return tmp_path / name

    return write


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_text_formats_hold_vectors_as_json(write):
    assert cells(write("a.csv", COLUMNS, ROWS))[1:3] == [["1", "", "né"], ["2", "[0.1, -2.0]", ""]]
    lines = write("a.jsonl", COLUMNS, ROWS).read_text("utf-8").splitlines()
    assert list(map(json.loads, lines))[:2] == [ROWS[0], {"id": 2, "vector": [0.1, -2]}]


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "-1+1", "\uff1d1", "-1\n=2"]
)
def test_text_never_becomes_a_formula(write, text):
    assert cells(write("a.csv", [text], [{text: text}])) == [["'" + text]] * 2


@pytest.mark.parametrize("number", ["-1.5", "+3", "-1e-05", "-0,5", -1.5, -7, np.float32(-0.1)])
def test_numbers_stay_numbers(write, number):
    assert cells(write("a.csv", ["n"], [{"n": number}]))[1] == [str(number)]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
@settings(derandomize=True, max_examples=40, deadline=None)
@given(texts=st.lists(st.text(' ,;\t|"\r\né#'), min_size=1, max_size=4))
def test_written_text_reads_back_unchanged(tmp_path_factory, suffix, texts):
    path = tmp_path_factory.mktemp("round") / f"a.{suffix}"
    rows = [{"id": str(index), "text": "a" + text} for index, text in enumerate(texts)]
    Destination.file(path).write_rows(["id", "text"], rows)
    with open_source(str(path)) as source:
        assert [row.values for row in source.read().rows()] == rows


def test_array_formats_fill_a_failed_row_with_nan(write):
    vectors = np.array([[np.nan, np.nan], [0.1, -2], [3, 4]], np.float32)
    npz = np.load(write("a.npz", COLUMNS, ROWS))
    tensors = load_file(write("a.safetensors", COLUMNS, ROWS))
    for arrays in (npz, tensors):
        np.testing.assert_array_equal(arrays["vector"], vectors, strict=True)
        assert arrays["id"].tolist() == [1, 2, 3]
    assert npz["error"].tolist() == ["né", "", ""]
    assert [bytes(row).rstrip(b"\0").decode() for row in tensors["error"]] == ["né", "", ""]


def test_bfloat16_is_kept_or_widened_exactly(write):
    rows = [unpack(pack({"x": np.array([1.5, -3], ml_dtypes.bfloat16)}))]
    assert load_file(write("a.safetensors", ["x"], rows))["x"].dtype == ml_dtypes.bfloat16
    assert np.load(write("a.npz", ["x"], rows))["x"].tolist() == [[1.5, -3]]
    assert pq.read_table(write("a.parquet", ["x"], rows))["x"].to_pylist() == [[1.5, -3]]


def test_rows_of_different_shapes_need_a_table(write):
    rows = [{"x": np.ones(2)}, {"x": np.ones(3)}]
    with pytest.raises(InvalidInput, match=r"\[2\] and \[3\]. Write .jsonl or .parquet"):
        write("a.npz", ["x"], rows)
    assert pq.read_table(write("a.parquet", ["x"], rows))["x"].to_pylist() == [[1] * 2, [1] * 3]


def test_parquet_types_are_inferred_from_every_row(write):
    rows = [
        {"late": None, "wider": 1, "mixed": 1, "found": [], "hollow": {}},
        {"late": "a", "wider": 1.5, "mixed": "b", "found": [{"word": "c"}], "hollow": {}},
    ]
    table = pq.read_table(write("a.parquet", list(rows[0]), rows))
    assert table.to_pylist() == [
        {**rows[0], "mixed": "1", "hollow": "{}"},
        {**rows[1], "hollow": "{}"},
    ]
    vectors = pq.read_table(write("b.parquet", COLUMNS, ROWS))["vector"]
    assert vectors.type.value_type == pa.float32()


@pytest.mark.parametrize("chunk", [1, 8])
def test_large_integer_beside_a_float_keeps_its_digits(write, monkeypatch, chunk):
    monkeypatch.setattr(spool, "CHUNK_ROWS", chunk)
    big = 2**53 + 1
    columns = {
        "whole": [big, 7.0],
        "fraction": [0.5, big],
        "hash": [2**64 - 1, 1],
        "signed": [2**64 - 1, -1],
        "list": [[big, 7.0], [1, 2]],
        "small": [1, 0.5],
    }
    rows = [{name: column[n] for name, column in columns.items()} for n in range(2)]
    npz = np.load(write("a.npz", list(columns), rows))
    parquet = pq.read_table(write("a.parquet", list(columns), rows)).to_pydict()
    for written in ({name: npz[name].tolist() for name in npz}, parquet):
        for name, column in columns.items():
            assert [json.loads(str(cell)) for cell in written[name]] == column
    assert [npz[name].dtype for name in ("whole", "hash", "small")] == ["i8", "u8", "f8"]


def test_parquet_columns_keep_their_types_and_values(write, tmp_path):
    day = datetime.date(2024, 2, 29)
    columns = {
        "small": (7, pa.int8()),
        "half": (np.float16(1.5), pa.float16()),
        "when": (1_700_000_000_123_456_789, pa.timestamp("ns", "UTC")),
        "naive": (1_700_000_000_123, pa.timestamp("ms")),
        "time": (datetime.time(1, 2, 3), pa.time64("us")),
        "span": (5, pa.duration("ms")),
        "price": (Decimal("1.10"), pa.decimal128(5, 2)),
        "kind": ("a", pa.dictionary(pa.int32(), pa.string())),
        "blob": (b"\0\xff", pa.binary()),
        "uuid": (b"0123456789abcdef", pa.uuid()),
        "days": ([day], pa.list_(pa.date32())),
        "pair": ([1, 2], pa.list_(pa.float32(), 2)),
        "record": ({"day": day}, pa.struct([("day", pa.date32())])),
        "map": ([("a", 1)], pa.map_(pa.string(), pa.int32())),
    }
    arrays = {name: pa.array([value, None], kind) for name, (value, kind) in columns.items()}
    if int(pa.__version__.partition(".")[0]) < 26:  # It cannot read back a null of this type.
        arrays["pair"] = arrays["pair"].take([0, 0])
    pq.write_table(pa.table(arrays), tmp_path / "in.parquet")
    with open_source(str(tmp_path / "in.parquet")) as source:
        table = source.read()
        rows = [unpack(pack(row.values)) for row in table.rows()]
    written = write("out.parquet", table.columns, rows, table.schema)
    got, expected = (pq.read_table(path) for path in (written, tmp_path / "in.parquet"))
    assert got.combine_chunks().equals(expected.combine_chunks())
    assert cells(write("out.csv", ["days", "price"], rows))[1] == ['["2024-02-29"]', "1.10"]


def test_whole_arrays_are_written_as_they_are(tmp_path):
    arrays = {"loss": np.array(0.5, np.float32), "empty": np.zeros((0, 2)), "n": np.arange(3)}
    for name, load in (("a.npz", np.load), ("a.safetensors", load_file)):
        Destination.file(tmp_path / name).write_arrays(arrays)
        for key, expected in arrays.items():
            np.testing.assert_array_equal(load(tmp_path / name)[key], expected, strict=True)
    Destination.file(tmp_path / "a.csv").write_arrays(arrays)
    assert cells(tmp_path / "a.csv")[1:] == [["0.5", "[]", "[0, 1, 2]"]]
    Destination.file(tmp_path / "a.parquet").write_arrays({"n": arrays["n"]})
    assert pq.read_table(tmp_path / "a.parquet")["n"].to_pylist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", FORMATS)
def test_interrupted_write_leaves_the_old_file_and_nothing_else(write, tmp_path, suffix):
    def rows():
        yield from ROWS
        raise KeyboardInterrupt

    (tmp_path / f"a.{suffix}").write_text("old")
    (tmp_path / f".a.{suffix}.99999999.partial").write_text("from a writer that was killed")
    with pytest.raises(KeyboardInterrupt):
        write(f"a.{suffix}", COLUMNS, rows())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        (f"a.{suffix}", "old")
    ]


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_large_output_is_written_in_flat_memory(tmp_path, suffix):
    rows = ({"x": np.ones(25_000, np.float32)} for _ in range(1000))
    tracemalloc.start()
    Destination.file(tmp_path / f"a.{suffix}").write_rows(["x"], rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tmp_path / f"a.{suffix}").stat().st_size > 100_000_000
    assert peak < 40_000_000


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "ends in .csv"), ("no/a.csv", "does not exist")]
)
def test_unwritable_destination_is_refused_up_front(tmp_path, name, message):
    with pytest.raises(InvalidInput, match=message):
        Destination.file(tmp_path / name)


def test_the_partial_file_never_shows(tmp_path):
    with pytest.raises(InvalidInput, match=r"no/a\.bin: "), atomically(tmp_path / "no/a.bin"):
        pass
    with atomically(longest := tmp_path / ("a" * 255)) as file:
        file.write(b"whole")
    assert longest.read_bytes() == b"whole"
