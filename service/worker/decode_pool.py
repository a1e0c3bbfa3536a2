"""Processes that decode a worker's small images, so that decoding does not compete with the model for one GIL.

Each job has a slot of shared memory, which holds its encoded image and then its pixels. All processes read fixed-size
records from one pipe and reply on another. Such reads and writes are atomic, so the kernel balances the load.
"""

import logging
import mmap
import multiprocessing
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.models.spec import InputSpec
from deformserve.service.messages import InferenceJob, Timings
from deformserve.service.worker.lifetime import exit_with_parent
from deformserve.service.worker.preprocessor import DecodedJob

_REQUEST = struct.Struct("<II")
"""The slot index and the size of the encoded image, in bytes."""
_REPLY = struct.Struct("<IIId")
"""The slot index, the image's original width and height (zero if it was not decoded), and the seconds taken."""
_MAX_REPLIES_PER_READ = 256
# The model's threads and the API process are serial stages, so they must not wait for a core behind a decode process.
_NICE_INCREMENT = 5


class DecodePool:
    """Decodes valid, small images. It returns any other job undecoded, so it has no error handling of its own."""

    def __init__(self, input_spec: InputSpec, process_count: int, slot_count: int, max_total_pixels: int) -> None:
        """Fork the processes. Call this from the main thread, before any other thread or a GPU context exists.

        Args:
            slot_count: the maximum number of jobs from `submit_job` until `release_job`.
            max_total_pixels: the limit on the pixels that all processes decode concurrently.
        """
        self._input_spec, self._max_image_pixels = input_spec, max_total_pixels // process_count
        self._slot_bytes = 3 * input_spec.long_side**2
        # Docker's limit on /dev/shm does not apply to an anonymous mapping. A page is allocated when first written.
        self._memory = mmap.mmap(-1, slot_count * self._slot_bytes)
        # A stack, so that a lightly loaded worker touches few slots.
        self._free_slots = list(reversed(range(slot_count)))
        self._slot_by_job_id: dict[int, int] = {}
        self._pending_job_by_slot: dict[int, InferenceJob] = {}
        self._request_reader, self._request_writer = os.pipe()
        self._reply_reader, self._reply_writer = os.pipe()
        # Forked processes share the imported libraries' memory with the worker, and need no start time.
        context = multiprocessing.get_context("fork")
        self._processes = [
            context.Process(target=self._serve_requests, args=(os.getpid(),), daemon=True) for _ in range(process_count)
        ]
        for process in self._processes:
            process.start()

    def submit_job(self, job: InferenceJob) -> bool:
        """Queue `job`, always from the same thread. Return False if no slot is free or its image exceeds a slot."""
        if len(job.image) > self._slot_bytes or not self._free_slots:
            return False
        slot = self._slot_by_job_id[job.id] = self._free_slots.pop()
        self._pending_job_by_slot[slot] = job
        offset = slot * self._slot_bytes
        self._memory[offset : offset + len(job.image)] = job.image
        os.write(self._request_writer, _REQUEST.pack(slot, len(job.image)))
        return True

    def receive_jobs(self) -> Iterator[DecodedJob | InferenceJob]:
        """Yield each submitted job as it completes. A `DecodedJob` has valid pixels until `release_job`."""
        while replies := os.read(self._reply_reader, _MAX_REPLIES_PER_READ * _REPLY.size):
            for slot, width, height, seconds in _REPLY.iter_unpack(replies):
                job = self._pending_job_by_slot.pop(slot)
                if width:
                    transform = self._input_spec.compute_resize(width, height)
                    pixels = self._get_pixels(slot, transform.resized_size)
                    yield DecodedJob(job, pixels, transform, Timings(seconds), is_large=False)
                else:
                    self.release_job(job.id)
                    yield job

    def release_job(self, job_id: int) -> None:
        """Free the job's slot, if it has one."""
        if (slot := self._slot_by_job_id.pop(job_id, None)) is not None:
            self._free_slots.append(slot)

    def monitor_processes(self) -> NoReturn:
        """Raise `RuntimeError` when a process exits. Its job is unknown, so only a worker restart can retry it."""
        sentinels = wait([process.sentinel for process in self._processes])
        process = next(process for process in self._processes if process.sentinel in sentinels)
        process.join()
        raise RuntimeError(f"decode process {process.pid} exited with status {process.exitcode}")

    def _get_pixels(self, slot: int, size: tuple[int, int]) -> NDArray[Any]:
        """Return the slot as uint8 [height, width, 3], for a `size` of width and height."""
        return np.ndarray((size[1], size[0], 3), np.uint8, self._memory, slot * self._slot_bytes)

    def _serve_requests(self, worker_pid: int) -> None:
        exit_with_parent(worker_pid)
        os.nice(_NICE_INCREMENT)
        # A library's messages about an image would reach stderr as plain text, with no request id.
        logging.captureWarnings(True)
        logging.disable()
        while request := os.read(self._request_reader, _REQUEST.size):
            slot, byte_count = _REQUEST.unpack(request)
            started_at, offset, original_size = time.perf_counter(), slot * self._slot_bytes, (0, 0)
            # The worker's threads decode a failed image again, and report the error.
            with suppress(Exception):
                image = EncodedImage(self._memory[offset : offset + byte_count], self._max_image_pixels)
                pixels, decoded_size = image.decode_resized(self._input_spec)
                self._get_pixels(slot, self._input_spec.compute_resize(*decoded_size).resized_size)[:] = pixels
                original_size = decoded_size
            os.write(self._reply_writer, _REPLY.pack(slot, *original_size, time.perf_counter() - started_at))
