"""What each kind of worker's token reaches, on a real scheduler and Redis."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from graphmill_models import tensors
from graphmill_models.api import blobs, protocol
from graphmill_models.api.basics import Empty
from graphmill_models.api.protocol import Compiled, Context, ContextKey, Heartbeat, Registration
from graphmill_models.errors import Conflict, Error, NotFound, Unauthorized
from graphmill_models.http.transport import Transport
from graphmill_scheduler.http.endpoints import ENDPOINTS
from tests.cluster import Fleet, wait_until
from tests.scheduler.http.scripted import OWNER, EchoWorker, User, session_of


def hello(**changes):
    known = {"polls": True} | changes
    return Registration(protocol.VERSION, "0", "box", 1, "cpu", "x86_64", "2", 1 << 30, **known)


class Worker(EchoWorker):
    """It finds its tasks by polling, so whatever is sent to Redis stays there."""

    def __init__(self, url, token, **changes):
        self.id, self.transport = f"w-{uuid.uuid4().hex[:8]}", Transport(url, token, patience=0)
        self.welcome = self.call(protocol.REGISTER, hello(**changes))
        self.heard_of = 0

    def arrivals(self):
        tasks = self.call(protocol.POLL, protocol.Poll(self.heard_of)).tasks
        self.heard_of = max(tasks, default=self.heard_of)
        return [self.call(protocol.GET_TASK, Empty(), task=task) for task in tasks]

    def leave(self):
        with closing(self.transport), suppress(NotFound):
            self.call(protocol.FAREWELL, protocol.Farewell(False, "done"))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dedicated")
    with Fleet(folder, token=OWNER, heartbeat_seconds=0.05, lease_seconds=600) as fleet:
        fleet.start_scheduler()
        yield fleet


@pytest.fixture
def join(served, owner, tenant):
    """Even a shared worker's token names the test's tenant, as released ones may."""
    joined = []

    def join(dedicated_to=None, **changes):
        token = owner.invite("worker", dedicated_to or tenant, dedicated=bool(dedicated_to)).token
        joined.append(Worker(served.url, token, **changes))
        return joined[-1]

    yield join
    for worker in joined:
        worker.leave()


def confine(owner, tenant, confined=True):
    assert owner.ok("PUT", f"/v1/tenants/{tenant}", {"confined": confined})["confined"] is confined


def answer(call, *args, **params):
    try:
        return call(*args, **params)
    except Error as error:
        return type(error)


def test_a_confined_tenants_job_waits_for_its_own_worker_and_never_touches_the_broker(
    served, owner, user, tenant, join
):
    served.redis.wipe()
    confine(owner, tenant)
    shared, foreign = join(), join("other")
    job = user.submit(user.add_echo(), [7])
    assert "dedicated to the confined" in user.ok("GET", f"/v1/jobs/{job}")["waiting_for"]

    own = join(tenant)
    assert (own.welcome.broker, shared.welcome.broker) == ("", served.redis.url)
    assert [worker["id"] for worker in user.ok("GET", "/v1/workers")["workers"]] == [own.id]
    task = own.next_run()
    owner.ok("POST", f"/v1/workers/{own.id}/drain")
    assert own.finish(task)
    assert user.result(job)["outputs"]["y"]["data"] == [7]
    assert shared.arrivals() == foreign.arrivals() == []

    # Messages go out in order, so any for the dedicated worker would be there before this one.
    owner.ok("POST", f"/v1/workers/{shared.id}/drain")
    with served.redis.connect() as redis:
        assert wait_until(redis.keys) == [f"graphmill:worker.{shared.id}".encode()]


@pytest.mark.parametrize(
    ("holder", "stranger"), [("shared", "other"), ("own", "other"), ("own", "shared")]
)
def test_a_stranger_reaches_nothing_of_a_task_by_any_route(
    owner, user, tenant, join, holder, stranger
):
    confine(owner, tenant, holder == "own")
    kinds = {"shared": None, "own": tenant, "other": "other"}
    holder, stranger = join(kinds[holder]), join(kinds[stranger])
    digest = user.upload(b"private")
    user.submit(user.add_echo())
    task = holder.next_run()
    holder.call(protocol.PUT_BUILD, Compiled(tenant, digest), key="k")

    failed = protocol.Report([protocol.Outcome(task.jobs[0].id, "cancelled")])
    refused = protocol.Verdict(False)
    attempts = {
        protocol.REGISTER: (hello(), Conflict),
        protocol.HEARTBEAT: (Heartbeat([], [], leaving=True), NotFound),
        protocol.FAREWELL: (protocol.Farewell(True, "forged"), NotFound),
        protocol.POLL: (protocol.Poll(), NotFound),
        protocol.GET_TASK: (Empty(), NotFound),
        protocol.GET_STATE: (protocol.ReadState(), NotFound),
        protocol.REPORT: (failed, refused),
        protocol.PROGRESS: (protocol.Progress(1, failed), NotFound),
        protocol.SAVE: (protocol.Save(task.session, 0, {}, {}), refused),
        protocol.GET_REVISION: (Empty(), NotFound),
        protocol.GET_BUILD: (Compiled(tenant), Unauthorized),
        protocol.PUT_BUILD: (Compiled(tenant, digest), Unauthorized),
        protocol.CHECK_BLOBS: (blobs.Offer([digest], tenant), Unauthorized),
        blobs.OFFER: (blobs.Offer([digest], tenant), Unauthorized),
        blobs.BEGIN_UPLOAD: (blobs.BeginUpload(7, tenant), Unauthorized),
        blobs.END_UPLOAD: (blobs.EndUpload("1", tenant), Unauthorized),
    }
    open_to_workers = [endpoint for endpoint in ENDPOINTS if "worker" in (endpoint.roles or ())]
    assert {e.route or e.name for e in open_to_workers} == {
        *attempts,
        "upload_blob",
        "download_blob",
    }, "a new route for workers must be tried here"

    names = {"task": task.id, "revision": task.revision, "key": "k", "digest": digest}
    for route, (request, expected) in attempts.items():
        got = answer(stranger.transport.call, route, request, worker=holder.id, **names)
        assert got == expected, route.path
    for route in (protocol.GET_TASK, protocol.GET_STATE, protocol.REPORT):
        request, expected = attempts[route]
        assert answer(stranger.call, route, request, **names) == expected, route.path
    assert answer(stranger.transport.download, digest, tenant) is Unauthorized
    assert answer(stranger.transport.download, digest) in (Unauthorized, NotFound)
    assert answer(stranger.transport.upload, b"private", digest, tenant) is Unauthorized
    by_header = User(stranger.transport.url, Graphmill_Tenant=tenant, **stranger.transport._headers)
    assert by_header.send("GET", f"/v1/blobs/{digest}").status == 401

    assert holder.heartbeat().state == "active"
    assert holder.call(protocol.GET_REVISION, Empty(), **names).name == "echo"
    assert holder.transport.download(digest, tenant) == b"private"


def test_what_a_dedicated_worker_says_of_other_tenants_changes_and_reveals_nothing(
    owner, user, tenant, join
):
    shared = join()
    user.submit(graph := user.add_echo())
    task = shared.next_run()
    foreign = join("other", operators=["mylib.foo"])

    claims = [Context(ContextKey(task.session), name, "s", None, 1) for name in (tenant, "other")]
    orders = foreign.call(protocol.HEARTBEAT, Heartbeat([], claims))
    assert orders.release == [claim.key for claim in claims]
    assert not any(worker["contexts"] for worker in owner.ok("GET", "/v1/workers")["workers"])
    assert not foreign.call(protocol.SAVE, protocol.Save(task.session, 0, {}, {})).accepted
    call = {"call": {"op": "mylib.foo"}, "item": {"inputs": {}}}
    assert b"not an allowed operator" in user.send("POST", session_of(graph) + "/ops", call).body


def test_dedicated_and_shared_workers_never_get_each_others_builds(user, tenant, join):
    sides = {b"shared": (join(), join()), b"dedicated": (join(tenant), join(tenant))}
    for code, (compiler, neighbour) in sides.items():
        assert neighbour.call(protocol.GET_BUILD, Compiled(tenant), key="k").blob is None
        compiler.call(protocol.PUT_BUILD, Compiled(tenant, user.upload(code)), key="k")
    for code, (_, neighbour) in sides.items():
        found = neighbour.call(protocol.GET_BUILD, Compiled(tenant), key="k")
        assert found.blob == tensors.digest(code)


def test_a_dedicated_workers_uploads_are_held_to_its_tenants_limit(owner, tenant):
    owner.ok("PUT", f"/v1/tenants/{tenant}", {"max_bytes": 3})
    path = f"/v1/blobs/{tensors.digest(b'large')}?tenant={tenant}"
    assert owner.invite("worker", tenant, dedicated=True).send("PUT", path, b"large").status == 429
    assert owner.invite("worker", tenant).send("PUT", path, b"large").status == 200


def test_what_could_not_be_kept_apart_is_refused(owner, tenant, join, idle):
    with pytest.raises(Conflict, match="Upgrade Graphmill on this worker"):
        join(tenant, polls=False)
    assert owner.send("POST", "/v1/tokens", {"role": "operator", "dedicated": True}).status == 400
    reply = User(idle.start_scheduler().url).send("PUT", "/v1/tenants/a", {"confined": True})
    assert (reply.status, "GRAPHMILL_TOKEN" in reply.json["error"]) == (409, True)


def test_the_doctor_warns_of_what_undoes_a_confinement(served, owner, tenant, join):
    def warned(*phrases):
        details = str([check["detail"] for check in owner.ok("GET", "/v1/health")["checks"]])
        return [phrase in details for phrase in phrases]

    phrases = (tenant, "an operator's token", "no password")
    confine(owner, tenant)
    join()
    assert warned(*phrases) == [True, False, False]
    join(tenant)
    unbound = Worker(served.url, OWNER)
    assert warned(*phrases) == [False, True, True]
    unbound.leave()


@pytest.mark.slow
def test_another_scheduler_hears_of_a_confinement_and_wakes_a_poll(tmp_path, postgres_url):
    # Unless it is woken, a poll here outlasts the test.
    settings = {"database": postgres_url, "heartbeat_seconds": 1000, "lease_seconds": 2000}
    with Fleet(tmp_path, token=OWNER, **settings) as fleet, ThreadPoolExecutor() as threads:
        first, second = fleet.start_scheduler(), fleet.start_scheduler()
        owner = User(first.url, OWNER)
        user, shared = owner.invite("client", "a"), User(second.url, owner.invite("worker").token)
        blob = f"/v1/blobs/{user.upload(b'private')}?tenant=a"
        assert shared.send("GET", blob).status == 200
        confine(owner, "a")
        wait_until(lambda: shared.send("GET", blob).status == 401, "the confinement")

        own = Worker(second.url, owner.invite("worker", "a", dedicated=True).token)
        polling = threads.submit(own.next_run)
        job = user.submit(user.add_echo())
        assert own.finish(polling.result())
        assert user.result(job)["status"] == "succeeded"
