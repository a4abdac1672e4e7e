import threading

import ml_dtypes
import numpy as np
import pytest
import redis
import torch

from graphmill_models import limits
from graphmill_models.arrays import numpy_dtype
from graphmill_models.tensors import ITEM_BYTES
from tests.cluster import wait_until

SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 1.5]
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
CASES = {
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 3), np.int64),
    "special": np.array(SPECIAL, np.float32),
    "bool": np.array([True, False]),
    "bf16": np.array(SPECIAL, ml_dtypes.bfloat16),
    "fp16": np.array(SPECIAL, np.float16),
    "transposed": GRID.T,
    "reversed": GRID[::-1, ::2],
    "broadcast": np.broadcast_to(GRID[0], (3, 6)),
    "largest_inline": np.arange(limits.INLINE_BYTES).astype(np.uint8),
    "strided_blob": np.arange(2 * limits.INLINE_BYTES + 2).astype(np.uint8)[::2],
}


class Echo(torch.nn.Module):
    def forward(self, **tensors):
        return {name: tensor.clone() for name, tensor in tensors.items()}


def echo(arrays):
    examples = {
        name: torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        for name, array in arrays.items()
    }
    return torch.export.export(Echo(), (), examples)


def assert_unchanged(result, arrays):
    assert result.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (name, result[name].dtype, result[name].shape) == (name, array.dtype, array.shape)
        assert result[name].tobytes() == array.tobytes(), name
        assert result[name].flags.writeable, name


def test_awkward_arrays_make_the_round_trip_bit_for_bit(session):
    graph = session.add_graph("echo", echo(CASES))
    assert_unchanged(graph.run(CASES), CASES)
    assert_unchanged(next(graph.map([CASES])), CASES)


def test_every_dtype_makes_the_round_trip_from_torch(session):
    arrays = {
        f"as_{name}": np.array([[0, 1], [1, 1]]).astype(numpy_dtype(name)) for name in ITEM_BYTES
    }
    tensors = {
        f"as_{name}": torch.tensor([[0, 1], [1, 1]]).to(getattr(torch, name)).T
        for name in ITEM_BYTES
    }
    assert_unchanged(session.add_graph("echo", echo(arrays)).run(tensors), arrays)


def test_results_share_no_memory_with_each_other(session):
    job = session.add_graph("echo", echo({"x": GRID})).submit(GRID)
    job.result()["x"][:] = 0
    np.testing.assert_array_equal(job.result()["x"], GRID)


@pytest.mark.slow
def test_200_mb_make_the_round_trip_while_broker_messages_stay_small(fleet):
    fleet.start_scheduler()
    fleet.start_worker()
    x = np.random.default_rng(0).integers(0, 2**31, 50_000_000, np.int32)
    graph = fleet.client.session("large").add_graph("echo", echo({"x": x}))
    commands = []
    with redis.Redis.from_url(fleet.redis.url) as broker, broker.monitor() as monitor:

        def listen():
            while (command := monitor.next_command()["command"]) != "ECHO done":
                commands.append(command)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        result = graph.run(x)
        broker.echo("done")
        wait_until(lambda: not listener.is_alive(), "the broker's log")
    assert np.array_equal(result["x"], x)
    tasks = [command for command in commands if "graphmill.run" in command]
    assert tasks
    assert max(map(len, commands)) < 8 * limits.KIB
