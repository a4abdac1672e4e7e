"""The Open Inference Protocol, through Triton's own clients."""

import asyncio
import gzip
import json

import numpy as np
import pytest
import torch
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from graphmill_models import limits
from tests.cluster import BAD_INDEX, wait_until
from tests.scheduler.http.scripted import User

INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
NUMERIC = ["BOOL", *INTEGERS, "FP16", "BF16", "FP32", "FP64"]
MODEL = "triton.lookup"
IDS = np.array([[1, 2, 3], [4, 5, 6]])


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 4)

    def forward(self, ids):
        vectors = self.table(ids)
        return {"mean": vectors.mean(1), "vectors": vectors}


class Copies(torch.nn.Module):
    def forward(self, **inputs):
        return {f"{name}_out": value.clone() for name, value in inputs.items()}


@pytest.fixture(scope="module")
def model():
    return Lookup().requires_grad_(False)


@pytest.fixture(scope="module")
def served(client, model):
    session = client.session("triton")
    session.add_graph("lookup", model, example=torch.from_numpy(IDS), max_batch=16)
    yield session
    session.delete()


@pytest.fixture
def address(cluster, served):
    return cluster.url.removeprefix("http://")


@pytest.fixture
def server(address):
    with triton.InferenceServerClient(address, concurrency=4, network_timeout=120) as server:
        yield server


@pytest.fixture
def paused(cluster, served):
    user = User(cluster.url)
    user.ok("POST", "/v1/sessions/triton/pause")
    yield user
    user.ok("POST", "/v1/sessions/triton/resume")


def given(array=IDS, name="ids", datatype="INT64", binary=True):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def request(ids=IDS, **more):
    tensor = {"name": "ids", "datatype": "INT64", "shape": list(ids.shape), "data": ids.tolist()}
    return {"inputs": [tensor], **more}


def assert_right(result, model, ids=IDS):
    for name, expected in model(torch.from_numpy(ids)).items():
        np.testing.assert_allclose(result.as_numpy(name), expected, atol=1e-6)


def test_health_metadata_and_the_index(server):
    assert server.is_server_live()
    assert server.is_server_ready()
    assert "binary_tensor_data" in server.get_server_metadata()["extensions"]
    assert server.is_model_ready(MODEL, "1")
    assert {"name": MODEL, "version": "1", "state": "READY"} in server.get_model_repository_index()
    metadata, config = server.get_model_metadata(MODEL), server.get_model_config(MODEL)
    assert metadata["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
    assert metadata["outputs"][0] == {"name": "mean", "datatype": "FP32", "shape": [-1, 4]}
    assert config["max_batch_size"] == 16
    assert config["output"][0] == {"name": "mean", "data_type": "TYPE_FP32", "dims": [4]}


@pytest.mark.parametrize("name", ["absent", "triton.absent", "a.b.c"])
def test_an_unknown_model_is_refused_in_tritons_words(server, name):
    assert not server.is_model_ready(name)
    asks = [server.get_model_metadata, server.get_model_config, server.get_inference_statistics]
    for ask in (*asks, lambda name: server.infer(name, [given()])):
        with pytest.raises(InferenceServerException) as refusal:
            ask(name)
        assert refusal.value.message() == f"Request for unknown model: '{name}' is not found"


def test_a_model_has_no_second_version(server):
    with pytest.raises(InferenceServerException, match=r"lookup' version 2 is not found"):
        server.infer(MODEL, [given()], model_version="2")


@pytest.mark.parametrize("binary", [True, False])
def test_answers_are_pytorchs(server, model, binary):
    result = server.infer(MODEL, [given(binary=binary)], request_id="mine")
    assert_right(result, model)
    assert result.get_response()["id"] == "mine"


def test_outputs_come_as_requested(server, model):
    wanted = [triton.InferRequestedOutput("vectors", False), triton.InferRequestedOutput("mean")]
    result = server.infer(MODEL, [given()], outputs=wanted)
    assert ["data" in output for output in result.get_response()["outputs"]] == [True, False]
    assert_right(result, model)
    assert server.infer(MODEL, [given()], outputs=wanted[1:]).as_numpy("vectors") is None


@pytest.mark.parametrize("encoding", [None, "gzip", "deflate"])
def test_tensors_past_the_inline_size_travel_compressed_or_not(server, model, encoding):
    ids = np.arange(10_000).reshape(2, -1) % 10
    both = {f"{way}_compression_algorithm": encoding for way in ("request", "response")}
    assert_right(server.infer(MODEL, [given(ids)], **both), model, ids)


def test_a_raw_binary_request_is_a_batch_of_one_row(cluster, served, model):
    def send(body):
        headers = {"Inference-Header-Content-Length": "0"}
        return User(cluster.url).send("POST", f"/v2/models/{MODEL}/infer", body, headers)

    reply = send(IDS.tobytes())
    length = int(reply.headers["Inference-Header-Content-Length"])
    result = triton.InferResult.from_response_body(reply.body, header_length=length)
    assert_right(result, model, IDS.reshape(1, -1))
    assert "would take 40 bytes" in send(IDS.tobytes()[:-1]).json["error"]


def test_every_numeric_datatype_survives_in_the_default_session(client, server):
    def extremes(datatype):
        dtype = np.dtype(triton_to_np_dtype(datatype))
        if dtype.kind in "iu":
            return np.array([np.iinfo(dtype).min, 1, 2, np.iinfo(dtype).max], dtype)
        return np.array([0, 1.5, np.nan, -np.inf]).astype(dtype)

    arrays = {datatype: extremes(datatype) for datatype in NUMERIC}
    example = {k: torch.zeros(4, dtype=getattr(torch, v.dtype.name)) for k, v in arrays.items()}
    session = client.session("default")
    session.add_graph("copies", torch.export.export(Copies(), (), example))
    for binary in (True, False):
        inputs = [given(v, k, k, binary or k == "BF16") for k, v in arrays.items()]
        outputs = [triton.InferRequestedOutput(f"{k}_out", binary or k == "BF16") for k in arrays]
        result = server.infer("copies", inputs, outputs=outputs)
        for name, array in arrays.items():
            assert result.as_numpy(f"{name}_out").dtype == array.dtype
            assert np.array_equal(result.as_numpy(f"{name}_out"), array, equal_nan=True)
    session.remove_graph("copies")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"inputs": [given(name="tokens")]}, "missing input 'ids'"),
        ({"inputs": [given(), given()]}, "given twice"),
        ({"inputs": [given(IDS.astype(np.int32), datatype="INT32")]}, "must have dtype int64"),
        ({"inputs": [given(np.array([b"a"], object), datatype="BYTES")]}, "got 'BYTES'"),
        ({"inputs": [given().set_shape([2, 4])]}, "takes 64 bytes"),
        ({"inputs": [given(IDS + 100)]}, BAD_INDEX),
        ({"outputs": [triton.InferRequestedOutput("logits")]}, "unexpected inference output"),
        ({"outputs": [triton.InferRequestedOutput("mean", class_count=2)]}, "not supported"),
        ({"sequence_id": 1}, "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_says_why(server, arguments, words):
    with pytest.raises(InferenceServerException, match=words) as refusal:
        server.infer(MODEL, **{"inputs": [given()]} | arguments)
    assert refusal.value.status() == "400"


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"{", {}, 400),
        (b"{}", {"Inference-Header-Content-Length": "3"}, 400),
        (b'{"inputs": []}extra', {"Inference-Header-Content-Length": "14"}, 400),
        (b"{}", {"Content-Encoding": "gzip"}, 400),
        (gzip.compress(json.dumps(request()).encode())[:-4], {"Content-Encoding": "gzip"}, 400),
        (b"{}", {"Content-Encoding": "br"}, 415),
    ],
    ids=range(6),
)
def test_a_damaged_body_gets_the_protocols_error(cluster, served, body, headers, status):
    reply = User(cluster.url).send("POST", f"/v2/models/{MODEL}/infer", body, headers)
    assert (reply.status, list(reply.json)) == (status, ["error"])


