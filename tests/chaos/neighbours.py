"""A tenant whose ordinary use could hold up all the others. The benchmark times a bystander too.

Each of its ways prepares, and gives a function that does the harm. If that deletes its own jobs, it
says how many seconds their task had lasted.
"""

import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import numpy as np
import pytest

import graphmill
from graphmill_models.limits import MIB
from graphmill_models.tensors import Output
from tests.chaos import hogs
from tests.services import PATIENCE, wait_until
from tests.system import gated

TENANT = "neighbour"
BUDGET = 128 * MIB
"""Of every worker."""
ONE = hogs.number(1)

WAYS = {}


def way(name):
    def register(prepare):
        WAYS[name] = prepare
        return prepare

    return register


class Neighbour:
    def __init__(self, operator, schedulers, gates, full_size=False, absent_device="cuda"):
        """`gates` is the folder of the workers' `gated.environment`."""
        self.token = operator.create_token("client", TENANT).secret
        self.client = graphmill.connect(operator.url, self.token)
        self.address = urlsplit(operator.url)
        self.schedulers, self.gates, self.absent_device = schedulers, gates, absent_device
        self._full_size, self._names = full_size, (f"s{n}" for n in itertools.count())
        self._sessions = []

    @contextmanager
    def prepared(self, name):
        """Gives a function that does the harm. Afterwards, nothing is left of it."""
        yield WAYS[name](self)
        while self._sessions:
            with suppress(graphmill.NotFound):
                self._sessions.pop().delete()

    def size(self, full, small):
        return full if self._full_size else small

    def session(self, **options):
        self._sessions.append(self.client.session(next(self._names), compile="never", **options))
        return self._sessions[-1]

    def graph(self, program, session=None, **options):
        """Built already, since a first build is slow for reasons of its own."""
        graph = (session or self.session()).add_graph(next(self._names), program, **options)
        graph.build().result(PATIENCE)
        return graph

    def echo_route(self):
        graph = self.graph(hogs.echo(), session := self.session())
        return f"/v1/sessions/{session.name}/graphs/{graph.name}/run"

    def leave_open(self, count, line, rest):
        """Begins so many requests, and neither ends them nor reads a reply."""
        head = f"{line} HTTP/1.1\r\nHost: {self.address.netloc}\r\n"
        head += f"Authorization: Bearer {self.token}\r\n"
        with ExitStack() as stack:
            for _ in range(count):
                with suppress(OSError):
                    opened = socket.create_connection((self.address.hostname, self.address.port))
                    stack.enter_context(opened).sendall((head + rest).encode())
            self.linger()

    def linger(self):
        time.sleep(self.size(3, 0.5))


def statuses(jobs):
    return [job.wait(PATIENCE) for job in jobs]


# First, while the database's own files are still smaller than the limit.
@way("outputs that the disk has no room for")
def overflow(neighbour):
    graph = neighbour.graph(hogs.fountain(32 * MIB))

    def harm():
        with ExitStack() as stack:
            for scheduler in neighbour.schedulers:
                stack.enter_context(scheduler.files_limited(24 * MIB))
            # They fail, unless a scheduler is restarted meanwhile. What matters is that they end.
            statuses(graph.submit_many([ONE, hogs.number(2)]))

    return harm


@way("an endless job whose session is deleted")
def loop_for_ever(neighbour):
    session = neighbour.session()
    graph = neighbour.graph(hogs.counter(), session)
    graph.run(ONE)

    def harm():
        job = graph.submit(hogs.FOR_EVER)
        wait_until(lambda: job.status() == "running", "the endless job to start")
        time.sleep(1)
        held = time.time() - (job.info().started_at or time.time())
        session.delete()
        neighbour.linger()
        return held

    return harm


@way("jobs that only a restart can stop")
def overstay(neighbour):
    graph, gate = neighbour.graph(gated.reader(), max_batch=1), gated.Gate(folder=neighbour.gates)

    def harm():
        jobs = graph.submit_many([gate.row] * neighbour.size(4, 1), time_limit=0.5)
        assert set(statuses(jobs)) == {"failed"}
        neighbour.linger()

    return harm


@way("twenty jobs that kill their worker")
def kill(neighbour):
    graph, gate = neighbour.graph(gated.reader()), gated.Gate("deadly", neighbour.gates)

    def harm():
        graph.submit_many([gate.row] * 20)
        wait_until(lambda: len(gate.entries()) >= neighbour.size(7, 2), "the workers' deaths")
        neighbour.linger()
        neighbour.client.cancel_jobs()

    return harm


