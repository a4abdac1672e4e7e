import io
import json
import os
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from graphmill.files.readers import open_source
from graphmill.files.text import lines, objects
from graphmill_models.errors import InvalidInput, NotFound
from tests.client.files.tables import values

CLEAN = [{"id": "1", "text": "Good, cheap; fast"}, {"id": "2", "text": 'Très "mauvais"'}]
COMMAS = 'id,text\n1,"Good, cheap; fast"\n2,"Très ""mauvais"""\n'
SEMICOLONS = 'id;text\n1;"Good, cheap; fast"\n2;"Très ""mauvais"""\n'


@pytest.mark.parametrize("wanted", [(), ("text",)])
@pytest.mark.parametrize(
    "content",
    [
        COMMAS,
        SEMICOLONS,
        "\ufeff" + COMMAS,
        COMMAS.replace("\n", "\r\n"),
        COMMAS.replace("\n", "\r"),
        COMMAS.replace("\n", "\n\n"),
        COMMAS.replace("\n", ",,\n") + ",,,\n",
        COMMAS.rstrip(),
        "\n\n" + COMMAS + " \n",
        "sep=;\n" + SEMICOLONS,
        "Spring reviews\n" + COMMAS,
        "Spring reviews,\n,\n" + COMMAS,
        "Reviews, spring, by shop\n" + SEMICOLONS,
        "Reviews, March\n" + COMMAS,
        "Reviews, March 3, 2024\nBy Ann, on Monday\n" + COMMAS,
        "Reviews,March\n\n" + COMMAS,
        "Reviews, March\n" + SEMICOLONS,
        "Reviews; March\n" + SEMICOLONS,
        "```csv\n" + COMMAS + "```\n",
        "# exported by the shop, in May\n" + COMMAS,
        'id, text\n1, "Good, cheap; fast"\n2, "Très ""mauvais"""\n',
        'id|text\n1|Good, cheap; fast\n2|Très "mauvais"\n',
        'id\ttext\n1\tGood, cheap; fast\n2\tTrès "mauvais"\n',
        COMMAS.replace("\n2,", "\n\ufeffid,text\n2,"),
    ],
)
def test_csv_as_people_save_it_gives_the_clean_rows(read, content, wanted):
    assert values(read("a.csv", content, wanted)) == CLEAN


def test_skipped_title_is_reported(read):
    assert "above line 2" in read("a.csv", "Spring reviews\n" + COMMAS).notices[0]
    assert read("a.csv", "\nsep=,\n" + COMMAS).notices == []


@pytest.mark.parametrize(
    ("title", "wanted"),
    [
        ("Reviews, March", ["text"]),
        ("Reviews,March", ["text"]),
        ("Reviews,March,by shop", ["text"]),
        ("Reviews, March", ["review", "text"]),
        ("Review, March", ["review", "text"]),
        ("Review", ["review", "text"]),
    ],
)
def test_title_above_columns_of_words_is_told_by_the_wanted_name(read, title, wanted):
    table = read("a.csv", f"{title}\nname,text\nann,good\nbob,bad\n", wanted)
    assert values(table) == [{"name": "ann", "text": "good"}, {"name": "bob", "text": "bad"}]


@pytest.mark.parametrize(
    "content",
    [
        "kind,summary\ncomment,good\nquestion,bad\n",
        "id,kind\n1,comment\n2,other\n",
        "id,kind\nnone,comment\n2,comment\n",
        "length,weight\ncm,kg\n1,2\n",
        "name, summary\nann,good\nbob,bad\n",
    ],
)
def test_header_is_never_taken_for_a_title(read, content):
    table = read("a.csv", content, ["text", "comment"])
    assert (table.count, table.notices) == (2, [])


@pytest.mark.parametrize(
    ("above", "columns"),
    [
        ("a;b\n", ["a", "b"]),
        ("Sizes, March\na;b\n", ["a", "b"]),
        ("a, cm;b, kg\n", ["a, cm", "b, kg"]),
        ("", ["column_1", "column_2"]),
    ],
)
def test_decimal_commas_are_not_taken_for_delimiters(read, above, columns):
    table = read("a.csv", f"{above}1.000,5;2,5\n3,5;4,5\n")
    assert table.columns == columns
    assert [list(row.values()) for row in values(table)] == [["1.000,5", "2,5"], ["3,5", "4,5"]]


