"""From a file's cells to the arrays that a model is given."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from graphmill.bulk.tensors import tensor_feed
from graphmill.files.readers import open_source
from graphmill_models.graph.signatures import Port, Signature, Size

BIG = 2**53 + 1


@pytest.fixture
def rows(tmp_path):
    """Each row's numbers, or its error, for a model that takes two of `dtype` a row."""

    def rows(name, content=None, dtype="float64", decimal=None):
        if content is not None:
            (tmp_path / name).write_text(content, "utf-8")
        port = Port(name="x", dtype=dtype, shape=("batch", 2))
        signature = Signature([port], [port], {"batch": Size(2)})
        with open_source(str(tmp_path / name)) as source:
            feed = tensor_feed(source.read(["x"]), signature, [], None, decimal)
            return [item.error or item.inputs["x"][0].tolist() for item in feed.items()]

    return rows


@pytest.mark.parametrize("first", [BIG, f"{BIG}.0", f"0{BIG}", "9.007199254740993e15"])
@pytest.mark.parametrize("second", ["7", "007", "7.0", "7e0"])
def test_large_integer_in_a_csv_stays_exact(rows, first, second):
    assert rows("a.csv", f"a,b\n{first},{second}\n", "int64") == [[BIG, 7]]


def test_large_integer_stays_exact_in_every_format(rows, tmp_path):
    assert rows("a.csv", f'x\n"[{BIG}, 7.0]"\n', "int64") == [[BIG, 7]]
    assert (
        rows("a.jsonl", f'{{"x": [{BIG}, 7.0]}}\n{{"x": [{BIG}.0, 7]}}', "int64") == [[BIG, 7]] * 2
    )
    assert rows("a.json", json.dumps([{"a": 2**64 - 1, "b": 1}]), "uint64") == [[2**64 - 1, 1]]
    pq.write_table(pa.table({"a": [BIG], "b": [7.0]}), tmp_path / "a.parquet")
    assert rows("a.parquet", dtype="int64") == [[BIG, 7]]


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        ("int64", 2**63),
        ("int64", 10**30),
        ("int64", f"{BIG}.5"),
        ("int64", "1.0000000000000000001"),
        ("int64", "1e999999999"),
        ("int32", "nan"),
        ("int32", 2**31),
        ("uint8", -1),
        ("bool", 2),
        ("float16", 70000),
        ("float32", "1e39"),
        ("float64", "1e999"),
        ("float64", "9" * 400),
    ],
    ids=lambda value: str(value)[:24],
)
def test_number_that_does_not_fit_fails_its_row_alone(rows, dtype, number):
    bad, good = rows("a.csv", f"a,b\n{number},1\n0,1\n", dtype)
    assert bad.startswith("line 2: input 'x'")
    assert dtype in bad
    assert good == [0, 1]


def test_float_input_takes_any_number_in_its_range(rows):
    assert rows("a.csv", f"a,b\n{10**30},-inf\ntrue,1e300\n") == [[1e30, -np.inf], [1, 1e300]]


def test_array_row_that_does_not_fit_fails_alone(rows, tmp_path):
    np.save(tmp_path / "a.npy", [[2**40, 1], [0, 1]])
    assert rows("a.npy", dtype="int32") == [
        f"input 'x' must fit in int32; got the value {2**40}",
        [0, 1],
    ]


@pytest.mark.parametrize(
    "content",
    [
        "a;b\n1234,5;-0,25\n1,125;3\n",
        "a;b\n1.234,5;\u22120,25\n1,125;3\n",
        "a\tb\n1\u202f234,5\t-2,5E-1\n1,125\t3,0\n",
        'a,b\n"1234,5","-0,25"\n"1,125",3\n',
        'a,b\n"1,234.5",-.25\n1.125,3\n',
        "a;b\n1'234.5;-0,25\n1.125;3\n",
        "1234,5;-0,25\n1,125;3\n",
    ],
)
def test_numbers_read_the_same_however_a_country_writes_them(rows, content):
    assert rows("a.csv", content) == [[1234.5, -0.25], [1.125, 3]]


@pytest.mark.parametrize(("cell", "other"), [("1,234", "2"), ("1,234", "2.5"), ("1.234", "2,5")])
def test_number_with_two_readings_needs_the_decimal_mark_named(rows, cell, other):
    (error,) = rows("a.csv", f"a;b\n{cell};{other}\n")
    assert error.startswith(f"line 2: 'a' holds '{cell}'")
    assert "--decimal" in error
    thousands, decimal = cell[1], {",": ".", ".": ","}[cell[1]]
    assert rows("a.csv", decimal=decimal)[0][0] == 1234
    assert rows("b.csv", f"a;b\n{cell};2\n", decimal=thousands) == [[1.234, 2]]
