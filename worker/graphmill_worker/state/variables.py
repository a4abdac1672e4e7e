"""A session's variables on the device, in the formats that its builds need.

A variable that nothing here writes comes from `SharedWeights`. One that is written has a master
copy of its own, which is exact and contiguous. Its other formats are refreshed from the master,
and so is whatever else is made from it.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

import torch

from graphmill_models.tensors import Digest, Tensor, Tensors, byte_size
from graphmill_worker.builds.formats import VariableFormat, exact, unpacked
from graphmill_worker.data.tensors import read_tensor
from graphmill_worker.data.upstream import Upstream
from graphmill_worker.devices.interface import Device
from graphmill_worker.state.weights import Account, SharedWeights, WeightKey


class DeviceVariables:
    def __init__(
        self, tenant: str, device: Device, upstream: Upstream, weights: SharedWeights
    ) -> None:
        self.stored: Tensors = {}
        """The saved values, which are the live ones too unless a variable is `unsaved`."""
        self.unsaved: dict[str, int] = {}
        """The last write to each variable that has changed since it was saved."""
        self.masters: dict[str, torch.Tensor] = {}
        self._tenant, self._device, self._upstream, self._weights = (
            tenant,
            device,
            upstream,
            weights,
        )
        self._account = Account()
        self._shared: dict[VariableFormat, WeightKey] = {}
        self._derived: dict[VariableFormat, torch.Tensor] = {}
        self._derived_from: dict[VariableFormat, list[int | Tensor | None]] = {}
        self._writes: dict[str, int] = {}
        self._bound: dict[int, list[torch.Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return self._account.nbytes

    def bound(self, revision: int) -> list[torch.Tensor] | None:
        """What `bind` last gave for this revision, if nothing has changed since."""
        return self._bound.get(revision)

    def bind(
        self, revision: int, needs: Sequence[VariableFormat], written: Iterable[str]
    ) -> list[torch.Tensor]:
        """A build's arguments. Loads what is absent, and brings derived copies up to date."""
        for name in written:
            if name not in self.masters:
                self._make_master(name)
        tensors = self._bound[revision] = [self._tensor(need) for need in needs]
        return tensors

    def lend(self, needs: Sequence[VariableFormat]) -> list[torch.Tensor]:
        """Arguments for one run. Those that no build holds are made, and are not kept."""
        held = (need in self._shared or need in self._derived for need in needs)
        return [
            self._tensor(need) if is_held else self._load(need)
            for need, is_held in zip(needs, held, strict=True)
        ]

    def size(self, needs: Sequence[VariableFormat], written: Collection[str]) -> int:
        """What `bind` would take on an empty device."""
        distinct = {need if need.name in written else self._key(need): need for need in needs}
        return sum(map(self._size, distinct.values()))

    def shortfall(self, needs: Sequence[VariableFormat], written: Collection[str]) -> int:
        """What `bind` would add to the device now."""
        absent: dict[VariableFormat | WeightKey, int] = {}
        for need in needs:
            if self._follows_master(need):
                if need not in self._derived and not self._is_exact(need):
                    absent[need] = self._size(need)
            elif need.name in written:
                absent[need] = self._size(need)
            elif self._weights.find(key := self._key(need)) is None:
                absent[key] = self._size(need)
        return sum(absent.values())

    def unshare(self, names: Iterable[str]) -> None:
        """Lets go of the shared copies of variables whose value is about to be another."""
        leaving = set(names)
        self._release([need for need in self._shared if leaving.intersection(need.sources)])

    def wrote(self, names: Iterable[str], write: int) -> None:
        for name in names:
            self.unsaved[name] = self._writes[name] = write
        if self._derived:
            self._bound.clear()

    def saved(self, values: Tensors, saved_write_id: int) -> None:
        for name, stored in values.items():
            if name in self.unsaved and self.unsaved[name] <= saved_write_id:
                self.stored[name] = stored
                del self.unsaved[name]

    def loaded_from(self, blob: Digest) -> list[torch.Tensor]:
        keys = [key for key in self._shared.values() if key.stored.blob == blob]
        shared = [(self._weights.find(key), key.format) for key in keys]
        masters = [master for n, master in self.masters.items() if self.stored[n].blob == blob]
        return masters + [unpacked(tensor, held) for tensor, held in shared if tensor is not None]

    def update(self, stored: Tensors) -> None:
        """Takes a new manifest. Masters stay, and so does every tensor whose hash is the same."""
        self.unshare(name for name, old in self.stored.items() if stored.get(name) != old)
        self.stored = dict(stored)
        self._drop_masters(self.masters.keys() - stored.keys())
        self._bound.clear()

    def prune(self, needs: Collection[VariableFormat], written: Collection[str]) -> None:
        """Frees what no build needs, except the values that exist nowhere else."""
        self._release([need for need in self._shared if need not in needs])
        self._drop_derived([need for need in self._derived if need not in needs])
        self._drop_masters(self.masters.keys() - self.unsaved.keys() - set(written))
        self._bound.clear()

    def drop_writes(self) -> None:
        self._drop_masters(set(self.masters))

    def close(self) -> None:
        self.drop_writes()
        self._release(list(self._shared))

    def _tensor(self, need: VariableFormat) -> torch.Tensor:
        if not self._follows_master(need):
            key = self._key(need)
            if need in self._shared and (held := self._weights.find(key)) is not None:
                return held
            tensor = self._weights.acquire(key, self._account, partial(self._load, need))
            self._shared[need] = key
            return tensor
        if self._is_exact(need):
            return self.masters[need.name]
        now = [self._writes.get(n) if n in self.masters else self.stored[n] for n in need.sources]
        if need not in self._derived:
            self._derived[need] = self._load(need)
            self._account.nbytes += self._derived[need].nbytes
        elif self._derived_from[need] != now:
            if self._derived[need].is_mkldnn or need.derivation:
                self._derived[need] = self._load(need)
            else:  # In place, because a CUDA graph has recorded the address.
                self._derived[need].copy_(self.masters[need.name])
        self._derived_from[need] = now
        return self._derived[need]

    def _load(self, need: VariableFormat) -> torch.Tensor:
        """A new tensor. It is cast before it is moved, so only the wanted format takes room."""
        return self._device.copy_in(need.made_from(self._value))

    def _value(self, name: str) -> torch.Tensor:
        if name in self.masters:
            return self.masters[name]
        stored = self.stored[name]
        held = self._weights.find(WeightKey(self._tenant, stored, exact(stored.dtype)))
        return read_tensor(self._upstream, self._tenant, stored) if held is None else held

    def _follows_master(self, need: VariableFormat) -> bool:
        return any(name in self.masters for name in need.sources)

    def _make_master(self, name: str) -> None:
        self.masters[name] = self._load(VariableFormat(name, exact(self.stored[name].dtype)))
        self._account.nbytes += self.masters[name].nbytes
        self.unshare([name])

    def _release(self, needs: list[VariableFormat]) -> None:
        for need in needs:
            self._weights.release(self._shared.pop(need), self._account)
            self._bound.clear()

    def _drop_derived(self, needs: list[VariableFormat]) -> None:
        for need in needs:
            self._account.nbytes -= self._derived.pop(need).nbytes
            del self._derived_from[need]

    def _drop_masters(self, names: set[str]) -> None:
        self._drop_derived([need for need in self._derived if names.intersection(need.sources)])
        for name in names:
            self._account.nbytes -= self.masters.pop(name).nbytes
            self.unsaved.pop(name, None)
            self._writes.pop(name, None)
        self._bound.clear()

    def _key(self, need: VariableFormat) -> WeightKey:
        key = WeightKey(self._tenant, self.stored[need.name], need.format)
        if need.derivation is None:
            return key
        make, others, settings = need.derivation
        values = tuple(None if name is None else self.stored[name] for name in others)
        return key._replace(derivation=(make, values, settings))

    def _is_exact(self, need: VariableFormat) -> bool:
        return need.format == exact(self.stored[need.name].dtype) and not need.derivation

    def _size(self, need: VariableFormat) -> int:
        stored: Tensor = self.stored[need.name]
        return byte_size(need.format.dtype, stored.shape)
