"""What only a GPU can show."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend

from graphmill_worker.builds import recordings
from graphmill_worker.devices import cuda
from graphmill_worker.devices.opening import open_device
from tests.worker.hardware import make_events, needs_gpu

pytestmark = needs_gpu


@pytest.fixture(scope="module")
def device():
    return open_device("cuda")


def test_a_tensor_larger_than_all_staging_buffers_makes_the_round_trip(device):
    size = cuda.STAGING_BYTES * cuda.STAGING_BUFFERS * 2 + 3
    tensor = torch.randint(0, 256, (size,), dtype=torch.uint8)
    assert torch.equal(device.copy_out([device.copy_in(tensor)])[0], tensor)


def test_a_copy_finishes_while_compute_is_still_running(device):
    tensor = torch.randn(1 << 20)
    device.copy_in(tensor)
    torch.cuda._sleep(4 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    with ThreadPoolExecutor(1) as pool:
        placed = pool.submit(device.copy_in, tensor).result()
    assert not busy.query()
    assert torch.equal(placed.cpu(), tensor)


def test_copy_out_and_events_wait_for_the_kernels_before_them(device):
    with device.using(device.new_stream()):
        clock = make_events(device).stopwatch()
        torch.cuda._sleep(10**8)
        value = torch.full((4,), 7, device=device.target)
        clock.lap("compute")
        assert device.copy_out([value])[0].tolist() == [7] * 4
        assert clock.timings().compute > 0


def test_memory_goes_back_to_the_driver(device):
    device.return_memory()
    before = torch.cuda.memory_reserved()
    placed = device.copy_in(torch.zeros(256 << 20, dtype=torch.uint8))
    assert torch.cuda.memory_reserved() > before
    del placed
    device.synchronize()
    device.return_memory()
    assert torch.cuda.memory_reserved() <= before


def test_convolutions_keep_float32_precision(device):
    x, weight = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3)
    got = torch.conv2d(device.copy_in(x), device.copy_in(weight)).cpu()
    torch.testing.assert_close(got, torch.conv2d(x, weight), rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_bf16_does_not_go_to_cudnn(device, masked):
    x = torch.randn(2, 4, 200, 64, dtype=torch.bfloat16, device=device.target)
    mask = torch.ones(2, 1, 200, 200, dtype=torch.bool, device=device.target) if masked else None
    chosen = SDPBackend(torch._fused_sdp_choice(x, x, x, mask))
    assert chosen != SDPBackend.CUDNN_ATTENTION


def _many_small_kernels(variables, inputs):
    (x,) = inputs
    for _ in range(50):
        x = (x @ variables[0]).tanh()
    return (x,)


def test_a_cuda_graph_sees_new_inputs_and_writes_and_keeps_earlier_outputs(device):
    weight, first, second = (torch.randn(16, 16, device=device.target) / 4 for _ in range(3))
    recording = device.recorder(_many_small_kernels, [weight], [first])
    earlier, expected = recording([first]), _many_small_kernels([weight], [first])
    weight.mul_(0.9)
    torch.testing.assert_close(recording([second]), _many_small_kernels([weight], [second]))
    torch.testing.assert_close(earlier, expected)
    assert recording.nbytes > 0


def test_repeated_small_batches_are_tried_as_a_cuda_graph_and_stay_right(device):
    counters, weight = Counter(), torch.randn(16, 16, device=device.target) / 4
    tier = recordings.Recordings(device, device.recorder, counters, lambda: 1 << 30)
    for _ in range(30):
        inputs = [torch.randn(4, 16, device=device.target)]
        got = tier.run(_many_small_kernels, [weight], inputs)
        torch.testing.assert_close(got, _many_small_kernels([weight], inputs))
    assert counters.total() == 1


def test_a_run_that_reads_values_on_the_host_is_refused_before_capture(device):
    x = torch.ones(4, device=device.target)
    with pytest.raises(RuntimeError, match="synchronizing"):
        device.recorder(lambda _, inputs: (torch.ops.aten.nonzero(inputs[0]),), [], [x])
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(3, device=device.target).shape == (3,)


def test_a_broken_capture_leaves_random_numbers_and_freed_memory_as_they_were(device):
    def waits(_, inputs):
        device.synchronize()
        return (inputs[0] + 1,)

    with pytest.raises(RuntimeError) as broken:
        device.recorder(waits, [], [torch.ones(4, device=device.target)])
    device.check(broken.value)
    assert torch.rand(3, device=device.target).shape == (3,)
    test_memory_goes_back_to_the_driver(device)


def test_a_broken_capture_leaves_no_pool_behind(device):
    def allocates_and_waits(_, inputs):
        large = inputs[0].new_zeros(64 << 20)
        device.synchronize()
        return (large,)

    x = torch.ones(4, device=device.target)
    device.return_memory()
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        with pytest.raises(RuntimeError):
            device.recorder(allocates_and_waits, [], [x])
    device.return_memory()
    assert torch.cuda.memory_reserved() < before + (64 << 20)


def test_a_cuda_graph_outlives_another_and_the_return_of_its_memory(device):
    weight, x = torch.randn(8192, 16, device=device.target), torch.randn(8, 8192)
    x = device.copy_in(x)
    first, second = (device.recorder(lambda v, i: (i[0] @ v[0],), [weight], [x]) for _ in range(2))
    del first
    device.return_memory()
    torch.testing.assert_close(second([x]), (x @ weight,))


_BAD_INDEX = """
import torch
from graphmill_worker.devices.interface import DevicePoisoned
from graphmill_worker.devices.opening import open_device

device = open_device("cuda")
try:
    try:
        table, ids = device.copy_in(torch.ones(4, 4)), device.copy_in(torch.tensor([99]))
        device.copy_out([torch.embedding(table, ids)])
    except RuntimeError as error:
        device.check(error)
except DevicePoisoned as poisoned:
    print(poisoned.culprit, poisoned, flush=True)
"""


def test_a_failed_assertion_in_a_kernel_poisons_the_device():
    ran = subprocess.run([sys.executable, "-c", _BAD_INDEX], capture_output=True, text=True)
    assert "job the GPU's context is lost" in ran.stdout