def test_column_is_found_whatever_its_case_and_keeps_its_spelling(read):
    table = read("a.csv", "ID, Review Text \n1,good\n")
    assert table.column("review_text") == "Review Text"
    with pytest.raises(InvalidInput, match="no column 'body'; its columns are 'ID', 'Review Text'"):
        table.column("body")


def test_unnamed_and_repeated_columns_are_all_kept(read):
    assert values(read("a.csv", ",a,a\n0,x,y\n")) == [{"column_1": "0", "a": "x", "a_3": "y"}]


def test_first_row_of_numbers_is_data_unless_it_counts_the_columns(read):
    assert read("a.csv", "0.5,1\n2,3\n").count == 2
    assert read("a.csv", "nan,\u22121\n2,3\n").count == 2
    assert read("a.csv", "0,1\n2,3\n").count == 1
    assert "add a header" in read("a.csv", "5.1,3.5,setosa\n4.9,3.1,setosa\n").notices[0]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_lone_columns_empty_cell_keeps_its_row(read, name):
    table = read(name, 'text\n""\ngood\n\n""\n" "\n')
    assert [row["text"] for row in values(table)] == ["", "good", "", " "]


def test_single_column_keeps_its_unquoted_commas(read):
    table = read("a.csv", "text\ngood, cheap\nbad; dear, slow\n", ["text"])
    assert values(table) == [{"text": "good, cheap"}, {"text": "bad; dear, slow"}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_refused_until_named(read, encoding):
    with pytest.raises(InvalidInput, match="--encoding"):
        read("a.csv", COMMAS.encode(encoding))
    assert values(read("a.csv", encoding=encoding)) == CLEAN


def test_json_lines_gather_their_columns_and_keep_bad_lines(read):
    texts = ['{"a": 1}', "", "{oops", "[1]", '{"a": "\\ud83d"}', "[" * 9999, f'{{"b": {10**30}}}']
    table = read("a.jsonl", "\ufeff" + "\r\n".join(texts))
    rows = list(table.rows())
    assert (table.columns, table.count) == (["a", "b"], 6)
    assert [row.error and row.error[:6] for row in rows[1:5]] == [f"line {n}" for n in (3, 4, 5, 6)]
    assert rows[5].values == {"b": str(10**30)}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("chunk", [1, 7, 50, 4096])
def test_json_array_gives_its_objects_wherever_a_chunk_ends(read, monkeypatch, indent, chunk):
    monkeypatch.setattr(objects, "CHUNK_CHARACTERS", chunk)
    rows = [{"n": -1.5e-7 * n, "text": 'é😀"], ' * n, "more": [None, True, {}]} for n in range(20)]
    assert values(read("a.json", "\ufeff" + json.dumps(rows, indent=indent) + "\r\n")) == rows


def test_json_arrays_other_values_keep_their_place(read):
    rows = list(read("a.json", '[{"a": 1},\n12.5,\n{"a": 2}]').rows())
    assert [row.error for row in rows] == [None, "line 2 is not a JSON object: 12.5", None]


def test_json_array_is_read_in_flat_memory(read, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a" * 10_000}] * 1000))
    tracemalloc.start()
    count = read("a.json").count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < 2 << 20


@pytest.mark.parametrize("name", ["a.json", "a.txt", "a.csv"])
def test_row_past_the_limit_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(lines, "LINE_CHARACTERS", 1000)
    with pytest.raises(InvalidInput, match=r"line 2.* more than 1,000 characters"):
        read(name, '[\n{"a": "' + "a" * 10**6)


def test_json_number_that_a_float_would_change_keeps_its_digits(read):
    (row,) = values(read("a.jsonl", '{"a": [9007199254740993.0, 9007199254740993.5, 1e999, 1e22]}'))
    assert row["a"] == [9007199254740993, "9007199254740993.5", "1e999", 1e22]


def test_text_gives_a_row_for_each_line_that_is_not_blank(read):
    assert values(read("a.txt", "a, b\r\n\r\nc\u2028d")) == [{"text": "a, b"}, {"text": "c\u2028d"}]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (SEMICOLONS, CLEAN),
        ("Reviews, March\n" + COMMAS, CLEAN),
        ('{"a": 1}\n', [{"a": 1}]),
        ('[\n  {"a": 1}\n]', [{"a": 1}]),
        ("so, so\n", [{"text": "so, so"}]),
        ("[ad] hi\nwell, text\n", [{"text": "[ad] hi"}, {"text": "well, text"}]),
    ],
)
def test_standard_input_is_told_apart_by_how_it_opens(monkeypatch, content, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    with open_source("-", wanted=["text"]) as source:
        assert values(source.read(["text"])) == expected


def test_folder_lists_its_images_in_order_and_notices_a_change(tmp_path):
    for name in ("b.PNG", "a.jpg", "cats/c.webp", "notes.txt", "._a.jpg", ".git/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with open_source(str(tmp_path)) as source:
        assert [row["path"] for row in values(source.read())] == ["a.jpg", "b.PNG", "cats/c.webp"]
        assert "skipped other files (1 .txt)" in source.read().notices[0]
        before = source.fingerprint()
        (tmp_path / "scored.csv").touch()
        assert source.fingerprint() == before
        os.utime(tmp_path / "a.jpg", (1, 1))
        assert source.fingerprint() != before


ARRAYS = {
    "plain": np.arange(12, dtype=np.float32).reshape(4, 3),
    "column_major": np.asfortranarray(np.arange(24).reshape(4, 3, 2)),
    "big_endian": np.arange(4, dtype=">i4"),
    "text": np.array(["a", "bé", "", "d"]),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), bool),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_gives_every_kind_of_array(read, tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    file = read("a.npz")
    for name, expected in ARRAYS.items():
        native = expected.astype(expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(file.arrays[name].whole(), native, strict=True)
    assert values(file.table(["big_endian", "text"]))[1] == {"big_endian": 1, "text": "bé"}
    with pytest.raises(InvalidInput, match=r"same number of rows; got plain \[4, 3\], empty"):
        file.table(["plain", "empty"])


def test_safetensors_keeps_bfloat16(read, tmp_path):
    arrays = {"x": np.arange(6).reshape(3, 2).astype(ml_dtypes.bfloat16), "n": np.array(7)}
    save_file(arrays, tmp_path / "a.safetensors", {"made": "here"})
    for name, array in read("a.safetensors").arrays.items():
        np.testing.assert_array_equal(array.whole(), arrays[name], strict=True)


def test_large_array_is_read_in_flat_memory(read, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.ones((4000, 4000), np.float32))
    tracemalloc.start()
    total = sum(row.values["x"].sum() for row in read("a.npz").table(["x"]).rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 16_000_000
    assert peak < 8 << 20


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def zip_bytes(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", npy_bytes(np.array([{}])), "pickled objects"),
        ("a.npy", npy_bytes(np.ones(100))[:-8], "cut short"),
        ("a.npy", b"id,text", "damaged, or is in another format"),
        ("a.npz", zip_bytes("x.npy", npy_bytes(np.ones(9)))[:-30], "damaged"),
        ("a.npz", zip_bytes("data.pkl", b""), "holds no arrays"),
        ("a.safetensors", b"\xff" * 64, "damaged"),
        ("a.parquet", b"id,text", "as Parquet"),
        ("a.json", b'{\n"rows": [{"a": 1}]\n}', "indented object; expected an array of objects"),
        ("a.json", b'[\n{"a": 1},\n{"a": 2', "line 3: .* got the end of the file"),
        ("a.json", b'[{"a": 1}\n{"a": 2}]', "line 2: expected a comma .* got '{.a.: 2}]'"),
        ("a.json", b'[{"a": 1}]\n[{"a": 2}]', "line 2: expected nothing after the array"),
        ("a.json", b"[" * 9999, "nested too deeply"),
        ("a.jsonl", b"id,text", "no JSON object with keys: line 1"),
        ("a.xlsx", b"", "Save the sheet as CSV"),
        ("a", b"", "--format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(name, content)


def test_missing_input_is_not_found(read):
    with pytest.raises(NotFound, match=r"absent\.csv does not exist"):
        read("absent.csv")
