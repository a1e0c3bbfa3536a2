"""Samples the mean offset, an inexpensive statistic that indicates drift in the input distribution."""

import math
import time
from collections.abc import Sequence

import numpy as np

from deformserve.export.runtime.batch import Outputs
from deformserve.models.geometry import DeformableLayer, ResizeTransform

# Offset fields can be many megabytes, so they are copied from the device only on request, or once per interval.
_SAMPLE_INTERVAL_SECONDS = 2


class OffsetSampler:
    """Selects images by time alone, so that requests for offsets do not bias the sample."""

    def __init__(self, layers: Sequence[DeformableLayer]) -> None:
        self._layers = layers
        self._next_sample_time = 0.0 if layers else math.inf

    def claim_sample(self) -> bool:
        """Return whether a sample is due, and if so start the next interval."""
        if is_due := (now := time.monotonic()) >= self._next_sample_time:
            self._next_sample_time = now + _SAMPLE_INTERVAL_SECONDS
        return is_due

    def compute_mean_offset(self, outputs: Outputs, transform: ResizeTransform) -> float:
        """Return the mean length in cells of the last deformable layer's offsets, excluding the image's padding."""
        layer = self._layers[-1]
        column_count, row_count = (math.ceil(length / layer.output_field.stride) for length in transform.resized_size)
        offsets = outputs[layer.offset_output][:, :row_count, :column_count].astype(np.float32)
        return float(np.hypot(offsets[0::2], offsets[1::2]).mean())
