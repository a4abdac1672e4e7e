import os
import resource

import pytest

from graphmill_models import limits, tensors
from graphmill_models.api import protocol
from tests.scheduler.http.scripted import EchoWorker, User
from tests.services import wait_until


def files(fleet, digest):
    return list(fleet.home.glob(f"blobs/*/{digest}*"))


def missing(user, digest):
    return user.ok("POST", "/v1/blobs", {"digests": [digest]})["digests"] == [digest]


def stored_bytes(owner, tenant):
    tenants = owner.ok("GET", "/v1/tenants")["tenants"]
    return sum(row["stored_bytes"] for row in tenants if row["name"] == tenant)


def test_a_blob_comes_back_whole_and_is_stored_once(served, owner, user, tenant):
    for data in (b"", os.urandom(3 * limits.MIB + 1)):
        assert missing(user, tensors.digest(data))
        digest = user.upload(data)
        assert not missing(user, digest)
        assert user.send("GET", f"/v1/blobs/{digest}").body == data
    user.upload(data)
    wait_until(lambda: len(files(served, digest)) == 1, "the second copy to go")
    assert stored_bytes(owner, tenant) == len(data)


def test_bytes_with_another_hash_leave_nothing(served, owner, user, tenant):
    digest = tensors.digest(tenant.encode())
    reply = user.send("PUT", f"/v1/blobs/{digest}", os.urandom(2 * limits.MIB))
    assert (reply.status, digest in reply.json["error"]) == (400, True)
    assert missing(user, digest)
    assert (files(served, digest), stored_bytes(owner, tenant)) == ([], 0)


def test_an_abandoned_upload_leaves_nothing(served, owner, user, tenant):
    digest = tensors.digest(tenant.encode())
    with user.connect() as connection:
        headers = user.headers | {"Content-Length": 1000}
        connection.request("PUT", f"/v1/blobs/{digest}", b"the start", headers)
        wait_until(lambda: files(served, digest), "the upload to begin")
    wait_until(lambda: stored_bytes(owner, tenant) == 0, "the reservation to go")
    assert files(served, digest) == []


def test_limits_refuse_an_upload_before_its_body_is_sent(owner, user, tenant):
    def announce(headers):
        return user.send("PUT", f"/v1/blobs/{'0' * 64}", None, headers)

    owner.ok("PUT", f"/v1/tenants/{tenant}", {"max_bytes": 10})
    over_quota = announce({"Content-Length": 11})
    assert (over_quota.status, over_quota.headers["Retry-After"]) == (429, "30")
    assert announce({"Content-Length": limits.TENSOR_BYTES + 1}).status == 413
    assert announce({"Transfer-Encoding": "chunked"}).status == 411


def test_the_quota_spares_workers_alone(owner, user, tenant):
    owner.ok("PUT", f"/v1/tenants/{tenant}", {"max_bytes": 1})
    path = f"/v1/blobs/{tensors.digest(b'an output')}?tenant={tenant}"
    assert user.send("PUT", path, b"an output").status == 429
    assert owner.invite("worker").send("PUT", path, b"an output").status == 200


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 3)])
def test_a_lost_or_cut_file_is_forgotten_so_that_uploading_mends_it(served, user, tenant, harm):
    digest = user.upload(data := tenant.encode())
    harm(*files(served, digest))
    assert user.send("GET", f"/v1/blobs/{digest}").status == 404
    assert missing(user, digest)
    assert user.send("GET", f"/v1/blobs/{user.upload(data)}").body == data


def test_a_file_that_cannot_be_read_is_kept_until_an_upload_replaces_it(served, user, tenant):
    digest = user.upload(data := tenant.encode())
    [path] = files(served, digest)
    path.unlink()
    path.symlink_to(path)
    assert missing(user, digest)
    assert user.send("GET", f"/v1/blobs/{digest}").status == 503
    assert user.send("GET", f"/v1/blobs/{user.upload(data)}").body == data


def test_an_unmounted_folder_makes_no_blob_forgotten(idle):
    scheduler, user, folder = idle.start_scheduler(), User(idle.url), idle.home / "blobs"
    path = f"/v1/blobs/{user.upload(b'weights')}"
    mounted = folder.rename(idle.home / "elsewhere")
    assert user.send("GET", path).status == 503
    assert user.send("POST", "/v1/blobs", {"digests": [path.rpartition("/")[2]]}).status == 503
    assert scheduler.restart(wait=False).wait() == 1
    assert "Set GRAPHMILL_BLOBS" in scheduler.output()
    mounted.replace(folder)
    scheduler.start()
    assert user.send("GET", path).body == b"weights"


def test_a_full_disk_is_unavailable_and_leaves_nothing(idle):
    scheduler, user = idle.start_scheduler(), User(idle.url)
    digest = tensors.digest(data := bytes(12 * limits.MIB))
    resource.prlimit(scheduler.pid, resource.RLIMIT_FSIZE, (8 * limits.MIB, resource.RLIM_INFINITY))
    reply = user.send("PUT", f"/v1/blobs/{digest}", data)
    assert (reply.status, reply.json["type"]) == (503, "StorageFull")
    assert (files(idle, digest), stored_bytes(user, "default")) == ([], 0)
    resource.prlimit(scheduler.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert not missing(user, user.upload(data))


def test_of_the_blobs_that_a_worker_doubts_only_the_damaged_are_forgotten(idle):
    idle.start_scheduler()
    user, worker = User(idle.url), EchoWorker(idle)
    sound, damaged = user.upload(b"sound"), user.upload(b"damaged")
    files(idle, damaged)[0].write_bytes(b"dam4ged")
    user.submit(user.add_echo("uint8"), {"shape": [7], "blob": damaged})
    worker.call(
        protocol.REPORT, protocol.Report(damaged=[sound, damaged]), task=worker.next_run().id
    )
    assert (missing(user, sound), missing(user, damaged)) == (False, True)
    assert user.send("GET", f"/v1/blobs/{user.upload(b'damaged')}").body == b"damaged"
