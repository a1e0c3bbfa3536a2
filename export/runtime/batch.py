"""The interface of every runtime: it takes a batch of images, and returns each image's outputs."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from deformserve.models.outputs import INPUT_NAMES, OutputSchema
from deformserve.models.preprocessing.padding import pad_images

Outputs = dict[str, NDArray[Any]]
"""One image's outputs by name, without the batch axis."""

# TorchScript's interpreter and ONNX Runtime propagate an allocator's error message, but not its exception type.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can't allocate memory|failed to allocate memory|is smaller than requested bytes"
    r"|_STATUS_ALLOC_FAILED|ALLOCATION_FAILED|bad_alloc",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. Unlike most errors, it leaves a GPU usable."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def round_up_batch_size(image_count: int) -> int:
    """Round up to a power of two. On a GPU, each new batch size requires kernel selection and CUDA graph capture."""
    return 1 << (image_count - 1).bit_length()


class Batch(NamedTuple):
    images: Sequence[NDArray[Any]]
    """RGB uint8 [height, width, 3], each no larger than `padded_size`."""
    padded_size: tuple[int, int]
    """Width and height."""
    needs_sampling_outputs: Sequence[bool]
    """Whether each image requests the outputs that are required for sampling, such as bins and offsets."""
    needs_parity_outputs: bool = False
    """Whether all images request the outputs that only the parity check reads."""

    @classmethod
    def create_dummy(cls, padded_size: tuple[int, int], image_count: int) -> Self:
        """Return a batch of black images that request only detections."""
        width, height = padded_size
        return cls([np.zeros((height, width, 3), np.uint8)] * image_count, padded_size, [False] * image_count)

    def build_inputs(self, batch_size: int | None = None) -> dict[str, NDArray[Any]]:
        """Return the model's inputs by name, padded with dummy images to `batch_size`."""
        return dict(zip(INPUT_NAMES, pad_images(self.images, self.padded_size, batch_size), strict=True))

    def list_requested_outputs(self, schema: OutputSchema) -> list[str]:
        """Return the names of the outputs that at least one image requests."""
        return self._list_output_names(schema, any(self.needs_sampling_outputs))

    def split_outputs(self, arrays: Mapping[str, NDArray[Any]], schema: OutputSchema) -> list[Outputs]:
        """Return the outputs that each image requests, from the batch's `arrays` [N, ...] by name."""
        names = {
            needs_sampling: self._list_output_names(schema, needs_sampling)
            for needs_sampling in set(self.needs_sampling_outputs)
        }
        return [
            {name: arrays[name][index] for name in names[needs_sampling]}
            for index, needs_sampling in enumerate(self.needs_sampling_outputs)
        ]

    def _list_output_names(self, schema: OutputSchema, needs_sampling: bool) -> list[str]:
        is_requested = {"detections": True, "sampling": needs_sampling, "parity": self.needs_parity_outputs}
        return [output.name for output in schema.outputs if is_requested[output.required_for]]


class Runtime(Protocol):
    output_schema: OutputSchema
    max_inflight_batches: int
    """The number of batches to keep submitted, so that the device is never idle."""

    def submit(self, batch: Batch, /) -> Callable[[], list[Outputs]]:
        """Start `batch`, and return a function that waits for each image's outputs.

        Batches are submitted from one thread, and can be awaited from another.
        """

    def warm_up_shape(self, padded_size: tuple[int, int], batch_size: int) -> None:
        """Do the one-time work for this (width, height) and batch size, which would delay its first batch."""

    def run_deferred_task(self) -> bool:
        """Run one short deferred task, such as a CUDA graph capture. Return False if there was none."""
