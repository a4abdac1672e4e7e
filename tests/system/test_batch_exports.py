"""`graphmill run` and `submit` with a user's own .pt2, against plain PyTorch."""

import io
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.exported import Function
from tests.system.batches import BATCH, command, read_csv, save_export

X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
ROWS = {0: BATCH}


@pytest.fixture(autouse=True)
def workplace(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_URL", cluster.url)
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    """Its path, and its answers for X."""
    torch.manual_seed(0)
    model, path = torch.nn.Linear(3, 2), tmp_path_factory.mktemp("linear") / "model.pt2"
    save_export(path, model, torch.ones(2, 3), dynamic=[ROWS])
    return path, model(torch.from_numpy(X)).detach().numpy()


def assert_close(got, expected):
    np.testing.assert_allclose(np.array(got, float), expected, atol=1e-5)


def test_arrays_run_in_order_beside_the_files_other_arrays(linear, client):
    np.savez("in.npz", features=X.astype(np.float64), ids=np.arange(10), about=np.array("a note"))
    before = len(client.sessions())
    outcome = command("run", linear[0], "in.npz", "-o", "out.npz")
    assert (outcome.status, outcome.out) == (0, ""), outcome.err
    out = np.load("out.npz")
    assert list(out) == ["ids", "output"]
    assert out["ids"].tolist() == list(range(10))
    assert out["output"].dtype == np.float32
    assert_close(out["output"], linear[1])
    assert len(client.sessions()) == before


@pytest.mark.parametrize(
    ("function", "example", "dynamic", "inputs"),
    [
        pytest.param(lambda _, x: x * 2, [X[:4]], None, [X], id="fixed batch, longer file"),
        pytest.param(lambda _, x: x * 2, [X[:4]], None, [X[:1]], id="fixed batch, shorter file"),
        pytest.param(lambda _, x: x.softmax(0), [X], None, [X], id="fixed batch, exact file"),
        pytest.param(lambda _, x: x + 1, [X[0, 0]], None, [X[0, 0]], id="scalar"),
        pytest.param(lambda _, x: x + 1, [X[0, 0]], None, [X[:, 0]], id="a scalar a row"),
        pytest.param(lambda _, x: x.cumsum(-1), [X[0]], None, [X], id="no batch axis"),
        pytest.param(lambda _, x, y: x / y, [X, X[0, 0]], [ROWS], [X, X[1, 1]], id="and a scalar"),
        pytest.param(lambda _, x: x.sum(), [X[:2]], [ROWS], [X], id="reduction"),
        pytest.param(lambda _, x: x @ x.T, [X[:2]], [ROWS], [X], id="pairwise"),
        pytest.param(lambda _, x: x - x.mean(0), [X[:2]], [ROWS], [X], id="rows that mix"),
        pytest.param(lambda _, x: x.cumsum(0), [X[:2]], [ROWS], [X], id="rows that accumulate"),
        pytest.param(lambda _, x: x * 2, [X[:2]], [ROWS], [X[:0]], id="no rows"),
    ],
)
def test_every_kind_of_export_gives_pytorchs_answer(function, example, dynamic, inputs):
    model = Function(function)
    save_export("model.pt2", model, *map(torch.tensor, example), dynamic=dynamic)
    np.savez("in.npz", *inputs)
    outcome = command("run", "model.pt2", "in.npz", "-o", "out.npz")
    assert outcome.status == 0, outcome.err
    torch.testing.assert_close(
        torch.tensor(np.load("out.npz")["output"]), model(*map(torch.tensor, inputs))
    )


def test_row_that_fails_in_the_model_fails_alone():
    model = torch.nn.Embedding(5, 2)
    save_export("model.pt2", model, torch.zeros(2, dtype=torch.long), dynamic=[ROWS])
    save_file({"input": np.array([1, 99, 2, 3])}, "in.safetensors")
    outcome = command("run", "model.pt2", "in.safetensors", "-o", "out.safetensors")
    assert outcome.status == 1
    assert "1 of 4 rows failed. The first is row 2: " in outcome.err
    out = load_file("out.safetensors")
    assert_close(out["output"][[0, 2, 3]], model.weight.detach()[1:4])
    assert np.isnan(out["output"][1]).all()
    assert out["error"].any(1).tolist() == [False, True, False, False]


def looked_up(_, ids, scale):
    return torch.nn.functional.embedding(ids, torch.arange(10.0).view(5, 2)) * scale


@pytest.mark.parametrize(("dynamic", "options"), [(None, []), ([ROWS], ["--batch-size", 4])])
def test_row_that_fails_in_a_shared_job_fails_alone_even_when_detached(dynamic, options):
    model, scale = Function(looked_up), torch.tensor(2.0)
    save_export("model.pt2", model, torch.arange(4), scale, dynamic=dynamic)
    ids = np.array([0, 99, 2, 3, 4, 3, 2, 1, 77, 1, 88])
    np.savez("in.npz", ids, scale)
    name = command("run", "model.pt2", "in.npz", "--detach", *options).out.strip()
    outcome = command("result", name, "--wait", "--delete", "-o", "out.npz")
    assert outcome.status == 1
    assert "3 of 11 rows failed. The first is row 2: IndexError" in outcome.err
    out, good = np.load("out.npz"), ids < 5
    assert (out["error"] == "").tolist() == good.tolist()
    assert_close(out["output"][good], model(torch.tensor(ids[good]), scale))


def test_rows_that_mix_are_never_run_apart():
    model = Function(lambda _, ids: looked_up(_, ids, 1).softmax(0))
    save_export("model.pt2", model, torch.arange(4))
    np.save("in.npy", [0, 99, 2, 3, 4, 3, 2, 1])
    outcome = command("run", "model.pt2", "in.npy", "-o", "out.npz")
    assert "4 of 8 rows failed" in outcome.err
    assert_close(np.load("out.npz")["output"][4:], model(torch.tensor([4, 3, 2, 1])))


def test_csv_of_features_keeps_its_columns_and_marks_bad_numbers(linear):
    lines = [f"{n:03};{a};{b};{c};shop {n}" for n, (a, b, c) in enumerate(X[:3])]
    lines[1:1] = ["=odd;1,5;2;3", "gap;1;;3"]
    with open("in.csv", "w") as file:
        file.write("\n".join(["ID;a;b;c;remarks", *lines]))
    outcome = command("run", linear[0], "in.csv", "-o", "out.csv")
    assert outcome.status == 1
    rows = read_csv("out.csv")
    assert [row["ID"] for row in rows] == ["000", "'=odd", "gap", "001", "002"]
    assert rows[0]["b"] == f"{X[0, 1]}"
    assert "'a' must hold a number" in rows[1]["error"]
    assert rows[2]["error"] == "'b' is empty"
    assert_close([json.loads(row["output"]) for row in rows if not row["error"]], linear[1][:3])


def test_decimal_commas_are_read_and_an_unclear_one_takes_an_option(linear, tmp_path):
    lines = [";".join(map(str, row)).replace(".", ",") for row in X]
    (tmp_path / "in.csv").write_text("\n".join(["Sizes, March", "a;b;c", *lines, "1.000;0;0"]))
    unclear = command("run", linear[0], "in.csv", "-o", "out.csv")
    assert (unclear.status, "line 13: 'a' holds '1.000'" in unclear.err) == (1, True)
    assert_close([json.loads(row["output"]) for row in read_csv("out.csv")[:-1]], linear[1])
    assert command("run", linear[0], "in.csv", "--decimal", ",").status == 0


def test_bad_rows_keep_their_place_in_a_fixed_batch(monkeypatch):
    save_export("model.pt2", Function(lambda _, x: x * 2), torch.ones(2, 1))
    lines = '{"x": [1]}\n{"x": [2, 2]}\n{oops\n{"x": [4]}\n{"x": [5]}\n{"x": [6], "n": -1}\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    rows = list(map(json.loads, command("run", "model.pt2", "-").out.splitlines()))
    assert [row.get("output") for row in rows] == [[2], None, None, [8], [10], [12]]
    assert [bool(row.get("error")) for row in rows] == [False, True, True, False, False, False]
    assert rows[5] == {"x": [6], "n": -1, "output": [12]}


def test_parquet_keeps_its_types_and_a_column_that_has_our_name(linear):
    mine = {"output": pa.array(range(10), pa.int8()), "input": pa.array(list(X))}
    pq.write_table(pa.table(mine), "in.parquet")
    assert command("run", linear[0], "in.parquet", "-o", "out.parquet").status == 0
    out = pq.read_table("out.parquet")
    assert out.select(list(mine)).equals(pq.read_table("in.parquet"))
    assert_close(out["model_output"].to_pylist(), linear[1])


def test_table_gives_each_row_its_own_scalar(tmp_path):
    model = Function(lambda _, x, y: x * y)
    save_export("model.pt2", model, torch.ones(2, 2), torch.tensor(1.0), dynamic=[ROWS])
    (tmp_path / "in.csv").write_text(
        "x,y\n" + ",1\n" * 5 + '"[1, 2]",2\n"[1, 2]",\u22123\n', "utf-8"
    )
    command("run", "model.pt2", "in.csv", "-o", "out.csv")
    assert [row["output"] for row in read_csv("out.csv")[5:]] == ["[2.0, 4.0]", "[-3.0, -6.0]"]


@pytest.mark.parametrize("header", ["id,a,b", ",a,b", "a,b,label", "id,a,label"])
def test_index_or_label_is_never_taken_for_a_missing_feature(linear, tmp_path, header):
    (tmp_path / "in.csv").write_text(f"{header}\n1,2,3\n")
    outcome = command("run", linear[0], "in.csv")
    assert (outcome.status, outcome.out, "--column" in outcome.err) == (1, "", True)


def test_header_alone_gives_a_header_alone(linear, tmp_path):
    (tmp_path / "in.csv").write_text("f1,f2,f3,other\n")
    outcome = command("run", linear[0], "in.csv", "--column", "f*")
    assert (outcome.status, outcome.out) == (0, "f1,f2,f3,other,output\r\n")


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": X[:, :2]}, [], "in.npz does not fit the model: axis 1 of input 'input' must be 3"),
        ({"x": X.astype(int)}, [], "'x' in in.npz must have dtype float32; got int64"),
        ({"a": X, "b": X}, [], "but in.npz holds a [10, 3], b [10, 3]"),
        ({"x": X}, ["-o", "in.npz"], "the output in.npz is the input"),
        ({"x": X}, ["-o", "out.xlsx"], "cannot write out.xlsx"),
        ({"x": X}, ["-o", "absent/out.npz"], "cannot write absent/out.npz: the folder"),
    ],
)
def test_mistake_that_would_fail_every_row_is_one_refusal(linear, arrays, options, message):
    np.savez("in.npz", **arrays)
    outcome = command("run", linear[0], "in.npz", *options)
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err


