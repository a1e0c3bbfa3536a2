"""The default detector's throughput, in process and over HTTP, and its baseline's: `python -m benchmarks.detector`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import loky
import numpy as np
import onnxruntime
import torch
import typer

from benchmarks.baseline import export_baseline_onnx
from benchmarks.exports import export_default
from benchmarks.images import find_vga_image, read_validation_images
from benchmarks.peers.reference_model import load_reference_detector, preprocess_image
from benchmarks.report import describe_hardware, measure_latency, print_table
from deformserve.export.bundle import Bundle
from deformserve.export.reference_cases import create_batch
from deformserve.export.runtime.backends import FORMATS
from deformserve.export.runtime.load import load_first_usable
from deformserve.export.runtime.selection import list_candidate_targets
from deformserve.export.runtime.target import UnavailableError
from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.models.spec import InputSpec
from tests.support.images import decode_image
from tests.support.server import start_server

CUDA_PROVIDER = "CUDAExecutionProvider"
HAS_ONNX_CUDA = CUDA_PROVIDER in onnxruntime.get_available_providers()
GPU_BATCHES_PER_ROUND = 15


def load_default_runtime(gpu, backend="auto", precision="auto"):
    """Return the execution target that a worker would select, and its runtime."""
    bundle = Bundle.from_directory(export_default())
    targets = list_candidate_targets(bundle.manifest.artifacts, gpu, backend, precision)
    return load_first_usable(bundle, targets, loky.cpu_count())


def decode_batch(images):
    """Return a batch of the encoded `images` that requests no sampling outputs."""
    input_spec = InputSpec()
    pixels = [EncodedImage(image, 1 << 30).decode_resized(input_spec)[0] for image in images]
    return create_batch(pixels, input_spec)._replace(
        needs_sampling_outputs=[False] * len(images), needs_parity_outputs=False
    )


def prepare_baseline_inputs(image):
    """Return the reference model's inputs by name: normalized fp32 pixels [1, 3, H, W] and fp32 sizes [1, 2]."""
    pixels, sizes = preprocess_image(decode_image(image).convert("RGB"))
    return {"pixels": pixels, "sizes": sizes}


