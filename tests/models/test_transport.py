import os
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import msgspec
import pytest
import trustme

from graphmill_models.api.basics import Changed, Empty
from graphmill_models.api.blobs import Receipt, Ticket
from graphmill_models.api.routes import Route
from graphmill_models.errors import Error, InvalidInput, NotFound, Overloaded, Unavailable
from graphmill_models.http.transport import Transport
from graphmill_models.tensors import digest
from tests.services import spare_port


class Query(msgspec.Struct):
    tags: list[str] = []
    deep: bool = False
    after: str | None = None


COUNT = Route("POST", "/count", Empty, Changed, "")
FIND = Route("GET", "/things/{name}", Query, Changed, "")
SEVEN = (200, msgspec.msgpack.encode(Changed(7)), {})
HANG_UP = None
LARGE = os.urandom(5 << 20)


def refusing(error, **headers):
    return (error.http_status, msgspec.msgpack.encode(error.failure()), headers)


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's answers in turn, and the last one for ever."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_expect_100(self):
        if self.server.answers[0][0] < 300:
            return super().handle_expect_100()
        self.answer(b"")
        return False

    def do_GET(self):
        self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    do_POST = do_PUT = do_GET

    def answer(self, body):
        self.server.seen.append(
            SimpleNamespace(
                path=self.path, headers=self.headers, body=body, port=self.client_address[1]
            )
        )
        answers = self.server.answers
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if answer is HANG_UP:
            self.close_connection = True
            return
        status, content, headers = answer
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(*answers, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.answers, server.seen = list(answers), []
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_calls_share_one_connection_and_carry_the_token():
    with serving(SEVEN) as server:
        transport = Transport(server.url, "secret")
        assert [transport.call(COUNT, Empty()).count for _ in range(3)] == [7, 7, 7]
    assert len({request.port for request in server.seen}) == 1
    assert server.seen[0].headers["Authorization"] == "Bearer secret"


def test_threads_can_share_a_transport():
    with serving(SEVEN) as server, ThreadPoolExecutor(4) as pool:
        transport = Transport(server.url)
        assert set(pool.map(lambda _: transport.call(COUNT, Empty()).count, range(60))) == {7}
    assert len(server.seen) == 60


def test_names_and_fields_stay_text_in_the_path_and_the_query():
    with serving(SEVEN) as server:
        Transport(f"{server.url}/mill/").call(FIND, Query(["a&b", "c"], True), name="x/../y?z")
    assert server.seen[0].path == "/mill/things/x%2F..%2Fy%3Fz?tags=a%26b&tags=c&deep=true"


def test_stale_connection_is_replaced_even_without_patience():
    with serving(SEVEN, HANG_UP, SEVEN) as server:
        transport = Transport(server.url, patience=0)
        assert [transport.call(COUNT, Empty()).count for _ in range(2)] == [7, 7]


def test_request_is_repeated_through_hang_ups_and_gateway_errors():
    cut_short = (200, b"\x81", {"Content-Length": 9, "Connection": "close"})
    trouble = [HANG_UP, (502, b"bad gateway", {}), refusing(Unavailable("full")), cut_short]
    with serving(*trouble, SEVEN) as server:
        assert Transport(server.url).call(COUNT, Empty()).count == 7
    assert len(server.seen) == 5


def test_patience_ends_with_the_schedulers_own_reason():
    with serving(refusing(Unavailable("the disk is full"))) as server:
        with pytest.raises(Unavailable, match="the disk is full"):
            Transport(server.url, patience=0.1).call(COUNT, Empty())
        assert len(server.seen) > 1


def test_absent_scheduler_is_named():
    url = f"http://127.0.0.1:{spare_port()}"
    with pytest.raises(Unavailable, match=url):
        Transport(url, patience=0.05).call(COUNT, Empty())


def test_silent_scheduler_does_not_hang_a_call():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        transport = Transport(f"http://127.0.0.1:{silent.getsockname()[1]}", None, 0, timeout=0.1)
        with pytest.raises(Unavailable, match="timed out"):
            transport.call(COUNT, Empty())


def test_refusals_are_raised_as_their_errors_and_not_repeated():
    busy = refusing(Overloaded("too many"), **{"Retry-After": 3})
    with serving(refusing(NotFound("no such graph")), busy, (200, b"<html>", {})) as server:
        transport = Transport(server.url)
        with pytest.raises(NotFound, match="no such graph"):
            transport.call(COUNT, Empty())
        with pytest.raises(Overloaded) as caught:
            transport.call(COUNT, Empty())
        with pytest.raises(Error, match="not what a Graphmill scheduler"):
            transport.call(COUNT, Empty())
    assert (caught.value.retry_after, len(server.seen)) == (3, 3)


def test_large_blobs_go_to_and_from_a_bucket_without_the_token():
    with serving((200, b"", {}), (200, LARGE, {})) as store:
        url = f"{store.url}/bucket/key?signature=abc"
        replies = [Ticket(url, "1f"), Receipt("checking"), Receipt("stored")]
        answers = [(200, msgspec.msgpack.encode(reply), {}) for reply in replies]
        with serving(*answers, (307, b"", {"Location": url})) as scheduler:
            transport = Transport(scheduler.url, "secret")
            transport.upload(memoryview(LARGE), digest(LARGE), "acme")
            assert transport.download(digest(LARGE), "acme") == LARGE
    steps = [request.path.removeprefix(f"/v1/blobs/{digest(LARGE)}") for request in scheduler.seen]
    assert steps == ["/begin", "/end", "/end", "?tenant=acme&direct=true"]
    assert store.seen[0].body == LARGE
    assert [request.path for request in store.seen] == ["/bucket/key?signature=abc"] * 2
    assert not any("Authorization" in request.headers for request in store.seen)


def test_damaged_download_is_refused():
    with serving((200, b"other", {})) as server, pytest.raises(NotFound, match="damaged"):
        Transport(server.url).download(digest(b"wanted"))


def test_tls_trusts_only_the_named_authority(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(SEVEN, tls=context) as server:
        with pytest.raises(Unavailable, match="GRAPHMILL_CA_FILE"):
            Transport(server.url, "secret").call(COUNT, Empty())
        assert server.seen == []
        monkeypatch.setenv("GRAPHMILL_CA_FILE", str(tmp_path / "ca.pem"))
        Transport(server.url).upload(LARGE, digest(LARGE))
    assert server.seen[-1].body == LARGE


@pytest.mark.parametrize("url", ["box:8470", "ftp://box", "http://", "http://box:x", "http://a b"])
def test_malformed_url_is_refused_with_an_example(url):
    with pytest.raises(InvalidInput, match="http://HOST:8470"):
        Transport(url)
