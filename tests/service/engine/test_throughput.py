import pytest

from deformserve.service.engine.throughput import ThroughputEstimator


def test_throughput_estimator_averages_batches_and_excludes_stalls_and_idle_time():
    estimator, now = ThroughputEstimator(), 0.0
    for batch_index in range(40):
        if batch_index % 10 == 0:
            estimator.restart_interval(now := now + 1000)
        now += 60 if batch_index == 30 else 0.8
        for _ in range(8):
            estimator.record_completion(now)
    assert estimator.seconds_per_image == pytest.approx(0.1, rel=0.1)
    for _ in range(24):
        estimator.record_completion(now := now + 0.5)
    assert estimator.seconds_per_image == pytest.approx(0.5)
