"""Compiles the Triton kernels, because the interpreter accepts code that the compiler rejects."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu


def test_triton_kernels_compile_for_sm75_and_sm90_without_spilling_registers():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    report = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels"], env=environment, text=True
    )
    rows = [line.split() for line in report.splitlines()]
    portable_kernels = [
        f"_{name}_kernel" for name in ("gather_samples", "sum_samples", "pool_pyramid", "pool_bins", "nms")
    ]
    expected = {(name, capability) for name in portable_kernels for capability in ("75", "90")}
    assert {(name, capability) for name, capability, _ in rows} == {*expected, ("_fused_conv_kernel", "90")}
    assert [(name, capability, spill_bytes) for name, capability, spill_bytes in rows if int(spill_bytes) > 16] == []
