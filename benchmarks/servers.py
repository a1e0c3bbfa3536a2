"""The service, compared with other model servers on the CPU: `python -m benchmarks.servers`."""

from contextlib import ExitStack
from pathlib import Path

import typer
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from benchmarks.images import read_validation_images
from benchmarks.load import Body, apply_load, build_multipart_body
from benchmarks.peer_servers import PEER_VERSIONS, start_peer_server
from benchmarks.report import describe_hardware, print_table
from tests.support.server import start_server

CONNECTION_COUNTS = (1, 8, 64)
SETTINGS_BY_NAME = {"deformserve, default settings": {}, "deformserve, fp32": {"precision": "fp32"}}


def save_latency_plot(results, path):
    """Plot p99 latency against throughput. `results` has a `LoadResult` per connection count, by server name."""
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in results.items():
        axes.plot([point.images_per_second for point in points], [point.p99_ms for point in points], "o-", label=name)
    title = f"{', '.join(map(str, CONNECTION_COUNTS))} connections, from bottom to top"
    axes.set(xlabel="images/s", ylabel="p99 latency, ms", yscale="log", title=title, xlim=(0, None))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main(seconds: float = 20, plot: Path | None = None):
    print(describe_hardware("cpu"))
    images = read_validation_images()
    raw_bodies, multipart_bodies = list(map(Body, images)), [build_multipart_body([image]) for image in images]

    def measure_load(url, bodies, connection_count):
        return apply_load(url, bodies, connection_count, seconds, warmup_seconds=1 + connection_count / 4)

    results = {name: [] for name in SETTINGS_BY_NAME}
    with ExitStack() as stack:
        services = {
            name: stack.enter_context(start_server(device="cpu", **settings))
            for name, settings in SETTINGS_BY_NAME.items()
        }
        for connection_count in CONNECTION_COUNTS:
            for name, service in services.items():
                results[name].append(measure_load(f"{service.url}/v1/detect", raw_bodies, connection_count))
    # The peers run one at a time, because some of them use the CPU while they are idle.
    for name, version in PEER_VERSIONS.items():
        bodies = raw_bodies if name == "mosec" else multipart_bodies
        with start_peer_server(name, bodies[0]) as (url, _):
            results[f"{name} {version}, fp32"] = [measure_load(url, bodies, count) for count in CONNECTION_COUNTS]
    header = ["", "1 connection: median ms", "64: images/s", "64: median ms", "64: p99 ms"]
    rows = [[name, points[0].median_ms, *points[-1][:3]] for name, points in results.items()]
    print_table("COCO JPEGs over HTTP", header, rows)
    if plot is not None:
        save_latency_plot(results, plot)


if __name__ == "__main__":
    typer.run(main)
