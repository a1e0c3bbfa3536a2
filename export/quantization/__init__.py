"""Quantizes an fp32 ONNX model to int8."""