def open_baseline_session(thread_count, batch_size=1, provider="CPUExecutionProvider"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    return onnxruntime.InferenceSession(export_baseline_onnx(batch_size), options, providers=[provider])


def run_concurrently(runtime, batches):
    """Submit all of `batches`, and then wait for them."""
    for wait in list(map(runtime.submit, batches)):
        wait()


def create_openvino_baseline(feeds, precision=None):
    """Return the name and the call of the stock export in OpenVINO, with its throughput hint.

    Args:
        precision: OpenVINO's name for it. The default is bf16 on a CPU that has it, and otherwise f32.
    """
    import openvino

    properties = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_NUM_THREADS": loky.cpu_count()}
    if precision is not None:
        properties["INFERENCE_PRECISION_HINT"] = precision
    model = openvino.Core().compile_model(export_baseline_onnx(), "CPU", properties)
    request_queue = openvino.AsyncInferQueue(model)

    def run_feeds():
        for feed in feeds:
            request_queue.start_async(feed, share_inputs=True)
        request_queue.wait_all()

    return f"stock export, OpenVINO {model.get_property('INFERENCE_PRECISION_HINT').get_type_name()}", run_feeds


def benchmark_cpu(image_count, round_count):
    """Print the throughput of each implementation on the same images, of mixed shapes."""
    core_count = loky.cpu_count()
    images = read_validation_images()[: image_count or 12 * core_count]
    feeds = [
        {name: tensor.contiguous().numpy() for name, tensor in prepare_baseline_inputs(image).items()}
        for image in images
    ]
    batches = [decode_batch([image]) for image in images]
    session = open_baseline_session(1)
    with (
        start_server(export_default(), device="cpu") as service,
        ThreadPoolExecutor(core_count) as core_pool,
        ThreadPoolExecutor(64) as client_pool,
    ):
        baselines = {"stock export, ONNX Runtime fp32": lambda: list(core_pool.map(partial(session.run, None), feeds))}
        if find_spec("openvino"):
            baselines |= [create_openvino_baseline(feeds, precision) for precision in ("f32", None)]
        implementations = dict(baselines)
        for backend, precision in (("auto", "fp32"), ("onnx", "auto"), ("auto", "auto")):
            target, runtime = load_default_runtime(None, backend, precision)
            name = f"deformserve bare, {target.runtime} {target.precision}"
            implementations[name] = partial(run_concurrently, runtime, batches)
        implementations["deformserve over HTTP, default settings"] = lambda: list(
            client_pool.map(service.detect_one, images)
        )
        latencies = measure_latency(implementations, "cpu", 1, round_count or 5)
    baseline_latency = min(latencies[name] for name in baselines)
    rows = [[name, len(images) / latency, baseline_latency / latency] for name, latency in latencies.items()]
    print_table("The default detector on the CPU", ["", "images/s", "speedup over the fastest stock export"], rows)


def run_pipelined(runtime, batch):
    """Run one round, in which each batch is submitted before the previous one is awaited, as in a worker."""
    wait = runtime.submit(batch)
    for _ in range(GPU_BATCHES_PER_ROUND - 1):
        wait_for_previous, wait = wait, runtime.submit(batch)
        wait_for_previous()
    wait()


@torch.no_grad()
def run_eager_autocast(model, pixels, sizes):
    for _ in range(GPU_BATCHES_PER_ROUND):
        with torch.autocast("cuda", torch.float16):
            model(pixels, sizes)


def run_with_device_inputs(session, inputs):
    """Run one round of an ONNX Runtime `session` on contiguous fp32 CUDA tensors, with its outputs on the device."""
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_input(name, "cuda", 0, np.float32, tuple(tensor.shape), tensor.data_ptr())
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    for _ in range(GPU_BATCHES_PER_ROUND):
        session.run_with_iobinding(binding)


def build_gpu_implementations(image, batch_size, runtimes, model):
    """Return calls by name, each of which runs `GPU_BATCHES_PER_ROUND` batches of copies of `image`."""
    inputs = {
        name: tensor.cuda().repeat_interleave(batch_size, 0).contiguous()
        for name, tensor in prepare_baseline_inputs(image).items()
    }
    nhwc_pixels = inputs["pixels"].contiguous(memory_format=torch.channels_last)
    implementations = {
        "baseline, eager autocast fp16": partial(run_eager_autocast, model, nhwc_pixels, inputs["sizes"])
    }
    for prefer_nhwc, layout in enumerate(["channels first", "channels last"] if HAS_ONNX_CUDA else []):
        session = open_baseline_session(1, batch_size, (CUDA_PROVIDER, {"prefer_nhwc": prefer_nhwc}))
        # A session falls back to the CPU if the provider's libraries do not load.
        if CUDA_PROVIDER in session.get_providers():
            name = f"baseline export, fp32 with TF32, {layout}"
            implementations[name] = partial(run_with_device_inputs, session, inputs)
    batch = decode_batch([image] * batch_size)
    for name, runtime in runtimes.items():
        runtime.warm_up_shape(batch.padded_size, batch_size)
        implementations[name] = partial(run_pipelined, runtime, batch)
    return implementations


def benchmark_gpu_batches(runtimes, round_count):
    """Print throughput at one shape. Only the rows of `runtimes` include the copies to and from the device."""
    image = find_vga_image(read_validation_images())
    model = load_reference_detector().to("cuda", memory_format=torch.channels_last)
    throughputs = {}
    for batch_size in (1, 16):
        implementations = build_gpu_implementations(image, batch_size, runtimes, model)
        for name, latency in measure_latency(implementations, "cuda", 1, round_count).items():
            throughputs.setdefault(name, []).append(GPU_BATCHES_PER_ROUND * batch_size / latency)
    rows = [[name, *values] for name, values in throughputs.items()]
    print_table("The default detector on the GPU at 640 x 480, images/s", ["", "batch 1", "batch 16"], rows)


def benchmark_gpu_mixed_shapes(runtimes, image_count, round_count):
    batches = [decode_batch([image]) for image in read_validation_images()[:image_count]]
    padded_sizes = {batch.padded_size for batch in batches}
    implementations = {}
    for name, runtime in runtimes.items():
        for padded_size in padded_sizes:
            runtime.warm_up_shape(padded_size, 1)
        implementations[name] = lambda runtime=runtime: [runtime.submit(batch)() for batch in batches]
    latencies = measure_latency(implementations, "cuda", 1, round_count)
    rows = [[name, len(batches) / latency] for name, latency in latencies.items()]
    print_table(f"One image at a time, in {len(padded_sizes)} shapes", ["", "images/s"], rows)


def benchmark_gpu(image_count, round_count):
    """Measure every backend that loads, and then exit with an error if one did not."""
    runtimes, errors = {}, []
    for backend in FORMATS:
        if backend != "onnx" or HAS_ONNX_CUDA:
            try:
                _, runtimes[f"deformserve, {backend} fp16"] = load_default_runtime(0, backend, "fp16")
            except UnavailableError as error:
                errors.append(str(error))
                print(f"Failed to load {backend}: {error}")
    benchmark_gpu_batches(runtimes, round_count or 5)
    benchmark_gpu_mixed_shapes(runtimes, image_count or 40, round_count or 3)
    if errors:
        sys.exit("\n".join(errors))


def main(
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    images: Annotated[
        int | None, typer.Option(min=1, help="Images of mixed shapes per round. Default: 12 per core; 40 on a GPU.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Timed rounds. Default: 5; 3 for mixed shapes on a GPU.")
    ] = None,
):
    print(describe_hardware(device))
    (benchmark_gpu if device == "cuda" else benchmark_cpu)(images, rounds)


if __name__ == "__main__":
    typer.run(main)
