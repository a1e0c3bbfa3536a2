"""The directories that the benchmarks use."""

import tempfile
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[1]
WORK_DIRECTORY = Path(tempfile.gettempdir(), "deformserve-benchmarks")
"""Caches the exports, which later runs reuse."""
