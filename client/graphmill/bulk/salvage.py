"""Where rows share a job, finds the rows that made it fail, and gets the others their answers."""

from collections.abc import Iterator

import numpy as np

from graphmill import Job
from graphmill.bulk.feeds import Inputs
from graphmill.bulk.homes import KEEP_SECONDS
from graphmill.bulk.runs import Run
from graphmill_models.arrays import Array
from graphmill_models.errors import JobFailed

Answer = Inputs | str
"""A row's outputs, or why it has none."""


def salvage(run: Run, job: str, rows: int) -> list[Answer]:
    """Halves a failed job until each bad row runs alone.

    It needs only the server, which keeps a failed job's inputs, so a detached run gets it too.
    """
    graph, inputs = run.graph(), run.client.job(job).inputs()

    def submit(part: range) -> Job:
        # In the failed job's shape, which the export is known to take.
        picked = {name: _filled(inputs[name], part) for name in run.record.separable}
        key = f"{job}/{part.start}-{part.stop}"
        return graph.submit(inputs | picked, key=key, keep_for=KEEP_SECONDS)

    def halved(part: range) -> Iterator[Answer]:
        halves = part[: len(part) // 2], part[len(part) // 2 :]
        for half, trial in [(half, submit(half)) for half in halves]:
            try:
                outputs = trial.result()
            except JobFailed as error:
                failure = trial.info().error
                reason = failure.error if failure else str(error)
                yield from halved(half) if len(half) > 1 else [reason]
            else:
                yield from (row_of(outputs, index) for index in range(len(half)))

    return list(halved(range(rows)))


def row_of(outputs: Inputs, index: int) -> Inputs:
    return {name: array[index, ...] for name, array in outputs.items()}


def _filled(array: Array, part: range) -> Array:
    """Those rows, and then copies of the last of them."""
    return array[np.minimum(np.arange(len(array)) + part.start, part[-1])]
