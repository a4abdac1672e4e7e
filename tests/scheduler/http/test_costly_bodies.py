"""Bodies that are read in pieces mean what they would if read whole, and cost little memory."""

import asyncio
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphmill_models import limits
from graphmill_models.api.routes import MSGPACK
from graphmill_models.errors import InvalidInput
from graphmill_models.graph import graphs
from graphmill_models.graph.nodes import Node, Ref
from graphmill_scheduler.http.admission import Admission
from graphmill_scheduler.http.bodies import large_graphs, lists, long_lists, outlines, packed
from graphmill_scheduler.http.bodies.long_lists import ListReader, LongList
from graphmill_scheduler.http.spools import Spool
from tests.scheduler.http.scripted import EchoWorker, User, echo_graph

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
TEXTS = st.text('\\"[]{}:,a é', max_size=6)
DOCUMENTS = st.recursive(
    st.none() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | TEXTS, max_size=17) | st.dictionaries(TEXTS, inner | TEXTS),
    max_leaves=20,
)


async def spooled(data):
    body = Spool()
    await body.write(data)
    return body


def claim():
    return Admission().of_worker()


@st.composite
def nearly_tensors(draw):
    """The text of even lists, perhaps with a stretch replaced."""
    shape = draw(st.lists(st.integers(0, 3), min_size=1, max_size=4))
    values = np.arange(np.prod(shape)).reshape(shape).tolist()
    text = json.dumps(values, indent=draw(st.sampled_from([None, 1])))
    at = draw(st.integers(1, len(text) - 1))
    stop = min(at + draw(st.integers(0, 3)), len(text) - 1)
    others = ["", "[", "]", ",", "7", "7,", "[7]", "],[", "[],", '"NaN"', '"],"', " "]
    return (text[:at] + draw(st.sampled_from([text[at:stop], *others])) + text[stop:]).encode()


@settings(seeded, max_examples=600)
@given(nearly_tensors(), st.integers(4, 40))
def test_lists_read_in_pieces_are_the_same_tensor_or_are_refused_too(text, size):
    async def in_pieces():
        reader, data = ListReader("x", msgspec.json.decode), b""
        async for piece in LongList(await spooled(text), 0, len(text), None).pieces():
            data += lists.to_bytes("x", reader.read(piece), "float32")
        return reader.shape(), data

    def whole():
        tensor = lists.to_tensor("x", msgspec.json.decode(text), "float32")
        return tensor.shape, tensor.data

    def outcome(read):
        try:
            return read()
        except (InvalidInput, msgspec.DecodeError):
            return "refused"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_lists, "_PIECE_BYTES", size + 8)
        assert outcome(lambda: asyncio.run(in_pieces())) == outcome(whole)


@seeded
@given(DOCUMENTS, st.integers(1, 9))
def test_only_the_tensors_are_left_as_text_whatever_the_strings_hold(other, size):
    text = json.dumps({"before": other, "x": [[1], ["NaN"]], "after": other}).encode()

    async def decoded():
        body = await spooled(text)
        return await outlines.decode(claim(), body, body.size, json.loads, lambda m: [(m, "x")])

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"SMALL_BYTES": 0, "_PIECE_BYTES": size, "_LONG_LIST_BYTES": 2}.items():
            patch.setattr(outlines, name, value)
        message = asyncio.run(decoded())
    x = message.pop("x")
    assert text[x.start : x.stop] == b'[[1], ["NaN"]]'
    assert message == {"before": other, "after": other}


@seeded
@given(DOCUMENTS, st.sampled_from([0, 31, 32, 256, 70_000]))
def test_the_values_in_messagepack_are_counted_exactly(document, size):
    def count(value):
        inner = [*value, *value.values()] if isinstance(value, dict) else value
        return 3 + sum(map(count, inner)) if isinstance(inner, list) else 1

    async def counted():
        return await packed.count_values(claim(), await spooled(msgspec.msgpack.encode(message)))

    message = [b"\x90" * size, "é" * size, msgspec.msgpack.Ext(1, bytes(size)), document]
    assert asyncio.run(counted()) == count(message)


def test_a_long_list_that_is_no_tensor_is_read_as_it_is(user):
    graph, tags = user.add_echo(shape=("n", 1)), [f"tag [{number}]" for number in range(32)]
    job = user.submit(graph, [[1.5]] * 5000, tags=tags)
    assert user.result(job)["outputs"]["y"]["data"] == [[1.5]] * 5000
    assert user.ok("GET", f"/v1/jobs/{job}")["tags"] == tags


@pytest.mark.parametrize("encode", [msgspec.json.encode, msgspec.msgpack.encode])
def test_millions_of_tiny_things_are_refused_before_they_are_decoded(user, encode):
    headers = {"Content-Type": MSGPACK} if encode is msgspec.msgpack.encode else {}
    body = encode({"items": [{}] * (limits.REQUEST_VALUES // 3 + 1)})
    reply = user.send("POST", user.add_echo() + "/jobs", body, headers)
    assert (reply.status, "4,000,000 values" in reply.json["error"]) == (413, True)


def test_a_long_note_comes_back_to_whoever_waits(user):
    notes = ["abcd", "abcd" * 5000]
    items = [{"inputs": {"x": [1]}, "note": note} for note in notes]
    accepted = user.ok("POST", user.add_echo() + "/jobs", {"items": items, "wait": 30})
    assert [result["note"] for result in accepted["results"]] == notes


def test_a_large_graph_is_read_apart_and_accepted_or_refused_like_any_other(user):
    def add(name, op):
        graph = echo_graph()
        graph.body.nodes.append(Node("n", op, kwargs={"input": Ref("x")}))
        blob = user.upload(graphs.encode(graph) + b" " * large_graphs.LARGE_BYTES)
        return user.send("PUT", f"{small}{name}", {"graph": blob, "weights": {}}).json

    small = user.add_echo()
    assert add("-large", "aten.neg.default")["signature"] == user.ok("GET", small)["signature"]
    refusal = add("-wrong", "os.system.default")
    assert (refusal["type"], "not allowed" in refusal["error"]) == ("InvalidGraph", True)


@pytest.mark.slow
def test_large_json_both_ways_and_several_at_once_take_little_memory(idle):
    def peak():
        status = Path(f"/proc/{scheduler.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * limits.KIB

    scheduler, user, rows = idle.start_scheduler(), User(idle.url), 1_000_000
    graph = user.add_echo("int32", ("n", 1), session="default")
    data = b"[%b[1]]" % (b"[1]," * (rows - 1))
    foreign = b'{"inputs": [{"name": "x", "datatype": "INT32", "shape": [%d, 1], "data": %b}]}'
    requests = [
        (graph + "/run", b'{"inputs": {"x": %b}}' % data, {}),
        (
            "/v2/models/echo/infer",
            gzip.compress(foreign % (rows, data)),
            {"Content-Encoding": "gzip"},
        ),
    ]
    before = peak()
    with EchoWorker(idle).serving(), ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda request: user.send("POST", *request).body, requests * 2))
    assert all(data in reply for reply in replies[::2])
    assert all(b"[%b1]" % (b"1," * (rows - 1)) in reply for reply in replies[1::2])
    assert peak() - before < 64 * limits.MIB