def test_submitted_job_is_collected_by_its_id(linear, client):
    np.save("in.npy", X)
    job = command("submit", linear[0], "in.npy").out.strip()
    assert_close(json.loads(command("result", job, "--wait").out)["output"], linear[1])
    assert command("result", job, "-o", "out.npz").status == 0
    np.testing.assert_array_equal(np.load("out.npz")["output"], client.job(job).result()["output"])
    late = command("cancel", job)
    assert (late.status, "succeeded" in late.err) == (1, True)


def test_submit_takes_arrays_that_the_model_takes_only_in_parts():
    save_export("model.pt2", Function(lambda _, x: x * 2), torch.ones(4, 3))
    np.save("in.npy", X)
    name = command("submit", "model.pt2", "in.npy").out.strip()
    assert command("result", name, "--wait", "--delete", "-o", "out.npz").status == 0
    assert_close(np.load("out.npz")["output"], X * 2)


@pytest.mark.parametrize("verb", ["result", "cancel"])
@pytest.mark.parametrize("name", ["ffffffff", "nightly", "a/b"])
def test_unknown_id_is_named(verb, name):
    outcome = command(verb, name)
    assert outcome.status == 1
    assert f"no job or run called {name!r}" in outcome.err


def test_named_run_refuses_another_input_until_it_is_deleted(linear):
    np.save("in.npy", X)
    assert command("run", linear[0], "in.npy", "--detach", "--name", "weekly").out == "weekly\n"
    np.save("in.npy", X[:2])
    assert "another model, input" in command("run", linear[0], "in.npy", "--name", "weekly").err
    assert command("result", "weekly", "--wait", "--delete").out.count("\n") == 10
    assert command("run", linear[0], "in.npy", "--name", "weekly").out.count("\n") == 2
    assert command("cancel", "weekly", "--delete").status == 0


