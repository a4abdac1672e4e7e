"""`keep_best`: choosing a checkpoint and stopping early, with no client connected.

It keeps no state of its own. The score to beat is in the checkpoint, and the patience used up is
the number of evaluations since that was taken.
"""

from collections.abc import Callable

from graphmill_models.api.variables import OUT_OF_PATIENCE, Evaluation, KeepBest, Metrics
from graphmill_models.errors import Conflict, InvalidInput, JobFailed
from graphmill_models.ids import job_id, job_number
from graphmill_models.limits import size_text
from graphmill_scheduler.db.rows import Job, Session
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import results, steps
from graphmill_scheduler.policy import evaluations as policy
from graphmill_scheduler.sessions import checkpoints, definitions, events, manifests
from graphmill_scheduler.sessions.manifests import Manifest
from graphmill_scheduler.tenants import chores

_BYTES_PER_ROW = 8192
"""Reading so much of results costs about as much as a row of the commit's allowance."""


def check(tx: Transaction, session: Session, command: KeepBest) -> list[int]:
    """Refuses now what would otherwise fail only after hours of steps. Gives its jobs' ids."""
    if not policy.goals(command):
        raise InvalidInput('say which output decides, as in highest="accuracy" or lowest="loss"')
    numbers = list(map(job_number, command.jobs))
    jobs = [j for j in results.jobs(tx, numbers) if j.session == session.id and j.kind == "run"]
    if len(jobs) != len(numbers):
        raise InvalidInput("an evaluation takes jobs of its own session's graphs, each once")
    for revision in {job.revision for job in jobs if job.revision}:
        definition = definitions.of(tx, revision)
        ports = [] if definition.upload.recipe else definition.signature.outputs
        names = [port.name for port in ports if len(port.shape) <= 1]
        for name, _ in policy.goals(command):
            if name not in names:
                raise InvalidInput(
                    f"{name!r} must be an output that is one number, or one for each row; "
                    f"the jobs' graph has {names or 'none'}"
                )
    if session.last_step and min(numbers) < session.last_step:
        raise InvalidInput(
            "a training step was submitted after these jobs, so they would score other values than "
            "those to be kept. Call keep_best before the next step"
        )
    return numbers


def keep_best(
    tx: Transaction, session: Session, job: Job, command: KeepBest, saved: Callable[[], Manifest]
) -> None:
    """Only an evaluation that is the best asks for the `saved` values, which may have to wait."""
    scored = list(map(job_number, command.jobs))
    if session.last_write > min(scored) and session.last_write not in scored:
        raise Conflict(
            f"job {job_id(session.last_write)} changed the variables after these jobs scored them. "
            "Call keep_best before the next write"
        )
    name, metrics = command.name, _metrics(tx, session, command)
    score, kept = policy.score(command, metrics), manifests.number_of(tx, session, name)
    to_beat = policy.score(command, manifests.remarks_of(tx, session, name).metrics)
    if kept and to_beat is None:
        raise Conflict(f"the checkpoint {name!r} has no such metrics to beat; delete it first")
    is_best = score is not None and (to_beat is None or score > to_beat)
    manifest = saved() if is_best else None

    evaluation = Evaluation(job_id(job.id), name, session.steps, tx.now, metrics, is_best)
    events.record(tx, session, "evaluation", name, session.steps or 0, evaluation)
    if manifest is not None:
        manifests.drop(tx, [kept] if kept else [])
        checkpoints.keep(tx, session, manifest, name, metrics, command.notes)
    elif (
        command.patience
        and events.count_evaluations(tx, session, name, kept or 0) >= command.patience
    ):
        reason = f"{OUT_OF_PATIENCE}: {name!r} stayed the best, with patience={command.patience}"
        steps.stop(tx, session, job.id, reason)


def _metrics(tx: Transaction, session: Session, command: KeepBest) -> Metrics:
    found = results.fetch(tx, session.tenant, command.jobs)
    size = sum(len(tensor.data or b"") for result in found for tensor in result.outputs.values())
    chores.spend(tx, session.tenant, len(found) + size // _BYTES_PER_ROW)
    if len(found) < len(command.jobs):
        raise InvalidInput(
            f"its jobs' outputs take over {size_text(results.REPLY_BYTES)}. Leave out the large "
            "ones, with outputs= on their graph"
        )
    for result in found:
        if result.error:
            raise JobFailed(f"job {result.id} has no outputs to score: {result.error.error}")
    return policy.average(result.outputs for result in found)
