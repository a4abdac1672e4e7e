"""A training graph's optimiser and gradients, stepped as a plain PyTorch loop would step them."""

from collections.abc import Mapping
from typing import Any

import torch

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import optimizers
from graphmill_models.graph.optimizers import Training
from graphmill_worker.devices.interface import Device
from graphmill_worker.torch_internals import sparse_parts

_HOST_STATE = ("step", "mu_product")
"""What torch.optim keeps on the host, unless the optimiser is fused."""


class Trainer:
    """`training` is under the session's names, and `masters` are in the graph's order."""

    def __init__(self, training: Training, masters: Mapping[str, torch.Tensor]) -> None:
        self.training = training
        self.nbytes = optimizers.footprint(
            training, {name: m.nbytes for name, m in masters.items()}
        )
        # Leaves of its own over the masters' memory, so that no other trainer sees its gradients.
        self.leaves = {name: master.detach().requires_grad_() for name, master in masters.items()}
        self._accumulated: dict[str, torch.Tensor] = {}
        self._count = 0
        groups = []
        for group in training.groups:
            optimizers.check(training.optimizer, training.arguments | group.arguments)
            leaves = [self.leaves[name] for name in group.variables]
            groups.append({"params": leaves, **_tuples(group.arguments)})
        optimizers.check(training.optimizer, training.arguments)
        self._optimizer: torch.optim.Optimizer = getattr(torch.optim, training.optimizer)(
            groups, **_tuples(training.arguments)
        )

    def backward(self, loss: torch.Tensor) -> None:
        """Finds this step's gradients, apart from the accumulated ones, which a failure spares."""
        if loss.numel() != 1:
            raise InvalidGraph(
                f"the loss {self.training.loss!r} must be one number; got shape {list(loss.shape)}"
            )
        if not loss.requires_grad:
            raise InvalidGraph(f"the loss {self.training.loss!r} depends on no trainable variable")
        scaled = loss if self.training.accumulate == 1 else loss / self.training.accumulate
        torch.autograd.backward(scaled)

    def discard(self) -> None:
        """Forgets what `backward` found."""
        for leaf in self.leaves.values():
            leaf.grad = None

    def commit(self, lr: float | None) -> bool:
        """Counts the step, and says whether the weights moved. A failure here cannot be undone."""
        for name, leaf in self.leaves.items():
            if leaf.grad is not None:
                self._accumulate(name, leaf.grad)
        self.discard()
        self._count += 1
        if self._count < self.training.accumulate:
            return False
        for name, gradient in self._accumulated.items():
            self.leaves[name].grad = gradient
        self._accumulated, self._count = {}, 0
        if self.training.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.leaves.values(), self.training.clip_norm)
        self._step(lr)
        self.discard()
        return True

    def state(self) -> dict[str, torch.Tensor]:
        """All that a checkpoint needs, as live tensors named `KIND/PART/VARIABLE`."""
        flat = {"count": torch.tensor(self._count)}
        for name, leaf in self.leaves.items():
            for part, value in self._optimizer.state.get(leaf, {}).items():
                if isinstance(value, torch.Tensor):
                    flat[f"{self.training.optimizer}/{part}/{name}"] = value
                elif value is not None:
                    flat[f"{self.training.optimizer}.int/{part}/{name}"] = torch.tensor(value)
        for name, gradient in self._accumulated.items():
            if gradient.is_sparse:
                indices, values = sparse_parts(gradient)
                flat[f"gradient/indices/{name}"], flat[f"gradient/values/{name}"] = indices, values
            else:
                flat[f"gradient/dense/{name}"] = gradient
        return flat

    def restore(self, flat: Mapping[str, torch.Tensor], device: Device) -> None:
        """Takes what `state` gave, except the parts of other variables or another optimiser."""
        # Not through load_state_dict, which casts every float to its weight's dtype.
        fused = {
            leaf for g in self._optimizer.param_groups if g.get("fused") for leaf in g["params"]
        }
        self._count = int(flat.get("count", 0))
        for key, value in flat.items():
            kind, _, rest = key.partition("/")
            part, _, name = rest.partition("/")
            if (leaf := self.leaves.get(name)) is None:
                continue
            if kind == self.training.optimizer:
                on_host = part in _HOST_STATE and leaf not in fused
                own = value.clone()
                self._optimizer.state[leaf][part] = own if on_host else device.copy_in(own)
            elif kind == f"{self.training.optimizer}.int":
                self._optimizer.state[leaf][part] = int(value)
            elif (kind, part) == ("gradient", "dense"):
                self._accumulated[name] = device.copy_in(value.clone())
            elif (kind, part) == ("gradient", "values"):
                self._accumulated[name] = torch.sparse_coo_tensor(
                    device.copy_in(flat[f"gradient/indices/{name}"]),
                    device.copy_in(value),
                    leaf.shape,
                    check_invariants=True,
                )

    def _accumulate(self, name: str, gradient: torch.Tensor) -> None:
        if name in self._accumulated:
            self._accumulated[name] += gradient
        else:
            self._accumulated[name] = gradient

    def _step(self, lr: float | None) -> None:
        groups, base = self._optimizer.param_groups, self._optimizer.defaults["lr"]
        usual = [group["lr"] for group in groups]
        for group in groups:
            if lr is not None and group["lr"] == base:
                group["lr"] = lr
            elif lr is not None and base:
                group["lr"] = lr * (group["lr"] / base)
        self._optimizer.step()
        for group, rate in zip(groups, usual, strict=True):
            group["lr"] = rate


def _tuples(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pairs such as `betas` arrive as lists, and Adam refuses an integer in one."""
    return {
        name: tuple(v if v is None else float(v) for v in value)
        if isinstance(value, list | tuple)
        else value
        for name, value in arguments.items()
    }
