import asyncio
import json

import msgspec
import pytest
from starlette.responses import Response

from graphmill_models import limits
from graphmill_models.api import blobs, fleet, jobs, protocol, sessions, variables
from graphmill_models.api.routes import MSGPACK, Route
from graphmill_models.settings import SchedulerSettings
from graphmill_scheduler.http import server
from graphmill_scheduler.http.endpoints import ENDPOINTS
from tests.scheduler.http.scripted import session_of


def test_every_declared_route_is_served():
    modules = (blobs, fleet, jobs, sessions, variables, protocol)
    declared = {r for module in modules for r in vars(module).values() if isinstance(r, Route)}
    assert not declared - {endpoint.route for endpoint in ENDPOINTS}


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "kind", "words"),
    [
        ("GET", "/v1/nothing", None, 404, "NotFound", "/openapi.json"),
        ("GET", "/v1/sessions/", None, 404, "NotFound", "no route"),
        ("GET", "/v1/sessions/absent", None, 404, "NotFound", "absent"),
        ("GET", "/v1/jobs/zzz/result", None, 404, "NotFound", "zzz"),
        ("PATCH", "/v1/sessions/s", None, 405, "InvalidInput", "DELETE, GET, PUT"),
        ("PUT", "/v1/sessions/a%20b", None, 400, "InvalidInput", "'a b'"),
        ("PUT", "/v1/sessions/s", b"{", 400, "InvalidInput", "truncated"),
        ("PUT", "/v1/sessions/s", b'{"options": "\xff"}', 400, "InvalidInput", "bad request"),
        ("PUT", "/v1/sessions/s", b"[" * 200_000, 400, "InvalidInput", "too deeply"),
        ("PUT", "/v1/sessions/s", {"option": {}}, 400, "InvalidInput", "unknown field `option`"),
        ("GET", "/v1/jobs?limit=many", None, 400, "InvalidInput", "limit"),
        ("GET", "/v1/jobs?limit=1&limit=2", None, 400, "InvalidInput", "limit"),
        ("GET", "/v1/jobs?limt=1", None, 400, "InvalidInput", "limt"),
        ("GET", "/v1/jobs?after=" + "a" * 70_000, None, 400, "InvalidInput", "64 KiB"),
        ("GET", "/v1/finished?wait=nan", None, 400, "InvalidInput", "wait"),
        ("GET", "/v1/sessions?after=a%20b", None, 400, "InvalidInput", "a name of 1 to 64 letters"),
        ("POST", "/v1/blobs", {"digests": ["ABC"]}, 400, "InvalidInput", "Expected a SHA-256"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_refusal_has_one_shape(user, method, path, body, status, kind, words):
    reply = user.send(method, path, body)
    assert (reply.status, reply.json.keys(), reply.json["type"]) == (
        status,
        {"error", "type"},
        kind,
    )
    assert words in reply.json["error"]


def test_a_request_and_its_reply_choose_their_formats_apart(user):
    body = msgspec.msgpack.encode({"options": {"priority": 3}})
    as_json = user.send("PUT", "/v1/sessions/s", body, {"Content-Type": MSGPACK}).json
    packed = user.send("GET", "/v1/sessions/s", None, {"Accept": MSGPACK})
    assert as_json["options"]["priority"] == 3
    assert msgspec.msgpack.decode(packed.body) == as_json


def test_a_declared_size_past_the_limit_is_refused_before_the_body_is_sent(user):
    reply = user.send("PUT", "/v1/sessions/s", None, {"Content-Length": limits.REQUEST_BYTES + 1})
    assert (reply.status, reply.json["type"]) == (413, "InvalidInput")
    assert "64.0 MiB" in reply.json["error"]


def test_an_undeclared_size_is_limited_while_reading(user):
    chunks = (b" " * limits.MIB for _ in range(limits.REQUEST_BYTES // limits.MIB + 1))
    assert user.send("PUT", "/v1/sessions/s", chunks).status == 413


@pytest.mark.parametrize("start", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"])
def test_endless_headers_and_trailers_are_cut_off(user, start):
    def send_headers(sock):
        sock.sendall(b"GET /healthz HTTP/1.1\r\n" + start + b"Filler: ")
        for _ in range(64):
            sock.sendall(b"x" * limits.MIB)

    with user.connect() as connection:
        connection.connect()
        with pytest.raises(ConnectionError):
            send_headers(connection.sock)


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HT"])
def test_a_connection_that_falls_silent_before_its_request_is_closed(monkeypatch, sent):
    async def what_comes_back():
        with server.listen("127.0.0.1", 0, loopback_only=True) as listener:
            serving = server.Server(SchedulerSettings(), Response())
            task = asyncio.create_task(serving.serve([listener]))
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(sent)
            try:
                return await asyncio.wait_for(reader.read(), 60)
            finally:
                writer.close()
                serving.should_exit = True
                await task

    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.1)
    assert asyncio.run(what_comes_back()) == b""


def test_a_body_is_never_taken_for_empty_when_the_caller_offers_http2(user):
    graph = user.add_echo()
    user.ok("POST", session_of(graph) + "/pause")
    job, upgrade = user.submit(graph), {"Connection": "Upgrade", "Upgrade": "h2c"}
    user.send("POST", "/v1/cancellations", {"tags": ["others"]}, upgrade)
    assert user.result(job, wait=0)["status"] == "queued"


def test_a_number_past_64_bits_is_invalid_input(user):
    request = {"call": {"op": "ones", "args": [[2**70]]}, "item": {}}
    reply = user.send("POST", session_of(user.add_echo()) + "/ops", request)
    assert (reply.status, "out of range" in reply.json["error"]) == (400, True)


def test_too_many_waiting_jobs_say_when_to_retry(owner, user, tenant):
    graph = user.add_echo()
    user.ok("POST", session_of(graph) + "/pause")
    owner.ok("PUT", f"/v1/tenants/{tenant}", {"max_waiting": 3})
    request = {"items": [{"inputs": {"x": [1]}}] * 2}
    user.ok("POST", graph + "/jobs", request)
    reply = user.send("POST", graph + "/jobs", request)
    assert (reply.status, reply.json["type"]) == (429, "Overloaded")
    assert int(reply.headers["Retry-After"]) >= 1


def test_listings_are_paged_and_filtered_from_the_query(user):
    graph = user.add_echo()
    tagged = [user.submit(graph, tags=["a b", "é&"]) for _ in range(5)]
    user.submit(graph, tags=["a b"])
    seen, after = [], ""
    while after is not None:
        page = user.ok("GET", f"/v1/jobs?tags=a+b&tags=%C3%A9%26&limit=2{after}")
        seen += [job["id"] for job in page["jobs"]]
        after = page["next"] and f"&after={page['next']}"
    assert seen == tagged[::-1]


def test_a_json_reply_leaves_alone_text_that_looks_like_a_tensor(user):
    meta = {"type": "tensor", "data": json.dumps([1])}
    path = session_of(user.add_echo()) + "/groups/g"
    assert user.ok("PUT", path, {"graph": "echo", "meta": meta})["meta"] == meta
