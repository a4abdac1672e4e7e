"""`hf:` models through the whole system."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import transformers
from PIL import Image

from graphmill.bulk.runs import Run
from tests import pretrained
from tests.client.hf.tiny import MAX_LENGTH, TEXTS, save_bert, save_vit
from tests.system.batches import command, read_csv

REVIEWS = Path(__file__).parents[2] / "examples" / "reviews.csv"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def workplace(cluster, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_URL", cluster.url)
    monkeypatch.setenv("GRAPHMILL_CACHE", str(cache))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("classifier"))


def assert_scored(rows, expected):
    assert [row["label"] for row in rows] == [answer["label"] for answer in expected]
    scores = [answer["score"] for answer in expected]
    assert [float(row["score"]) for row in rows] == pytest.approx(scores, abs=1e-4)


@pytest.mark.slow
def test_demo_equals_the_pipeline_and_runs_in_batches(client):
    model = pretrained.available(pretrained.DISTILBERT)
    outcome = command("run", f"hf:{model}", REVIEWS, "-o", "scored.csv", "--name", "demo")
    assert outcome.status == 0, outcome.err
    reviews, rows = read_csv(REVIEWS), read_csv("scored.csv")
    assert list(rows[0]) == ["id", "text", "label", "score"]
    assert [{"id": row["id"], "text": row["text"]} for row in rows] == reviews
    pipeline = transformers.pipeline("text-classification", model)
    assert_scored(rows, pipeline([review["text"] for review in reviews], batch_size=8))
    jobs = client.session("run-demo").group("rows").entries()
    assert max(client.job(entry.id).info().batch_size for entry in jobs) > 1
    assert command("cancel", "demo", "--delete").status == 0


def test_a_lone_column_of_an_unusual_name_is_read_with_a_notice(classifier, tmp_path):
    (tmp_path / "in.csv").write_text("id\n1\n")
    assert "Reading 'id'" in command("run", f"hf:{classifier}", "in.csv").err


def test_the_users_functions_stand_around_the_models_own_codec(classifier, tmp_path):
    (tmp_path / "in.csv").write_text("a,b\ngood,film\nbad,plot\n")
    (tmp_path / "mine.py").write_text(
        "join = lambda row: f\"{row['a']} {row['b']}\"\n"
        "rename = lambda answer: answer | {'label': answer['label'].lower()}"
    )
    functions = ("--encode", "mine.py:join", "--decode", "mine.py:rename")
    outcome = command("run", f"hf:{classifier}", "in.csv", *functions, "-o", "out.csv")
    assert outcome.status == 0, outcome.err
    rows, texts = read_csv("out.csv"), ["good film", "bad plot"]
    expected = transformers.pipeline("text-classification", classifier)(texts)
    assert [row["encoded"] for row in rows] == texts
    assert_scored(rows, [answer | {"label": answer["label"].lower()} for answer in expected])


def test_detached_run_collects_the_same_output_without_its_input(classifier, tmp_path):
    lines = ["Spring reviews", "Id;Review", *(f"{n};{t}" for n, t in enumerate(TEXTS)), ";", "9;"]
    (tmp_path / "in.csv").write_text("\ufeff" + "\r\n".join(lines), "utf-8")
    direct = command("run", f"hf:{classifier}", "in.csv", "-o", "direct.csv")
    name = command("run", f"hf:{classifier}", "in.csv", "--detach").out.strip()
    (tmp_path / "in.csv").unlink()
    later = command("result", name, "--wait", "-o", "later.csv")
    expected = transformers.pipeline("text-classification", classifier, truncation=True)(TEXTS)
    for outcome, path in ((direct, "direct.csv"), (later, "later.csv")):
        assert outcome.status == 1
        assert f"1 text was truncated to the model's {MAX_LENGTH} tokens" in outcome.err
        *rows, empty = read_csv(path)
        assert_scored(rows, expected)
        assert [row["Review"] for row in rows] == TEXTS
        assert list(empty) == ["Id", "Review", "label", "score", "error", "truncated"]
        assert [row["truncated"] for row in rows] == ["false", "false", "false", "true"]
        assert (empty["Id"], empty["label"], empty["error"]) == ("9", "", "'Review' is empty")


def test_params_add_columns_and_make_another_run(classifier, tmp_path):
    def detach(*params):
        flags = [word for param in params for word in ("--param", param)]
        return command("run", f"hf:{classifier}", "in.txt", "--detach", *flags).out.strip()

    def result(name, *flags):
        return json.loads(command("result", name, "--wait", *flags).out)

    (tmp_path / "in.txt").write_text(TEXTS[1])
    plain, ranked = detach(), detach("top_k=2", "max_length=5")
    assert detach("max_length=5", "top_k=2") == ranked != plain
    pipeline = transformers.pipeline("text-classification", classifier, top_k=2)
    [expected] = pipeline([TEXTS[1]], truncation=True, max_length=5)
    assert_scored(result(ranked)["labels"], expected)
    assert list(result(ranked)) == ["text", "label", "score", "labels", "truncated"]
    assert "truncated" not in result(ranked, "--no-truncated", "--delete").keys() | result(plain)
    assert result(plain, "--truncated", "--delete")["truncated"] is False


def test_a_deployed_model_runs_on_a_machine_that_has_nothing_of_it(
    classifier, session, tmp_path, monkeypatch
):
    shutil.copytree(classifier, "model")
    target = f"{session.name}.reviews"
    assert command("deploy", "hf:./model", target).status == 0
    shutil.rmtree("model")
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path / "empty"))
    # The last is too large for a raw item, so the client encodes it with the server's tokenizer.
    texts = [*TEXTS, "good film " * 500_000]
    (tmp_path / "in.txt").write_text("\n".join(texts), "utf-8")
    program = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    program += "from graphmill.cli import main; main()"
    arguments = ["run", target, "in.txt", "-o", "out.jsonl"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    rows = list(map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines()))
    pipeline = transformers.pipeline("text-classification", classifier, truncation=True)
    assert_scored(rows, pipeline([text[:1000] for text in texts]))
    assert [row["truncated"] for row in rows] == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,title,summary\n1,good,bad\n", "its columns are 'id', 'title', 'summary'"),
        ("1,the film was good\n2,bad\n", "add a header"),
        ("", "in.csv is empty"),
    ],
)
def test_unclear_column_is_refused_not_guessed(classifier, tmp_path, content, message):
    (tmp_path / "in.csv").write_text(content)
    outcome = command("run", f"hf:{classifier}", "in.csv")
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err


def test_reranker_reads_a_query_and_a_passage(tmp_path):
    folder = save_bert(tmp_path / "model", labels=["fit"])
    rows = [{"passage": text, "query": "good film"} for text in TEXTS[:3]]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert command("run", f"hf:{folder}", "in.jsonl", "-o", "out.npz").status == 0
    pairs = [{"text": row["query"], "text_pair": row["passage"]} for row in rows]
    expected = [row["score"] for row in transformers.pipeline("text-classification", folder)(pairs)]
    assert dict(np.load("out.npz")) == {"score": pytest.approx(expected, abs=1e-4)}


def test_a_question_model_finds_its_two_columns(session, tmp_path):
    folder = save_bert(tmp_path / "model", "BertForQuestionAnswering", "ab")
    (tmp_path / "in.csv").write_text(f'id,Context,Question\n1,"{TEXTS[1]}",good film\n')
    graph = session.add_graph("g", f"hf:{folder}")
    outcome = command("run", f"{session.name}.g", "in.csv", "-o", "out.csv")
    [row], expected = read_csv("out.csv"), graph.run(("good film", TEXTS[1]))
    assert (outcome.status, row["answer"]) == (0, expected["answer"])
    assert float(row["score"]) == pytest.approx(expected["score"], abs=1e-5)


def test_entities_are_decoded_by_the_command_and_by_the_graph(session, tmp_path):
    folder = save_bert(tmp_path / "model", "BertForTokenClassification", ["O", "B-LOC", "I-LOC"])
    pipeline = transformers.pipeline("token-classification", folder, aggregation_strategy="simple")
    expected = [
        [{**entity, "score": pytest.approx(entity["score"], abs=1e-4)} for entity in entities]
        for entities in pipeline(TEXTS[:3])
    ]
    (tmp_path / "in.txt").write_text("\n".join(TEXTS[:3]), "utf-8")
    lines = command("run", f"hf:{folder}", "in.txt").out.splitlines()
    assert [json.loads(line)["entities"] for line in lines] == expected
    session.add_graph("entities", f"hf:{folder}")
    graph = session.graph("entities")
    assert list(map(graph.decode, graph.map(map(graph.encode, TEXTS[:2])))) == expected[:2]


def test_folder_of_media_goes_on_past_a_broken_one(tmp_path):
    folder, photos = save_vit(tmp_path / "model"), tmp_path / "photos"
    (photos / "more").mkdir(parents=True)
    Image.new("RGB", (40, 30), "red").save(photos / "a.jpg")
    (photos / "b.png").write_text("not an image")
    Image.new("L", (9, 9), 200).save(photos / "more" / "c.png")
    assert command("run", f"hf:{folder}", photos, "-o", "out.csv").status == 1
    first, broken, last = read_csv("out.csv")
    assert (broken["path"], broken["error"][:21]) == ("b.png", "cannot read the image")
    pipeline = transformers.pipeline("image-classification", folder)
    expected = [pipeline(str(photos / row["path"]))[0] for row in (first, last)]
    assert_scored([first, last], expected)


def test_image_replaced_before_a_run_carries_on_is_scored_anew(tmp_path, monkeypatch):
    folder = save_vit(tmp_path / "model")
    (tmp_path / "in.csv").write_text("path\na.png\n")
    Image.new("RGB", (9, 9), "red").save("a.png")
    with monkeypatch.context() as patch:
        patch.setattr(Run, "wait", Mock(side_effect=OSError("the network went away")))
        assert command("run", f"hf:{folder}", "in.csv").status == 1
    Image.new("RGB", (9, 9), "blue").save("a.png")
    assert "Starting anew" in command("run", f"hf:{folder}", "in.csv", "-o", "out.csv").err
    pipeline = transformers.pipeline("image-classification", folder)
    assert_scored(read_csv("out.csv"), pipeline("a.png", top_k=1))
