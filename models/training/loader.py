"""Loads batches in `DataLoader` worker processes, while the main process trains.

Workers return NumPy arrays, which are sent through a pipe. Tensors would be sent through /dev/shm, of which a Docker
container has 64 MB by default.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import loky
from torch.utils.data import DataLoader, Dataset

from deformserve.models.errors import DeformserveError
from deformserve.models.spec import InputSpec
from deformserve.models.training.batches import Sample
from deformserve.models.training.config import TrainingConfig
from deformserve.models.training.dataset import DetectionDataset
from deformserve.models.training.sampling import SampleKey, load_augmented_sample, sample_batch_indices

type _SampleOrError = Sample | DeformserveError | OSError


class _AugmentedDataset(Dataset[_SampleOrError]):
    def __init__(self, dataset: DetectionDataset, spec: InputSpec, config: TrainingConfig) -> None:
        self._dataset, self._spec, self._config = dataset, spec, config

    def __getitem__(self, key: SampleKey) -> _SampleOrError:
        try:
            return load_augmented_sample(
                self._dataset, key, self._spec, self._config.seed, self._config.horizontal_flip
            )
        except (DeformserveError, OSError) as error:
            # If it were raised, `DataLoader` would replace its message with the worker's traceback.
            return error


def _unwrap_sample(sample: _SampleOrError) -> Sample:
    if isinstance(sample, Exception):
        raise sample
    return sample


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _initialize_worker(worker_id: int) -> None:
    # A terminal or a job scheduler signals every process, and the main process still has to finish its step and save.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    # If the main process is killed, a worker would block on its full pipe and keep the inherited output lock.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


@contextmanager
def open_batch_loader(
    dataset: DetectionDataset, spec: InputSpec, config: TrainingConfig, start_step: int
) -> Iterator[Iterator[list[Sample]]]:
    """Start the workers, and yield an iterator over the batches from `start_step` to the end of the run."""
    loader = DataLoader(
        _AugmentedDataset(dataset, spec, config),
        batch_sampler=(
            sample_batch_indices(len(dataset), config.seed, step, config.batch_size)
            for step in range(start_step, config.steps)
        ),
        collate_fn=list,
        num_workers=min(config.batch_size, loky.cpu_count()),
        prefetch_factor=1,
        worker_init_fn=_initialize_worker,
        # With any other start method, workers spend seconds importing torch.
        multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
    )
    batches = iter(loader)
    try:
        yield (list(map(_unwrap_sample, batch)) for batch in batches)
    finally:
        # There is no public method. The fallback at exit sends SIGTERM, which the workers ignore.
        batches._shutdown_workers()  # type: ignore[attr-defined]
