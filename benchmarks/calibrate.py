"""Regenerate the default detector's packaged int8 calibration: `python -m benchmarks.calibrate`."""

import loky
import typer
from safetensors.numpy import save_file

from deformserve.export.default import DEFAULT_CALIBRATION_PATH
from deformserve.export.exporters.onnx.model import export_detector
from deformserve.export.quantization.calibrate import calibrate_model
from deformserve.export.reference_cases import create_batch
from deformserve.models.data.images import read_image
from deformserve.models.importers.default import load_default_detector
from tests.support.images import SHARED_DIRECTORY


def main():
    """Overwrite the calibration file in models/weights."""
    detector = load_default_detector()
    input_spec = detector.spec.input
    # The training split is disjoint from the images on which AP is measured.
    paths = sorted((SHARED_DIRECTORY / "coco" / "train").iterdir())[:96]
    batches = [create_batch([read_image(path, input_spec)[0]], input_spec) for path in paths]
    save_file(
        calibrate_model(export_detector(detector), detector.build_quantization_plan(), batches, loky.cpu_count()),
        DEFAULT_CALIBRATION_PATH,
    )


if __name__ == "__main__":
    typer.run(main)
