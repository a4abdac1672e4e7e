"""What a worker holds of one session. Only the thread with the compute lock changes it."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch

from graphmill_models.api.protocol import ContextKey, Format, State, Task
from graphmill_models.tensors import Digest, Tensors
from graphmill_worker.builds.build import Build
from graphmill_worker.data.tensors import read_tensor
from graphmill_worker.data.upstream import Upstream
from graphmill_worker.devices.interface import Device, Stream
from graphmill_worker.generation.engine import Engine
from graphmill_worker.graphs.modules import release_module
from graphmill_worker.state.chains import KeptOutputs
from graphmill_worker.state.contexts import ContextRegistry, DeviceResource, Label
from graphmill_worker.state.training import Trainer
from graphmill_worker.state.variables import DeviceVariables
from graphmill_worker.state.weights import SharedWeights


class Trainers:
    """A session's optimisers. One outlives its graph until its state has been saved."""

    def __init__(
        self, tenant: str, device: Device, upstream: Upstream, variables: DeviceVariables
    ) -> None:
        self.stored: dict[str, Tensors] = {}
        self.unsaved: dict[str, int] = {}
        """The last step of each trainer that has stepped since it was saved."""
        self.live: dict[str, Trainer] = {}
        self.nbytes = 0
        self._tenant, self._device, self._upstream = tenant, device, upstream
        self._variables = variables

    def find(self, build: Build) -> Trainer | None:
        trainer = self.live.get(build.training.trainer) if build.training else None
        return trainer if trainer and trainer.training == build.training else None

    def load(self, build: Build) -> None:
        """Makes the build's trainer, with the state that goes by its name."""
        if build.training is None or self.find(build):
            return
        name = build.training.trainer
        masters = {n: self._variables.masters[n] for n in build.names if n in build.trained}
        trainer = Trainer(build.training, masters)
        if name in self.live:
            state = self.live[name].state()
        else:
            stored = self.stored.get(name, {})
            state = {k: read_tensor(self._upstream, self._tenant, v) for k, v in stored.items()}
        trainer.restore(state, self._device)
        self._hold(self.live | {name: trainer})

    def saved(self, values: dict[str, Tensors], saved_write_id: int) -> None:
        for name, stored in values.items():
            if name in self.unsaved and self.unsaved[name] <= saved_write_id:
                self.stored[name] = stored
                del self.unsaved[name]

    def loaded_from(self, blob: Digest) -> list[torch.Tensor]:
        return [
            tensor
            for name, trainer in self.live.items()
            for part, tensor in trainer.state().items()
            if (stored := self.stored.get(name, {}).get(part)) and stored.blob == blob
        ]

    def prune(self, used: set[str]) -> None:
        self._hold({n: t for n, t in self.live.items() if n in used or n in self.unsaved})

    def clear(self) -> None:
        self.unsaved.clear()
        self._hold({})

    def _hold(self, live: dict[str, Trainer]) -> None:
        self.live, self.nbytes = live, sum(trainer.nbytes for trainer in live.values())


