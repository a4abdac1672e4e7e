"""From a device's name to the device."""

from graphmill_models.errors import InvalidInput
from graphmill_worker.devices.cpu import CpuDevice, keep_freed_pages
from graphmill_worker.devices.interface import Device


def open_device(name: str) -> Device:
    """`cuda` is the one GPU that `CUDA_VISIBLE_DEVICES` leaves to this process."""
    if name == "cpu":
        keep_freed_pages()
        return CpuDevice()
    if name == "cuda":
        # Its attention imports torch's compiler, which would add half to a CPU worker's start.
        from graphmill_worker.devices.cuda import CudaDevice

        return CudaDevice()
    raise InvalidInput(f"unknown device {name!r}; expected 'cpu' or 'cuda'")
