"""The subprocess that exports the default detector on a first start."""

import logging
import signal
import sys
from pathlib import Path

import msgspec
from safetensors.numpy import load_file

from deformserve.export.build import build_minimal_bundle
from deformserve.export.default import DEFAULT_CALIBRATION_PATH
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.errors import DeformserveError
from deformserve.models.importers import default

logger = logging.getLogger("deformserve.export")


def main() -> None:
    """Export to the directory in `sys.argv[1]`, for the targets that `sys.argv[2]` lists as JSON."""
    directory, targets = Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=list[ExecutionTarget])
    # The parent process adds the time and the level to each line.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("deformserve").setLevel(logging.INFO)
    # Unwinding the stack removes the partial bundle.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        build_minimal_bundle(
            default.load_default_detector(), directory, targets, load_file(DEFAULT_CALIBRATION_PATH), logger.info
        )
    except (DeformserveError, OSError) as error:
        # The parent process reports the last line of output.
        sys.exit(" ".join(str(error).split()))
    logger.info("Wrote %s", directory)


if __name__ == "__main__":
    main()
