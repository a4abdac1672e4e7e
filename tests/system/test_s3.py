"""Blobs in a real S3 server, and the presigned URLs that lead to it."""

import asyncio
import os
import socket
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import obstore
import pytest
import torch

import graphmill
from graphmill.transport.aio import LoopLink
from graphmill.transport.links import ThreadLink
from graphmill_models import limits
from graphmill_models.http.transport import Transport
from graphmill_models.settings import SchedulerSettings
from graphmill_models.tensors import digest
from graphmill_scheduler import checkup
from tests.cluster import Fleet, wait_until
from tests.scheduler.http.scripted import OWNER, User
from tests.seaweed import BUCKET, send

LARGE = 2 * limits.MIB


@pytest.fixture(scope="module")
def fleet(seaweed, tmp_path_factory):
    blobs = f"s3://{BUCKET}/a/fleet"
    with Fleet(tmp_path_factory.mktemp("s3"), token=OWNER, blobs=blobs) as fleet:
        with pytest.MonkeyPatch.context() as monkeypatch:
            seaweed.configure(monkeypatch)
            fleet.scheduler = fleet.start_scheduler()
        fleet.bucket, fleet.owner = seaweed.store("a/fleet"), User(fleet.url, OWNER)
        fleet.worker = fleet.start_worker(token=fleet.owner.invite("worker").token)
        seaweed.warm_up()
        yield fleet


@pytest.fixture
def user(fleet, seaweed):
    if not seaweed.running:
        seaweed.start().warm_up()
    user = fleet.owner.invite("client", tenant := uuid.uuid4().hex)
    user.tenant = tenant
    return user


@pytest.fixture
def data():
    return os.urandom(LARGE)


def objects(fleet, data):
    paths = (entry["path"] for entry in obstore.list(fleet.bucket).collect())
    return [path for path in paths if digest(data) in path]


def stored_bytes(fleet, user):
    return sum(t.stored_bytes for t in fleet.client.tenants() if t.name == user.tenant)


def begin(user, data):
    return user.ok("POST", f"/v1/blobs/{digest(data)}/begin", {"size": len(data)})


def end(user, data, ticket):
    return user.send("POST", f"/v1/blobs/{digest(data)}/end", {"upload": ticket["upload"]})


def upload_directly(user, data):
    ticket = begin(user, data)
    assert send("PUT", ticket["url"], data)[0] == 200
    assert end(user, data, ticket).json == {"state": "stored"}
    return ticket


def download(user, data, query=""):
    return user.send("GET", f"/v1/blobs/{digest(data)}{query}")


def let_an_hour_pass(fleet, user):
    with closing(sqlite3.connect(fleet.home / "graphmill.db", timeout=60)) as database, database:
        sql = "UPDATE blobs SET due = due - 3601, offered_until = 0 WHERE tenant = ?"
        database.execute(sql, [user.tenant])


def direct_uploads(fleet, user):
    with closing(sqlite3.connect(fleet.home / "graphmill.db", timeout=60)) as database:
        sql = "SELECT digest FROM blobs WHERE tenant = ? AND location LIKE 'incoming/%'"
        return {name for (name,) in database.execute(sql, [user.tenant])}


def test_weights_inputs_and_outputs_go_straight_through_the_bucket(fleet, user, caplog):
    model = torch.nn.Linear(640, 640).eval().requires_grad_(False)
    inputs = torch.randn(2, 640, 640)

    async def run_async(x):
        async with graphmill.connect_async(fleet.url, user.token) as client:
            return await (await (await client.session("s")).graph("g")).run(x)

    with graphmill.connect(fleet.url, user.token) as client:
        graph = client.session("s").add_graph("g", model, example=inputs[0], compile="never")
        results = [graph.run(inputs[0]), asyncio.run(run_async(inputs[1]))]
    outputs = [np.asarray(result["output"]) for result in results]
    np.testing.assert_allclose(outputs, model(inputs), atol=1e-4)

    large = [model.weight.numpy(), *inputs.numpy(), *outputs]
    assert direct_uploads(fleet, user) == {digest(array.tobytes()) for array in large}
    assert "going by the scheduler" not in fleet.worker.output() + caplog.text
    assert not (fleet.home / "blobs").exists()

    let_an_hour_pass(fleet, user)
    wait_until(lambda: not direct_uploads(fleet, user), "the sweep")
    assert download(user, large[0].tobytes()).body == large[0].tobytes()


