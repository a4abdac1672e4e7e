"""Runs the jobs of a graph that writes nothing, in batches where it allows them."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from msgspec.structs import replace

from graphmill_models.api.protocol import Outcome, Report
from graphmill_models.errors import JobFailed
from graphmill_models.limits import MIB
from graphmill_models.tensors import Tensors
from graphmill_worker.batching.batches import Batch, part, row_count
from graphmill_worker.batching.shapes import Shapes, reshaped, shapes_of
from graphmill_worker.builds.build import Build
from graphmill_worker.data.tensors import Job, borrowed, fit_to_borrow, input_bytes, on_device
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices.events import Stopwatch
from graphmill_worker.execution.outcomes import (
    Fault,
    attempt,
    device_seconds,
    ended,
    failed,
    inspection_of,
    split_cancelled,
)
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.execution.watches import Watch
from graphmill_worker.state.sessions import Session


class ReadRunner:
    def __init__(self, runtime: Runtime, session: Session, build: Build, watch: Watch) -> None:
        self._runtime, self._session, self._build, self._watch = runtime, session, build, watch
        self._device, self._memory, self._planner = runtime.device, runtime.memory, build.planner
        self._too_large = float("inf")
        """The inputs' bytes of the smallest batch that ran out of memory."""

    def run(self, jobs: Sequence[Job]) -> Iterator[Report]:
        """Gives each batch's outcomes as soon as it has run."""
        for planned in self._planner.plan(jobs):
            wanted, cancelled = split_cancelled(planned, self._watch)
            if cancelled:
                yield Report(cancelled)
            if len(wanted) == 1:
                yield self._run_alone(wanted[0])
            elif wanted:
                yield from self._run_together(wanted)

    def _run_together(self, jobs: list[Job]) -> Iterator[Report]:
        batch = self._planner.batch(jobs)
        if batch is None or self._is_too_large(batch):
            yield from self._run_in_halves(jobs)
            return
        result = attempt(partial(self._compute_batch, batch), jobs, self._device, self._build)
        if isinstance(result, Report):
            yield result
            if not result.outcomes:
                yield from self.run(jobs)
        elif not result.out_of_memory:
            yield from self._find_guilty(batch, result)
        elif self._evict_for(batch.nbytes):
            yield from self.run(jobs)
        else:
            self._too_large = batch.nbytes
            yield from self._run_in_halves(jobs)

    def _is_too_large(self, batch: Batch) -> bool:
        return batch.nbytes >= self._too_large or self._gives(batch) > self._memory.round_bytes

    def _gives(self, given: Batch | Job) -> int:
        """The least that its outputs take."""
        signature = self._build.signature
        specs = given.specs if isinstance(given, Batch) else given.inputs
        return signature.output_bytes(specs[port.name].shape for port in signature.inputs)

    def _run_in_halves(self, jobs: Sequence[Job]) -> Iterator[Report]:
        yield from self.run(jobs[: len(jobs) // 2])
        yield from self.run(jobs[len(jobs) // 2 :])

    def _find_guilty(self, batch: Batch, fault: Fault) -> Iterator[Report]:
        """If no job fails by itself, then joining or padding them is what failed."""
        self._runtime.counters["batch_retries"] += 1
        notice, all_succeeded = self._planner.notice, True
        for report in self._run_in_halves(batch.jobs):
            all_succeeded &= all(outcome.status == "succeeded" for outcome in report.outcomes)
            yield report
        if all_succeeded and self._planner.notice == notice:
            reason = f"jobs that succeed apart fail together, with {fault.reason}"
            self._planner.stop(batch, reason)

    def _run_alone(self, job: Job) -> Report:
        """Out of memory, it evicts, then runs in ever smaller parts, and only then fails."""
        rows = self._planner.divisible_rows(job)
        part_rows = min(rows, self._planner.limit)
        sizes = input_bytes(job), self._gives(job)
        self._memory.wait_for_uploads(sum(sizes))
        while True:
            inspection = inspection_of(job.work, self._runtime)
            compute = partial(
                self._compute_job, job, part_rows if part_rows < rows else None, inspection
            )
            result = attempt(compute, [job], self._device, self._build)
            if isinstance(result, Outcome):
                return ended(result, inspection)
            part_bytes = max(sizes) * (part_rows or 1) // (rows or 1)
            if result.out_of_memory and self._evict_for(part_bytes):
                continue
            if not result.out_of_memory or part_rows < 2 or not self._planner.limit:
                return ended(failed(job, result, self._memory, self._session), inspection)
            part_rows = (part_rows + 1) // 2

    def _evict_for(self, nbytes: int) -> bool:
        # Nobody is evicted for tensors that could never fit.
        could_fit = nbytes <= self._memory.budget
        return could_fit and self._memory.evict_after_oom(self._session, self._build.revision.id)

    def _compute_batch(self, batch: Batch) -> Report:
        """Has no outcomes if the guard rejects the outputs. The jobs must then be planned anew."""
        build, works = self._build, [job.work for job in batch.jobs]
        self._memory.admit(self._session, build.revision.id, batch.nbytes, self._gives(batch))
        with self._watch.running(works), self._session.using(works[0].stream), torch.no_grad():
            clock = self._runtime.events.stopwatch()
            results = self._forward_lockstep(self._planner.parts(batch), clock)
            timings, shares = clock.timings(), []
            for piece, _, on_host in results:
                _check_rows(build.named(on_host), piece.rows)
                if len(piece.jobs) > 1 and not build.guard.passes(piece, on_host, self._rerun):
                    return Report([], device_seconds(timings))
            for piece, outputs, on_host in results:
                shares += (own := self._shares(piece, on_host))
                if any(job.work.chained for job in piece.jobs):
                    self._keep(piece, outputs, own)
            if self._planner.outputs.squeezes:
                shares = list(map(self._as_alone, batch.jobs, shares))
        self._runtime.counters["batches"] += 1
        outcomes = [
            Outcome(work.id, "succeeded", share, None, len(works), timings)
            for work, share in zip(works, shares, strict=True)
        ]
        return Report(outcomes, device_seconds(timings))

    def _compute_job(
        self, job: Job, part_rows: int | None, inspection: Inspection | None
    ) -> Outcome:
        build, work = self._build, job.work
        with self._watch.running([work]), self._session.using(work.stream), torch.no_grad():
            parts = self._parts(job, part_rows) if part_rows else [job]
            sizes = input_bytes(parts[0]), self._gives(parts[0])
            self._memory.admit(self._session, build.revision.id, *sizes)
            if build.random:
                self._device.seed(job.seed)
            clock = self._runtime.events.stopwatch()
            if len(parts) == 1:
                # Copying small inputs costs less than finding out whether they need it.
                only_read = input_bytes(job) > MIB and not build.writes_inputs
                ports = build.signature.inputs
                inputs = on_device(job, ports, self._device.copy_in, only_read=only_read)
                outputs, on_host = self._forward(inputs, clock, inspection)
                if work.chained:
                    self._memory.keep(self._session, work.id, build.named(outputs))
            else:
                on_host = reshaped(self._forward_parts(parts, clock), self._squeezed(job))
            timings = clock.timings()
            share = {name: borrowed(host) for name, host in build.named(on_host).items()}
        self._runtime.counters["batches"] += len(parts)
        return Outcome(work.id, "succeeded", share, timings=timings)

    def _parts(self, job: Job, part_rows: int) -> list[Job]:
        if not self._planner.limit or not (parts := self._planner.split(job, part_rows)):
            return [job]
        return parts if self._build.guard.may_split(job, self._rerun) else [job]

    def _forward(
        self, inputs: list[torch.Tensor], clock: Stopwatch, inspection: Inspection | None = None
    ) -> tuple[Sequence[torch.Tensor], list[torch.Tensor]]:
        """The outputs on the device, and on the host."""
        build = self._build
        variables = self._session.arguments(build)
        clock.lap("copy_in")
        if inspection and inspection.dumped is not None and build.for_dumps is not build.module:
            outputs = inspection.run(build.for_dumps, *self._plain_variables(), *inputs)
        elif inspection:
            outputs = inspection.run(build.module, *variables, *inputs)
        else:
            outputs = build.tiers(variables, inputs)
        clock.lap("compute")
        on_host = fit_to_borrow(self._device.copy_out(outputs), variables)
        clock.lap("copy_out")
        return outputs, on_host

    def _plain_variables(self) -> list[torch.Tensor]:
        """Like outputs, they get what room can be made."""
        build, variables = self._build, self._session.variables
        needs = build.needs_for_dumps()
        nbytes = min(variables.shortfall(needs, ()), self._memory.budget)
        self._memory.admit(self._session, build.revision.id, 0, nbytes)
        return variables.lend(needs)

    def _forward_rows(
        self, inputs: list[torch.Tensor], clock: Stopwatch
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Likewise, with any axis of size 1 that the graph squeezed away put back."""
        declared = self._declared(inputs)
        outputs, on_host = self._forward(inputs, clock)
        return reshaped(outputs, declared), reshaped(on_host, declared)

    def _forward_lockstep(
        self, parts: list[Batch], clock: Stopwatch
    ) -> list[tuple[Batch, Sequence[torch.Tensor], list[torch.Tensor]]]:
        inputs = [part.joined(self._device) for part in parts]
        if len(parts) == 1:
            return [(parts[0], *self._forward_rows(inputs[0], clock))]
        variables = self._session.arguments(self._build)
        clock.lap("copy_in")
        outputs = self._build.lockstep(variables, inputs)
        clock.lap("compute")
        on_host = [fit_to_borrow(self._device.copy_out(each), variables) for each in outputs]
        clock.lap("copy_out")
        return list(zip(parts, outputs, on_host, strict=True))

    def _forward_parts(self, parts: list[Job], clock: Stopwatch) -> list[torch.Tensor]:
        """Each part's outputs go straight to their place, so that none is held twice."""
        build, rows, start = self._build, sum(map(row_count, parts)), 0
        whole: list[torch.Tensor] = []
        for job in parts:
            inputs = on_device(job, build.signature.inputs, self._device.copy_in)
            pieces = self._forward_rows(inputs, clock)[1]
            _check_rows(build.named(pieces), row_count(job))
            whole = whole or [piece.new_empty((rows, *piece.shape[1:])) for piece in pieces]
            for output, piece in zip(whole, pieces, strict=True):
                output[start : start + len(piece)] = piece
            start += row_count(job)
        return whole

    def _rerun(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        build = self._build
        self._runtime.counters["guard_runs"] += 1
        variables, declared = self._session.arguments(build), self._declared(inputs)
        return reshaped(self._device.copy_out(build.module(*variables, *inputs)), declared)

    def _declared(self, inputs: list[torch.Tensor]) -> Shapes | None:
        outputs, shapes = self._planner.outputs, shapes_of(inputs)
        return outputs.declared(shapes) if outputs.squeezed(shapes) else None

    def _squeezed(self, job: Job) -> Shapes | None:
        return self._planner.outputs.squeezed(self._planner.input_shapes(job))

    def _as_alone(self, job: Job, share: Tensors) -> Tensors:
        if (shapes := self._squeezed(job)) is None:
            return share
        pairs = zip(share.items(), shapes, strict=True)
        return {name: replace(tensor, shape=shape) for (name, tensor), shape in pairs}

    def _shares(self, batch: Batch, on_host: list[torch.Tensor]) -> list[Tensors]:
        named = self._build.named(on_host)
        if not batch.padded:
            return batch.divided(named)
        shares, start = [], 0
        for job, count in zip(batch.jobs, batch.counts, strict=True):
            declared = self._planner.outputs.declared(self._planner.input_shapes(job))
            shapes = zip(named.items(), declared, strict=True)
            shares.append({name: borrowed(part(t, start, shape)) for (name, t), shape in shapes})
            start += count
        return shares

    def _keep(self, batch: Batch, outputs: Sequence[torch.Tensor], shares: list[Tensors]) -> None:
        named, start = self._build.named(outputs), 0
        for job, count, share in zip(batch.jobs, batch.counts, shares, strict=True):
            if job.work.chained:
                rows = [part(t, start, share[name].shape) for name, t in named.items()]
                own = self._build.named(reshaped(rows, self._squeezed(job)))
                self._memory.keep(self._session, job.work.id, own)
            start += count


def _check_rows(outputs: dict[str, torch.Tensor], rows: int) -> None:
    for name, output in outputs.items():
        if output.shape[:1] != (rows,):
            raise JobFailed(f"output {name!r} must have {rows} rows; got {list(output.shape)}")
