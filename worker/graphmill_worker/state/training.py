"""A training graph's optimisers and gradients, stepped as a plain PyTorch loop would step them."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from graphmill_models.errors import InvalidGraph, JobFailed
from graphmill_models.graph import optimizers
from graphmill_models.graph.optimizers import Training
from graphmill_models.jobs import Update
from graphmill_worker.devices.interface import Device
from graphmill_worker.torch_internals import sparse_parts

_HOST_STATE = ("step", "mu_product")
"""What torch.optim keeps on the host, unless the optimiser is fused."""
_GROWTH_INTERVAL = 2000
"""The loss scale doubles after so many updates without an overflow, as `GradScaler`'s does."""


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
        self._norm: torch.Tensor | None = None
        """Of the leaves' gradients, if `backward` had to measure it."""
        self._scale, self._clean_updates = training.loss_scale or 1.0, 0
        self._optimizers = _optimizers(training, self.leaves)
        self._optimizer_of = {
            name: self._optimizers[training.settings_of(group)[0]]
            for group in training.groups
            for name in group.variables
        }
        # A step's `lr` is relative to this, even if no variable is left to the graph's optimiser.
        self._usual_lr = float(training.arguments.get("lr", _default_lr(training.optimizer)))

    def backward(self, loss: torch.Tensor, must_be_finite: bool = False) -> None:
        """Finds this step's gradients, apart from the accumulated ones, which a failure spares."""
        training = self.training
        if loss.numel() != 1:
            raise InvalidGraph(
                f"the loss {training.loss!r} must be one number; got shape {list(loss.shape)}"
            )
        if not loss.requires_grad:
            raise InvalidGraph(f"the loss {training.loss!r} depends on no trainable variable")
        if must_be_finite and not loss.isfinite():
            raise JobFailed(f"the loss is {loss.item()}")
        share = loss if training.accumulate == 1 else loss / training.accumulate
        torch.autograd.backward(share * self._scale if training.loss_scale else share)
        # Under a loss scale, gradients overflow now and then by design.
        if must_be_finite and not training.loss_scale:
            self._norm = _norm_of(self.leaves.values())
            if not self._norm.isfinite():
                raise JobFailed(f"the loss is finite, but its gradients' norm is {self._norm}")

    def discard(self) -> None:
        """Forgets what `backward` found."""
        self._norm = None
        for leaf in self.leaves.values():
            leaf.grad = None

    def commit(self, lr: float | None, measures: bool = False) -> Update | None:
        """Counts the step, and updates the weights if it is time. A failure cannot be undone."""
        norm = self._norm if self.training.accumulate == 1 else None
        for name, leaf in self.leaves.items():
            if leaf.grad is not None:
                self._accumulate(name, leaf.grad)
        self.discard()
        self._count += 1
        return self._update(lr, measures, norm) if self._count >= self.training.accumulate else None

    def flush(self, lr: float | None) -> Update | None:
        """Updates with the mean of the gradients so far. A failure cannot be undone."""
        if not self._count:
            return None
        for gradient in self._accumulated.values():
            gradient.mul_(self.training.accumulate / self._count)
        return self._update(lr, False, None)

    def state(self) -> dict[str, torch.Tensor]:
        """All that a checkpoint needs, as live tensors named `KIND/PART/VARIABLE`."""
        flat = {"count": torch.tensor(self._count)}
        if self.training.loss_scale:
            flat["loss_scale"] = torch.tensor(self._scale, dtype=torch.float64)
            flat["clean_updates"] = torch.tensor(self._clean_updates)
        for name, leaf in self.leaves.items():
            kind = type(optimizer := self._optimizer_of[name]).__name__
            for part, value in optimizer.state.get(leaf, {}).items():
                if isinstance(value, torch.Tensor):
                    flat[f"{kind}/{part}/{name}"] = value
                elif value is not None:
                    flat[f"{kind}.int/{part}/{name}"] = torch.tensor(value)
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
        fused = {leaf for group in self._groups() if group.get("fused") for leaf in group["params"]}
        self._count = int(flat.get("count", 0))
        saved_scale = float(flat.get("loss_scale", 1.0))
        if self.training.loss_scale and "loss_scale" in flat:
            self._scale, self._clean_updates = saved_scale, int(flat["clean_updates"])
        for key, value in flat.items():
            kind, _, rest = key.partition("/")
            part, _, name = rest.partition("/")
            if (leaf := self.leaves.get(name)) is None:
                continue
            optimizer = self._optimizer_of[name]
            if kind == type(optimizer).__name__:
                on_host = part in _HOST_STATE and leaf not in fused
                own = value.clone()
                optimizer.state[leaf][part] = own if on_host else device.copy_in(own)
            elif kind == f"{type(optimizer).__name__}.int":
                optimizer.state[leaf][part] = int(value)
            elif (kind, part) == ("gradient", "dense"):
                self._accumulated[name] = device.copy_in(value.clone())
            elif (kind, part) == ("gradient", "values"):
                self._accumulated[name] = torch.sparse_coo_tensor(
                    device.copy_in(flat[f"gradient/indices/{name}"]),
                    device.copy_in(value),
                    leaf.shape,
                    check_invariants=True,
                )
        if saved_scale != self._scale:  # A replacement has turned scaling on or off.
            ratio = self._scale / saved_scale
            self._accumulated = {name: ratio * g for name, g in self._accumulated.items()}

    def _accumulate(self, name: str, gradient: torch.Tensor) -> None:
        if name in self._accumulated:
            self._accumulated[name] += gradient
        else:
            self._accumulated[name] = gradient

    def _update(self, lr: float | None, measures: bool, norm: torch.Tensor | None) -> Update:
        training, leaves = self.training, self.leaves.values()
        for name, gradient in self._accumulated.items():
            self.leaves[name].grad = gradient.div_(self._scale) if training.loss_scale else gradient
        self._accumulated, self._count = {}, 0
        if norm is None and (measures or training.clip_norm or training.loss_scale):
            norm = _norm_of(leaves)
        # Only what must know the number waits for the device.
        size = norm.item() if norm is not None and (measures or training.loss_scale) else None
        if not training.loss_scale or self._rescale(is_finite=math.isfinite(size or 0.0)):
            if norm is not None and training.clip_norm:
                torch.nn.utils.clip_grads_with_norm_(leaves, training.clip_norm, norm)
            self._step(lr)
        self.discard()
        return Update(self._usual_lr if lr is None else lr, size)

    def _rescale(self, is_finite: bool) -> bool:
        """Says whether the gradients can be used."""
        self._clean_updates = self._clean_updates + 1 if is_finite else 0
        if not is_finite:
            self._scale /= 2
        elif self._clean_updates == _GROWTH_INTERVAL:
            self._scale, self._clean_updates = 2 * self._scale, 0
        return is_finite

    def _step(self, lr: float | None) -> None:
        groups, base = self._groups(), self._usual_lr
        usual = [group["lr"] for group in groups]
        for group in groups:
            if lr is not None and group["lr"] == base:
                group["lr"] = lr
            elif lr is not None and base:
                group["lr"] = lr * (group["lr"] / base)
        for optimizer in self._optimizers.values():
            optimizer.step()
        for group, rate in zip(groups, usual, strict=True):
            group["lr"] = rate

    def _groups(self) -> list[dict[str, Any]]:
        return [group for one in self._optimizers.values() for group in one.param_groups]


def _optimizers(
    training: Training, leaves: Mapping[str, torch.Tensor]
) -> dict[str, torch.optim.Optimizer]:
    """One of each class that a group names."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for group in training.groups:
        kind, arguments = training.settings_of(group)
        optimizers.check(kind, arguments)
        members = [leaves[name] for name in group.variables]
        groups.setdefault(kind, []).append({"params": members, **_tuples(group.arguments)})
    optimizers.check(training.optimizer, training.arguments)
    defaults = {training.optimizer: _tuples(training.arguments)}
    return {
        kind: getattr(torch.optim, kind)(own, **defaults.get(kind, {}))
        for kind, own in groups.items()
    }


def _default_lr(kind: str) -> Any:
    return inspect.signature(getattr(torch.optim, kind)).parameters["lr"].default


def _norm_of(leaves: Iterable[torch.Tensor]) -> torch.Tensor:
    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return torch.nn.utils.get_total_norm(dense)


def _tuples(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pairs such as `betas` arrive as lists, and Adam refuses an integer in one."""
    return {
        name: tuple(v if v is None else float(v) for v in value)
        if isinstance(value, list | tuple)
        else value
        for name, value in arguments.items()
    }
