"""Run every test and benchmark that uses a GPU, and write one report: `make check-gpu`."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import loky
import torch
import typer

from benchmarks.report import describe_hardware

# Multiplies every timeout with `--device cpu`.
CPU_TIMEOUT_FACTOR = 10
# The marker itself, and the parameters in tests/support/targets.py that have it.
_GPU_MARKER_PATTERN = re.compile(r"pytest\.mark\.gpu|GPU_TARGETS|mark_gpu_target")


class Step(NamedTuple):
    arguments: list[str]
    """The arguments of `python -m`."""
    timeout: float
    """Seconds, on a GPU host with 16 cores."""
    is_timed: bool = True
    """A timed step runs alone. The others run first, concurrently, with two threads for each process."""


class StepResult(NamedTuple):
    status: str
    seconds: float
    output: str


def list_gpu_test_files():
    """Return only the files with GPU tests. The others import packages that a host with no network may not have."""
    paths = sorted(Path("tests").rglob("test_*.py"))
    return [str(path) for path in paths if _GPU_MARKER_PATTERN.search(path.read_text())]


def list_steps(device):
    worker_count = max(2, loky.cpu_count() - 4)
    pytest = ["pytest", "-m", "gpu", "-n", str(worker_count), "--dist", "worksteal", "-q", "--tb=short", "-rfEs"]
    pytest += ["-p", "no:cacheprovider", "--durations", "5", *list_gpu_test_files()]
    return {
        "tests": Step(pytest, 330, is_timed=False),
        "exports": Step(["benchmarks.exports", "--device", device], 240, is_timed=False),
        "service": Step(["benchmarks.service", "--device", device], 240),
        "faults": Step(["benchmarks.faults", "--device", device], 300),
        "detector": Step(["benchmarks.detector", "--device", device], 240),
        "faster-rcnn": Step(["benchmarks.faster_rcnn", "--device", device], 180),
        "operators": Step(["benchmarks.operators", "--device", device], 180),
        "throughput": Step(["benchmarks.throughput", "--device", device, "--no-release", "--no-mosec"], 180),
        "nvjpeg": Step(["benchmarks.nvjpeg", "--device", device], 60),
    }


def run_step(step, timeout_factor=1):
    """Run `step` in a new process group, and return its `StepResult`."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if not step.is_timed:
        environment |= {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "LOKY_MAX_CPU_COUNT": "2"}
    start_time = time.monotonic()
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, "-m", *step.arguments]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "FAILED" if process.wait(timeout_factor * step.timeout) else "passed"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
            # An interrupt makes pytest print the failures until then, and a benchmark its traceback.
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            # A server that a step leaves running would occupy GPU memory during later steps.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return StepResult(status, time.monotonic() - start_time, log.read().decode(errors="replace").strip())


def format_report(heading, results):
    lines = ["# GPU check", "", heading, "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {name} | {result.status} | {result.seconds:.0f} |" for name, result in results.items()]
    for name, result in results.items():
        lines += ["", f"## {name}", "", "```", result.output, "```"]
    return "\n".join(lines) + "\n"


def run_steps(steps, report_path, description, timeout_factor=1):
    """Run every step, even after a failure, update the report after each, and return whether all passed."""
    start_time, results = time.monotonic(), {}
    report_path.parent.mkdir(parents=True, exist_ok=True)

    def record_result(name, result):
        results[name] = result
        print(f"{name}: {result.status} in {result.seconds:.0f} s", flush=True)
        progress = f"{len(results)} of {len(steps)} steps in {time.monotonic() - start_time:.0f} s"
        report_path.write_text(format_report(f"{description}. {progress}.", results))

    with ThreadPoolExecutor() as executor:
        futures = {
            name: executor.submit(run_step, step, timeout_factor) for name, step in steps.items() if not step.is_timed
        }
        for name, future in futures.items():
            record_result(name, future.result())
    for name, step in steps.items():
        if step.is_timed:
            record_result(name, run_step(step, timeout_factor))
    return all(result.status == "passed" for result in results.values())


def main(
    names: Annotated[list[str] | None, typer.Argument(help="The steps to run. Default: all.")] = None,
    device: Annotated[str, typer.Option(help="cuda, or cpu to test the steps without a GPU.")] = "cuda",
    report: Path = Path("build/gpu-report.md"),
):
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. To run without one, pass --device cpu")
    steps = list_steps(device)
    if unknown_names := set(names or ()) - steps.keys():
        sys.exit(f"unknown step {unknown_names.pop()!r}; expected {', '.join(steps)}")
    selected_steps = {name: steps[name] for name in names or steps}
    passed = run_steps(selected_steps, report, describe_hardware(device), 1 if device == "cuda" else CPU_TIMEOUT_FACTOR)
    print(f"Wrote {report}")
    sys.exit(not passed)


if __name__ == "__main__":
    typer.run(main)