@way("one crash among many batch-mates")
def spoil_a_batch(neighbour):
    graph = neighbour.graph(gated.reader(), max_batch=1024)
    rows = [ONE] * neighbour.size(2048, 64)
    graph.run(ONE)
    rows.insert(40, gated.Gate("deadly", neighbour.gates).row)

    def harm():
        ended = statuses(graph.submit_many(rows))
        assert (ended.pop(40), set(ended)) == ("failed", {"succeeded"})

    return harm


@way("twenty divisions that overflow")
def divide(neighbour):
    session, least = neighbour.session(), np.array([-(2**63)])

    def harm():
        arguments = ("div", least, np.array([-1]))
        statuses([session.submit_op(*arguments, rounding_mode="trunc") for _ in range(20)])
        neighbour.linger()

    return harm


@way("many outputs of 1 MiB")
def gush(neighbour):
    graph = neighbour.graph(hogs.fountain(MIB))

    def harm():
        jobs = graph.submit_many(map(hogs.number, range(neighbour.size(500, 20))))
        assert set(statuses(jobs)) == {"succeeded"}

    return harm


@way("two writers that do not fit together")
def swap(neighbour):
    graphs = [neighbour.graph(hogs.tally(BUDGET * 3 // 8)) for _ in range(2)]

    def harm():
        runs = [graph.submit_many([ONE] * neighbour.size(100, 3)) for graph in graphs]
        assert {status for jobs in runs for status in statuses(jobs)} == {"succeeded"}

    return harm


@way("a job that fits no worker")
def outgrow(neighbour):
    session = neighbour.session()
    large = session.add_graph("large", hogs.ballast(BUDGET + MIB))
    small = neighbour.graph(hogs.echo(), session)

    def harm():
        misfit = large.submit(ONE)
        assert small.submit(ONE).result(PATIENCE)["output"] == 2
        neighbour.linger()
        assert misfit.status() == "queued"

    return harm


@way("a JSON tensor of 30 MB")
def send_json(neighbour):
    route = neighbour.echo_route()
    body = b'{"wait": 0, "inputs": {"x": [%s[1]]}}' % (b"[1]," * neighbour.size(7_500_000, 500_000))

    def harm():
        connection = HTTPConnection(neighbour.address.netloc, timeout=PATIENCE)
        # Nothing repeats this request if a scheduler or the database is struck meanwhile.
        with suppress(OSError, HTTPException):
            connection.request("POST", route, body, {"Authorization": f"Bearer {neighbour.token}"})
            assert connection.getresponse().status in (200, 503)
        connection.close()
        statuses(list(neighbour.client.jobs()))

    return harm


@way("bodies that stop arriving")
def stall(neighbour):
    line = f"POST {neighbour.echo_route()}"
    rest = 'Content-Length: 1000000\r\n\r\n{"inputs"'
    return lambda: neighbour.leave_open(neighbour.size(500, 50), line, rest)


@way("idle feeds")
def follow(neighbour):
    line = "GET /v1/finished?session=quiet&wait=30"
    neighbour.client.session("quiet")
    return lambda: neighbour.leave_open(neighbour.size(500, 50), line, "\r\n")


@way("sessions that wait for another kind of device")
def queue_up(neighbour):
    for _ in range(neighbour.size(1000, 30)):
        neighbour.session(device=neighbour.absent_device).submit_op("neg", ONE)
    return neighbour.linger


@way("refused requests")
def err(neighbour):
    graph = neighbour.graph(hogs.echo())

    def refused(_):
        with pytest.raises(graphmill.NotFound):
            graph.submit(Output("1", "output"))

    def harm():
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(refused, range(neighbour.size(3000, 100))))

    return harm


@way("results that expire")
def expire(neighbour):
    graph = neighbour.graph(hogs.echo())

    def harm():
        for _ in range(neighbour.size(30, 3)):
            graph.submit_many([ONE] * 100, keep_for=0.1)
            time.sleep(0.1)

    return harm


@way("a long chain whose head is cancelled")
def break_a_chain(neighbour):
    session = neighbour.session()
    graph = neighbour.graph(hogs.echo(), session)
    session.pause()
    chain = [graph.submit(ONE)]
    for _ in range(neighbour.size(3000, 100)):
        chain.append(graph.submit(chain[-1].output()))

    def harm():
        chain[0].cancel()
        assert chain[-1].wait(PATIENCE) != "succeeded"

    return harm


@way("a long list")
def flood(neighbour):
    graph = neighbour.graph(hogs.echo())

    def harm():
        assert graph.submit_many([ONE] * neighbour.size(20_000, 5_000))[-1].wait() == "succeeded"

    return harm
