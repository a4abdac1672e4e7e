"""Kernels that give the same bits on every run, for the sessions that ask for them.

Some kernels add up in whatever order their threads arrive, so a replayed step can differ from the
first. Torch has slower ones that do not, behind one switch for the whole process.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from graphmill_worker.torch_internals import leave_new_memory_unfilled

_REFUSAL = re.compile(r"(.+?) does not have a deterministic implementation")


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Needs the compute lock. An operator that has no such kernel raises."""
    leave_new_memory_unfilled()
    before = torch.get_deterministic_debug_mode()
    # `use_deterministic_algorithms` would import Inductor into the worker, for the same switch.
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def refusal_in(error: BaseException) -> str | None:
    """Torch's own words tell the user to undo a call that they never made."""
    if (found := _REFUSAL.match(str(error))) is None:
        return None
    return (
        f"the session has deterministic=True, and torch has no deterministic kernel for {found[1]} "
        "on this device. Use another operator, or a session without that option"
    )
