"""Callers of a real scheduler that need no torch: a plain HTTP user, and a worker that echoes."""

import http.client
import json
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from graphmill_models import tensors
from graphmill_models.api import protocol, stacks
from graphmill_models.api.basics import Empty
from graphmill_models.broker.addresses import queue_name
from graphmill_models.errors import NotFound
from graphmill_models.graph import graphs
from graphmill_models.graph.nodes import Block, Ref
from graphmill_models.graph.signatures import Port, Signature, Size
from graphmill_models.http.transport import Transport
from tests.cluster import Fleet
from tests.services import wait_until

OWNER = "the-owner-token"


def open_fleet(folder, **settings):
    """Its broker is a folder, which a scripted worker can read with no Celery."""
    defaults = {"broker": f"filesystem://{folder / 'broker'}", "lease_seconds": 600}
    return Fleet(folder, **defaults | settings)


def echo_graph(dtype="float32", shape=("n",)):
    """Its output `y` is its input `x`."""
    sizes = {size: Size(2) for size in shape if isinstance(size, str)}
    signature = Signature([Port("x", dtype, shape)], [Port("y", dtype, shape)], sizes)
    return graphs.Graph(signature=signature, variables=[], body=Block(["x"], [], [Ref("x")]))


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        def refuse(word):
            raise AssertionError(f"{word} is not JSON")

        return json.loads(self.body, parse_constant=refuse)


class User:
    """Speaks JSON, as curl does."""

    def __init__(self, url, token=None, **headers):
        self.url, self.token = url, token
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if token:
            self.headers["Authorization"] = f"Bearer {token}"

    def connect(self):
        return closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120))

    def send(self, method, path, body=None, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connect() as connection:
            connection.request(method, path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def ok(self, method, path, body=None):
        reply = self.send(method, path, body)
        assert reply.status == 200, reply.body
        return reply.json

    def invite(self, role="client", tenant="default", **options):
        token = self.ok("POST", "/v1/tokens", {"role": role, "tenant": tenant, **options})
        user = User(self.url, token["secret"])
        user.token_id = token["id"]
        return user

    def upload(self, data):
        digest = tensors.digest(data)
        self.ok("PUT", f"/v1/blobs/{digest}", data)
        return digest

    def add_echo(self, dtype="float32", shape=("n",), session=None, name="echo", **options):
        """By default in a new session. Gives the graph's path."""
        graph = echo_graph(dtype, shape)
        path = f"/v1/sessions/{session or uuid.uuid4().hex}"
        self.ok("PUT", path)
        request = {"graph": self.upload(graphs.encode(graph)), "weights": {}, "options": options}
        self.ok("PUT", f"{path}/graphs/{name}", request)
        return f"{path}/graphs/{name}"

    def submit(self, graph, x=(1, 2), **options):
        request = {"inputs": {"x": x}, "options": options, "wait": 0}
        return self.ok("POST", f"{graph}/run", request)["id"]

    def result(self, job, wait=30):
        return self.ok("GET", f"/v1/jobs/{job}/result?wait={wait}")


def session_of(graph):
    return graph.partition("/graphs/")[0]


class EchoWorker:
    def __init__(self, fleet, url=None):
        self.id = f"echo-{uuid.uuid4().hex[:8]}"
        self.transport = Transport(url or fleet.url, fleet.token)
        self.queue = Path(fleet.folder, "broker", queue_name(self.id))
        registration = protocol.Registration(
            protocol.VERSION, "0", "box", 1, "cpu", "x86_64", "2", 1 << 30
        )
        self.call(protocol.REGISTER, registration)

    def call(self, route, request, **params):
        return self.transport.call(route, request, worker=self.id, **params)

    def heartbeat(self):
        return self.call(protocol.HEARTBEAT, protocol.Heartbeat([], []))

    def arrivals(self):
        """Takes the messages that the broker holds, and gives the tasks that they name."""
        tasks = []
        for path in sorted(self.queue.glob("*")):
            arguments = json.loads(json.loads(path.read_bytes())["body"])[0]
            path.unlink()
            with suppress(NotFound):
                tasks += [self.call(protocol.GET_TASK, Empty(), task=id) for id in arguments[:1]]
        for task in tasks:
            task.jobs = stacks.spread(task.jobs)
        return tasks

    def finish(self, task):
        outcomes = [
            protocol.Outcome(job.id, "succeeded", {"y": job.inputs["x"]} if job.inputs else {})
            for job in task.jobs
        ]
        report = protocol.Report(outcomes, written=[] if task.kind == "build" else None)
        return self.call(protocol.REPORT, report, task=task.id).accepted

    def next_run(self):
        """Builds until it is given jobs to run."""
        while True:
            for task in wait_until(self.arrivals, "a task"):
                if task.kind == "run":
                    return task
                self.finish(task)

    @contextmanager
    def serving(self):
        def serve():
            while not stop.wait(0.005):
                for task in self.arrivals():
                    self.finish(task)

        stop, thread = threading.Event(), threading.Thread(target=serve)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()
            self.transport.close()
