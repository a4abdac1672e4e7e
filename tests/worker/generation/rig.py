"""An engine on a model's real export, stepped by the test."""

import itertools
from collections import Counter
from functools import cache

from graphmill import hf
from graphmill_models.api.protocol import Revision, Work
from graphmill_models.options import GraphOptions
from graphmill_worker.builds.build import Build
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.builds.formats import formatted
from graphmill_worker.data.tensors import from_bytes
from graphmill_worker.generation.engine import Engine
from graphmill_worker.generation.texts import Completion
from graphmill_worker.generation.transcripts import Transcript
from tests.cluster import DEVICE
from tests.worker.hardware import make_device

load = cache(hf.load)


class Rig:
    def __init__(self, name, budget=2**30, precision=None):
        model, device = load(name), make_device(DEVICE.partition(":")[0])
        graph, self.codec = model.converted.graph, hf.open_codec(model.codec)
        options = GraphOptions(compile="never", precision=precision)
        revision = Revision(1, "g", "", {v.name: v.name for v in graph.variables}, options, None)
        self.build = Build("t", revision, graph, {}, device, Compiler(device, None))
        self.variables = [
            device.copy_in(
                formatted(
                    from_bytes(model.converted.weights[v.name](), v.dtype, v.shape),
                    need.format,
                    copy=True,
                )
            )
            for v, need in zip(self.build.graph.variables, self.build.needs, strict=True)
        ]
        self.counters, self.budget, self._ids = Counter(), budget, itertools.count(1)
        self.engine = Engine(self.build, device, self.counters, spare=budget // 32)

    def open(self, item, **params):
        kind = Transcript if isinstance(item, bytes) else Completion
        return kind(Work(next(self._ids)), self.codec, item, self.codec.params(params))

    def step(self, sequences, tokens=64):
        wanted = [sequence for sequence in sequences if not sequence.has_ended]
        self.engine.step(
            wanted, self.variables, tokens, lambda *_: self.budget - self.engine.nbytes
        )
        assert self.engine.nbytes <= self.budget

    def finish(self, sequences, tokens=64):
        """Each one's answer, or else why it failed."""
        while not all(sequence.has_ended for sequence in sequences):
            self.step(sequences, tokens)
        return [sequence.failure or sequence.answer() for sequence in sequences]

    def run(self, item, **params):
        return self.finish([self.open(item, **params)])[0]

    def tokens(self, items, step_tokens=64, **params):
        answers = self.finish([self.open(item, **params) for item in items], step_tokens)
        return [answer["tokens"] for answer in answers]
