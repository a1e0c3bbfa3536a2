import deformserve.export  # noqa: F401  The import disables ONNX Runtime's telemetry.
