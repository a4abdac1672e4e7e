import json
import time

import pytest

from graphmill_models.api import protocol
from graphmill_models.errors import NotFound
from tests.scheduler.http.scripted import OWNER, EchoWorker, User, open_fleet
from tests.services import Redis, wait_until

TRITON_INPUT = {"name": "x", "shape": [1], "datatype": "FP32", "data": [7]}


def workers(user):
    return [worker["id"] for worker in user.ok("GET", "/v1/workers")["workers"]]


def test_a_second_scheduler_on_one_sqlite_home_is_refused(idle):
    idle.start_scheduler()
    second = idle.start_scheduler(wait=False)
    assert second.wait() == 1
    [line] = second.output().splitlines()
    assert "another scheduler is using" in line


def test_a_password_stays_out_of_the_reason_for_not_starting(idle, postgres):
    url = postgres.url("absent").replace("graphmill@", "graphmill:hunter2@")
    scheduler = idle.start_scheduler(wait=False, database=url)
    assert scheduler.wait() == 1
    assert "the database cannot be used" in scheduler.output()
    assert "hunter2" not in scheduler.output()


def test_sigterm_answers_long_polls_and_keeps_their_jobs(idle):
    scheduler, user = idle.start_scheduler(), User(idle.url)
    graph = user.add_echo()
    with user.connect() as connection:
        connection.request("POST", graph + "/run", json.dumps({"inputs": {"x": [5]}, "wait": 30}))
        wait_until(lambda: user.ok("GET", "/v1/jobs")["jobs"], "the job to be accepted")
        assert scheduler.stop() == 0
        answer = json.load(connection.getresponse())
    assert answer["status"] == "queued"
    scheduler.start()
    with EchoWorker(idle).serving():
        assert user.result(answer["id"])["outputs"]["y"]["data"] == [5]


def test_submits_are_accepted_while_the_broker_is_frozen_and_sent_after(idle):
    redis = idle.adopt(Redis(idle.folder)).start()
    scheduler, user = idle.start_scheduler(broker=redis.url), User(idle.url)
    graph, worker = user.add_echo(), EchoWorker(idle)
    redis.freeze()
    user.submit(graph)
    wait_until(lambda: "jobs wait until it is back" in scheduler.output(), "a publish to fail")
    assert user.ok("GET", f"/v1/jobs/{user.submit(graph)}")["status"] == "queued"
    assert user.ok("GET", "/readyz") == {"ready": True}
    redis.restart()
    with redis.connect() as connection:
        wait_until(lambda: worker.heartbeat() and connection.keys(f"*{worker.id}"), "a resend")


@pytest.mark.slow
def test_a_silent_worker_expires_but_not_for_the_schedulers_own_absence(idle):
    lease = 2
    scheduler, user = idle.start_scheduler(lease_seconds=lease), User(idle.url)
    worker = EchoWorker(idle)
    for leave, come_back in ((scheduler.freeze, scheduler.thaw), (scheduler.kill, scheduler.start)):
        leave()
        time.sleep(lease)  # The absence itself, which no condition could stand for.
        come_back()
        for _ in range(3):
            user.ok("PUT", "/v1/sessions/commit")
        assert worker.heartbeat().state == "active"
    wait_until(lambda: not workers(user), "the worker to expire")
    with pytest.raises(NotFound):
        worker.heartbeat()


def test_a_departed_workers_queue_is_deleted(idle):
    idle.start_scheduler()
    user, worker = User(idle.url), EchoWorker(idle)
    user.submit(user.add_echo())
    wait_until(worker.queue.exists, "a task to be published")
    worker.call(protocol.FAREWELL, protocol.Farewell(crashed=False, reason="done"))
    wait_until(lambda: not worker.queue.exists(), "the queue to go")
    assert workers(user) == []


def test_a_database_that_restarts_is_unavailable_and_then_served_again(idle, own_postgres):
    idle.start_scheduler(database=own_postgres.url("postgres"))
    user = User(idle.url)
    job = user.submit(graph := user.add_echo())
    own_postgres.kill()
    refusal = user.send("POST", graph + "/run", {"inputs": {"x": [1]}})
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
    assert [user.send("GET", probe).status for probe in ("/healthz", "/readyz")] == [200, 503]
    own_postgres.start()
    wait_until(lambda: user.send("GET", "/readyz").status == 200, "the scheduler to reconnect")
    with EchoWorker(idle).serving():
        assert user.result(job)["status"] == "succeeded"


@pytest.mark.slow
def test_an_outage_after_acceptance_tells_no_caller_to_submit_again(idle, own_postgres):
    idle.start_scheduler(database=own_postgres.url("postgres"))
    user = User(idle.url)
    graph = user.add_echo(session="default")
    with user.connect() as run, user.connect() as infer:
        infer.request("POST", "/v2/models/echo/infer", json.dumps({"inputs": [TRITON_INPUT]}))
        run.request("POST", graph + "/run", json.dumps({"inputs": {"x": [5]}}))
        wait_until(lambda: len(user.ok("GET", "/v1/jobs")["jobs"]) == 2, "both to be accepted")
        own_postgres.kill()
        answer = json.load(run.getresponse())
        assert answer["status"] == "queued"
        own_postgres.start()
        wait_until(lambda: user.send("GET", "/readyz").status == 200, "the scheduler to reconnect")
        with EchoWorker(idle).serving():
            assert json.load(infer.getresponse())["outputs"][0]["data"] == [7]
            assert user.result(answer["id"])["outputs"]["y"]["data"] == [5]


def test_an_inference_with_a_key_is_one_job_across_a_restart(idle):
    scheduler, user = idle.start_scheduler(), User(idle.url)
    user.add_echo(session="default")
    request = {"inputs": [TRITON_INPUT], "parameters": {"key": "once"}}
    with user.connect() as connection:
        connection.request("POST", "/v2/models/echo/infer", json.dumps(request))
        [job] = wait_until(lambda: user.ok("GET", "/v1/jobs")["jobs"], "the job to be accepted")
        scheduler.stop()
        assert connection.getresponse().status == 503
    scheduler.start()
    with EchoWorker(idle).serving():
        assert user.ok("POST", "/v2/models/echo/infer", request)["parameters"]["job"] == job["id"]


def test_two_schedulers_on_one_postgresql_act_as_one(tmp_path, postgres_url):
    with open_fleet(tmp_path, token=OWNER, database=postgres_url) as fleet:
        pair = [fleet.start_scheduler(wait=False) for _ in range(2)]
        first, second = (User(scheduler.wait_ready().url, OWNER) for scheduler in pair)
        graph = first.add_echo()
        with EchoWorker(fleet, second.url).serving():
            for value, user in enumerate([first, second] * 3):
                answer = user.ok("POST", graph + "/run", {"inputs": {"x": [value]}})
                assert answer["outputs"]["y"]["data"] == [value]
        assert first.result(answer["id"]) == answer
        guest = first.invite()
        elsewhere = User(second.url, guest.token)
        elsewhere.ok("GET", graph)
        first.ok("DELETE", f"/v1/tokens/{guest.token_id}")
        wait_until(lambda: elsewhere.send("GET", graph).status == 401, "the revocation to spread")
