"""`graphmill run` and `submit` with shards, priorities, precisions and the user's functions."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.system.batches import BATCH, command, read_csv, save_export

TEXTS = ["aab", "b", "abc"]
COUNTS = torch.tensor([[2.0, 1, 0], [0, 1, 0], [1, 1, 1]])
CODEC = """
from pathlib import Path
import torch

def encode(row):
    print("looking at", row)
    assert row["text"] != "bad", "no good"
    return torch.tensor([[row["text"].count(c) for c in Path("letters").read_text()]]).float()

def decode(outputs, row):
    return {"id": row["id"] * 2, "first": outputs["output"][0]} | {f"is_{row['text']}": True}

def total(outputs):
    return outputs["output"].sum()

def broken(outputs):
    return outputs["logits"]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    module, path = torch.nn.Linear(3, 2), tmp_path_factory.mktemp("model") / "model.pt2"
    module.path = save_export(path, module, torch.ones(2, 3), dynamic=[{0: BATCH}])
    return module.requires_grad_(False)


@pytest.fixture(autouse=True)
def workplace(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_URL", cluster.url)
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODEC)
    Path("letters").write_text("abc")
    Path("in.csv").write_text("id,text\n" + "".join(f"{n},{t}\n" for n, t in enumerate(TEXTS)))
    np.save("in.npy", COUNTS)


def column(outcome, name):
    assert outcome.status == 0, outcome.err
    return torch.tensor([json.loads(line)[name] for line in outcome.out.splitlines()])


def test_shards_run_through_the_users_functions_and_a_bad_row_names_its_file(model):
    Path("d").mkdir()
    Path("d/part-9.csv.gz").write_bytes(gzip.compress(Path("in.csv").read_bytes()))
    Path("d/part-10.csv").write_text("text,id\nbad,3\n")
    functions = ("--encode", "mine.py:encode", "--decode", "mine.py:decode")
    outcome = command("run", model.path, "d", *functions, "-o", "out.csv")
    assert (outcome.status, outcome.out, "looking at" in outcome.err) == (1, "", True)
    *rows, bad = read_csv("out.csv")
    assert list(bad) == ["id", "text", "model_id", "first", "is_aab", "is_b", "is_abc", "error"]
    assert [row["model_id"] for row in rows] == ["00", "11", "22"]
    assert [float(row["first"]) for row in rows] == pytest.approx(model(COUNTS)[:, 0], abs=1e-6)
    assert bad["error"] == (
        "d/part-10.csv: line 2: mine.py:encode raised AssertionError at mine.py:7: no good"
    )


def test_a_run_resumes_only_if_its_rows_encode_as_before(model):
    def run(decode):
        Path("in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
        functions = ("--encode", "mine.py:encode", "--decode", f"mine.py:{decode}")
        return command("run", model.path, "in.jsonl", *functions)

    assert "cannot decode row 1: mine.py:broken raised KeyError" in run("broken").err
    mended = run("total")
    assert "3 rows are already done" in mended.err
    assert "anew" not in mended.err
    torch.testing.assert_close(column(mended, "answer"), model(COUNTS).sum(1))
    assert run("broken").status == 1
    Path("letters").write_text("cba")
    changed = run("total")
    assert "Starting anew" in changed.err
    torch.testing.assert_close(column(changed, "answer"), model(COUNTS.flip(1)).sum(1))


def test_another_precision_or_function_is_another_run(model, client):
    def detach(*options):
        return command("run", model.path, "in.npy", "in2.npy", "--detach", *options).out.strip()

    np.save("in2.npy", COUNTS + 1)
    Path("scaling.py").write_text("def f(row): return row['input'] * 1")
    names = [detach(), detach("--precision", "bf16", "--priority", "7")]
    names.append(detach("--encode", "scaling.py:f"))
    Path("scaling.py").write_text("def f(row): return row['input'] * 2")
    names.append(detach("--encode", "scaling.py:f"))
    assert detach("--precision", "exact", "--priority", "3") == names[0]
    entries = client.session(f"run-{names[1]}").group("rows").entries()
    assert {client.job(entry.id).info().priority for entry in entries} == {7}
    results = (command("result", name, "--wait", "--delete") for name in names)
    exact, lowered, same, doubled = (column(result, "output") for result in results)
    x = torch.cat([COUNTS, COUNTS + 1])
    torch.testing.assert_close([exact, same, doubled], [model(x), model(x), model(2 * x)])
    assert 1e-5 < (lowered - exact).abs().max() < 0.05


def test_submit_takes_the_options_and_result_decodes(model, client):
    options = ("--precision", "bf16", "--priority", "-2")
    jobs = [command("submit", model.path, "in.npy", *given).out.strip() for given in ((), options)]
    assert [client.job(job).info().priority for job in jobs] == [0, -2]
    Path("mine.py").rename("sums.py")  # Other tests have loaded a module of the first name.
    exact, lowered = (
        column(command("result", job, "--wait", "--decode", "sums:total"), "answer") for job in jobs
    )
    del sys.modules["sums"]
    torch.testing.assert_close(exact[0], model(COUNTS).sum())
    assert 1e-5 < abs(lowered - exact) < 0.05


def test_a_function_opens_the_images_of_a_folder(model):
    Path("photos").mkdir()
    Path("photos/a.png").write_bytes(bytes([2, 1, 0]))
    Path("pixels.py").write_text("def f(row): return list(open(row['path'], 'rb').read())")
    outcome = command("run", model.path, "photos", "--encode", "pixels.py:f")
    torch.testing.assert_close(column(outcome, "output"), model(COUNTS[:1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--encode", "mine.py"), "expected FILE.py:FUNCTION"),
        (("--encode", "gone.py:f"), "gone.py does not exist"),
        (("--encode", "gone:f"), "No module named 'gone'"),
        (("--encode", "mine.py:encoder"), "has no function 'encoder'"),
        (("--encode", "mine.py:decode"), "must take one argument"),
        (("--encode", "mine.py:total"), "each of the 3 rows tried. On the first, mine.py:total"),
        (("--encode", "builtins:str"), "what builtins:str gave does not fit"),
        (("--decode", "mine.py:total", "--detach"), "give --decode to `graphmill result`"),
        (("--precision", "int8"), "one of exact, bf16, fp16"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(model, options, message):
    outcome = command("run", model.path, "in.csv", *options)
    assert (outcome.status > 0, outcome.out) == (True, "")
    assert message in outcome.err
