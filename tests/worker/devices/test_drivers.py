"""A GPU that torch cannot use is refused before its worker joins, with what to install."""

import ctypes
import os

import pytest
import torch
from torch.overrides import TorchFunctionMode

import graphmill
from graphmill_models.errors import Unavailable
from graphmill_worker.devices import cuda, drivers
from graphmill_worker.devices.drivers import Card
from tests.drivers import install_driver

NO_DEVICE = "it finds no CUDA device"
NO_IMAGE = "CUDA error: no kernel image is available for execution on the device"
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("built_for", "capability", "driver", "failure", "cause", "remedy"),
    [
        (
            "13.0",
            80,
            12,
            NO_DEVICE,
            "runs only 12.4",
            "torch==2.13.0+cu126, or driver 580 or later",
        ),
        ("13.0", 70, 12, NO_DEVICE, "runs only 12.4", "torch==2.13.0+cu126"),
        ("13.0", 70, 13, NO_IMAGE, "no kernels", "torch==2.13.0+cu126"),
        ("13.0", 120, 12, NO_DEVICE, "runs only 12.4", "driver 580 or later"),
        ("13.0", 80, 11, NO_DEVICE, "runs only 11.4", "driver 580 or later"),
        ("13.0", 70, 11, NO_DEVICE, "11.4", "driver 525 or later, and torch==2.13.0+cu126"),
        ("12.6", 100, 13, NO_IMAGE, "no kernels", "torch==2.13.0+cu130"),
        ("12.6", 100, 12, NO_IMAGE, "no kernels", "driver 580 or later, and torch==2.13.0+cu130"),
        (None, 90, 13, NO_DEVICE, "built without CUDA", "torch==2.13.0+cu130"),
        (None, 90, 12, NO_DEVICE, "built without CUDA", "torch==2.13.0+cu126"),
        ("12.6", 37, 12, NO_IMAGE, "no build of torch", ""),
        ("13.0", 90, 13, "CUDA error: out of memory", "out of memory", ""),
    ],
)
def test_the_refusal_says_what_to_install(
    monkeypatch, built_for, capability, driver, failure, cause, remedy
):
    monkeypatch.setattr(drivers, "find_card", lambda: Card("Card", capability, (driver, 4)))
    monkeypatch.setattr(torch, "__version__", "2.13.0+any")
    monkeypatch.setattr(torch.version, "cuda", built_for)
    said = drivers.why_unusable(failure).replace(f" ({drivers._WHERE})", "")
    assert cause in said
    assert said.partition("Install ")[2] == remedy


def test_each_build_that_is_advised_has_kernels_for_the_gpus_that_it_is_advised_for():
    if (published := getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", None)) is None:
        pytest.skip("this torch does not list its builds")
    for wheel in drivers._WHEELS:
        built = published[f"{wheel.tag[2:4]}.{wheel.tag[4:]}"]
        built = built["x86_64"] if isinstance(built, dict) else built
        for gpu in (37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121):
            runs = any(code // 10 == gpu // 10 and code <= gpu for code in built)
            assert (gpu in wheel.capabilities) == runs, (wheel.tag, gpu)


@pytest.mark.parametrize("status", [0, 100])
def test_the_drivers_library_is_asked_for_the_card(tmp_path, monkeypatch, status):
    library = ctypes.CDLL(install_driver(tmp_path, capability=86, version=12040, status=status))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    if status:
        assert "no device is detected" in drivers.find_card()
    else:
        assert drivers.find_card() == Card("Test card", 86, (12, 4))


class Faulty(TorchFunctionMode):
    """Spoils the first call of one function, which is the device's."""

    def __init__(self, function, spoil):
        super().__init__()
        self.spoils = {function: spoil}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.spoils.pop(function, lambda x: x)(function(*args, **(kwargs or {})))


def has_no_image(_):
    raise RuntimeError(f"{NO_IMAGE}\nand advice")


@pytest.mark.parametrize("function", [torch.Tensor.add, torch.Tensor.mm, torch.conv2d])
def test_a_failure_or_a_wrong_answer_of_each_library_is_found(monkeypatch, function):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert cuda._try_kernels(CPU) is None
    with Faulty(function, has_no_image):
        assert cuda._try_kernels(CPU) == NO_IMAGE
    with Faulty(function, torch.zeros_like):
        assert "wrong answer" in cuda._try_kernels(CPU)


def test_a_gpu_that_torch_opens_but_has_no_kernels_for_is_refused(monkeypatch):
    monkeypatch.setattr(cuda, "choose_kernels", lambda: None)
    monkeypatch.setattr(cuda, "_try_kernels", lambda target: NO_IMAGE)
    monkeypatch.setattr(drivers, "find_card", lambda: Card("Tesla V100", 70, (13, 0)))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(Unavailable, match=r"Tesla V100 \(sm_70\): it has no kernels.*\+cu126"):
        cuda.CudaDevice()


@pytest.mark.slow
def test_falling_back_to_the_cpu_is_a_warning_that_the_user_sees(tmp_path, monkeypatch):
    if torch.version.cuda:
        pytest.skip("a torch that is built for CUDA would need the whole driver")
    install_driver(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "GRAPHMILL_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(match=r"will run on the CPU: .*Test card \(sm_70\).*Install torch==.*cu126"):
        client = graphmill.local()
    with client:
        assert [worker.device for worker in client.workers()] == ["cpu"]
