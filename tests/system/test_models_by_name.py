"""Texts and images by a model's name: OpenAI's routes, Cohere's reranking, and Triton's `BYTES`."""

import base64
import io
import json

import numpy as np
import openai
import pytest
import torch
import transformers
import tritonclient.http as triton
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from tritonclient.utils import InferenceServerException

from graphmill_models import limits
from graphmill_models.codecs.tasks import CODECS
from graphmill_scheduler.http.inference.answers import COLUMNS
from tests.client.hf.answers import close
from tests.client.hf.tiny import MAX_LENGTH, TEXTS, save_bert, save_vit
from tests.cluster import wait_until
from tests.scheduler.http.scripted import User

SHORT, QUERY = TEXTS[:3], "good film"
RAW_BINARY = {"Inference-Header-Content-Length": "0"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    bert = save_bert(root / "bert", "BertModel")
    SentenceTransformer(bert, prompts={"q": "the "}).save(str(root / "embed"))
    logits = {"activation_fn": "torch.nn.modules.linear.Identity"}
    return {
        "embed": str(root / "embed"),
        "rerank": save_bert(root / "rerank", labels=["score"], sentence_transformers=logits),
        "see": save_vit(root / "see"),
    }


@pytest.fixture(scope="module", autouse=True)
def named(client, folders, tmp_path_factory):
    session = client.session("named")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHMILL_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, folder in folders.items():
            session.add_graph(name, f"hf:{folder}", prefix=f"{name}.", compile="never")
    session.add_graph("plain", torch.nn.Tanh(), example=torch.ones(2, 3))
    yield session
    session.delete()


@pytest.fixture(scope="module")
def embedder(folders):
    return SentenceTransformer(folders["embed"])


@pytest.fixture(scope="module")
def logits(folders):
    return CrossEncoder(folders["rerank"]).predict([(QUERY, text) for text in TEXTS])


@pytest.fixture(scope="module")
def api(cluster):
    direct = openai.DefaultHttpxClient(trust_env=False)
    settings = {"api_key": "none", "max_retries": 0, "http_client": direct}
    with openai.OpenAI(base_url=f"{cluster.url}/v1", **settings) as api:
        yield api


@pytest.fixture
def user(cluster):
    return User(cluster.url)


@pytest.fixture
def server(cluster):
    address = cluster.url.removeprefix("http://")
    with triton.InferenceServerClient(address, network_timeout=120) as server:
        yield server


def embed(api, texts, **more):
    return api.embeddings.create(**{"model": "named.embed", "input": texts} | more)


def assert_embeds(reply, expected):
    assert [entry.index for entry in reply.data] == list(range(len(expected)))
    np.testing.assert_allclose([entry.embedding for entry in reply.data], expected, atol=1e-4)


def rerank(user, path="/v1/rerank", **more):
    return user.send(
        "POST", path, {"model": "named.rerank", "query": QUERY, "documents": TEXTS} | more
    )


def strings(name, elements, binary=True):
    array = np.array(elements, object)
    return triton.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array, binary)


def test_models_are_the_graphs_that_take_raw_items(api):
    listed = {model.id: model for model in api.models.list() if model.id.startswith("named.")}
    assert set(listed) == {"named.embed", "named.rerank", "named.see"}
    model = api.models.retrieve("named.embed")
    assert (model, model.task) == (listed["named.embed"], "sentence-embedding")
    assert 1e9 < model.created < 1e10
    with pytest.raises(openai.NotFoundError, match="/v1/models lists them") as refusal:
        api.models.retrieve("named.absent")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_embeddings_are_those_of_sentence_transformers(api, embedder):
    tokens = sum(map(len, embedder.tokenizer(SHORT)["input_ids"]))
    for more in ({}, {"encoding_format": "float", "user": "me"}):
        assert_embeds(reply := embed(api, SHORT, **more), embedder.encode(SHORT))
        assert (reply.model, reply.usage.total_tokens) == ("named.embed", tokens)
    assert_embeds(embed(api, "good"), embedder.encode(["good"]))
    short = embedder.encode(SHORT, truncate_dim=5, normalize_embeddings=True, prompt_name="q")
    prompted = {"params": {"prompt_name": "q"}}
    assert_embeds(embed(api, SHORT, dimensions=5, extra_body=prompted), short)


def test_long_list_comes_back_in_order(api, embedder):
    texts = [text + " " * 3000 for text in SHORT] * 150
    assert_embeds(embed(api, texts), np.tile(embedder.encode(SHORT), (150, 1)))


