"""One write: a training step, or a run of a graph that changes its buffers. All of it, or none."""

import hashlib
from collections.abc import Sequence
from functools import partial

import torch

from graphmill_models.api.protocol import Outcome
from graphmill_models.tensors import Tensors
from graphmill_worker.builds.build import Build
from graphmill_worker.builds.formats import formatted
from graphmill_worker.data.tensors import Job, borrowed, fit_to_borrow, input_bytes, on_device
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.execution.outcomes import PartialWrite
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.state.sessions import Session
from graphmill_worker.state.training import Trainer


def step(
    runtime: Runtime, session: Session, build: Build, job: Job, inspection: Inspection | None = None
) -> Outcome:
    """Makes the job the session's last write. Any error but `PartialWrite` has changed nothing."""
    device, work = runtime.device, job.work
    if work.flush:
        return _flush(session, build, job)
    shapes = [job.inputs[port.name].shape for port in build.signature.inputs]
    runtime.memory.admit(
        session, build.revision.id, input_bytes(job), build.signature.output_bytes(shapes)
    )
    trainer = session.trainers.find(build)
    held = session.arguments(build)
    undo = [
        (session.variables.masters[n], session.variables.masters[n].clone()) for n in build.mutated
    ]
    try:
        clock = runtime.events.stopwatch()
        inputs = on_device(job, build.signature.inputs, device.copy_in)
        clock.lap("copy_in")
        if build.random:
            device.seed(job.seed)
        outputs = _forward_and_backward(build, trainer, held, inputs, inspection)
        clock.lap("compute")
        # Copied before the optimiser moves the weights, of which an output may be a view.
        on_host = fit_to_borrow(device.copy_out(outputs), held)
        share = {name: borrowed(host) for name, host in build.named(on_host).items()}
        if work.chained:
            runtime.memory.keep(session, work.id, build.named(outputs))
        clock.lap("copy_out")
    except Exception as error:
        if not _undo(undo, trainer):
            raise PartialWrite from error
        raise
    try:
        measures = bool(build.revision.options.summary)
        update = trainer.commit(work.lr, measures) if trainer else None
        clock.lap("compute")
        timings = clock.timings()
    except Exception as error:
        raise PartialWrite from error
    _note_write(session, build, work.id, build.written if update else build.mutated)
    hashed = fingerprint(share)
    return Outcome(work.id, "succeeded", share, timings=timings, fingerprint=hashed, update=update)


def _flush(session: Session, build: Build, job: Job) -> Outcome:
    trainer = session.trainers.find(build)
    assert trainer is not None
    try:
        update = trainer.flush(job.work.lr)
    except Exception as error:
        raise PartialWrite from error
    _note_write(session, build, job.work.id, build.trained if update else set())
    return Outcome(job.work.id, "succeeded", update=update, flush=True)


def _note_write(session: Session, build: Build, job: int, variables: set[str]) -> None:
    session.variables.wrote(variables, job)
    if build.training:
        session.trainers.unsaved[build.training.trainer] = job
    session.last_write_id = job


def fingerprint(outputs: Tensors) -> str:
    digest = hashlib.sha256()
    for output in outputs.values():
        digest.update(str(output.spec).encode())
        digest.update(output.data or b"")
    return digest.hexdigest()[:32]


def _forward_and_backward(
    build: Build,
    trainer: Trainer | None,
    held: list[torch.Tensor],
    inputs: list[torch.Tensor],
    inspection: Inspection | None,
) -> Sequence[torch.Tensor]:
    with torch.set_grad_enabled(trainer is not None):
        arguments = list(held)
        for at, (need, wanted) in enumerate(zip(build.needs, build.formats, strict=True)):
            if trainer and need.name in build.trained:
                arguments[at] = trainer.leaves[need.name]
            elif need.name in build.mutated:
                # An alias, so that autograd's history does not stick to the master.
                arguments[at] = held[at].detach()
            if wanted != need.format:
                arguments[at] = formatted(arguments[at], wanted, copy=True)
        run = partial(inspection.run, build.module) if inspection else build.for_steps
        outputs: Sequence[torch.Tensor] = run(*arguments, *inputs)
        if trainer:
            loss = build.named(outputs)[trainer.training.loss]
            trainer.backward(loss, must_be_finite=bool(build.revision.options.stop_on_failure))
    return [output.detach() for output in outputs]


def _undo(copies: list[tuple[torch.Tensor, torch.Tensor]], trainer: Trainer | None) -> bool:
    """Says False if the device can no longer copy."""
    if trainer:
        trainer.discard()
    try:
        for master, before in copies:
            master.copy_(before)
    except RuntimeError:
        return False
    return True
