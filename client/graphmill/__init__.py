"""Graphmill: a durable job queue for PyTorch graphs.

with graphmill.local() as client:  # or graphmill.connect("http://gpubox:8470")
    graph = client.session("reviews").add_graph("classify", "model.pt2", max_batch=32)
    logits = graph.run({"input_ids": ids, "attention_mask": mask})["logits"]
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from graphmill_models.errors import (
    Conflict,
    Error,
    InvalidGraph,
    InvalidInput,
    JobCancelled,
    JobFailed,
    NotFound,
    Overloaded,
    Unauthorized,
    Unavailable,
)
from graphmill_models.jobs import Status
from graphmill_models.tensors import TensorSpec

__all__ = [
    "AsyncClient",
    "AsyncGraph",
    "AsyncGroup",
    "AsyncJob",
    "AsyncSession",
    "Client",
    "Conflict",
    "Error",
    "Graph",
    "Group",
    "InvalidGraph",
    "InvalidInput",
    "Item",
    "Job",
    "JobCancelled",
    "JobFailed",
    "NotFound",
    "Overloaded",
    "Session",
    "Status",
    "TensorSpec",
    "Tuning",
    "Unauthorized",
    "Unavailable",
    "connect",
    "connect_async",
    "local",
    "start_training",
    "train",
]

if _TYPE_CHECKING:
    from graphmill.api.blocking import Client, Graph, Group, Job, Session, connect, local
    from graphmill.api.client import AsyncClient, connect_async
    from graphmill.api.graphs import AsyncGraph
    from graphmill.api.groups import AsyncGroup
    from graphmill.api.jobs import AsyncJob
    from graphmill.api.sessions import AsyncSession
    from graphmill.requests.items import Item
    from graphmill.tuning.commands import start_training, train
    from graphmill.tuning.runs import Tuning

    __version__: str
else:
    # Loaded on first use, so that a command starts without NumPy and a script without aiohttp.
    _MODULES = {
        "connect_async": "api.client",
        "AsyncClient": "api.client",
        "AsyncGraph": "api.graphs",
        "AsyncGroup": "api.groups",
        "AsyncJob": "api.jobs",
        "AsyncSession": "api.sessions",
        "Item": "requests.items",
        "Tuning": "tuning.runs",
        "start_training": "tuning.commands",
        "train": "tuning.commands",
    }

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _import_module("importlib.metadata").version("graphmill")
        if name not in __all__:
            raise AttributeError(f"module 'graphmill' has no attribute {name!r}")
        value = getattr(_import_module(f"graphmill.{_MODULES.get(name, 'api.blocking')}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
