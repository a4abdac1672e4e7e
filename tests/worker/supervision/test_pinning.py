import pytest

from graphmill_models.errors import InvalidInput
from graphmill_worker.supervision import pinning


@pytest.mark.parametrize(
    ("device", "environment", "visible"),
    [
        ("cpu", {"CUDA_VISIBLE_DEVICES": "0,1"}, ""),
        ("cuda:1", {}, "1"),
        ("cuda:1", {"CUDA_VISIBLE_DEVICES": "4, GPU-abc"}, "GPU-abc"),
    ],
)
def test_process_sees_only_its_own_device(device, environment, visible):
    assert pinning.pinned(device, [device], environment)["CUDA_VISIBLE_DEVICES"] == visible


def test_hidden_gpu_is_refused():
    with pytest.raises(InvalidInput, match="no device cuda:1"):
        pinning.pinned("cuda:1", ["cuda:1"], {"CUDA_VISIBLE_DEVICES": "3"})


def test_workers_share_the_cores_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(pinning, "_cores", lambda: 8)
    assert pinning.pinned("cpu", ["cpu"] * 3, {})["OMP_NUM_THREADS"] == "2"
    assert pinning.pinned("cpu", ["cpu"] * 3, {"OMP_NUM_THREADS": "5"})["OMP_NUM_THREADS"] == "5"
