"""Runs the jobs of a graph that writes nothing, in batches where it allows them."""

from collections.abc import Sequence

import torch

from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import JobFailed
from graphmill_models.tensors import Tensors
from graphmill_worker.batching.batches import Batch, on_device, part
from graphmill_worker.builds.build import Build
from graphmill_worker.data.tensors import Job, inline, input_bytes
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices.events import Stopwatch
from graphmill_worker.execution.turns import Fault, Turn


class Reader:
    def __init__(self, turn: Turn, build: Build) -> None:
        self._turn, self._build, self._batching = turn, build, build.batching
        self._device, self._memory = turn.runtime.device, turn.runtime.memory
        self._too_large = float("inf")
        """The inputs' bytes of the smallest batch that ran out of memory."""

    def run(self, jobs: Sequence[Job]) -> None:
        for planned in self._batching.plan(jobs):
            wanted = self._turn.wanted(planned)
            if len(wanted) == 1:
                self._run_alone(wanted[0])
            elif wanted:
                self._run_together(wanted)

    def _run_together(self, jobs: list[Job]) -> None:
        batch = self._batching.batch(jobs)
        if batch is None or batch.nbytes >= self._too_large:
            self._run_apart(jobs)
            return
        try:
            if self._compute_batch(batch):
                return
            fault = None
        except Exception as error:
            fault = self._turn.fault(error, jobs, self._build)
        if fault is None or (fault.out_of_memory and self._relieve(batch.nbytes)):
            self.run(jobs)
        elif fault.out_of_memory:
            self._too_large = batch.nbytes
            self._run_apart(jobs)
        else:
            self._find_guilty(batch, fault)

    def _run_apart(self, jobs: Sequence[Job]) -> None:
        self.run(jobs[: len(jobs) // 2])
        self.run(jobs[len(jobs) // 2 :])

    def _find_guilty(self, batch: Batch, fault: Fault) -> None:
        """If no job fails by itself, then joining or padding them is what failed."""
        outcomes, notice = self._turn.report.outcomes, self._batching.notice
        before = len(outcomes)
        self._turn.runtime.counters["batch_retries"] += 1
        self._run_apart(batch.jobs)
        innocent = all(outcome.status == "succeeded" for outcome in outcomes[before:])
        if innocent and self._batching.notice == notice:
            reason = f"jobs that succeed apart fail together, with {fault.reason}"
            self._batching.stop(batch, reason)

    def _run_alone(self, job: Job) -> None:
        """Out of memory, it evicts, then runs in ever smaller parts, and only then fails."""
        rows = self._batching.divisible_rows(job)
        most = min(rows, self._batching.limit)
        while True:
            inspection = self._turn.inspection(job.work)
            try:
                self._compute_job(job, most if most < rows else None, inspection)
                return
            except Exception as error:
                fault = self._turn.fault(error, [job], self._build)
            if fault.out_of_memory and self._relieve(input_bytes(job) * (most or 1) // (rows or 1)):
                continue
            if not fault.out_of_memory or most < 2 or not self._batching.limit:
                self._turn.fail(job, fault, inspection)
                return
            most = (most + 1) // 2

    def _relieve(self, nbytes: int) -> bool:
        # Nobody is evicted for inputs that could never fit.
        session, revision = self._turn.session, self._build.revision.id
        return nbytes <= self._memory.budget and self._memory.relieve(session, revision)

    def _compute_batch(self, batch: Batch) -> bool:
        """Ends the batch's jobs, unless the guard finds that its outputs cannot be used."""
        turn, build, works = self._turn, self._build, [job.work for job in batch.jobs]
        turn.admit(build, batch.nbytes)
        with turn.watch.running(works), turn.stream(works[0]), torch.no_grad():
            clock = turn.runtime.events.stopwatch()
            outputs, on_host = self._forward(batch.joined(self._device), clock)
            timings = turn.timings(clock)
            _check_rows(build.named(on_host), batch.rows)
            if not build.guard.passes(batch, on_host, self._rerun):
                return False
            shares = self._shares(batch, on_host)
            if any(work.chained for work in works):
                self._keep(batch, outputs, shares)
        turn.runtime.counters["batches"] += 1
        turn.report.outcomes += [
            Outcome(work.id, "succeeded", share, None, len(works), timings)
            for work, share in zip(works, shares, strict=True)
        ]
        return True

    def _compute_job(self, job: Job, most: int | None, inspection: Inspection | None) -> None:
        turn, build, work = self._turn, self._build, job.work
        with turn.watch.running([work]), turn.stream(work), torch.no_grad():
            parts = self._parts(job, most) if most else [job]
            turn.admit(build, input_bytes(parts[0]))
            if build.random:
                turn.seed(work)
            clock = turn.runtime.events.stopwatch()
            if len(parts) == 1:
                inputs = on_device(job, build.signature.inputs, self._device)
                outputs, on_host = self._forward(inputs, clock, inspection)
                if work.chained:
                    turn.keep(work, build.named(outputs))
            else:
                on_host = self._forward_parts(parts, clock)
            timings = turn.timings(clock)
            share = {name: inline(host) for name, host in build.named(on_host).items()}
        turn.runtime.counters["batches"] += len(parts)
        turn.end(Outcome(work.id, "succeeded", share, timings=timings), inspection)

    def _parts(self, job: Job, most: int) -> list[Job]:
        if not self._batching.limit or not (parts := self._batching.split(job, most)):
            return [job]
        return parts if self._build.guard.may_split(job, self._rerun) else [job]

    def _forward(
        self, inputs: list[torch.Tensor], clock: Stopwatch, inspection: Inspection | None = None
    ) -> tuple[Sequence[torch.Tensor], list[torch.Tensor]]:
        """The outputs on the device, and on the host."""
        build = self._build
        inputs, variables = build.lowered(inputs), self._turn.session.arguments(build)
        clock.lap("copy_in")
        if inspection:
            outputs = inspection.run(build.module, *variables, *inputs)
        else:
            outputs = build.tiers(variables, inputs)
        clock.lap("compute")
        on_host = self._device.copy_out(outputs)
        clock.lap("copy_out")
        return outputs, on_host

    def _forward_parts(self, parts: list[Job], clock: Stopwatch) -> list[torch.Tensor]:
        ports = self._build.signature.inputs
        results = [self._forward(on_device(p, ports, self._device), clock)[1] for p in parts]
        return [torch.cat(pieces) for pieces in zip(*results, strict=True)]

    def _rerun(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        build = self._build
        self._turn.runtime.counters["guard_runs"] += 1
        variables = self._turn.session.arguments(build)
        return self._device.copy_out(build.module(*variables, *build.lowered(inputs)))

    def _shares(self, batch: Batch, on_host: list[torch.Tensor]) -> list[Tensors]:
        named = self._build.named(on_host)
        if not batch.padded:
            return batch.divided(named)
        shares, start = [], 0
        for job, count in zip(batch.jobs, batch.counts, strict=True):
            shapes = zip(named.items(), self._batching.output_shapes(job), strict=True)
            shares.append({name: inline(part(t, start, shape)) for (name, t), shape in shapes})
            start += count
        return shares

    def _keep(self, batch: Batch, outputs: Sequence[torch.Tensor], shares: list[Tensors]) -> None:
        named, start = self._build.named(outputs), 0
        for job, count, share in zip(batch.jobs, batch.counts, shares, strict=True):
            if job.work.chained:
                own = {name: part(t, start, share[name].shape) for name, t in named.items()}
                self._turn.keep(job.work, own)
            start += count


def _check_rows(outputs: dict[str, torch.Tensor], rows: int) -> None:
    for name, output in outputs.items():
        if output.shape[:1] != (rows,):
            raise JobFailed(f"output {name!r} must have {rows} rows; got {list(output.shape)}")
