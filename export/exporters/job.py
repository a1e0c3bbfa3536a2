"""The interface of every exporter, and the example inputs that they trace."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from deformserve.export.bundle import Artifact
from deformserve.export.quantization.calibrate import Calibration
from deformserve.models.detector import Detector
from deformserve.models.detectors.custom import CustomDetector
from deformserve.models.geometry import compute_padded_size
from deformserve.models.spec import InputSpec

MIN_IMAGE_COUNT = 16
# A calibrated range is a mean over images, so it converges sooner than an estimate of AP does.
_MAX_CALIBRATION_IMAGES = 32

ProgressCallback = Callable[[str], None]
"""Receives one line of text for each step of an export."""


class ExportJob(NamedTuple):
    detector: Detector | CustomDetector
    directory: Path
    """The staging directory."""
    images: Sequence[NDArray[Any]]
    """RGB uint8 [height, width, 3], resized for the detector."""
    calibration: Calibration | None
    """The packaged int8 ranges, if `detector` is the default one."""
    report_progress: ProgressCallback

    def split_images(self) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """Return the images that calibrate int8, and those that check accuracy. Both are empty if there are too few."""
        images = list(self.images) if len(self.images) >= MIN_IMAGE_COUNT else []
        calibration_count = min(len(images) // 2, _MAX_CALIBRATION_IMAGES)
        return images[:calibration_count], images[calibration_count:]


Exporter = Callable[[ExportJob, Sequence[Artifact]], Sequence[Artifact]]
"""Writes the requested artifacts of one format to `job.directory`, and returns those that it wrote."""


def create_example_inputs(spec: InputSpec) -> tuple[tuple[Tensor, Tensor], Any]:
    """Return the inputs that `torch.export` traces, and their `dynamic_shapes`: any batch size and padded size."""
    batch_axis = torch.export.Dim("batch")
    pixel_axes: dict[int, Any] = {0: batch_axis, 1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    if spec.pad_to > 1:
        pixel_axes |= {1: spec.pad_to * torch.export.Dim("rows"), 2: spec.pad_to * torch.export.Dim("columns")}
    # Large enough that no pyramid level has a side of one cell, which the exporter would specialize on.
    height, width = compute_padded_size(11 * max(spec.pad_to, 32) - 5, 13 * max(spec.pad_to, 32) - 3, spec.pad_to)
    inputs = torch.zeros(2, height, width, 3, dtype=torch.uint8), torch.tensor([[height, width]] * 2)
    return inputs, (pixel_axes, {0: batch_axis})
