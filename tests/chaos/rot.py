"""Bit rot in the store, and a client that does its work again over the damaged blobs.

Rot in the only copy of something is a loss that no software prevents. So it strikes only blobs
whose good bytes are about to come by again, and the checker demands that those mend them.
"""

import graphmill
from graphmill_models.tensors import digest
from tests.chaos import models
from tests.chaos.ledgers import Round

SESSIONS = "rot-"


def flip_a_bit(path):
    """In place, and at the same length. The file may be deleted at any moment."""
    try:
        with path.open("r+b") as file:
            first = file.read(1)
            file.seek(0)
            return file.write(bytes(byte ^ 1 for byte in first))
    except FileNotFoundError:
        return 0


class Store:
    def __init__(self, folder, client, rounds):
        self._folder, self._client, self._rounds = folder, client, rounds

    def rot(self, _):
        earlier = self._work(rotted=0)
        names = map(digest, map(bytes, models.accumulation().values()))
        paths = [path for name in names for path in self._folder.glob(f"*/{name}-*")]
        self._work(rotted=sum(map(flip_a_bit, paths)))
        # What was stored before the rot is whole again too.
        self._rounds.append(Round(0, _read(*earlier)))

    def _work(self, rotted):
        """Each time, the same weight and input go in, and the same output and variable come out."""
        self._rounds.append(this := Round(rotted, {}))
        session = self._client.session(f"{SESSIONS}{len(self._rounds)}", compile="never")
        graph = session.add_graph("add", models.accumulator_program())
        step = graph.submit(models.accumulation()["input"])
        this.values |= _read(session, step)
        return session, step


def _read(session, step):
    """Each value, or why it could not be read."""
    readers = {
        "output": lambda: step.result()["output"],
        "variable": lambda: session.get_variable("total"),
    }
    values = {}
    for name, read in readers.items():
        try:
            values[name] = read()
        except (graphmill.NotFound, graphmill.JobFailed) as error:
            values[name] = str(error)
    return values
