"""Runs a bundle. A backend is imported only when it is selected, so an ONNX worker never imports torch."""
