import tempfile
from pathlib import Path

import typer

from benchmarks.report import describe_hardware, print_table
from benchmarks.soak.accounting import ResourceUsage
from benchmarks.soak.run import QUEUE_SECONDS, run_soak
from deformserve.export.build import build_bundle
from tests.support.tiny import build_tiny_detector

# A burst of which no request was rejected would take several times as long.
MAX_BURST_LATENCY_MS = 4e3 * QUEUE_SECONDS


def main(seconds: float = 600, rate: float = 30, pause: float = 4, seed: int = 0):
    """Send `rate` requests per second, with a mean of `pause` seconds between a recovery and the next fault."""
    print(describe_hardware("cpu"))
    with tempfile.TemporaryDirectory() as directory:
        build_bundle(build_tiny_detector(), bundle := Path(directory, "tiny"), ["onnx"])
        summary, early_usage, late_usage = run_soak(bundle, Path(directory), seconds, rate, pause, seed)
    print_table("Requests and faults", ["", "value"], summary.items())
    usage_rows = [["second quarter", *early_usage], ["last quarter", *late_usage]]
    print_table("Median resource usage", ["", *ResourceUsage._fields], usage_rows)
    # These assertions depend on the machine's speed, so the test suite's short soak omits them.
    assert summary.get("rejected burst requests"), "no burst overloaded the service"
    latency_ms = summary["max burst latency, ms"]
    assert latency_ms < MAX_BURST_LATENCY_MS, f"a burst request took {latency_ms} ms; limit is {MAX_BURST_LATENCY_MS}"


if __name__ == "__main__":
    typer.run(main)
