"""A task's raw items: encoded before it takes the device, and decoded after it has let go.

Neither step holds the compute lock, so both overlap the computing of the other slot. In between, an
item is a job with tensors like any other, and is batched by its true length.
"""

import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from graphmill_models.api.protocol import Outcome, Report, Task, Work
from graphmill_models.codecs.codec import Codec
from graphmill_models.codecs.tasks import codec_for
from graphmill_models.codecs.tasks.generation import PromptCodec, SpeechCodec
from graphmill_models.errors import Failure, InvalidGraph, InvalidInput, Unavailable
from graphmill_models.items import forms
from graphmill_models.items.params import Params
from graphmill_models.items.recipes import recipe_of
from graphmill_models.limits import MIB
from graphmill_worker.data.tensors import Job, input_bytes
from graphmill_worker.data.upstream import DamagedBlob, LeaseLost, Upstream
from graphmill_worker.execution import watches
from graphmill_worker.execution.outcomes import describe
from graphmill_worker.execution.transfers import Fetched
from graphmill_worker.generation.sequences import Sequence
from graphmill_worker.generation.texts import Completion
from graphmill_worker.generation.transcripts import Transcript

T = TypeVar("T")

_KEPT_CODECS = 16
_ENCODED_BYTES = 256 * MIB
"""A few bytes may make a thousand rows. Items past this get no outcome, and are queued again."""


class Codecs:
    """Those of the revisions that were used last. Thread-safe."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream, self._lock = upstream, threading.Lock()
        self._kept = lru_cache(_KEPT_CODECS)(self._open)

    def of(self, task: Task) -> Codec[Any]:
        if task.writes or task.revision is None:
            raise InvalidInput("a graph that writes variables takes tensors, and no raw items")
        with self._lock:
            return self._kept(task.tenant, task.revision)

    def _open(self, tenant: str, revision: int) -> Codec[Any]:
        if (recipe := recipe_of(self._upstream.revision(revision).codec)) is None:
            raise InvalidGraph("this worker does not know the graph's task; upgrade it")
        return codec_for(
            recipe, lambda name: bytes(self._upstream.read(tenant, recipe.files[name]))
        )


class _Encoded(NamedTuple):
    codec: Codec[Any]
    item: Any
    params: Params
    tokens: int
    truncated: bool


class RawItems:
    """Whatever goes wrong with one of them fails its job alone."""

    def __init__(self, codecs: Codecs, upstream: Upstream, task: Task) -> None:
        self._codecs, self._upstream, self._task = codecs, upstream, task
        self._encoded: dict[int, _Encoded] = {}
        self._damaged: list[str] = []

    def encode(self, works: list[Work]) -> Fetched:
        began, jobs, failures, room = time.thread_time(), [], [], _ENCODED_BYTES
        for work in works:
            if isinstance(result := self._alone(work.id, self._encode, work), Outcome):
                failures.append(result)
                continue
            jobs.append(result)
            if (room := room - input_bytes(result)) < 0:
                break
        # A large image costs more here than on the device, and counts in its tenant's share too.
        seconds = time.thread_time() - began if works else 0.0
        return Fetched(jobs, Report(failures, seconds, damaged=self._damaged))

    def decode(self, report: Report) -> Report:
        """With an answer in place of the outputs of each item that succeeded."""
        if not self._encoded:
            return report
        outcomes = [
            self._alone(outcome.id, self._decode, outcome)
            if outcome.status == "succeeded" and outcome.id in self._encoded
            else outcome
            for outcome in report.outcomes
        ]
        return replace(report, outcomes=outcomes)

    def begin(self, work: Work) -> Sequence | Report:
        """A job that generates, where its earlier leases left it, or else why it fails."""
        result = self._alone(work.id, self._begin, work)
        return Report([result], damaged=self._damaged) if isinstance(result, Outcome) else result

    def _read(self, work: Work) -> tuple[Codec[Any], Any, Any]:
        """The codec, the item and its params."""
        watches.check()
        codec = self._codecs.of(self._task)
        form = codec.recipe.form
        held = work.inputs[form]
        data = self._upstream.read(self._task.tenant, held.blob) if held.blob else held.data
        # Only as bytes does an image reach the codec, which would take a string for a path.
        return codec, forms.unpack_item(form, bytes(data or b"")), codec.params(work.params)

    def _begin(self, work: Work) -> Sequence:
        codec, item, params = self._read(work)
        if isinstance(codec, PromptCodec):
            sequence: Sequence = Completion(work, codec, item, params)
        elif isinstance(codec, SpeechCodec):
            sequence = Transcript(work, codec, item, params)
        else:
            raise InvalidGraph(f"a {codec.recipe.task} model does not generate")
        sequence.resume(work.pieces)
        return sequence

    def _encode(self, work: Work) -> Job:
        codec, item, params = self._read(work)
        inputs, truncated, tokens = codec.to_inputs(item, params)
        self._encoded[work.id] = _Encoded(codec, item, params, tokens, truncated)
        # What follows it in a chain takes its answer, which is never on the device.
        work = replace(work, chained=False) if work.chained else work
        return Job(work, {name: forms.as_tensor(array) for name, array in inputs.items()})

    def _decode(self, outcome: Outcome) -> Outcome:
        codec, item, params, tokens, truncated = self._encoded[outcome.id]
        outputs = {name: forms.as_array(tensor) for name, tensor in outcome.outputs.items()}
        answer = forms.pack_answer(codec.to_columns(outputs, item, params))
        return replace(outcome, outputs=answer, tokens=tokens, truncated=truncated)

    def _alone(self, job: int, step: Callable[[Any], T], given: object) -> T | Outcome:
        try:
            return step(given)
        except (LeaseLost, Unavailable, SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # A panic in the tokenizer's Rust is no Exception.
            if isinstance(error, DamagedBlob):
                self._damaged.append(error.digest)
            return Outcome(job, "failed", error=Failure(describe(error)))
