"""Selects the execution targets to try, fastest first."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

from deformserve.export.bundle import Artifact
from deformserve.export.runtime.backends import BACKENDS, BackendName, Precision
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError, format_device_name, get_device_type


def _has_any_cpu_feature(*features: str) -> bool:
    return not set(features).isdisjoint(Path("/proc/cpuinfo").read_text().split())


def can_saturate_int8(artifact: Artifact) -> bool:
    """Return whether this CPU's fastest int8 kernels can overflow on `artifact`. Those for VNNI and Arm cannot."""
    return (
        "int8" in artifact.precisions
        and artifact.may_saturate
        and not _has_any_cpu_feature("avx512_vnni", "avx_vnni", "asimd")
    )


def _list_device_targets(gpu: int | None) -> list[ExecutionTarget]:
    ranked = sorted(
        (get_args(Precision).index(precision), priority, name, precision)
        for name, backend in BACKENDS.items()
        # OpenVINO is installed only on x86-64.
        if find_spec(backend.library)
        for precision, priority in backend.priorities.get(get_device_type(gpu), {}).items()
        # Its emulation of bf16 is many times slower than fp32.
        if (name, precision) != ("openvino", "bf16") or _has_any_cpu_feature("avx512_bf16")
    )
    return [ExecutionTarget(name, precision, gpu) for _, _, name, precision in ranked]


def _is_auto_selectable(target: ExecutionTarget, artifact: Artifact) -> bool:
    """Return whether the precision of `target` is accurate enough, and is faster than fp32 on its device."""
    if target.precision == "fp32":
        return True
    if target.precision not in artifact.checked_precisions:
        return False
    if target.precision == "int8":
        return _has_any_cpu_feature("avx2", "asimddp") and not can_saturate_int8(artifact)
    if target.precision == "bf16":
        # On a GPU it is no faster than fp16, and has eight times the rounding error. Most CPUs only emulate it.
        return target.gpu is None and _has_any_cpu_feature("avx512_bf16")
    return True


def list_candidate_targets(
    artifacts: Sequence[Artifact],
    gpu: int | None,
    runtime: Literal["auto", BackendName],
    precision: Literal["auto", Precision],
) -> list[ExecutionTarget]:
    """Return the targets that `artifacts` support and that match `runtime` and `precision`, fastest first.

    Args:
        gpu: the CUDA device's index, or None for the CPU.

    Raises:
        UnavailableError: if there are none.
    """
    available = {
        target: artifact for target in _list_device_targets(gpu) for artifact in artifacts if artifact.supports(target)
    }
    candidates = [
        target
        for target, artifact in available.items()
        if runtime in ("auto", target.runtime)
        and (_is_auto_selectable(target, artifact) if precision == "auto" else target.precision == precision)
    ]
    if not candidates:
        raise UnavailableError(
            f"this bundle cannot run with runtime {runtime} and precision {precision} on {format_device_name(gpu)};"
            f" available targets: {', '.join(f'{target.runtime} {target.precision}' for target in available)}"
        )
    return candidates
