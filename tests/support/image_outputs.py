"""Runs an eager detector on one image, for the tests of postprocessing and visualization."""

from deformserve.export.runtime.batch import Batch
from deformserve.export.runtime.pytorch import TorchRuntime


def compute_image_outputs(detector, pixels, padded_size, needs_sampling_outputs=True):
    """Return the outputs by name for `pixels`, RGB uint8 [height, width, 3], with no batch axis."""
    runtime = TorchRuntime(detector, detector.output_schema)
    (outputs,) = runtime.submit(Batch([pixels], padded_size, [needs_sampling_outputs]))()
    return outputs
