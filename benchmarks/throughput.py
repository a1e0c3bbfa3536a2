"""The whole service with a trivial model, compared with release 0.2.1 and mosec: `python -m benchmarks.throughput`."""

import hashlib
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import loky
import msgspec
import psutil
import typer

from benchmarks.directories import WORK_DIRECTORY
from benchmarks.images import read_validation_images
from benchmarks.load import Body, apply_load, build_multipart_body
from benchmarks.peer_servers import PEER_VERSIONS, start_peer_server
from benchmarks.release import RELEASE_NAME, build_release_environment
from benchmarks.report import describe_hardware, print_table
from tests.support.server import start_server

_MODEL_SCRIPT = Path(__file__).with_name("trivial_model.py")
_IMAGES_PER_REQUEST = 16
_SINGLE, _MULTIPLE = "One image a request", f"{_IMAGES_PER_REQUEST} images a request"
_OUR_NAME = "deformserve"


class _Server(NamedTuple):
    loads: dict[str, tuple[str, list[Body]]]
    """The URL and the request bodies, by workload."""
    front_process: psutil.Process
    """The process that parses HTTP. All other processes count as workers."""
    root_process: psutil.Process


def export_trivial_bundle(name, export_format, environment=None):
    """Return the trivial model's bundle, as the release `name` in `environment` exports it. It is cached."""
    digest = hashlib.sha256(_MODEL_SCRIPT.read_bytes()).hexdigest()[:12]
    if not (directory := WORK_DIRECTORY / f"trivial-{name}-{export_format}-{digest}").exists():
        WORK_DIRECTORY.mkdir(exist_ok=True)
        subprocess.run([sys.executable, "-P", _MODEL_SCRIPT, directory, export_format], env=environment, check=True)
    return directory


def _group_images(images):
    """Return the images of each request of the `_MULTIPLE` workload."""
    return [
        [images[(start + offset) % len(images)] for offset in range(_IMAGES_PER_REQUEST)]
        for start in range(0, max(len(images), 8 * _IMAGES_PER_REQUEST), _IMAGES_PER_REQUEST)
    ]


@contextmanager
def _start_deformserve(bundle, images, **settings):
    with start_server(bundle, **settings) as service:
        url, process = f"{service.url}/v1/detect", psutil.Process(service.process.pid)
        multipart_bodies = list(map(build_multipart_body, _group_images(images)))
        yield _Server({_SINGLE: (url, list(map(Body, images))), _MULTIPLE: (url, multipart_bodies)}, process, process)


@contextmanager
def _start_mosec(bundle, images):
    (model_path,) = bundle.glob("*.onnx")
    with start_peer_server("mosec", Body(images[0]), "with_mosec_trivial.py", model_path) as (url, process):
        list_bodies = [
            Body(msgspec.msgpack.encode(group), "application/msgpack", len(group)) for group in _group_images(images)
        ]
        (front_process,) = [child for child in process.children() if child.name() == "mosec"]
        loads = {_SINGLE: (url, list(map(Body, images))), _MULTIPLE: (f"{url}/many", list_bodies)}
        yield _Server(loads, front_process, process)


def _read_cpu_seconds(server):
    """Return the CPU time of the server's front process, of its workers, and of their child processes."""
    seconds = Counter()
    for process in (server.root_process, *server.root_process.children(recursive=True)):
        is_worker = server.root_process.pid in (process.pid, process.ppid())
        role = "front" if process == server.front_process else "workers" if is_worker else "decoders"
        seconds[role] += sum(process.cpu_times()[:2])
    return seconds


def _measure_round(server, workload, concurrent_images, seconds):
    """Return images a second, and CPU ms an image: in total, and for each role of `_read_cpu_seconds`."""
    url, bodies = server.loads[workload]
    start_seconds = _read_cpu_seconds(server)
    load = apply_load(url, bodies, max(1, concurrent_images // bodies[0].image_count), seconds, warmup_seconds=0)
    cpu_seconds = _read_cpu_seconds(server) - start_seconds
    cpu_ms = [1e3 * cpu_seconds[role] / load.total_image_count for role in ("front", "workers", "decoders")]
    # In a short round, a fixed interval would count too few whole requests of many images.
    return load.total_image_count / load.total_seconds, sum(cpu_ms), *cpu_ms


def main(
    device: str = "cpu",
    workers: int | None = None,
    max_batch: int | None = None,
    release: bool = True,
    mosec: bool = True,
    concurrent_images: int | None = None,
    seconds: float = 3,
    rounds: int = 4,
):
    """Send JPEGs in a closed loop to each server in turn, and print the medians of the rounds.

    `--no-release` needs no git history, and `--no-mosec` no package index. mosec runs its model on the CPU.
    """
    print(describe_hardware(device))
    images, export_format = read_validation_images(), "onnx" if device == "cpu" else "torchscript"
    # The upper limit is within the default of `queue_images`.
    concurrent_images = concurrent_images or min(384, max(64, 24 * loky.cpu_count()))
    settings = {"device": device, "workers": workers or "", "max_batch": max_batch or ""}
    with ExitStack() as stack:
        bundle = export_trivial_bundle("current", export_format)
        servers = {_OUR_NAME: stack.enter_context(_start_deformserve(bundle, images, **settings))}
        if release:
            environment = build_release_environment()
            bundle = export_trivial_bundle(RELEASE_NAME, export_format, environment)
            servers[f"deformserve {RELEASE_NAME}"] = stack.enter_context(
                _start_deformserve(bundle, images, environment=environment, **settings)
            )
        if mosec:
            bundle = export_trivial_bundle("current", "onnx")
            servers[f"mosec {PEER_VERSIONS['mosec']}"] = stack.enter_context(_start_mosec(bundle, images))
        for workload in (_SINGLE, _MULTIPLE):
            samples = defaultdict(list)
            for _ in range(1 + rounds):
                for name, server in servers.items():
                    samples[name].append(_measure_round(server, workload, concurrent_images, seconds))
            # The first round is a warmup.
            medians = {name: list(map(statistics.median, zip(*samples[name][1:], strict=True))) for name in servers}
            our_rate = medians[_OUR_NAME][0]
            rows = [[name, rate, f"{our_rate / rate:.2f}x", *cpu_ms] for name, (rate, *cpu_ms) in medians.items()]
            header = ["", "images/s", "our ratio", "CPU ms an image", "API process", "workers", "decode processes"]
            print_table(f"{workload}, {concurrent_images} images in flight", header, rows)


if __name__ == "__main__":
    typer.run(main)
