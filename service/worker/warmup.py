"""Prepares a GPU runtime for common input shapes before the worker reports that it is ready."""

import logging
import math

from deformserve.export.runtime.batch import Runtime, is_out_of_memory, round_up_batch_size
from deformserve.models.spec import InputSpec
from deformserve.service.worker.batcher import BatchLimit, Shape

logger = logging.getLogger(__name__)

# Square, and the aspect ratios of cameras, phones and video in both orientations.
_COMMON_ASPECT_RATIOS = [(1, 1), (4, 3), (3, 4), (3, 2), (2, 3), (16, 9), (9, 16)]


def list_warmup_shapes(input_spec: InputSpec) -> list[Shape]:
    """Return the padded input shape for each common aspect ratio."""
    return [input_spec.compute_largest_resize(*ratio).padded_size for ratio in _COMMON_ASPECT_RATIOS]


def warm_up_runtime(runtime: Runtime, shapes: list[Shape], batch_limit: BatchLimit) -> None:
    """Warm up every batch size for each of `shapes`, and lower `batch_limit` until all fit in device memory."""
    batches = {
        (round_up_batch_size(image_count), shape)
        for shape in shapes
        for image_count in range(1, batch_limit.get_max_size(shape) + 1)
    }
    # The largest batch runs first, so that the others reuse its memory.
    for batch_size, shape in sorted(batches, key=lambda batch: batch[0] * math.prod(batch[1]), reverse=True):
        try:
            runtime.warm_up_shape(shape, batch_size)
        except Exception as error:
            if batch_size == 1 or not is_out_of_memory(error):
                raise
            logger.warning("Out of memory at batch size %d and shape %d x %d; lowering the limit", batch_size, *shape)
            batch_limit.record_out_of_memory(shape, batch_size)
            break
    else:
        return
    # The retry is outside the `except` block, whose traceback would keep the failed batch's tensors allocated.
    warm_up_runtime(runtime, shapes, batch_limit)
