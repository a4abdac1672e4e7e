"""Why torch cannot use a GPU, and what to install.

Torch only says that it finds no device, or that a kernel has no image. The driver's own library
answers whatever torch was built for, so the reason is worked out from that.
"""

import ctypes
from typing import NamedTuple

import torch

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_WHERE = "pytorch.org/get-started/locally has the command"


class Card(NamedTuple):
    name: str
    capability: int
    """70 for sm_70."""
    driver_cuda: tuple[int, int]
    """The newest version of CUDA that its driver runs."""


class _Wheel(NamedTuple):
    """One of the builds that each supported release of torch is published in."""

    tag: str
    cuda: int
    driver: int
    capabilities: range


_WHEELS = (_Wheel("cu130", 13, 580, range(75, 130)), _Wheel("cu126", 12, 525, range(50, 100)))


def find_card() -> Card | str:
    """The first GPU that this process may use, or else why the driver shows none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (
            "NVIDIA's driver is not installed here. Install version 580 or later, and give a "
            "container its GPUs with NVIDIA's Container Toolkit"
        )
    version, gpu, major, minor = (ctypes.c_int() for _ in range(4))
    name, words = ctypes.create_string_buffer(256), ctypes.c_char_p()
    status = (
        driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(gpu), 0)
        or driver.cuDeviceGetName(name, len(name), gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, gpu)
    )
    if status:
        driver.cuGetErrorString(status, ctypes.byref(words))
        return (
            f"NVIDIA's driver says: {(words.value or b'error %d' % status).decode()}. See that "
            "`nvidia-smi` lists the GPU, and that CUDA_VISIBLE_DEVICES leaves it"
        )
    cuda = version.value // 1000, version.value % 1000 // 10
    return Card(name.value.decode(), 10 * major.value + minor.value, cuda)


def why_unusable(failure: str) -> str:
    """`failure` is what torch said, on starting CUDA or on running a kernel."""
    start = f"torch {torch.__version__} cannot use the GPU"
    if isinstance(card := find_card(), str):
        return f"{start}: {card}"
    start += f", {card.name} (sm_{card.capability})"
    if (built_for := torch.version.cuda) is None:
        return f"{start}: this torch is built without CUDA. {_remedy(card)}"
    if (major := int(built_for.partition(".")[0])) > card.driver_cuda[0]:
        runs = "{}.{}".format(*card.driver_cuda)
        return f"{start}: it needs CUDA {major}, and the driver runs only {runs}. {_remedy(card)}"
    if "no kernel image" in failure:
        return f"{start}: it has no kernels for that architecture. {_remedy(card)}"
    return f"{start}: {failure}. See whether `nvidia-smi` shows it as faulty, full or taken"


def _remedy(card: Card) -> str:
    if not (suited := [wheel for wheel in _WHEELS if card.capability in wheel.capabilities]):
        return "Graphmill knows of no build of torch for it"
    release = torch.__version__.partition("+")[0]
    runnable = [wheel for wheel in suited if wheel.cuda <= card.driver_cuda[0]]
    wheel = (runnable or suited)[0]
    install = f"torch=={release}+{wheel.tag} ({_WHERE})"
    if runnable:
        usual = next((w for w in suited if w is not wheel and _is_installed(w)), None)
        return f"Install {install}" + (f", or driver {usual.driver} or later" if usual else "")
    also = "" if _is_installed(wheel) else f", and {install}"
    return f"Install driver {wheel.driver} or later{also}"


def _is_installed(wheel: _Wheel) -> bool:
    return (torch.version.cuda or "").startswith(f"{wheel.cuda}.")


def print_gpus() -> None:
    """For the supervisor, which loads no torch: their number, or else why there is none."""
    if torch.cuda.is_available():
        print(torch.cuda.device_count())
    else:
        print(why_unusable("it finds no CUDA device"))
