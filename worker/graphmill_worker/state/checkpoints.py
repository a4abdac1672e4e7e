"""Checkpoints: copied to the host between steps, and uploaded while the device goes on."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import torch

from graphmill_models.api.protocol import Save
from graphmill_models.tensors import Digest, Tensors, digest
from graphmill_worker.data.tensors import to_bytes, write_tensor
from graphmill_worker.data.upstream import DamagedBlob, Upstream
from graphmill_worker.devices.interface import Device
from graphmill_worker.state.sessions import Session

log = logging.getLogger(__name__)

Holding = Callable[[], AbstractContextManager[None]]
"""Takes the compute lock."""


@dataclass(frozen=True)
class HostCheckpoint:
    """All that has been written since the last checkpoint that is known to have been accepted."""

    session: Session
    saved_write_id: int
    variables: dict[str, torch.Tensor]
    trainers: dict[str, dict[str, torch.Tensor]]
    unchanged: list[Digest]
    """The blobs that the new checkpoint takes over from the last."""
    device: Device

    def commit(self, upstream: Upstream, holding: Holding = nullcontext) -> Save | None:
        """Without the compute lock, give `holding`. Pass what was accepted to `Session.saved`."""

        def upload(tensors: Mapping[str, torch.Tensor]) -> Tensors:
            return {k: write_tensor(upstream, self.session.tenant, v) for k, v in tensors.items()}

        trainers = {name: upload(state) for name, state in self.trainers.items()}
        save = Save(self.session.id, self.saved_write_id, upload(self.variables), trainers)
        for blob in upstream.find_damaged(self.session.tenant, self.unchanged):
            self._mend(upstream, blob, holding)
        return save if upstream.save(save) else None

    def _mend(self, upstream: Upstream, blob: Digest, holding: Holding) -> None:
        """This worker may have the last good copy, on its device or on its disk."""
        tenant = self.session.tenant
        with holding():
            copies = self.device.copy_out(self.session.loaded_from(blob), snapshot=True)
        # A step may have changed one since, so only the hash can tell.
        good = [data for data in map(to_bytes, copies) if digest(data) == blob]
        with suppress(DamagedBlob):
            upstream.write(tenant, good[0] if good else memoryview(upstream.read(tenant, blob)))
            log.warning("mended the stored blob %s", blob)


def snapshot(session: Session, device: Device, *, copy: bool = True) -> HostCheckpoint:
    """The session must have no uncommitted writes.

    Without `copy`, the result may share the variables' memory. It must then be committed before
    the compute lock is released.
    """

    def on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return dict(zip(tensors, device.copy_out([*tensors.values()], snapshot=copy), strict=True))

    assert session.last_write_id is not None
    variables, trainers = session.variables, session.trainers
    unchanged = [value for name, value in variables.stored.items() if name not in variables.unsaved]
    for name in trainers.stored.keys() - trainers.unsaved.keys():
        unchanged += trainers.stored[name].values()
    return HostCheckpoint(
        session,
        session.last_write_id,
        on_host({name: variables.masters[name] for name in variables.unsaved}),
        {name: on_host(trainers.live[name].state()) for name in trainers.unsaved},
        list({value.blob for value in unchanged if value.blob}),
        device,
    )
