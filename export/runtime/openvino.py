"""Runs an ONNX model in OpenVINO on the CPU, without torch."""

import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import onnx
import onnx.inliner
import openvino
from openvino.preprocess import PrePostProcessor

from deformserve.export.bundle import Manifest
from deformserve.export.runtime.batch import Batch, Outputs, Runtime
from deformserve.export.runtime.bfloat16 import convert_fp16_to_bf16
from deformserve.export.runtime.conv_shapes import derive_conv_shapes
from deformserve.export.runtime.cpu_executor import CpuRuntime
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError
from deformserve.models.outputs import OutputSchema

_PROPERTIES = {
    # Each node runs in its declared type. The default is bf16 where the CPU has it, for coordinates too.
    "INFERENCE_PRECISION_HINT": "dynamic",
    # The default would round the input of an fp32 layer that has 8-bit weights.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    # Every worker would pin its threads to the same cores.
    "ENABLE_CPU_PINNING": False,
    # A worker's thread count includes hyperthreads.
    "ENABLE_HYPER_THREADING": True,
    # Kernels of each type, for each stream. A shape adds about 30 and 7 MB, and the default keeps 5,000.
    "CPU_RUNTIME_CACHE_CAPACITY": "384",
}


def read_model(model: onnx.ModelProto, *, use_bf16: bool = False) -> openvino.Model:
    """Convert `model` to OpenVINO's graph. With `use_bf16`, its fp16 tensors become bf16, and are output as fp32."""
    # OpenVINO cannot infer the rank of a local function's output.
    model = onnx.inliner.inline_local_functions(model)
    derive_conv_shapes(model)
    if use_bf16:
        convert_fp16_to_bf16(model)
    graph = openvino.Core().read_model(model.SerializeToString())
    processor = PrePostProcessor(graph)
    for index, output in enumerate(graph.outputs):
        # NumPy has no bf16, and OpenVINO would label such an array fp16.
        if output.element_type == openvino.Type.bf16:
            processor.output(index).tensor().set_element_type(openvino.Type.f32)
    return processor.build()


def _check_int8_biases(compiled_model: openvino.CompiledModel) -> None:
    """Raise `UnavailableError` for a case of the defect that `derive_conv_shapes` did not prevent.

    The parity check can miss it. The convolution then has no bias input, and its quantization is a separate node.
    """
    for node in compiled_model.get_runtime_model().get_ops():
        if node.rt_info["layerType"].astype(str) == "FakeQuantize":
            producer = node.input_value(0).get_node()
            layer_type, precision = (producer.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision"))
            if (layer_type, precision, producer.get_input_size()) == ("Convolution", "u8", 2):
                raise UnavailableError(
                    f"OpenVINO would miscompute the bias of the int8 convolution {producer.friendly_name}"
                )


def compile_model(graph: openvino.Model, threads: int, stream_count: int = 1) -> openvino.CompiledModel:
    """Compile `graph` for any input shape. Each of `stream_count` concurrent requests gets a part of `threads`."""
    properties = _PROPERTIES | {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": stream_count}
    compiled_model = openvino.Core().compile_model(graph, "CPU", properties)
    _check_int8_biases(compiled_model)
    return compiled_model


class _RequestPool:
    """Runs up to `stream_count` batches concurrently, from any threads."""

    def __init__(self, graph: openvino.Model, schema: OutputSchema, threads: int, stream_count: int) -> None:
        compiled_model = compile_model(graph, threads, stream_count)
        self._schema = schema
        self._idle_requests: queue.SimpleQueue[openvino.InferRequest] = queue.SimpleQueue()
        for _ in range(stream_count):
            self._idle_requests.put(compiled_model.create_infer_request())

    def run_batch(self, batch: Batch) -> list[Outputs]:
        request = self._idle_requests.get()
        try:
            # `infer` would run on the calling thread, and two callers can then be assigned one stream.
            request.start_async(batch.build_inputs(), share_inputs=True)
            request.wait()
            # The request's next batch overwrites its tensors.
            arrays = {name: request.get_tensor(name).data.copy() for name in batch.list_requested_outputs(self._schema)}
        finally:
            self._idle_requests.put(request)
        return batch.split_outputs(arrays, self._schema)


class OpenVinoRuntime(CpuRuntime):
    """Compiles one model that uses all threads for a batch, and at the first backlog one that uses a thread for each.

    Compilation takes seconds, so the second runs in the background and does not delay the worker's start.
    """

    def __init__(self, graph: openvino.Model, output_schema: OutputSchema, threads: int) -> None:
        self._graph, self._threads = graph, threads
        self._latency_pool = _RequestPool(graph, output_schema, threads, stream_count=1)
        self._throughput_pool: Future[_RequestPool] | None = None
        self._compilation_lock = threading.Lock()
        run_in_backlog = self._run_in_backlog if threads > 1 else self._latency_pool.run_batch
        super().__init__(output_schema, threads, self._latency_pool.run_batch, run_in_backlog)

    def _run_in_backlog(self, batch: Batch) -> list[Outputs]:
        with self._compilation_lock:
            if self._throughput_pool is None:
                self._throughput_pool = ThreadPoolExecutor(1).submit(
                    _RequestPool, self._graph, self.output_schema, self._threads, stream_count=self._threads
                )
        pool = self._throughput_pool.result() if self._throughput_pool.done() else self._latency_pool
        return pool.run_batch(batch)


def open_runtime(path: Path, manifest: Manifest, target: ExecutionTarget, threads: int) -> Runtime:
    """Open an ONNX file. This is the backend's `Loader`."""
    graph = read_model(onnx.load_from_string(path.read_bytes()), use_bf16=target.precision == "bf16")
    return OpenVinoRuntime(graph, manifest.output_schema, threads)
