"""Exports a detector to ONNX, with its plugins lowered to standard operators."""
