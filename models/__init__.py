"""Tensors in, tensors out. `errors`, `geometry`, `migrations`, `outputs` and `spec` do not import torch."""
