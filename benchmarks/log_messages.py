"""Substrings of the product's log messages that benchmarks search for."""

ARTIFACT_EXCLUDED = "Excluding model"
TARGET_SKIPPED = "Skipping"
GRAPH_EVICTED = "Evicted the CUDA graph"
RELOAD_SUCCEEDED = "Reloaded"
