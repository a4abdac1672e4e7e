"""Texts and images in, answers out: a graph's codec runs on the worker, as part of its revision."""

import base64
import hashlib
import io
import json
import shutil
import urllib.error
import urllib.request
from dataclasses import replace

import numpy as np
import pytest
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

import graphmill
from graphmill import hf
from tests.client.hf.answers import close, listed
from tests.client.hf.tiny import MAX_LENGTH, TEXTS, save_bert, save_vit

pytestmark = pytest.mark.filterwarnings("ignore:a text was truncated")

SHORT = TEXTS[:3]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHMILL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def pipeline(folder):
    return transformers.pipeline("text-classification", folder, truncation=True)


@pytest.fixture
def graph(session, folder):
    return session.add_graph("g", f"hf:{folder}", compile="never")


@pytest.fixture
def post(cluster, session):
    def post(route, body):
        url = f"{cluster.url}/v1/sessions/{session.name}/graphs/g/{route}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url, json.dumps(body).encode()) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as refusal:
            with refusal:
                return {"status": refusal.code, **json.load(refusal)}

    return post


def changed(folder, drop=(), **fields):
    """The same export, with another recipe."""
    model = hf.load(folder)
    recipe = json.loads(model.codec["recipe"]) | fields
    kept = {name: value for name, value in recipe.items() if name not in drop}
    return replace(model, codec={"recipe": json.dumps(kept)})


def test_texts_may_come_from_a_numpy_array(graph, pipeline):
    assert list(graph.map(np.array(SHORT))) == close(pipeline(SHORT))


def test_every_way_to_submit_takes_texts_and_pairs(graph, pipeline):
    items = [*TEXTS, ("good film", "the film was bad")]
    expected = close(pipeline([*TEXTS, {"text": items[-1][0], "text_pair": items[-1][1]}]))
    assert [graph.run(item) for item in items] == expected
    assert list(graph.map(items)) == expected
    assert list(graph.submit_all(items).results()) == expected
    jobs = graph.submit_many(items)
    with pytest.warns(UserWarning, match="truncated"):
        assert [job.result() for job in jobs] == expected
    counts = [(job.info().tokens, job.info().truncated) for job in jobs]
    assert (counts[0], counts[3]) == ((3, False), (MAX_LENGTH, True))


def test_jobs_with_other_params_share_a_batch_beside_tensors(session, graph, pipeline):
    text = TEXTS[1]
    session.pause()
    choices = [{"top_k": 2}, {"top_k": None}, {"threshold": 0.05}, {"max_length": 6}]
    jobs = [graph.submit(text, params=params) for params in choices]
    tensors = graph.submit(graph.encode(text))
    session.resume()
    two, every, likely, cut = (job.result() for job in jobs)
    ranked = pipeline(text, top_k=None)
    assert two == {**close(ranked)[0], "labels": close(ranked[:2])}
    assert every["labels"] == close(ranked)
    assert likely["labels"] == close([label for label in ranked if label["score"] >= 0.05])
    assert [cut] == close(pipeline(text, max_length=6))
    assert graph.decode(tensors.result()) == close(ranked)[0]
    assert {job.info().batch_size for job in jobs} == {4}


def test_params_are_checked_at_submit_and_are_part_of_a_key_and_a_name(graph, tmp_path):
    for item, params, message in [
        ("good", {"topk": 2}, "unknown param 'topk'; .* takes max_length, top_k, threshold"),
        ("good", {"top_k": 0}, "top_k"),
        ("good", {"top_k": 2**70}, "plain data"),
        ("good", {"max_length": 99}, f"at most the model's {MAX_LENGTH}"),
        (graph.encode("good"), {"top_k": 2}, "params are for raw items"),
        (tmp_path, None, "takes text, as a str"),
        ("x" * 2**22, None, "at most 4.0 MiB"),
    ]:
        with pytest.raises(graphmill.InvalidInput, match=message):
            graph.submit(item, params=params)
    first = graph.submit("good", key="k", params={"top_k": 2})
    assert graph.submit("good", key="k", params={"top_k": 2}) == first
    with pytest.raises(graphmill.Conflict):
        graph.submit("good", key="k", params={"top_k": 1})
    graph.submit_all(SHORT, "n", params={"top_k": 2})
    with pytest.raises(graphmill.Conflict):
        graph.submit_all(SHORT, "n")


