"""GPU memory and utilization metrics from NVML. An NVML error or hang does not fail the scrape."""

import threading
from collections.abc import Iterator
from contextlib import suppress

import pynvml
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_GAUGE_DESCRIPTIONS = {
    "memory_used_bytes": "GPU memory in use, by any process.",
    "memory_total_bytes": "GPU memory installed.",
    "utilization_ratio": "Fraction of the last sample period in which the GPU ran a kernel.",
}
_READ_TIMEOUT_SECONDS = 0.25

_Readings = dict[tuple[str, str], float]
"""Values by gauge name and device."""


class GpuCollector(Collector):
    """Looks up GPUs by UUID, because NVML's device indices differ from CUDA's."""

    def __init__(self, uuid_by_device: dict[str, str]) -> None:
        self._uuid_by_device, self._is_initialized = uuid_by_device, False
        # NVML's first call is slow, so it is made before any scrape.
        self._start_reader_thread({})

    def _read_gauges(self, readings: _Readings) -> None:
        for device, uuid in self._uuid_by_device.items():
            with suppress(pynvml.NVMLError):
                if not self._is_initialized:
                    pynvml.nvmlInit()
                    self._is_initialized = True
                handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                readings["memory_used_bytes", device] = memory.used
                readings["memory_total_bytes", device] = memory.total
                # Last, because a MIG instance does not support this query.
                readings["utilization_ratio", device] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100

    def _start_reader_thread(self, readings: _Readings) -> None:
        self._reader_thread = threading.Thread(target=self._read_gauges, args=[readings], daemon=True)
        self._reader_thread.start()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        readings: _Readings = {}
        # An NVML call can block on a faulty GPU, and the scrape runs on the event loop that serves all requests.
        if not self._reader_thread.is_alive():
            self._start_reader_thread(readings)
            self._reader_thread.join(_READ_TIMEOUT_SECONDS)
        families = {
            name: GaugeMetricFamily(f"deformserve_gpu_{name}", description, labels=["device"])
            for name, description in _GAUGE_DESCRIPTIONS.items()
        }
        for (name, device), value in readings.copy().items():
            families[name].add_metric([device], value)
        yield from families.values()
