"""Measurements and Markdown tables for the benchmarks."""

import platform
import statistics
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import loky
import onnxruntime
import torch

from deformserve.service.settings import MEGABYTE

_CPU_FEATURES = "avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8"


def describe_hardware(device):
    """Return one line with the GPU if `device` is "cuda", the CPU, and the library versions."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    flags = next((line.split() for line in lines if line.startswith("flags")), [])
    features = ", ".join(flag for flag in _CPU_FEATURES if flag in flags)
    gpu = f"{torch.cuda.get_device_name()}; " if device == "cuda" else ""
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    if find_spec("openvino"):
        versions += f", OpenVINO {metadata.version('openvino')}"
    return f"{gpu}{cpu}, {loky.cpu_count()} cores ({features}); {versions}"


def measure_latency(implementations, device, call_count, round_count=5):
    """Return each implementation's median seconds per call, by name.

    The implementations alternate within each round, so that background load affects them equally.

    Args:
        implementations: callables without arguments, by name.
        device: if "cuda", each measurement starts and ends with a device synchronization.
        call_count: consecutive calls in one measurement.
        round_count: measurements of each implementation, after one warmup round.
    """
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    latencies = {name: [] for name in implementations}
    for _ in range(1 + round_count):
        for name, call in implementations.items():
            synchronize()
            start_time = time.perf_counter()
            for _ in range(call_count):
                call()
            synchronize()
            latencies[name].append((time.perf_counter() - start_time) / call_count)
    return {name: statistics.median(samples[1:]) for name, samples in latencies.items()}


def read_rss_mb(process):
    """Return the resident set size of a `psutil.Process`."""
    return process.memory_info().rss / MEGABYTE


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(format_cell, row)) + " |", flush=True)


def format_cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)
