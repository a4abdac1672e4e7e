"""Queues a whole fine-tuning. Every call is safe to repeat, so an interrupted upload carries on."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import asdict

from graphmill import Client, Item, Session
from graphmill.bulk.homes import KEEP_SECONDS
from graphmill.bulk.progress import Reporter
from graphmill.bulk.runs import TRAINING_GRAPH, session_name
from graphmill.hf import HubModel
from graphmill.tuning import models
from graphmill.tuning.datasets import Batch
from graphmill.tuning.plans import Plan
from graphmill.tuning.runs import RECORD_FILE, Record
from graphmill_models.errors import InvalidGraph, InvalidInput, NotFound
from graphmill_models.tensors import TensorSpec

EVALUATION_GRAPH = "evaluate"


def install(
    client: Client, plan: Plan, name: str, lasting: bool, priority: int | None, reporter: Reporter
) -> None:
    """The training graph comes last, since a run counts as begun once it has that."""
    task, settings = plan.task, plan.task.settings
    reporter.show("Loading and exporting the model")
    model = models.load(task)
    layout = models.layout(task, model)
    example = task.collate(_small_batch(plan))
    evaluation, training = (models.export(task, model, example, mode) for mode in (False, True))
    for converted, batches in (
        (training, plan.dataset.batches),
        (evaluation, plan.dataset.held_out),
    ):
        for inputs in map(task.collate, batches):
            try:
                converted.graph.signature.check(
                    {k: TensorSpec(v.shape, v.dtype.name) for k, v in inputs.items()}
                )
            except InvalidInput as error:
                raise InvalidGraph(
                    f"the model's export does not take every batch: {error}"
                ) from None

    sizes = (settings.epochs, len(plan.dataset.batches))
    record = Record(
        plan.version, lasting, *sizes, layout.weights_file, layout.variables, _about(plan)
    )
    files = layout.files | {RECORD_FILE: msgspec.json.encode(record)}

    reporter.show("Uploading the model")
    with suppress(NotFound):  # What an interrupted upload of the model has left.
        client.find_session(session_name(name)).delete()
    session = client.session(session_name(name), keep_for=KEEP_SECONDS, priority=priority)
    shared: dict[str, Any] = {"strip_prefix": "model.", "precision": settings.precision}
    shared |= {"stop_on_failure": True, "compile": "never"}
    session.add_graph(EVALUATION_GRAPH, evaluation, **shared)
    session.add_graph(
        TRAINING_GRAPH,
        HubModel(training, shared, {}, files),
        optimizer={"name": "AdamW", "lr": plan.lr, "weight_decay": 0, "fused": True},
        clip_norm=1.0,
        loss_scale=settings.precision == "fp16",
        summary="loss",
    )


def _about(plan: Plan) -> dict[str, Any]:
    """How the model came to be. An adapter's is also how it is loaded again."""
    task, settings = plan.task, plan.task.settings
    return {
        "model": task.repository.name,
        "revision": task.repository.revision,
        "loader": task.loader,
        "labels": task.labels,
        "pad_token_id": task.model_options().get("pad_token_id"),
        "settings": asdict(settings)
        | {"lr": plan.lr, "batch_size": settings.batch_size or task.batch_size},
    }


def _small_batch(plan: Plan) -> Batch:
    """The export is run and compared on it. It has padding, if any batch has."""
    examples = (example for batch in plan.dataset.batches for example in batch)
    by_length = {example.length: example for example in examples}
    shortest = [by_length[length] for length in sorted(by_length)[:2]]
    return [shortest[0], shortest[-1]]


def queue(session: Session, plan: Plan, reporter: Reporter) -> None:
    """Closing the session says that all of it is there, and frees the device at the end."""
    task, settings = plan.task, plan.task.settings
    train, evaluate = map(session.graph, (TRAINING_GRAPH, EVALUATION_GRAPH))
    complete = {group.name for group in session.groups() if group.snapshot.sealed}

    def item(batch: Batch) -> Item:
        return Item(task.collate(batch), reused=True)

    for epoch in range(len(session.evaluations()), settings.epochs):
        if session.info().stopped:
            break
        reporter.show("Uploading", epoch, settings.epochs, "epochs")
        name, (batches, seeds, rates) = f"epoch-{epoch + 1}", zip(*plan.epoch(epoch), strict=True)
        if name not in complete:
            train.submit_all(map(item, batches), name, seed=seeds, lr=rates)
        scores = evaluate.submit_many(map(item, plan.dataset.held_out), key=name)
        goals: dict[str, Any] = task.goals | {"patience": settings.patience}
        session.keep_best(scores, **goals, notes=name, key=name, wait=False)
    session.close(wait=False)
