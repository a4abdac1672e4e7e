"""Continuous batching: at every step, whichever sequences are wanted advance together.

The engine owns only what can be computed again. So a sequence may lose its pages at any time, to an
earlier one that needs them, to another session or to a write, and simply reads its context anew.
"""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphmill_models.api.protocol import Report
from graphmill_models.errors import Error, InvalidInput
from graphmill_models.graph.steps import LOGITS, MEMORY
from graphmill_models.limits import size_text
from graphmill_models.tensors import byte_size
from graphmill_worker.builds.build import Build
from graphmill_worker.devices.interface import Device
from graphmill_worker.generation.cache import PAGE_TOKENS, PagedCache, page_name, pages_for
from graphmill_worker.generation.sampling import draw
from graphmill_worker.generation.sequences import Sequence
from graphmill_worker.generation.steps import Chunk, Step

MakeRoom = Callable[[int, bool], int]
"""Asked for some bytes, and whether nothing can run without them. Gives all that are free."""
Opening = Future[Sequence | Report]
"""A job whose item is being read, or else why it cannot be."""


@dataclass
class _Resident:
    """What the device holds of a sequence."""

    context: list[int]
    pages: list[int] = field(default_factory=list)
    slots: Tensor = field(default_factory=lambda: torch.empty(0))
    computed: int = 0
    """So many of the context's tokens are in the cache."""
    names: list[bytes] = field(default_factory=list)
    """Of its pages that are full."""
    memory: Tensor | None = None


