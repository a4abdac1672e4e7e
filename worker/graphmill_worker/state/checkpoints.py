"""Checkpoints: copied to the host between steps, and uploaded while the device goes on."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from graphmill_models.api.protocol import Save
from graphmill_models.tensors import Tensors
from graphmill_worker.data.tensors import write_tensor
from graphmill_worker.data.upstream import Upstream
from graphmill_worker.devices.interface import Device
from graphmill_worker.state.sessions import Session


@dataclass(frozen=True)
class HostCheckpoint:
    """All that has been written since the last checkpoint that is known to have been accepted."""

    session: Session
    saved_write_id: int
    variables: dict[str, torch.Tensor]
    trainers: dict[str, dict[str, torch.Tensor]]

    def commit(self, upstream: Upstream) -> Save | None:
        """Needs no lock. Pass what was accepted to `Session.saved`, which does."""

        def upload(tensors: Mapping[str, torch.Tensor]) -> Tensors:
            return {k: write_tensor(upstream, self.session.tenant, v) for k, v in tensors.items()}

        trainers = {name: upload(state) for name, state in self.trainers.items()}
        save = Save(self.session.id, self.saved_write_id, upload(self.variables), trainers)
        return save if upstream.save(save) else None


def snapshot(session: Session, device: Device, *, copy: bool = True) -> HostCheckpoint:
    """The session must have no uncommitted writes.

    Without `copy`, the result may share the variables' memory. It must then be committed before
    the compute lock is released.
    """

    def on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return dict(zip(tensors, device.copy_out([*tensors.values()], snapshot=copy), strict=True))

    assert session.last_write_id is not None
    variables, trainers = session.variables, session.trainers
    return HostCheckpoint(
        session,
        session.last_write_id,
        on_host({name: variables.masters[name] for name in variables.unsaved}),
        {name: on_host(trainers.live[name].state()) for name in trainers.unsaved},
    )