def test_bad_item_fails_alone_and_a_retry_keeps_its_params(session, graph, pipeline):
    items = ["good", ("a", "b", "c"), "\ud83d", "film " * 30_000]
    first, triple, half, book = graph.map(items, errors="return")
    assert [first, book] == close(pipeline(["good", TEXTS[3]]))
    assert "one text, or a pair" in str(triple)
    assert "surrogate" in str(half)
    session.pause()
    job = graph.submit("good", params={"top_k": 2})
    assert job.cancel()
    session.resume()
    assert len(job.retry().result()["labels"]) == 2


def test_item_of_more_rows_than_a_batch_runs_beside_others(session, folder):
    labels = ["contradiction", "neutral", "entailment"]
    graph = session.add_graph("g", changed(folder, labels=labels), compile="never", max_batch=4)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    model.config.label2id = {"entailment": 2}
    pipeline = transformers.pipeline("zero-shot-classification", model, tokenizer=folder)
    many = {
        "candidate_labels": ["in " * n + "paris" for n in range(9)],
        "hypothesis_template": "{}",
    }
    few = {"candidate_labels": ["good", "bad film"], "multi_label": True}
    session.pause()
    asked = [("good", many), ("film", few), ("the film", few)]
    jobs = [graph.submit(text, params=params) for text, params in asked]
    bad = graph.submit("", params=few)
    session.resume()
    expected = [listed(pipeline(text, **params)) for text, params in asked]
    assert [job.result()["labels"] for job in jobs] == expected
    assert [job.info().batch_size for job in jobs] == [1, 2, 2]
    with pytest.raises(graphmill.JobFailed, match="not empty"):
        bad.result()


def test_job_is_decoded_by_the_revision_that_accepted_it(client, session, graph, folder):
    old, label = session.graph("g"), graph.run("good")["label"]
    computed = graph.run(graph.encode("good"))
    session.pause()
    waiting = graph.submit("good", key="k")
    shouting = changed(folder, labels=["NO", "SO-SO", "YES"])
    with pytest.raises(graphmill.Conflict, match="with other labels"):
        session.add_graph("g", shouting, compile="never")
    new = session.add_graph("g", shouting, compile="never", replace=True)
    session.resume()
    assert client.job(waiting.id).result()["label"] == label
    assert old.run("good")["label"] == label.upper()
    assert old.decode(old.run(old.encode("good")))["label"] == label.upper()
    assert old.decode(computed)["label"] == label
    with pytest.raises(graphmill.Conflict, match="other labels"):
        new.decode(computed)
    with pytest.raises(graphmill.Conflict, match="replaced by another model"):
        new.submit("good", key="k")


def test_inputs_of_a_replaced_tokenizer_are_refused(session, graph, folder, pipeline):
    session.add_graph("g", changed(folder, prompt="bad "), compile="never", replace=True)
    with pytest.raises(graphmill.InvalidInput, match="encoded with another tokenizer"):
        graph.run(graph.encode("film"))
    assert [graph.decode(graph.run(graph.encode("film")))] == close(pipeline("bad film"))


def test_graph_needs_neither_its_folder_nor_a_cache(
    session, folder, pipeline, tmp_path, monkeypatch
):
    session.add_graph("g", changed(folder, model=str(tmp_path / "gone")), compile="never")
    monkeypatch.setenv("GRAPHMILL_CACHE", str(tmp_path))
    graph = session.graph("g")
    assert [graph.decode(graph.run(graph.encode("good")))] == close(pipeline("good"))


