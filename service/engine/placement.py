"""Determines the number of workers, and each one's device, thread count and maximum batch size."""

import logging
import math
from typing import NamedTuple

import loky

from deformserve.export.runtime.target import UnavailableError
from deformserve.service.engine.gpus import discover_gpus
from deformserve.service.settings import Settings

logger = logging.getLogger(__name__)

# With more threads on one image, cores spend their time on synchronization.
_CORES_PER_CPU_WORKER = 4
_DEFAULT_GPU_BATCH_SIZE = 16
# One image saturates a CPU, so batching would only add latency.
_DEFAULT_CPU_BATCH_SIZE = 1
# Up to this many threads decode without saturating their GIL, and need less memory than processes.
_MAX_CORES_WITHOUT_DECODE_PROCESSES = 4
# This many processes decode images faster than the API process can receive them.
_MAX_DECODE_PROCESSES = 16


class Placement(NamedTuple):
    """The resources of one worker."""

    gpu: int | None
    """The CUDA device index, or None for the CPU."""
    gpu_uuid: str | None
    thread_count: int
    max_batch_size: int

    @property
    def decode_process_count(self) -> int:
        """The number of processes that decode small images. If it is 0, the worker's threads decode all images."""
        if self.thread_count <= _MAX_CORES_WITHOUT_DECODE_PROCESSES:
            return 0
        return min(self.thread_count, _MAX_DECODE_PROCESSES)

    @property
    def max_inflight_jobs(self) -> int:
        """Enough jobs to decode ahead of the model, and to fill batches when input shapes are mixed."""
        if self.gpu is None:
            return (2 * self.thread_count + 2) * self.max_batch_size
        return 8 * self.max_batch_size + self.thread_count


def _select_gpus(device: str) -> dict[int, str]:
    """Return the UUID, by CUDA index, of each GPU that the `device` setting selects."""
    if device == "cpu":
        return {}
    gpus = discover_gpus()
    if not gpus.uuids:
        if device != "auto":
            raise UnavailableError(f"device is {device}, but {gpus.unavailable_reason}")
        logger.log(logging.WARNING if gpus.has_driver else logging.INFO, "Using the CPU: %s", gpus.unavailable_reason)
    gpu_count, index_list = len(gpus.uuids), device.partition(":")[2]
    indices = [int(index) for index in index_list.split(",")] if index_list else range(gpu_count)
    if invalid_indices := [index for index in indices if index >= gpu_count]:
        raise UnavailableError(
            f"device includes cuda:{invalid_indices[0]}, but the highest GPU index is {gpu_count - 1}"
        )
    return {index: gpus.uuids[index] for index in indices}


def compute_placements(settings: Settings) -> list[Placement]:
    """Return one placement for each worker.

    GPUs are assigned round-robin. The cores that the cgroup and the affinity mask allow are divided evenly.

    Raises:
        UnavailableError: `settings.device` names a GPU that is not available.
    """
    gpus, core_count = list(_select_gpus(settings.device).items()), loky.cpu_count()
    worker_count = settings.workers or len(gpus) or math.ceil(core_count / _CORES_PER_CPU_WORKER)
    max_batch_size = settings.max_batch or (_DEFAULT_GPU_BATCH_SIZE if gpus else _DEFAULT_CPU_BATCH_SIZE)
    placements = []
    for index in range(worker_count):
        thread_count = max(1, (core_count + worker_count - 1 - index) // worker_count)
        gpu_index, gpu_uuid = gpus[index % len(gpus)] if gpus else (None, None)
        placements.append(Placement(gpu_index, gpu_uuid, thread_count, max_batch_size))
    return placements
