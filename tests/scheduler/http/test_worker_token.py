"""`GRAPHMILL_WORKER_TOKEN` is a shared worker's token, and no more."""

from graphmill_models.tensors import digest
from tests.cluster import Fleet
from tests.scheduler.http.scripted import OWNER, User


def test_it_reaches_a_tenants_blobs_until_that_is_confined_and_runs_no_command(tmp_path):
    with Fleet(tmp_path, token=OWNER, worker_token="the-workers-token") as fleet:
        url = fleet.start_scheduler().url
        owner, worker = User(url, OWNER), User(url, "the-workers-token")
        owner.invite("client", "acme").upload(b"weights")
        blob = f"/v1/blobs/{digest(b'weights')}?tenant=acme"
        assert worker.send("GET", blob).status == 200
        refused = ["/v1/tokens", "/v1/sessions", "/metrics"]
        assert {worker.send("GET", path).status for path in refused} == {401}
        assert User(url, "the-workers-toke").send("GET", blob).status == 401
        owner.ok("PUT", "/v1/tenants/acme", {"confined": True})
        assert worker.send("GET", blob).status == 401
