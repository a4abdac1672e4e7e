"""What every way of deploying a worker must get right: its token, and its drain."""

import uuid
from contextlib import contextmanager

import psutil
import pytest

import graphmill
from graphmill_models.errors import Unauthorized
from tests.services import PATIENCE, wait_until
from tests.system import gated


def check_is_no_operator(worker, url, operators_token):
    environment = psutil.Process(worker.pid).environ()
    assert operators_token not in environment.values()
    with (
        graphmill.connect(url, environment["GRAPHMILL_TOKEN"]) as client,
        pytest.raises(Unauthorized, match="got worker"),
    ):
        client.tokens()


class Drain:
    """A write that is under way on a fleet's one worker, until its gate opens."""

    def __init__(self, client, gates):
        # Until then, the scheduler does not know the gate's operator.
        wait_until(client.workers, "a worker")
        self._client, self._session = client, client.session(uuid.uuid4().hex)
        self.gate = gated.Gate(folder=gates)
        graph = self._session.add_graph("g", gated.writer(), compile="never")
        self.job = graph.submit(self.gate.row)
        self.worker = self.gate.holder(self.job, client)

    def wait_for_start(self):
        wait_until(lambda: self._states() != ["active"], "the drain to start")
        assert self._states() == ["draining"]

    def wait_for_end(self):
        assert self.job.result(timeout=PATIENCE)["output"].item() == self.gate.number
        assert self.job.info().attempts == 1
        wait_until(lambda: not self._states(), "the worker to leave")

    def check_saved(self):
        """With no worker left, only a checkpoint can hold the write."""
        assert self._session.info().unsaved == 0
        assert self._session.get_variable("total").item() == self.gate.number

    def _states(self):
        return [worker.state for worker in self._client.workers()]


@contextmanager
def checked(client, gates):
    """The body asks the worker to stop. It must then finish its job, checkpoint, and leave."""
    drain = Drain(client, gates)
    yield drain
    drain.wait_for_start()
    drain.gate.open()
    drain.wait_for_end()
    drain.check_saved()
