import tracemalloc
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphmill_models import arrays
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import ITEM_BYTES
from graphmill_scheduler.http.bodies import lists
from tests.scheduler.http.scripted import session_of

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
DTYPES = st.sampled_from(sorted(ITEM_BYTES))
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["NaN", "1"])


def run(user, graph, x):
    return user.send("POST", graph + "/run", {"inputs": {"x": x}})


@seeded
@given(DTYPES, st.lists(st.integers(0, 3), max_size=3).map(tuple), st.randoms())
def test_any_values_survive_json(dtype, shape, random):
    data = random.randbytes(int(np.prod(shape)) * ITEM_BYTES[dtype])
    data = bytes(byte & 1 for byte in data) if dtype == "bool" else data
    values = msgspec.json.decode(b"".join(lists.from_bytes(data, dtype, shape)))
    back = arrays.view(lists.to_tensor("x", values, dtype, shape).data, dtype, shape)
    with np.errstate(invalid="ignore"):
        assert np.array_equal(back, arrays.view(data, dtype, shape), equal_nan=True)


@seeded
@given(DTYPES, st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2), max_leaves=6))
def test_any_json_gives_a_whole_tensor_or_a_refusal(dtype, values):
    with suppress(InvalidInput):
        tensor = lists.to_tensor("x", values, dtype)
        assert len(tensor.data) == tensor.nbytes


@pytest.mark.parametrize(
    "x",
    [
        [[1, 2.5], ["NaN", "-Infinity"]],
        {"data": [[1, 2.5], ["NaN", "-Infinity"]]},
        {"dtype": "bfloat16", "shape": [2, 2], "data": [1, 2.5, "NaN", "-Infinity"]},
    ],
)
def test_an_input_is_lists_or_an_object(user, x):
    answer = run(user, user.add_echo("bfloat16", ("n", 2)), x).json
    y = {"dtype": "bfloat16", "shape": [2, 2], "data": [[1, 2.5], ["NaN", "-Infinity"]]}
    assert answer == {"id": answer["id"], "status": "succeeded", "outputs": {"y": y}, "error": None}


@pytest.mark.parametrize(
    ("dtype", "x", "words"),
    [
        ("float32", [[1], [2, 3]], "uneven"),
        ("float32", ["1.5"], "got '1.5'"),
        ("float32", [None], "got null"),
        ("float32", [True], "got a boolean"),
        ("float16", [1e6], "cannot hold 1000000.0"),
        ("float64", [10**400], "too large"),
        ("int8", [128], "cannot hold 128"),
        ("int64", [1.5], "whole numbers"),
        ("bool", [1], "true or false"),
        ("float32", [[1]], "must have 1 axes"),
        ("float32", {"shape": [3], "data": [1]}, "must be 3 numbers"),
        ("float32", {"dtype": "int64", "data": [1]}, "must have dtype float32"),
        ("float32", {"shape": [1]}, "either data, or a shape and a blob"),
        ("float32", {"values": [1]}, "unknown field `values`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_input_is_named(user, dtype, x, words):
    reply = run(user, user.add_echo(dtype), x)
    assert reply.status == 400
    assert "'x'" in reply.json["error"]
    assert words in reply.json["error"]


def test_large_lists_travel_as_blobs_and_come_back_as_lists(user):
    values = list(range(20_000))
    answer = run(user, user.add_echo("int64"), values).json
    assert answer["outputs"]["y"]["data"] == values
    [held] = user.ok("POST", "/v1/results", {"ids": [answer["id"]]})["results"]
    raw = user.send("GET", f"/v1/blobs/{held['outputs']['y']['blob']}").body
    assert np.frombuffer(raw, np.int64).tolist() == values


def test_an_output_too_large_for_text_stays_a_blob(user):
    size = 17 << 20
    x = {"shape": [size], "blob": user.upload(bytes(size))}
    assert run(user, user.add_echo("uint8"), x).json["outputs"]["y"] == x | {"dtype": "uint8"}


def test_many_jobs_take_lists_and_earlier_outputs(user):
    graph = user.add_echo()
    items = [{"inputs": {"x": [7]}}, {"inputs": {"x": {"job": user.submit(graph), "name": "y"}}}]
    accepted = user.ok("POST", graph + "/jobs", {"items": items, "wait": 30})
    assert [result["outputs"]["y"]["data"] for result in accepted["results"]] == [[7], [1, 2]]


def test_an_op_has_no_signature_to_take_a_dtype_from(user):
    request = {"call": {"op": "neg", "args": [{"tensor": "a"}]}, "item": {"inputs": {"a": [1]}}}
    reply = user.send("POST", session_of(user.add_echo()) + "/ops", request)
    assert (reply.status, "'a' needs a dtype" in reply.json["error"]) == (400, True)


def test_a_job_that_outlasts_the_wait_is_collected_later(user):
    graph = user.add_echo()
    user.ok("POST", session_of(graph) + "/pause")
    answer = user.ok("POST", graph + "/run", {"inputs": {"x": [3]}, "wait": 0.01})
    assert answer == {"id": answer["id"], "status": "queued", "outputs": {}, "error": None}
    user.ok("POST", session_of(graph) + "/resume")
    assert user.result(answer["id"])["outputs"]["y"]["data"] == [3]


@pytest.mark.parametrize(
    "shape", [(40_000,), (3, 20_000), (1, 1, 17_000), (9_000, 5), (2, 2, 9_000)]
)
def test_a_tensor_written_in_pieces_is_the_same_lists(shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    text = b"".join(lists.from_bytes(array.tobytes(), "int32", shape))
    assert msgspec.json.decode(text) == array.tolist()


def test_writing_a_tensor_takes_memory_for_its_text_and_not_for_its_lists():
    tracemalloc.start()
    try:
        b"".join(lists.from_bytes(bytes(200_000), "uint8", (200_000, 1)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200_000 * 20


def test_lists_that_make_no_tensor_fail_alone_when_asked_to(user):
    items = [{"inputs": {"x": x}} for x in ([1], [1.5], [[1], 2], [2])]
    path = user.add_echo("int64") + "/jobs"
    assert user.send("POST", path, {"items": items}).status == 400
    results = user.ok("POST", path, {"items": items, "invalid": "fail", "wait": 30})["results"]
    assert [result["status"] for result in results] == ["succeeded", *["failed"] * 2, "succeeded"]
    assert "whole numbers" in results[1]["error"]["error"]
    assert results[3]["outputs"]["y"]["data"] == [2]
