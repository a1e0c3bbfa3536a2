"""Exports a detector to a bundle, and loads a bundle as a runtime."""

import os
import sys

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Importing `openvino` imports its model converter, which sends telemetry. OpenVINO skips it if the import fails.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
