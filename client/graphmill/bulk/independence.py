"""Checks by trial that a model treats each row alone, which its shapes cannot show."""

import secrets
from contextlib import suppress
from dataclasses import replace

from graphmill import Client, Graph
from graphmill.bulk.feeds import Feed, Inputs
from graphmill.bulk.models import Model
from graphmill.bulk.tensors import row_size, with_row_axis
from graphmill_models.errors import InvalidInput, JobFailed, NotFound
from graphmill_models.graph.signatures import Signature
from graphmill_models.independence import changed_output, tolerance_for

TRIAL_ROWS = 4
TRIAL_SECONDS = 60.0

_LEAST_TOLERANCE = 2e-3
"""Looser than the worker's guard, because a false alarm here runs a whole file as one batch."""

_UNBATCHED = {"max_batch": None, "pad": None}
"""A deployed graph may have these, by which the server would cut a job's rows apart."""

_MIXES = "The model's answer for a row depends on the other rows, or is random (no .eval()?)"


def checked(client: Client, model: Model, feed: Feed, priority: int | None) -> Feed:
    """The same feed, or one that keeps the rows together, as PyTorch would."""
    size, count = row_size(model.signature), feed.table.count
    fills_jobs = isinstance(size, int) and count % size == 0
    if not feed.separable or count < 2 or size == 1:
        return feed
    most = size if isinstance(size, int) else model.signature.largest_batch or count
    try:
        for attempt in _fillings(feed, model.signature, size):
            if _independent(client, model, attempt, min(TRIAL_ROWS, most), max(1, priority or 0)):
                return attempt
    except TimeoutError:
        notice = "No worker was free to check that the model treats each row alone"
        return replace(feed, notices=[*feed.notices, notice])
    feed = replace(feed, separable=[])
    if fills_jobs:
        return feed
    if isinstance(size, int):
        notice = f"{_MIXES}. The last batch is filled up to {size} with copies of its last row"
        return replace(feed, notices=[*feed.notices, notice])
    rows = min(count, most)
    notices = [*feed.notices, f"{_MIXES}, so {rows:,} rows run as one batch"]
    return replace(feed, rows_per_job=rows, options=dict(_UNBATCHED), notices=notices)


def _fillings(feed: Feed, signature: Signature, size: int | str | None) -> list[Feed]:
    """A model that fails on a single row, as after a bare `squeeze()`, may take that row twice."""
    if not isinstance(size, str):
        return [feed]
    least = max(2, signature.sizes[size].min)
    return [feed, replace(feed, least_rows=least)]


def _independent(client: Client, model: Model, feed: Feed, rows: int, priority: int) -> bool:
    if not any(worker.state == "active" for worker in client.workers()):
        raise TimeoutError
    parts = feed.sample(rows)
    if len(parts) < 2:
        return True
    # In a session of its own, because a trial may change the model's buffers.
    name = f"trial-{secrets.token_hex(6)}"
    try:
        # Exact whatever the run's precision, since rounding would hide a small dependence.
        options = {"priority": priority, "precision": "exact", **_UNBATCHED}
        session, graph = model.install(client, name, **options)
        dtypes = [variable.dtype for variable in session.variables().values()]
        alone = [_run(graph, feed.filled([part])) for part in parts]
        together = _run(graph, feed.filled(parts))
        if together is None:
            # A bad row, which the run will report. The others can still tell.
            parts = [part for part, outputs in zip(parts, alone, strict=True) if outputs]
            alone = list(filter(None, alone))
            if len(parts) < 2:
                return True
            together = _run(graph, feed.filled(parts))
    finally:
        with suppress(NotFound):
            client.find_session(name).delete()
    if together is None:
        return True
    dtypes += [output.dtype.name for output in together.values()]
    tolerance = max(tolerance_for(dtypes), _LEAST_TOLERANCE)
    return all(
        outputs is not None
        and changed_output(together, row, _first_row(outputs, graph, feed), tolerance) is None
        for row, outputs in enumerate(alone)
    )


def _run(graph: Graph, inputs: Inputs) -> Inputs | None:
    try:
        return graph.run(inputs, timeout=TRIAL_SECONDS)
    except (InvalidInput, JobFailed):
        return None


def _first_row(outputs: Inputs, graph: Graph, feed: Feed) -> Inputs:
    """The others are copies that filled up the job."""
    if feed.least_rows == 1:
        outputs = with_row_axis(outputs, graph.signature)
    return {name: output[:1] for name, output in outputs.items()}