def test_text_is_cut_only_if_the_caller_says_so(api, embedder):
    with pytest.raises(openai.BadRequestError, match=f"input 3 .* {MAX_LENGTH} tokens") as refusal:
        embed(api, TEXTS)
    assert refusal.value.code == "context_length_exceeded"
    for more in ({"truncate": True}, {"params": {"max_length": MAX_LENGTH}}):
        assert_embeds(reply := embed(api, TEXTS, extra_body=more), embedder.encode(TEXTS))
        assert [entry.model_extra for entry in reply.data] == [{}, {}, {}, {"truncated": True}]


def test_what_cannot_be_embedded_is_refused_by_name(api):
    for more, words in [
        ({"input": [1, 2]}, "no token ids"),
        ({"input": [[1, 2]]}, "no token ids"),
        ({"input": ["good", {"blob": "0" * 64}]}, "input 1 must be a text"),
        ({"input": []}, "input"),
        ({"input": ["good", "x" * limits.TEXT_BYTES]}, "input 1: .* at most 4.0 MiB"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"dimensions": 17}, "model's 16"),
        ({"dimensions": 2, "extra_body": {"params": {"dimensions": 3}}}, "got both"),
        ({"extra_body": {"input_type": "query"}}, "input_type"),
        ({"extra_body": {"params": {"max_length": 1}}}, "input 0: .* no room"),
        ({"model": "named.rerank"}, "is for reranking"),
        ({"model": "named.plain"}, "takes tensors"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            embed(api, "good", **more)
        assert refusal.value.type == "invalid_request_error"


def test_caller_that_gives_up_cancels_its_jobs(api, named, user):
    def statuses():
        return [job["status"] for job in user.ok("GET", "/v1/jobs?tags=impatient")["jobs"]]

    named.pause()
    try:
        with pytest.raises(openai.APITimeoutError):
            embed(api, SHORT, timeout=0.3, extra_body={"options": {"tags": ["impatient"]}})
        wait_until(lambda: statuses() == ["cancelled"] * 3, "the jobs to be cancelled")
    finally:
        named.resume()


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking_orders_by_the_cross_encoders_scores(user, logits, path):
    order, reply = np.argsort(-logits).tolist(), rerank(user, path, rank_fields=None).json
    assert [result["index"] for result in reply["results"]] == order
    scores = [result["relevance_score"] for result in reply["results"]]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[order])), atol=1e-4)
    assert [result["index"] for result in reply["results"] if "truncated" in result] == [3]
    assert "documents [3]" in reply["meta"]["warnings"][0]


def test_reranking_returns_the_best_documents_as_they_came(user, logits):
    documents = [{"text": text, "rest": str(at) * 400_000} for at, text in enumerate(TEXTS)]
    more = {"top_n": 2, "return_documents": True, "raw_scores": True}
    best, results = (
        np.argsort(-logits)[:2],
        rerank(user, documents=documents, **more).json["results"],
    )
    assert [result["document"] for result in results] == [documents[at] for at in best]
    np.testing.assert_allclose([r["relevance_score"] for r in results], logits[best], atol=1e-4)
    [result] = rerank(user, documents=["good"], **more).json["results"]
    assert result["document"] == {"text": "good"}


def test_what_cannot_be_reranked_is_refused_in_coheres_form(user):
    for more, status, words in [
        ({"rank_fields": ["title"]}, 400, "rank_fields"),
        ({"max_chunks_per_doc": 2}, 400, "max_chunks_per_doc"),
        ({"max_tokens_per_doc": 5}, 400, "max_tokens_per_doc"),
        ({"documents": ["good", {"title": "bad"}]}, 400, "document 1"),
        ({"query": "x" * 100_000, "documents": [""] * 1000}, 413, "once for each document"),
        ({"model": "named.embed"}, 400, "is for sentence-embedding"),
        ({"model": "rerank-v3.5"}, 404, "SESSION.GRAPH"),
    ]:
        reply = rerank(user, **more)
        assert (reply.status, words in reply.json["message"]) == (status, True), reply.json


def test_second_version_describes_bytes_and_columns(server):
    assert {task: codec.columns for task, codec in CODECS.items()} == COLUMNS
    tensors, raw = (server.get_model_metadata("named.embed", version) for version in ("", "2"))
    assert (tensors["versions"], tensors["inputs"][0]["name"]) == (["1", "2"], "input_ids")
    assert raw["inputs"] == [{"name": "text", "datatype": "BYTES", "shape": [-1]}]
    assert raw["outputs"][0] == {"name": "embedding", "datatype": "FP32", "shape": [-1, 16]}
    assert server.get_model_config("named.rerank", "2")["input"][1] == {
        "name": "text_pair",
        "data_type": "TYPE_STRING",
        "dims": [-1],
    }
    assert not server.is_model_ready("named.plain", "2")


