"""GPU metrics, with a fake NVML and a fake driver."""

import ctypes
import re
import threading
import uuid
from types import SimpleNamespace

import pynvml
from prometheus_client import generate_latest

from deformserve.service.engine import gpus
from deformserve.service.observability.gpu_metrics import GpuCollector
from deformserve.service.observability.metrics import Metrics
from tests.support.server import wait_until


def test_gpu_collector_keeps_scrapes_working_if_nvml_is_missing_fails_or_hangs(monkeypatch):
    (metrics := Metrics()).registry.register(GpuCollector({"cuda:0": "GPU-good", "cuda:1": "GPU-bad"}))
    call_blocked, call_unblocked = threading.Event(), threading.Event()

    def scrape_utilization():
        text = generate_latest(metrics.registry).decode()
        assert "deformserve_images_total 0" in text
        return re.findall(r'gpu_utilization_ratio{device="(.*)"} (.*)', text)

    def get_handle_or_raise(gpu_uuid):
        if gpu_uuid == "GPU-bad":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    # The real library is either not installed, or has no GPUs with these UUIDs.
    assert scrape_utilization() == []
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: pynvml.c_nvmlMemory_t(total=8, used=2))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: pynvml.c_nvmlUtilization_t(gpu=50))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", get_handle_or_raise)
    wait_until(lambda: scrape_utilization() == [("cuda:0", "0.5")])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda _: call_blocked.set() or call_unblocked.wait())
    wait_until(lambda: scrape_utilization() == [] and call_blocked.is_set())
    assert scrape_utilization() == []
    call_unblocked.set()
    wait_until(lambda: len(scrape_utilization()) == 2)


def test_gpu_collector_reports_the_memory_of_a_mig_instance(monkeypatch):
    physical_uuid, instance_uuid = uuid.uuid4(), uuid.uuid4()

    def create_uuid_getter(value):
        return lambda buffer, device: setattr(buffer, "raw", value.bytes)

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: setattr(count._obj, "value", 1),
        cuDeviceGet=lambda device, index: 0,
        cuDeviceGetUuid=create_uuid_getter(physical_uuid),
        cuDeviceGetUuid_v2=create_uuid_getter(physical_uuid),
    )
    monkeypatch.setattr(gpus, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: driver}))
    assert gpus._query_driver().uuids == [f"GPU-{physical_uuid}"]
    driver.cuDeviceGetUuid_v2 = create_uuid_getter(instance_uuid)
    (visible_uuid,) = gpus._query_driver().uuids

    def reject_query(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {f"MIG-{instance_uuid}": "handle"}.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: pynvml.c_nvmlMemory_t(total=8, used=2))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", reject_query)
    collector = GpuCollector({"cuda:0": visible_uuid})
    samples = wait_until(
        lambda: {sample.name: sample.value for family in collector.collect() for sample in family.samples}
    )
    assert samples == {"deformserve_gpu_memory_used_bytes": 2, "deformserve_gpu_memory_total_bytes": 8}
