"""A file of arrays as one job, and that job's result as a file."""

from collections.abc import Sequence

from graphmill import Client, Job
from graphmill.bulk.columns import match_arrays
from graphmill.bulk.models import Model
from graphmill.bulk.progress import Reporter
from graphmill.bulk.tensors import fits_whole, whole_inputs
from graphmill.files.arrays import Arrays
from graphmill.files.writers import Destination
from graphmill_models.errors import Conflict


def submit_arrays(client: Client, model: Model, file: Arrays, columns: Sequence[str]) -> Job | None:
    """None if the model does not take the file in one piece.

    Jobs for the same model share a session, and so its build on the workers.
    """
    names = match_arrays(file, model.signature.inputs, columns)
    if not fits_whole(file, model.signature, names):
        return None
    session = client.session(f"model-{model.fingerprint}")
    return session.add_graph("model", model.source).submit(whole_inputs(file, names))


def write_job(job: Job, destination: Destination | None, wait: bool, reporter: Reporter) -> None:
    """Without a destination, the outputs go to standard output as one JSON object."""
    info = job.info()
    if info.status in ("queued", "running"):
        state = f"{info.status} ({info.waiting_for})" if info.waiting_for else info.status
        if not wait:
            raise Conflict(f"job {job.id} is still {state}. Add --wait to wait for it")
        reporter.show(f"Waiting for job {job.id}")
    result = job.result()
    reporter.stop()
    if destination:
        destination.write_arrays(result)
    else:
        Destination(None, "jsonl").write_rows(list(result), [result])