class Session:
    def __init__(
        self,
        task: Task,
        device: Device,
        upstream: Upstream,
        weights: SharedWeights,
        registry: ContextRegistry,
        on_stream_end: Callable[[ContextKey], None],
    ) -> None:
        self.id, self.name, self.tenant = task.session, task.session_name, task.tenant
        self.last_write_id: int | None = None
        """The last write that the values here include. None means that they must be reloaded."""
        self.manifest_version = self.format_changes = -1
        self.resident: dict[str, Format] = {}
        self.committed = threading.Event()
        """Clear while the values hold writes that the scheduler may yet refuse."""
        self.committed.set()
        self.variables = DeviceVariables(task.tenant, device, upstream, weights)
        self.trainers = Trainers(task.tenant, device, upstream, self.variables)
        self.kept = KeptOutputs()
        self.builds: dict[int, Build] = {}
        self.engines: dict[int, Engine] = {}
        """For each build that has generated."""
        self.used_at = time.monotonic()
        self._streams: dict[str, Stream] = {}
        self._device, self._registry, self._on_stream_end = device, registry, on_stream_end
        registry.add(
            ContextKey(self.id),
            Label(self.tenant, self.name),
            DeviceResource(self.variables.close, lambda: self.variables.nbytes),
            DeviceResource(self.trainers.clear, lambda: self.trainers.nbytes),
            DeviceResource(self.kept.clear, lambda: self.kept.nbytes),
        )

    @property
    def unsaved(self) -> bool:
        return self.last_write_id is not None and bool(
            self.variables.unsaved or self.trainers.unsaved
        )

    @property
    def recorded_bytes(self) -> int:
        return sum(build.tiers.nbytes for build in self.builds.values())

    def holds_unused_writes(self) -> bool:
        """Whether some written variable or optimiser is here only because it is unsaved."""
        written, trainers = self._in_use()
        return not (
            self.variables.masters.keys() <= written and self.trainers.live.keys() <= trainers
        )

    def apply_state(self, state: State) -> None:
        """Takes a new manifest and new formats. Live values stay, and stale builds go."""
        self.manifest_version, self.format_changes = state.manifest_version, state.format_changes
        self.resident = state.changed_formats
        self.variables.update(state.variables)
        self.trainers.stored = dict(state.trainers)
        if state.saved_write_id == self.last_write_id:
            self.saved(state.variables, state.trainers, state.saved_write_id)
        for revision, build in list(self.builds.items()):
            if build.formats_under(self.resident) != build.formats:
                self.destroy_build(revision)

    def saved(self, variables: Tensors, trainers: dict[str, Tensors], saved_write_id: int) -> None:
        self.variables.saved(variables, saved_write_id)
        self.trainers.saved(trainers, saved_write_id)
        self._prune()

    def loaded_from(self, blob: Digest) -> list[torch.Tensor]:
        """The tensors here whose saved value is this blob. They may have been written since."""
        return self.variables.loaded_from(blob) + self.trainers.loaded_from(blob)

    def drop_state(self) -> None:
        """Forgets every write. That is always safe, since the log can be replayed."""
        self.last_write_id = None
        self.trainers.clear()
        self.variables.drop_writes()
        self.kept.clear()
        for build in self.builds.values():
            build.guard.reset()

    def add_build(self, build: Build) -> None:
        revision = build.revision.id
        self.builds[revision] = build
        self._registry.add(
            ContextKey(self.id, revision),
            Label(self.tenant, self.name, build.revision.name),
            DeviceResource(partial(self._forget_build, revision), lambda: build.nbytes),
            *(DeviceResource(partial(release_module, module)) for module in build.modules),
            DeviceResource(build.tiers.close, lambda: build.tiers.nbytes),
        )

    def engine(self, build: Build, make: Callable[[], Engine]) -> Engine:
        """The build's, with no cache left from other values than the present ones."""
        if (engine := self.engines.get(revision := build.revision.id)) is None:
            engine = self.engines[revision] = make()
            self._registry.add(
                ContextKey(self.id, revision),
                Label(self.tenant, self.name, build.revision.name),
                DeviceResource(partial(self.engines.__delitem__, revision)),
                DeviceResource(engine.close, lambda: engine.nbytes),
            )
        if engine.last_write_id != self.last_write_id:
            engine.clear()
            engine.last_write_id = self.last_write_id
        return engine

    def arguments(self, build: Build) -> list[torch.Tensor]:
        """The build's variables as they are now, loaded if they must be."""
        if (bound := self.variables.bound(build.revision.id)) is None:
            return self.variables.bind(build.revision.id, build.needs, build.written)
        return bound

    def destroy_build(self, revision: int) -> None:
        self._registry.destroy(ContextKey(self.id, revision))

    def using(self, stream: str | None) -> AbstractContextManager[None]:
        """Puts this thread's work on the device stream of that name."""
        return self._device.using(None if stream is None else self._stream(stream))

    def _stream(self, name: str) -> Stream:
        if name not in self._streams:
            key = ContextKey(self.id, stream=name)
            self._streams[name] = self._device.new_stream()
            self._registry.add(
                key,
                Label(self.tenant, self.name),
                DeviceResource(partial(self._streams.__delitem__, name)),
                DeviceResource(partial(self._on_stream_end, key)),
            )
        return self._streams[name]

    def _forget_build(self, revision: int) -> None:
        del self.builds[revision]
        self._prune()

    def _prune(self) -> None:
        written, trainers = self._in_use()
        self.trainers.prune(trainers)
        written.update(name for trainer in self.trainers.live.values() for name in trainer.leaves)
        self.variables.prune(
            {need for build in self.builds.values() for need in build.needs}, written
        )

    def _in_use(self) -> tuple[set[str], set[str]]:
        """The variables that the builds write, and their trainers."""
        builds = self.builds.values()
        written = {name for build in builds for name in build.written}
        return written, {build.training.trainer for build in builds if build.training}
