"""Redis as it is deployed: with options in its URL, and with a replica to fail over to."""

import socket
import socketserver
import threading
from contextlib import closing, suppress

import pytest

from graphmill_models.broker.publisher import Publisher, nudge
from graphmill_models.errors import Unavailable
from tests.cluster import Fleet, wait_until
from tests.services import Redis
from tests.system import toys


class Name(socketserver.ThreadingTCPServer):
    """Stands for a DNS name: new connections go where it points now, and old ones stay."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.url = target, f"redis://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, near, _):
        with socket.create_connection(("127.0.0.1", self.target.port)) as far:
            threading.Thread(target=self._pass_on, args=[far, near], daemon=True).start()
            self._pass_on(near, far)

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def pair(tmp_path):
    """Two servers, and a name for the first."""
    servers = [Redis(tmp_path).start(), Redis(tmp_path).start()]
    with Name(servers[0]) as name:
        yield *servers, name
        name.shutdown()
    for server in servers:
        server.kill()


def demote(old, new):
    with old.connect() as connection:
        connection.replicaof("127.0.0.1", new.port)


def test_publisher_loses_no_message_to_a_server_that_has_become_a_replica(pair):
    old, new, name = pair
    with closing(Publisher(name.url, "")) as publisher, new.connect() as primary:
        publisher.send(nudge("w"))
        demote(old, new)
        name.target = new
        publisher.send(nudge("w"))
        assert primary.llen("worker.w") == 1
    with closing(Publisher(old.url, "")) as publisher, pytest.raises(Unavailable, match="replica"):
        publisher.ping()


@pytest.mark.slow
def test_worker_takes_the_urls_options_and_follows_a_failover(pair, tmp_path):
    old, new, name = pair
    for server in (old, new):
        with server.connect() as connection:
            connection.execute_command("ACL SETUSER mill on >hunter2;@/ ~* &* +@all")
            connection.execute_command("ACL SETUSER default -brpop")
    query = "db=2&username=mill&password=hunter2%3B%40%2F&client_name=ours&socket_timeout=3"
    with Fleet(tmp_path, broker=f"{name.url}/1?{query}") as fleet:
        scheduler, box = fleet.start_scheduler(wait=False), fleet.start_worker("cpu")
        graph = fleet.client.session("s").add_graph("g", toys.scale(), compile="never")
        assert toys.values(graph.map(toys.rows(2))) == toys.doubled(2)
        with old.connect() as connection:
            [reader] = wait_until(
                lambda: [each for each in connection.client_list() if each["cmd"] == "brpop"]
            )
        assert (reader["db"], reader["user"], reader["name"]) == ("2", "mill", "ours")
        [before] = fleet.workers()

        # A name follows a failover late.
        demote(old, new)
        wait_until(lambda: "the broker is unavailable" in box.output(), "the worker to notice", 20)
        name.target = new
        assert toys.values(graph.map(toys.rows(2))) == toys.doubled(2)
        assert [worker.id for worker in fleet.workers()] == [before.id]
        assert "hunter2" not in scheduler.output() + box.output()