@pytest.mark.parametrize(
    ("function", "rows", "most"),
    [
        (lambda _, x: x.sum(1, keepdim=True).squeeze(), 9, 8),
        (lambda _, x: x.sum(1, keepdim=True).squeeze(), 1, 8),
        (lambda _, x: x[:, :1].squeeze(0), 3, 8),
        (lambda _, x: x[:, None].squeeze().softmax(1), 9, 8),
        (lambda _, x: (x[:, :1] * x.mean()).squeeze(), 5, 4),
    ],
    ids=["score", "one row", "axis 0", "fails alone", "mixes, with a last row over"],
)
def test_a_model_that_squeezes_gives_each_row_its_answer(function, rows, most):
    x, dynamic = torch.from_numpy(X[:rows]), [{0: torch.export.Dim("rows", max=most)}]
    save_export("model.pt2", Function(function), torch.ones(2, 3), dynamic=dynamic)
    np.save("in.npy", x)
    outcome = command("run", "model.pt2", "in.npy", "-o", "out.npz")
    assert outcome.status == 0, outcome.err
    if "depends on the other rows" in outcome.err:
        expected = torch.hstack([function(None, part) for part in x.split(most)])
    else:
        expected = function(None, x.repeat(2, 1))[:rows]
    assert (most == 4) == ("depends on the other rows" in outcome.err)
    torch.testing.assert_close(torch.from_numpy(np.load("out.npz")["output"]), expected)
