import math
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from graphmill_models import arrays
from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_models.tensors import ITEM_BYTES
from graphmill_worker.data.tensors import from_bytes, spec_of, to_bytes
from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.devices.events import EventError, EventManager, Laps
from graphmill_worker.devices.opening import open_device
from tests.worker.hardware import DEVICES, make_device, make_events


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return make_device(request.param)


@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_every_dtype_and_shape_makes_the_round_trip_unchanged(device, dtype):
    for shape in [(), (0,), (2, 0, 3), (1, 1), (3, 5)]:
        size = math.prod(shape) * ITEM_BYTES[dtype]
        data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
        placed = device.copy_in(from_bytes(data.tobytes(), dtype, shape))
        (back,) = device.copy_out([placed])
        assert placed.device == device.target
        assert (spec_of(back).dtype, spec_of(back).shape) == (dtype, shape)
        assert bytes(to_bytes(back)) == data.tobytes()


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.T,
        lambda x: x[:1, 2],
        lambda x: x[1:, 1:],
        lambda x: x[0, 0].expand(2, 2),
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag[0, :1],
        lambda x: x.view(1, 2, 3, 2).contiguous(memory_format=torch.channels_last),
        lambda x: x.requires_grad_() * 2,
    ],
)
def test_views_are_read_by_value_in_row_major_order(device, make):
    tensor = make(torch.arange(1.0, 13.0).view(3, 4))
    (back,) = device.copy_out([device.copy_in(tensor)])
    spec = spec_of(back)
    assert arrays.view(to_bytes(back), spec.dtype, spec.shape).tolist() == tensor.tolist()


def test_a_writable_buffer_is_shared_and_a_read_only_one_is_not():
    writable, fixed = bytearray(4), bytes(4)
    from_bytes(writable, "uint8", (4,)).add_(1)
    from_bytes(fixed, "uint8", (4,)).add_(1)
    assert (list(writable), list(fixed)) == ([1] * 4, [0] * 4)


def test_bytes_of_the_wrong_length_are_refused():
    with pytest.raises(InvalidInput, match=r"float32\[2\] takes 8 bytes; got 7"):
        from_bytes(bytes(7), "float32", (2,))


def test_a_snapshot_does_not_follow_later_writes(device):
    placed = device.copy_in(torch.ones(3))
    (copy,) = device.copy_out([placed], snapshot=True)
    placed.zero_()
    assert copy.tolist() == [1, 1, 1]


def test_work_on_one_stream_is_seen_on_the_next(device):
    value = device.copy_in(torch.zeros(1000))
    for stream in (device.new_stream(), None, device.new_stream()):
        with device.using(stream):
            value = value + 1
    assert device.copy_out([value])[0].tolist() == [3] * 1000


def test_running_out_of_memory_is_told_from_other_errors_and_poisons_nothing(device):
    with pytest.raises(RuntimeError) as exhausted:
        torch.empty(1 << 60, dtype=torch.uint8, device=device.target)
    with pytest.raises(RuntimeError) as mismatched:
        torch.ones(2, device=device.target) + torch.ones(3, device=device.target)
    assert device.is_out_of_memory(exhausted.value)
    assert not device.is_out_of_memory(mismatched.value)
    device.check(exhausted.value)
    assert 0 < device.default_budget < device.memory_bytes


def test_an_unknown_device_is_refused():
    with pytest.raises(InvalidInput, match="unknown device 'tpu'"):
        open_device("tpu")


def test_asking_for_a_missing_gpu_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Unavailable, match="--devices cpu"):
        open_device("cuda")


_REUSE = """
import resource, threading, psutil, torch
from graphmill_worker.devices.opening import open_device

def compute():
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(80 << 20, dtype=torch.uint8)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

device, faults = open_device("cpu"), []
thread = threading.Thread(target=compute)
thread.start(), thread.join()
held = psutil.Process().memory_info().rss
device.return_memory()
print(max(faults), min(faults), held - psutil.Process().memory_info().rss)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.35"), reason="tunes a recent glibc")
def test_a_cpu_worker_reuses_freed_pages_until_it_is_told_to_return_them():
    printed = subprocess.run([sys.executable, "-c", _REUSE], capture_output=True, check=True).stdout
    most_faults, fewest_faults, returned = map(int, printed.split())
    assert fewest_faults < most_faults / 10
    assert returned > 70 << 20


def test_events_cannot_be_used_before_init_or_after_release(device):
    events = EventManager(device)
    for _ in range(2):
        for use in (events.event, events.record, lambda index: events.elapsed(index, index)):
            with pytest.raises(EventError, match="call init first"):
                use(0)
        events.init(2)
        events.release()


def test_a_second_init_keeps_the_pool_and_one_after_release_starts_afresh(device):
    events = EventManager(device)
    events.init(2)
    first = events.event(0)
    events.record(0)
    events.init(9)
    assert (len(events), events.event(0), events.elapsed(0, 0)) == (2, first, 0)
    events.release()
    events.init(9)
    assert len(events) == 9
    with pytest.raises(EventError, match="event 0 has not been recorded"):
        events.elapsed(0, 0)


@pytest.mark.parametrize(
    ("start", "stop", "message"),
    [(1, 0, "start <= stop"), (0, 3, "0 to 2; got 3"), (-1, 1, "got -1"), (0, 2, "not been rec")],
)
def test_elapsed_needs_two_recorded_events_in_order(device, start, stop, message):
    events = EventManager(device)
    events.init(3)
    events.record(0)
    events.record(1, device.new_stream())
    with pytest.raises(EventError, match=message):
        events.elapsed(start, stop)


def test_more_laps_than_events_are_all_kept_in_order(device):
    laps = Laps(make_events(device), range(3))
    for label in range(10):
        laps.lap(label)
    spans = laps.read()
    assert [label for label, _ in spans] == list(range(10))
    assert all(seconds >= 0 for _, seconds in spans)


def test_a_stopwatch_adds_up_each_stage_and_drops_unlabelled_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    clock = make_events(CpuDevice()).stopwatch()
    for stage, seconds in [("copy_in", 1), (None, 50), ("compute", 4), ("copy_out", 2)] * 5:
        now[0] += seconds
        clock.lap(stage)
    timings = clock.timings()
    assert (timings.copy_in, timings.compute, timings.copy_out) == (5, 20, 10)