@pytest.mark.parametrize("size", [0, 100, LARGE, 17 * limits.MIB])
def test_plain_http_needs_only_the_scheduler(fleet, user, size):
    user.upload(data := os.urandom(size))
    assert download(user, data).body == data
    assert obstore.get(fleet.bucket, *objects(fleet, data)).bytes() == data


@pytest.mark.parametrize("size", [100, 17 * limits.MIB])
def test_wrong_bytes_through_the_scheduler_leave_nothing(fleet, user, data, size):
    reply = user.send("PUT", f"/v1/blobs/{digest(data)}", bytes(size))
    assert (reply.status, digest(data) in reply.json["error"]) == (400, True)
    assert (objects(fleet, data), stored_bytes(fleet, user)) == ([], 0)


def test_only_a_large_download_is_redirected_and_its_url_only_reads_it(fleet, user, data):
    user.upload(b"small")
    assert download(user, b"small", "?direct=true").body == b"small"
    upload_directly(user, data)
    url = download(user, data, "?direct=true").headers["Location"]
    assert send("GET", url) == (200, data)
    neighbour = url.replace(*objects(fleet, data)[:1], *objects(fleet, b"small"))
    misuses = [("PUT", url, b"x"), ("DELETE", url), ("GET", neighbour), ("GET", url.split("?")[0])]
    assert [send(*request)[0] for request in misuses] == [403] * 4


def test_an_upload_of_another_hash_becomes_no_blob(fleet, user, data):
    ticket = begin(user, data)
    assert send("PUT", ticket["url"], bytes(LARGE))[0] == 200
    reply = end(user, data, ticket)
    assert (reply.status, digest(data) in reply.json["error"]) == (400, True)
    assert (download(user, data).status, stored_bytes(fleet, user)) == (404, 0)
    wait_until(lambda: objects(fleet, data) == [], "the upload to be deleted")


@pytest.mark.parametrize("announced", [LARGE - 1, LARGE + 1])
def test_the_bucket_takes_only_the_size_that_was_announced(fleet, user, data, announced):
    ticket = user.ok("POST", f"/v1/blobs/{digest(data)}/begin", {"size": announced})
    with suppress(ConnectionError):  # It may refuse without reading the body.
        assert send("PUT", ticket["url"], data)[0] == 403
    assert objects(fleet, data) == []
    assert end(user, data, ticket).json == {"state": "missing"}


def test_a_url_that_is_still_valid_cannot_replace_a_blob(fleet, user, data):
    ticket = upload_directly(user, data)
    wait_until(lambda: len(objects(fleet, data)) == 1, "the upload to be deleted")
    assert send("PUT", ticket["url"], bytes(LARGE))[0] == 200
    assert end(user, data, ticket).json == {"state": "stored"}
    assert (download(user, data).body, stored_bytes(fleet, user)) == (data, LARGE)
    let_an_hour_pass(fleet, user)
    wait_until(lambda: objects(fleet, data) == [], "both objects to be collected")
    assert stored_bytes(fleet, user) == 0


def test_an_upload_that_is_never_ended_is_no_blob_and_is_collected(fleet, user, data):
    send("PUT", begin(user, data)["url"], data)
    assert (download(user, data).status, stored_bytes(fleet, user)) == (404, LARGE)
    let_an_hour_pass(fleet, user)
    wait_until(lambda: objects(fleet, data) == [], "it to be collected")
    assert stored_bytes(fleet, user) == 0


def test_an_upload_that_is_ended_many_times_at_once_is_stored_once(fleet, user, data):
    send("PUT", (ticket := begin(user, data))["url"], data)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: end(user, data, ticket).json["state"], range(4))) == {
            "stored"
        }
    assert stored_bytes(fleet, user) == LARGE
    wait_until(lambda: len(objects(fleet, data)) == 1, "one object to be left")


