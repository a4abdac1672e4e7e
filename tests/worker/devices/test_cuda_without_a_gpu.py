"""Placement on fake CUDA tensors, and the staging buffers against a simulated copy engine."""

from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel
from torch.overrides import TorchFunctionMode

from graphmill.convert import convert
from graphmill_models.jobs import Call, Dump
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices import cuda
from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.devices.cuda import choose_kernels
from graphmill_worker.devices.interface import DevicePoisoned
from graphmill_worker.graphs.modules import build_module
from graphmill_worker.ops.manager import SingleOps
from tests.exported import Function
from tests.worker.hardware import make_events

GPU = torch.device("cuda", 0)
WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class FakeGpu(CpuDevice):
    """Under `FakeTensorMode`, an operator that mixes its tensors with the host's raises."""

    def __init__(self):
        super().__init__()
        self.target = GPU

    def copy_in(self, tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU)

    def copy_out(self, tensors, snapshot=False):
        assert all(tensor.device == GPU for tensor in tensors)
        return [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]


def test_an_inspected_graph_keeps_its_tensors_on_the_gpu_and_its_dump_on_the_host():
    model = Function(lambda m, x: m.fc(x) + torch.arange(3, device="cpu"), fc=torch.nn.Linear(4, 3))
    graph = convert(torch.export.export(model, (torch.ones(2, 4),))).graph
    device, module = FakeGpu(), build_module(graph, GPU)
    inspection = Inspection(device, make_events(device), Dump(mode="all"), profile=True)
    with FakeTensorMode():
        shapes = [*(variable.shape for variable in graph.variables), (2, 4)]
        (output,) = inspection.run(module, *(device.copy_in(torch.empty(s)) for s in shapes))
    assert output.device == GPU
    assert {tensor.device.type for tensor in inspection.dumped.values()} == {"cpu"}


@pytest.mark.parametrize(
    "call",
    [
        Call("add", [{"tensor": "x"}, {"tensor": "x"}]),
        Call("cat", [[{"tensor": "x"}, {"tensor": "x"}]]),
        Call("zeros", [[2, 2]]),
        Call("ones", [[2]], {"device": "cpu"}),
    ],
)
def test_a_single_op_runs_on_the_gpu_whatever_device_it_names(call):
    with FakeTensorMode():
        outputs = SingleOps(FakeGpu()).run(call, {"x": torch.empty(2, 2)}, budget=1 << 20)
    assert outputs["output"].device == GPU


def test_tiles_go_to_the_gpu_and_their_result_stays_on_the_host():
    ops, call = SingleOps(FakeGpu()), Call("mm", [{"tensor": "x"}, {"tensor": "x"}])
    with FakeTensorMode():
        output = ops.run(call, {"x": torch.empty(64, 64)}, budget=20_000)["output"]
    assert (output.device.type, output.shape) == ("cpu", (64, 64))
    assert ops.counters["op_tiles"] > 1


class LazyStream(TorchFunctionMode):
    """Makes each asynchronous copy as late as CUDA may: when something waits for it."""

    def __init__(self):
        super().__init__()
        self.pending = deque()
        self.lost = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if kwargs.pop("non_blocking", False):
            self.pending.append(args)
            return args[0]
        return function(*args, **kwargs)

    def record_event(self):
        event = LazyEvent()
        event.record(self)
        return event

    def wait_event(self, event):
        pass


class LazyEvent:
    stream = None

    def record(self, stream):
        self.stream = stream
        stream.pending.append(self)

    def synchronize(self):
        if self.stream and self.stream.lost:
            raise RuntimeError(
                f"CUDA error: {self.stream.lost}\nand advice on device-side assertions"
            )
        while self.stream and any(item is self for item in self.stream.pending):
            if not isinstance(copy := self.stream.pending.popleft(), LazyEvent):
                copy[0].copy_(copy[1])


@pytest.fixture
def stream(monkeypatch):
    stream = LazyStream()
    monkeypatch.setattr(cuda, "STAGING_BYTES", 64)
    monkeypatch.setattr(cuda, "choose_kernels", lambda: None)
    monkeypatch.setattr(cuda, "_try_kernels", lambda target: None)
    for name, stand_in in {
        "get_device_capability": lambda: (9, 0),
        "mem_get_info": lambda: (400, 1000),
        "Stream": lambda priority: stream,
        "Event": LazyEvent,
        "current_stream": lambda: stream,
        "stream": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with stream:
        yield stream


def test_staging_never_reuses_a_buffer_whose_copy_is_in_flight(stream):
    staging = cuda._Staging()
    tensors = [torch.randn(333), torch.tensor(7), torch.ones(0, 2), torch.randn(5, 9) > 0]
    uploaded = [staging.upload(tensor, torch.device("cpu")) for tensor in tensors]
    torch.testing.assert_close(uploaded, tensors, rtol=0, atol=0)
    torch.testing.assert_close(staging.download(tensors), tensors, rtol=0, atol=0)


def test_an_upload_keeps_channels_last(stream):
    weight = torch.randn(4, 3, 3, 3).contiguous(memory_format=torch.channels_last)
    placed = cuda._Staging().upload(weight, torch.device("cpu"))
    assert placed.stride() == weight.stride()
    assert torch.equal(placed, weight)


def test_attention_is_left_to_the_kernels_that_need_no_plan_for_each_shape(monkeypatch):
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace())
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *WITHOUT_PLANS]):
        choose_kernels()
        assert _cur_sdpa_kernel_backends() == WITHOUT_PLANS


@pytest.mark.parametrize(
    ("words", "culprit"),
    [
        ("device-side assert triggered", "job"),
        ("uncorrectable ECC error encountered", "hardware"),
        ("uncorrectable NVLink error detected during the execution", "hardware"),
        ("an illegal memory access was encountered", "unknown"),
        ("unspecified launch failure", "unknown"),
    ],
)
def test_only_an_error_that_comes_again_poisons_the_device(stream, words, culprit):
    device, error = cuda.CudaDevice(), RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
    assert (device.arch, device.memory_bytes, device.default_budget) == ("sm_90", 1000, 300)
    device.check(error)
    stream.lost = words
    with pytest.raises(DevicePoisoned, match=f"{words}$") as lost:
        device.check(error)
    assert lost.value.culprit == culprit
