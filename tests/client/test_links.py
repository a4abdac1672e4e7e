"""The two links, each against a server that answers from a script."""

import asyncio

import msgspec
import pytest

import graphmill
from graphmill.transport.aio import LoopLink
from graphmill.transport.blobs import upload_lazily
from graphmill.transport.links import ThreadLink
from graphmill_models.api.basics import Changed, Empty
from graphmill_models.api.blobs import Missing, Receipt, Ticket
from graphmill_models.errors import InvalidInput, Overloaded, Unauthorized, Unavailable
from graphmill_models.tensors import digest
from tests.models.test_transport import COUNT, HANG_UP, LARGE, SEVEN, refusing, serving


@pytest.fixture(params=[ThreadLink, LoopLink])
def run(request):
    async def main(server, work, patience):
        link = request.param(server.url, "secret", patience)
        try:
            return await work(link)
        finally:
            await link.close()

    return lambda server, work, patience=30: asyncio.run(main(server, work, patience))


def count(link):
    return link.call(COUNT, Empty())


def giving(*replies):
    return [(200, msgspec.msgpack.encode(reply), {}) for reply in replies]


def test_a_call_is_repeated_through_hang_ups_and_gateway_errors(run):
    with serving(HANG_UP, (502, b"bad gateway", {}), SEVEN) as server:
        assert run(server, count) == Changed(7)
    assert [seen.headers["Authorization"] for seen in server.seen] == ["Bearer secret"] * 3


def test_patience_runs_out(run):
    with (
        serving((503, b"restarting", {})) as server,
        pytest.raises(Unavailable, match="restarting"),
    ):
        run(server, count, patience=0.05)


def test_a_refusal_is_raised_at_once_with_its_retry_after(run):
    answer = refusing(Overloaded("full"), **{"Retry-After": 3})
    with serving(answer) as server, pytest.raises(Overloaded, match="full") as caught:
        run(server, count)
    assert (caught.value.retry_after, len(server.seen)) == (3, 1)


def test_a_large_upload_that_is_refused_sends_nothing_and_spoils_no_later_call(run):
    async def work(link):
        with pytest.raises(Unauthorized, match="revoked"):
            await link.upload(digest(LARGE), LARGE)
        return await count(link)

    with serving(*giving(Ticket()), refusing(Unauthorized("revoked")), SEVEN) as server:
        assert run(server, work) == Changed(7)
    assert server.seen[1].body == b""


@pytest.mark.parametrize("data", [b"", b"small"], ids=len)
def test_a_small_blob_is_uploaded_in_one_request(run, data):
    with serving(*giving(Empty())) as server:
        run(server, lambda link: link.upload(digest(data), memoryview(data)))
    assert [(seen.path, seen.body) for seen in server.seen] == [(f"/v1/blobs/{digest(data)}", data)]


def test_large_blobs_go_to_and_from_a_bucket_without_the_token(run):
    async def work(link):
        await link.upload(digest(LARGE), memoryview(LARGE))
        return await link.download(digest(LARGE))

    with serving((200, b"", {}), (200, LARGE, {})) as store:
        url = f"{store.url}/bucket/key?signature=a%2Fb"
        uploading = giving(Ticket(url, "1f"), Receipt("checking"), Receipt("stored"))
        with serving(*uploading, (307, b"", {"Location": url})) as server:
            assert run(server, work) == LARGE
    put, get = store.seen
    assert (put.body, put.path, get.path) == (LARGE, *["/bucket/key?signature=a%2Fb"] * 2)
    assert "Authorization" not in [*put.headers, *get.headers]


def test_blobs_that_there_was_no_time_to_check_are_offered_again_and_not_uploaded(run):
    readers = {name: lambda name=name: memoryview(name.encode()) for name in ("sound", "damaged")}
    both, damaged = [digest(b"sound"), digest(b"damaged")], [digest(b"damaged")]
    with serving(*giving(Missing(both, unchecked=both), Missing(damaged), Empty())) as server:
        run(server, lambda link: upload_lazily(link, readers))
    assert [request.body for request in server.seen][2:] == [b"damaged"]


def test_a_damaged_download_is_refused(run):
    with serving((200, b"other", {})) as server, pytest.raises(graphmill.NotFound):
        run(server, lambda link: link.download(digest(b"bytes")))


def test_the_url_and_token_default_to_the_environment(monkeypatch):
    with serving(refusing(Unauthorized("no"))) as server:
        monkeypatch.setenv("GRAPHMILL_URL", server.url + "/")
        monkeypatch.setenv("GRAPHMILL_TOKEN", "from-the-environment")
        with graphmill.connect() as client, pytest.raises(Unauthorized):
            client.workers()
    assert client.url == server.url
    assert server.seen[0].headers["Authorization"] == "Bearer from-the-environment"
    with pytest.raises(InvalidInput, match="looks like http://"):
        graphmill.connect("gpubox:8470")