def test_a_body_may_not_expand_past_the_limit(cluster, served):
    body, headers = gzip.compress(bytes(limits.REQUEST_BYTES + 1), 1), {"Content-Encoding": "gzip"}
    assert User(cluster.url).send("POST", f"/v2/models/{MODEL}/infer", body, headers).status == 413


def test_priority_one_is_the_highest(cluster, server):
    def job_priority(level):
        response = server.infer(MODEL, [given()], priority=level).get_response()
        return User(cluster.url).ok("GET", f"/v1/jobs/{response['parameters']['job']}")["priority"]

    assert job_priority(1) > job_priority(2) > job_priority(0) > job_priority(2**64 - 1)


def test_a_timeout_is_microseconds_to_start(server, paused):
    with pytest.raises(InferenceServerException, match="deadline"):
        server.infer(MODEL, [given()], timeout=50_000)


def test_a_caller_that_hangs_up_cancels_its_job(paused):
    def jobs(status):
        return paused.ok("GET", f"/v1/jobs?session=triton&status={status}")["jobs"]

    with paused.connect() as connection:
        connection.request("POST", f"/v2/models/{MODEL}/infer", json.dumps(request()))
        [job] = wait_until(lambda: jobs("queued"), "the job to be accepted")
    assert [job["id"]] == [job["id"] for job in wait_until(lambda: jobs("cancelled"))]


def test_statistics_count_requests_rows_and_time(served, server):
    served.copy_graph("lookup", "counted")
    for _ in range(3):
        server.infer("triton.counted", [given()])
    with pytest.raises(InferenceServerException):
        server.infer("triton.counted", [given(IDS + 100)])
    [stats] = server.get_inference_statistics("triton.counted")["model_stats"]
    assert (stats["inference_count"], stats["execution_count"]) == (6, 3)
    success, fail, compute = (
        stats["inference_stats"][k] for k in ("success", "fail", "compute_infer")
    )
    assert (success["count"], fail["count"], compute["count"]) == (3, 1, 3)
    assert success["ns"] > compute["ns"] > 0
    assert stats in server.get_inference_statistics()["model_stats"]


def test_the_asyncio_client_gets_each_request_its_own_answer(address, model):
    batches = [(IDS + shift) % 10 for shift in range(20)] + [np.zeros((2, 500), np.int64)]

    async def scenario():
        async with triton_aio.InferenceServerClient(address, conn_timeout=120) as server:
            assert await server.is_model_ready(MODEL)
            assert (await server.get_model_metadata(MODEL))["name"] == MODEL
            with pytest.raises(InferenceServerException, match="unknown model"):
                await server.infer("absent", [given()])
            return await asyncio.gather(*(server.infer(MODEL, [given(ids)]) for ids in batches))

    for ids, result in zip(batches, asyncio.run(scenario()), strict=True):
        assert_right(result, model, ids)
