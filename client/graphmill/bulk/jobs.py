"""A file of arrays as one job, and that job's result as a file."""

from graphmill import Client, Job
from graphmill.bulk.columns import match_arrays
from graphmill.bulk.decoding import decoded
from graphmill.bulk.deployed import Deployed
from graphmill.bulk.functions import UserFunction
from graphmill.bulk.models import Model
from graphmill.bulk.plans import RunArguments
from graphmill.bulk.progress import Reporter
from graphmill.bulk.tensors import fits_whole, whole_inputs
from graphmill.files.arrays import Arrays
from graphmill.files.writers import Destination
from graphmill_models.errors import Conflict


def submit_arrays(
    client: Client, model: Model, file: Arrays, request: RunArguments, reporter: Reporter
) -> Job | None:
    """None if the model does not take the file in one piece.

    Jobs for the same model and precision share a session, and so its build on the workers.
    """
    names = match_arrays(file, model.signature.inputs, request.columns)
    if not fits_whole(file, model.signature, names):
        return None
    source, precision = model.source, request.precision_for(model)
    if not isinstance(source, Deployed):
        session = client.session("-".join(filter(None, ("model", model.fingerprint, precision))))
        graph = session.add_graph("model", source, precision=precision)
    elif precision or source.session.snapshot.state != "open":
        return None  # It takes a run's copy, to leave the deployed session as it is.
    else:
        source.check_reads_only(client, graph := source.graph, reporter)
    return graph.submit(whole_inputs(file, names), priority=request.priority)


def write_job(
    job: Job,
    destination: Destination | None,
    wait: bool,
    decoder: UserFunction | None,
    reporter: Reporter,
) -> None:
    """Without a destination, the outputs go to standard output as one JSON object."""
    info = job.info()
    if info.status in ("queued", "running"):
        state = f"{info.status} ({info.waiting_for})" if info.waiting_for else info.status
        if not wait:
            raise Conflict(f"job {job.id} is still {state}. Add --wait to wait for it")
        reporter.show(f"Waiting for job {job.id}")
    result = job.result()
    reporter.stop()
    if decoder:
        cells = decoded(decoder, result, {}, f"job {job.id}")
        (destination or Destination(None, "jsonl")).write_rows(list(cells), [cells])
    elif destination:
        destination.write_arrays(result)
    else:
        Destination(None, "jsonl").write_rows(list(result), [result])
