"""Which models there are, and submitting to one by its name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from msgspec import Struct

from graphmill_models.api.basics import Empty
from graphmill_models.api.jobs import Submit
from graphmill_models.api.routes import Route
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.items.recipes import Recipe, Task
from graphmill_scheduler.db.rows import Graph
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.http import names
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.http.openai.errors import OPENAI, UnknownModel
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.monitoring.inference import Model

endpoints = Endpoints("openai", OPENAI)


class ModelInfo(Struct):
    id: str
    created: int
    """When the graph was added, or last replaced."""
    owned_by: str
    """The tenant."""
    task: Task
    max_length: int | None
    """The most tokens that it reads of a text."""
    object: Literal["model"] = "model"


class ModelList(Struct):
    data: list[ModelInfo]
    object: Literal["list"] = "list"


LIST_MODELS = Route("GET", "/v1/models", Empty, ModelList, "List the graphs that take raw items")
GET_MODEL = Route("GET", "/v1/models/{model}", Empty, ModelInfo, "Describe SESSION.GRAPH")


@endpoints.serve(LIST_MODELS)
async def list_models(call: Exchange, _: Empty) -> ModelList:
    def read(tx: Transaction) -> ModelList:
        listed = []
        for model, graph in names.every(tx, call.tenant):
            with suppress(InvalidInput):
                listed.append(_info(tx, model, graph))
        return ModelList(listed)

    return await call.read(read)


@endpoints.serve(GET_MODEL)
async def get_model(call: Exchange, _: Empty) -> ModelInfo:
    with _by_name(call, call.path["model"]) as model:
        return await call.read(lambda tx: _info(tx, model, names.find(tx, model)))


async def submit(
    call: Exchange,
    name: str,
    task: Task,
    request: Submit,
    check: Callable[[Recipe], None] | None = None,
) -> tuple[list[str], Recipe]:
    """The jobs, and the recipe of the revision that accepted them. It must have that task."""

    def write(tx: Transaction) -> tuple[list[str], Recipe]:
        model, _, recipe = find(tx, call, name, task)
        if check:
            check(recipe)
        return submissions.submit(tx, *model, request), recipe

    return await call.write(write)


def find(tx: Transaction, call: Exchange, name: str, task: Task) -> tuple[Model, Graph, Recipe]:
    with _by_name(call, name) as model:
        recipe = names.recipe(tx, graph := names.find(tx, model))
    if recipe.task != task:
        raise InvalidInput(f"this route takes a model for {task}; {name!r} is for {recipe.task}")
    return model, graph, recipe


def _info(tx: Transaction, model: Model, graph: Graph) -> ModelInfo:
    recipe, created = names.recipe(tx, graph), graph.revision // 10**6  # Ids are microseconds.
    return ModelInfo(
        names.name_of(model), created, model[0], recipe.task, recipe.max_length or None
    )


@contextmanager
def _by_name(call: Exchange, name: str) -> Iterator[Model]:
    try:
        yield names.model_named(call.tenant, name)
    except NotFound:
        raise UnknownModel(name) from None