@pytest.mark.parametrize("binary", [True, False])
def test_bytes_hold_texts_and_pairs(server, embedder, logits, binary):
    outputs = [triton.InferRequestedOutput("embedding", binary)]
    outputs += [triton.InferRequestedOutput("truncated", not binary)]
    rows = strings("text", [[text + " " * 9000] for text in TEXTS], binary)
    result = server.infer("named.embed", [rows], outputs=outputs, parameters={"prompt": "bad "})
    expected = embedder.encode(TEXTS, prompt="bad ")
    np.testing.assert_allclose(result.as_numpy("embedding"), expected, atol=1e-4)
    assert result.as_numpy("truncated").tolist() == [False, False, False, True]
    assert result.get_response()["parameters"]["truncated"] == 1
    pairs = [strings("text_pair", TEXTS, binary), strings("text", [QUERY] * 4)]
    first, again = (
        server.infer("named.rerank", pairs, "2", parameters={"key": str(binary)}) for _ in "12"
    )
    np.testing.assert_allclose(first.as_numpy("score"), logits, atol=1e-4)
    assert first.get_response() == again.get_response()


def test_bytes_hold_images(server, user, folders):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
    picture.save(file := io.BytesIO(), "PNG")
    ranked = transformers.pipeline("image-classification", folders["see"])(picture, top_k=2)
    for image, binary in [(file.getvalue(), True), (base64.encodebytes(file.getvalue()), False)]:
        outputs = [triton.InferRequestedOutput(name, binary) for name in ("labels", "score")]
        images = [strings("image", [image] * 2, binary)]
        result = server.infer("named.see", images, outputs=outputs, parameters={"top_k": 2})
        assert list(map(json.loads, result.as_numpy("labels"))) == [close(ranked)] * 2
        assert result.as_numpy("score") == pytest.approx([ranked[0]["score"]] * 2, abs=1e-4)
    label = raw_binary(user, "named.see", file.getvalue()).as_numpy("label")
    assert label.tolist() == [ranked[0]["label"].encode()]
    with pytest.raises(InferenceServerException, match="element 1: "):
        server.infer("named.see", [strings("image", [file.getvalue(), b"noise.png"])])


def raw_binary(user, model, body):
    reply = user.send("POST", f"/v2/models/{model}/infer", body, RAW_BINARY)
    length = int(reply.headers["Inference-Header-Content-Length"])
    return triton.InferResult.from_response_body(reply.body, header_length=length)


def test_raw_binary_request_is_one_text_or_one_tensor(user, embedder):
    vectors = raw_binary(user, "named.embed", TEXTS[2].encode()).as_numpy("embedding")
    np.testing.assert_allclose(vectors, embedder.encode([TEXTS[2]]), atol=1e-4)
    for model, body, words in [
        ("named.embed", b"\xff", "UTF-8"),
        ("named.embed/versions/1", b"good", "one input"),
        ("named.rerank", b"good", "takes a pair"),
        ("named.plain", bytes(24), "one dynamic size"),
    ]:
        reply = user.send("POST", f"/v2/models/{model}/infer", body, RAW_BINARY)
        assert (reply.status, words in reply.json["error"]) == (400, True), reply.json


def test_wrong_bytes_say_why(server):
    text = strings("text", SHORT)
    for more, words in [
        ({"inputs": [strings("words", SHORT)]}, "as 'text'"),
        ({"inputs": [strings("image", SHORT)]}, "takes text"),
        ({"inputs": [strings("text", [SHORT])]}, r"\[n\] or \[n, 1\]"),
        ({"inputs": [strings("text", SHORT).set_shape([2])]}, "its data is not"),
        ({"inputs": [strings("text", SHORT).set_shape([4])]}, "its data is not"),
        ({"inputs": [strings("text", SHORT, False).set_shape([4])]}, "its data is not"),
        ({"inputs": [strings("text", [b"\xff"])]}, "UTF-8"),
        ({"inputs": [text, strings("text_pair", TEXTS)]}, "equally long"),
        ({"parameters": {"topk": 1}}, "unknown param 'topk'"),
        ({"outputs": [triton.InferRequestedOutput("label")]}, "unexpected inference output"),
        ({"model_version": "1"}, "version 2 takes BYTES"),
        ({"model_name": "named.plain"}, "takes tensors"),
    ]:
        with pytest.raises(InferenceServerException, match=words) as refusal:
            server.infer(**{"model_name": "named.embed", "inputs": [text]} | more)
        assert refusal.value.status() == "400"