class Engine:
    """Its methods need the compute lock."""

    def __init__(self, build: Build, device: Device, counters: Counter[str], spare: int) -> None:
        """The cache may grow to `spare` bytes only to remember prefixes."""
        self._device, self._counters, self._spare = device, counters, spare
        self._module, *encoders = build.modules
        self._encoder = encoders[0] if encoders else None
        self._outputs = {port.name: port for port in build.signature.outputs}
        self._cache, self._memory_bytes = PagedCache(), 0
        self._residents: dict[Sequence, _Resident] = {}
        self._is_in_step = False
        self.last_write_id: int | None = None
        """Which values the cache was computed from."""
        self.parked: dict[int, Sequence | Opening] = {}
        """By job: those that a task has left at the end of its turn, for the next to go on with."""
        self.stepping: list[Sequence] = []
        """Those in the latest step, even if it failed."""
        self.used_at = time.monotonic()

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes + self._memory_bytes

    def clear(self) -> None:
        self._residents.clear()
        self._cache.clear()
        self._memory_bytes = 0

    def close(self) -> None:
        self.clear()
        self.parked, self.stepping = {}, []

    @torch.inference_mode()
    def step(
        self, wanted: list[Sequence], variables: list[Tensor], tokens: int, make_room: MakeRoom
    ) -> None:
        """Draws a token for each sequence that has read its context, and reads on in the others.

        The first in `wanted` have the first claim on the cache, and on the step's `tokens`.
        """
        if self._is_in_step:  # The last one failed, so some pages were named but never filled.
            self.clear()
        self.stepping, self._is_in_step, self.used_at = wanted[:1], True, time.monotonic()
        if not self._cache.page_bytes:
            self._measure_cache(variables)
        chunks = self._schedule(wanted, variables, tokens, make_room)
        self.stepping = sorted(chunks, key=lambda sequence: chunks[sequence].order)
        if chunks:
            step = Step([chunks[sequence] for sequence in self.stepping], self._cache, self._device)
            logits = step.run(self._module, variables)
            self._draw([s for s in self.stepping if chunks[s].is_last], logits)
            self._counters["generation_steps"] += 1
        for sequence, resident in list(self._residents.items()):
            if sequence.has_ended or sequence.context is not resident.context:
                self._release(sequence)
        self._is_in_step = False

    def _measure_cache(self, variables: list[Tensor]) -> None:
        """Only a run shows how large a page is."""
        cache = PagedCache()
        cache.grow(1)
        Step([Chunk([0], torch.tensor([0]))], cache, self._device).run(self._module, variables)
        cache.clear()
        self._cache = cache

    def _schedule(
        self, wanted: list[Sequence], variables: list[Tensor], tokens: int, make_room: MakeRoom
    ) -> dict[Sequence, Chunk]:
        for sequence in self._residents.keys() - wanted:
            self._release(sequence)
        chunks: dict[Sequence, Chunk] = {}
        for place, sequence in enumerate(wanted):
            resident = self._residents.get(sequence)
            if tokens <= 0 and not (resident and resident.computed == len(sequence.context) - 1):
                continue
            self.stepping = [sequence]
            try:
                resident = resident or self._admit(sequence)
                if not self._fit(resident, wanted[place + 1 :], make_room, is_first=not chunks):
                    self._preempt(sequence)
                    break
                if self._encoder and resident.memory is None:
                    later = wanted[place + 1 :]
                    if not (
                        read := self._encode(sequence, later, variables, make_room, not chunks)
                    ):
                        break
                    tokens -= read
            except Error as error:
                sequence.failure = str(error)
                continue
            chunks[sequence] = chunk = self._next_chunk(resident, max(tokens, 1))
            tokens -= len(chunk.tokens)
        return chunks

    def _admit(self, sequence: Sequence) -> _Resident:
        """With the pages of whatever prefix is in the cache. Its last token must be run anyway."""
        self._check_tokens(context := sequence.context)
        resident = self._residents[sequence] = _Resident(context)
        while not self._encoder and resident.computed + PAGE_TOKENS < len(context):
            if (page := self._cache.share(name := _next_name(resident))) is None:
                break
            resident.pages.append(page)
            resident.names.append(name)
            resident.computed += PAGE_TOKENS
        return resident

    def _fit(
        self, resident: _Resident, later: list[Sequence], make_room: MakeRoom, is_first: bool
    ) -> bool:
        """Gives it pages for all its context, if need be those of later sequences."""
        cache = self._cache
        if (lacking := pages_for(len(resident.context)) - len(resident.pages)) == 0:
            return True
        # A newcomer leaves each of the others a page to grow into, or it would soon be preempted.
        is_new = not len(resident.slots)
        needed = lacking + (len(self._residents) if is_new and not is_first else 0)
        self._grow(needed, make_room, is_vital=False)
        for victim in reversed(later):
            if cache.free < needed and victim in self._residents:
                self._preempt(victim)
        if cache.free < needed and is_first:
            self._grow(needed, make_room, is_vital=True)
            if cache.free < needed:
                count, size = len(resident.context), size_text(lacking * cache.page_bytes)
                raise InvalidInput(
                    f"out of memory: the cache for {count:,} tokens needs {size} more, which this "
                    "worker's memory budget does not have"
                )
        if cache.free < needed:
            return False
        if is_new:
            self._counters["shared_tokens"] += resident.computed
        resident.pages += [cache.take() for _ in range(lacking)]
        resident.slots = cache.slots(resident.pages)
        return True

    def _grow(self, needed: int, make_room: MakeRoom, is_vital: bool) -> None:
        """By half at least, since growing copies the cache."""
        cache = self._cache
        remembers = cache.nbytes < self._spare and not self._encoder
        if (lacking := needed - (cache.blank if remembers else cache.free)) > 0:
            free = make_room(max(0, needed - cache.free) * cache.page_bytes, is_vital)
            if (pages := min(max(lacking, cache.capacity // 2), free // cache.page_bytes)) > 0:
                cache.grow(pages)

    def _encode(
        self,
        sequence: Sequence,
        later: list[Sequence],
        variables: list[Tensor],
        make_room: MakeRoom,
        is_first: bool,
    ) -> int:
        """Says how many positions the encoder made, which is 0 if there is no room for them yet."""
        source, port = sequence.source(), self._outputs[MEMORY]
        assert source is not None
        assert self._encoder is not None
        if not source.is_floating_point():
            self._check_tokens(source.tolist())
        size = byte_size(
            port.dtype, tuple(n if isinstance(n, int) else len(source) for n in port.shape)
        )
        for victim in reversed(later if is_first else []):
            if victim in self._residents and make_room(size, False) < size:
                self._preempt(victim)
        if make_room(size, is_first) < size:
            if is_first:
                raise InvalidInput(
                    f"out of memory: the encoder's output takes {size_text(size)}, which this "
                    "worker's memory budget does not have"
                )
            return 0
        [memory] = self._encoder(*variables, source.to(self._device.target))
        self._residents[sequence].memory = memory
        self._memory_bytes += memory.nbytes
        return int(memory.shape[3])

    def _next_chunk(self, resident: _Resident, most: int) -> Chunk:
        start, context = resident.computed, resident.context
        end = resident.computed = min(start + most, len(context))
        # What a decoder computes depends on its source too, so its pages are never shared.
        while not self._encoder and len(resident.names) < end // PAGE_TOKENS:
            self._cache.name(resident.pages[len(resident.names)], name := _next_name(resident))
            resident.names.append(name)
        self._counters["computed_tokens"] += end - start
        return Chunk(context[start:end], resident.slots[:end], resident.memory, end == len(context))

    def _draw(self, sequences: list[Sequence], logits: Tensor) -> None:
        logprobs = {}
        for sequence, row in zip(sequences, logits, strict=True):
            if sequence.alternatives is not None:
                logprobs[sequence] = row.log_softmax(0)
            _alone(sequence, sequence.restrict, row)
        tokens = draw(logits, [s.sampling for s in sequences], [len(s.drawn) for s in sequences])
        for sequence, token in zip(sequences, tokens, strict=True):
            if token < 0 and not sequence.failure:
                sequence.failure = "the model's logits are NaN or infinite, or allow no token"
            if not sequence.failure:
                if sequence in logprobs:
                    sequence.note_logprobs(logprobs[sequence], token)
                _alone(sequence, sequence.accept, token)
        self._counters["generated_tokens"] += len(sequences)

    def _check_tokens(self, tokens: list[int]) -> None:
        """On a GPU, one that is not in the model's table would cost the process."""
        size = self._outputs[LOGITS].shape[-1]
        if isinstance(size, int) and (highest := max(tokens)) >= size:
            raise InvalidInput(f"the prompt has the token {highest}, and the model knows {size:,}")

    def _preempt(self, sequence: Sequence) -> None:
        self._counters["preemptions"] += bool(len(self._residents[sequence].slots))
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        resident = self._residents.pop(sequence)
        self._cache.release(resident.pages)
        self._memory_bytes -= 0 if resident.memory is None else resident.memory.nbytes


def _next_name(resident: _Resident) -> bytes:
    start = len(resident.names) * PAGE_TOKENS
    previous = resident.names[-1] if resident.names else b""
    return page_name(previous, resident.context[start : start + PAGE_TOKENS])


def _alone(sequence: Sequence, step: Callable[[Any], None], given: object) -> None:
    try:
        step(given)
    except Error as error:
        sequence.failure = str(error)