def test_graph_of_the_first_release_takes_raw_items_once_added_again(session, folder, pipeline):
    graph = session.add_graph("g", changed(folder, drop=["files"]), compile="never")
    computed = graph.run(graph.encode("good"))
    with pytest.raises(graphmill.InvalidInput, match="Add the same model again"):
        graph.run("good")
    graph = session.add_graph("g", f"hf:{folder}", compile="never")
    assert [graph.run("good"), graph.decode(computed)] == close(pipeline(["good"] * 2))


def test_json_takes_items_and_gives_answers(graph, post, pipeline):
    reply = post("run", {"item": "good", "params": {"top_k": 1}})
    [best] = close(pipeline("good"))
    assert (reply["answer"], reply["tokens"]) == ({**best, "labels": [best]}, 3)
    items = [{"item": SHORT[0]}, SHORT[1], {"image": "AAAA"}, {"item": 7}, 7, None]
    assert (
        "item 2: this text-classification model takes text"
        in post("jobs", {"items": items[:3]})["error"]
    )
    results = post("jobs", {"items": items, "invalid": "fail", "wait": 30})["results"]
    assert [result["answer"] for result in results[:2]] == close(pipeline(SHORT[:2]))
    assert [result["status"] for result in results[2:]] == ["failed"] * 4
    assert post("run", {"item": "good", "params": {"top_k": 2**70}})["status"] == 400


def test_embeddings_take_prompts_and_dimensions(session, post, tmp_path):
    model = SentenceTransformer(save_bert(tmp_path / "bert", "BertModel"), prompts={"q": "the "})
    model.save(str(tmp_path / "model"))
    graph = session.add_graph("g", f"hf:{tmp_path / 'model'}", compile="never")
    shutil.rmtree(tmp_path / "model")
    for params, options in [
        ({"prompt_name": "q"}, {"prompt_name": "q"}),
        ({"prompt": "bad "}, {"prompt": "bad "}),
        ({"dimensions": 5, "normalize": True}, {"truncate_dim": 5, "normalize_embeddings": True}),
    ]:
        vectors = [answer["embedding"] for answer in graph.map(TEXTS, params=params)]
        np.testing.assert_allclose(vectors, model.encode(TEXTS, **options), atol=1e-4)
    [result] = post("jobs", {"items": ["good"], "params": {"dimensions": 3}, "wait": 30})["results"]
    assert result["answer"] == {"embedding": pytest.approx(model.encode("good")[:3], abs=1e-4)}
    for params, message in [
        ({"prompt_name": "x"}, "named 'x'"),
        ({"dimensions": 17}, "model's 16"),
    ]:
        assert message in post("run", {"item": "good", "params": params})["error"]


def test_images_come_as_paths_bytes_base64_or_blobs(session, post, tmp_path):
    folder, path = save_vit(tmp_path / "model"), tmp_path / "noise.png"
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8))
    picture.save(path)
    data = path.read_bytes()
    graph = session.add_graph("g", f"hf:{folder}", compile="never")
    [expected] = close(transformers.pipeline("image-classification", folder)(picture, top_k=1))
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    picture.save(postscript := io.BytesIO(), "EPS")
    bad = [huge.getvalue(), postscript.getvalue(), data[:999], "absent.png"]
    answers = list(graph.map([path, str(path), data, picture, *bad], errors="return"))
    assert answers[:4] == [expected] * 4
    reasons = ["at most 67,108,864 pixels", "none of JPEG", "truncated", "No such file"]
    assert [reason in str(e) for reason, e in zip(reasons, answers[4:], strict=True)] == [True] * 4
    text, blob = base64.b64encode(data).decode(), hashlib.sha256(data).hexdigest()
    for item in ({"image": text}, {"image": f"data:image/png;base64,{text}"}, {"blob": blob}):
        assert post("run", {"item": item})["answer"] == expected
    for item in (str(path), {"image": str(path)}, {"blob": "0" * 64}, {"blob": 3}):
        assert post("run", {"item": item})["status"] == 400
