"""The assignment of GPUs and CPU cores to workers."""

import pytest

from deformserve.service.engine import placement
from deformserve.service.engine.gpus import VisibleGpus
from deformserve.service.settings import Settings


@pytest.mark.parametrize(
    ("gpu_count", "settings", "expected"),
    [
        (0, {}, [(None, 4), (None, 3), (None, 3)]),
        (2, {}, [(0, 5), (1, 5)]),
        (4, {"device": "cuda:1,3", "workers": 4}, [(1, 3), (3, 3), (1, 2), (3, 2)]),
        (2, {"device": "cpu", "workers": 1}, [(None, 10)]),
    ],
)
def test_placement_divides_cores_and_gpus_among_workers(monkeypatch, gpu_count, settings, expected):
    monkeypatch.setattr(placement, "discover_gpus", lambda: VisibleGpus([f"GPU-{index}" for index in range(gpu_count)]))
    monkeypatch.setattr(placement.loky, "cpu_count", lambda: 10)
    placements = placement.compute_placements(Settings(**settings))
    assert [(worker.gpu, worker.thread_count) for worker in placements] == expected


def test_placement_has_decode_processes_only_for_workers_with_many_cores():
    process_counts = [placement.Placement(0, "GPU-0", cores, 16).decode_process_count for cores in (2, 4, 5, 16, 96)]
    assert process_counts == [0, 0, 5, 16, 16]