def test_a_tenant_gets_nothing_from_anothers_hash_or_ticket(fleet, user, data):
    stranger = fleet.owner.invite("client", "stranger")
    send("PUT", (ticket := begin(user, data))["url"], data)
    assert end(stranger, data, ticket).json == {"state": "missing"}
    assert end(user, data, ticket).json == {"state": "stored"}
    assert end(stranger, data, begin(stranger, data)).json == {"state": "missing"}
    assert download(stranger, data, "?direct=true").status == 404
    assert download(stranger, data, f"?direct=true&tenant={user.tenant}").status == 401
    as_user = {"size": LARGE, "tenant": user.tenant}
    assert stranger.send("POST", f"/v1/blobs/{digest(data)}/begin", as_user).status == 401


def test_tickets_keep_to_the_quota_and_to_what_one_put_takes(fleet, user):
    def ask(size):
        return user.send("POST", f"/v1/blobs/{'0' * 64}/begin", {"size": size})

    fleet.client.set_tenant(user.tenant, max_bytes=LARGE)
    assert ask(limits.DIRECT_UPLOAD_BYTES + 1).json["url"] is None
    assert [ask(size).status for size in (limits.TENSOR_BYTES + 1, LARGE, LARGE)] == [400, 200, 429]


def test_a_lost_object_is_forgotten_so_that_uploading_mends_it(fleet, user, data):
    user.upload(data)
    obstore.delete(fleet.bucket, objects(fleet, data))
    with closing(Transport(fleet.url, user.token)) as transport:
        with pytest.raises(graphmill.NotFound, match="upload it again"):
            transport.download(digest(data))
        transport.upload(data, digest(data))
        assert transport.download(digest(data)) == data


@pytest.mark.parametrize("first", ["upload", "download"])
@pytest.mark.parametrize("kind", [ThreadLink, LoopLink])
def test_a_client_that_cannot_reach_the_bucket_goes_by_the_scheduler(
    fleet, seaweed, user, data, kind, first, monkeypatch, caplog
):
    def firewalled(sock, address):
        if f"http://{address[0]}:{address[1]}" == seaweed.url:
            raise ConnectionRefusedError("a firewall")
        return super(socket.socket, sock).connect(address)

    async def transfer():
        link = kind(fleet.url, user.token, None)
        if first == "upload":
            await link.upload(digest(data), data)
        try:
            return await link.download(digest(data))
        finally:
            await link.close()

    if first == "download":
        user.upload(data)
    monkeypatch.setattr(socket.socket, "connect", firewalled)
    assert asyncio.run(transfer()) == data
    assert caplog.text.count("going by the scheduler") == 1
    assert "Signature" not in caplog.text
    assert stored_bytes(fleet, user) == LARGE


@pytest.mark.usefixtures("user")
def test_the_doctor_tells_a_sound_bucket_from_a_wrong_url_or_key(seaweed, tmp_path, monkeypatch):
    def check(url=f"s3://{BUCKET}/doctor"):
        return asyncio.run(checkup.check_storage(SchedulerSettings(home=tmp_path, blobs=url)))[1]

    seaweed.configure(monkeypatch)
    assert check().status == "ok"
    assert obstore.list(seaweed.store("doctor")).collect() == []
    assert "s3://BUCKET/PREFIX" in check("s3:///no-bucket").detail
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert (check().status, "403" in check().detail) == ("fault", True)


def test_an_outage_of_the_bucket_makes_no_blob_forgotten(fleet, seaweed, user, data):
    user.upload(data)
    seaweed.kill()
    with closing(Transport(fleet.url, user.token, patience=0)) as transport:
        with pytest.raises(graphmill.Unavailable, match="cannot store the blob"):
            transport.upload(data[::-1], digest(data[::-1]))
        with pytest.raises(graphmill.Unavailable, match="cannot read the blob"):
            transport.download(digest(data))
    # It cannot be proved sound, so an offer asks for it again. It is still kept.
    assert user.ok("POST", "/v1/blobs", offer := {"digests": [digest(data)]}) == offer
    assert stored_bytes(fleet, user) == LARGE
    checks = fleet.owner.ok("GET", "/v1/health")["checks"]
    assert [check["part"] for check in checks if check["status"] == "fault"] == ["blobs"]
    assert seaweed.secret not in fleet.scheduler.output()
