"""Runs an ONNX model in ONNX Runtime, without torch."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime

from deformserve.export.bundle import Manifest
from deformserve.export.runtime.batch import Batch, Outputs, Runtime, is_out_of_memory, round_up_batch_size
from deformserve.export.runtime.cpu_executor import CpuRuntime
from deformserve.export.runtime.onnx_overloads import select_cpu_overloads
from deformserve.export.runtime.selection import can_saturate_int8
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError
from deformserve.models.outputs import OutputSchema

_CUDA_PROVIDER = "CUDAExecutionProvider"
# Each session has its own copy of the weights.
_MAX_CUDA_SESSIONS = 16
# The CPU overloads are two to three times as fast as RoiAlign on one thread, but only RoiAlign gains from more.
_MAX_OVERLOAD_THREADS = 2
_DISABLED_CPU_OPTIMIZERS = [
    # The fused residual sum and layer norm is slower on the CPU than the separate operators.
    "SkipLayerNormFusion",
    # It aborts the process if a quantized feature map reaches the body of a Scan, as in the pooling overloads.
    "QDQPropagationTransformer",
]


@functools.cache
def _register_cuda_arena(gpu: int) -> None:
    """Create one memory arena for all sessions on `gpu`. Each would otherwise keep its own peak activation memory."""
    onnxruntime.preload_dlls()
    memory_info = onnxruntime.OrtMemoryInfo(
        "Cuda", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, gpu, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator_v2(
        _CUDA_PROVIDER, memory_info, {"device_id": str(gpu)}, onnxruntime.OrtArenaCfg({})
    )


def create_session_options(threads: int, prevent_saturation: bool = False) -> onnxruntime.SessionOptions:
    """Return options for `threads` intra-op threads. `prevent_saturation` selects int8 kernels that cannot overflow."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads
    # A memory pattern keeps one buffer for each input shape, and there are dozens of shapes.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if prevent_saturation:
        # These kernels are slower, but exact on any CPU.
        options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def open_session(
    model: Path | bytes, gpu: int | None, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    """Open `model`, a path or a serialized model, on CUDA device `gpu`, or on the CPU if `gpu` is None.

    Raises:
        UnavailableError: if the CUDA provider is missing or fails to load.
    """
    if gpu is None:
        return onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=_DISABLED_CPU_OPTIMIZERS
        )
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise UnavailableError("this ONNX Runtime has no CUDA provider: replace it with onnxruntime-gpu")
    _register_cuda_arena(gpu)
    options.add_session_config_entry("session.use_env_allocators", "1")
    provider_options = {
        "device_id": gpu,
        # The default benchmarks every algorithm at each new shape, which takes hundreds of milliseconds.
        "cudnn_conv_algo_search": "HEURISTIC",
        "prefer_nhwc": 1,
        "use_tf32": 0,
    }
    session = onnxruntime.InferenceSession(
        model, options, providers=[(_CUDA_PROVIDER, provider_options)], enable_fallback=False
    )
    if _CUDA_PROVIDER not in session.get_providers():
        raise UnavailableError(
            "ONNX Runtime could not load its CUDA provider; see its preceding log line for the cause"
        )
    return session


def _run_session(
    session: onnxruntime.InferenceSession, schema: OutputSchema, batch: Batch, batch_size: int | None = None
) -> list[Outputs]:
    names = batch.list_requested_outputs(schema)
    arrays = dict(zip(names, session.run(names, batch.build_inputs(batch_size)), strict=True))
    return batch.split_outputs(arrays, schema)


class OnnxCpuRuntime(CpuRuntime):
    """Keeps a multithreaded and a single-threaded session, because a session's thread count is fixed."""

    def __init__(
        self, model: Path | bytes, output_schema: OutputSchema, threads: int, prevent_saturation: bool = False
    ) -> None:
        overloaded_model = select_cpu_overloads(model)
        sessions = {
            count: open_session(
                overloaded_model if count <= _MAX_OVERLOAD_THREADS else model,
                None,
                create_session_options(count, prevent_saturation),
            )
            for count in {1, threads}
        }
        super().__init__(
            output_schema,
            threads,
            run_multithreaded=functools.partial(_run_session, sessions[threads], output_schema),
            run_single_threaded=functools.partial(_run_session, sessions[1], output_schema),
        )


class OnnxCudaRuntime:
    """Keeps a session for each recent input shape: a CUDA convolution caches the plan of its last shape only."""

    max_inflight_batches = 2

    def __init__(self, open_session: Callable[[], onnxruntime.InferenceSession], output_schema: OutputSchema) -> None:
        self.output_schema = output_schema
        self._open_session, self._max_sessions = open_session, _MAX_CUDA_SESSIONS
        self._sessions: OrderedDict[tuple[int, int, int], onnxruntime.InferenceSession] = OrderedDict()
        self._executor = ThreadPoolExecutor(1)

    def _run_batch(self, batch: Batch) -> list[Outputs]:
        shape = round_up_batch_size(len(batch.images)), *batch.padded_size
        try:
            if shape not in self._sessions:
                is_full = len(self._sessions) >= self._max_sessions
                self._sessions[shape] = self._sessions.popitem(last=False)[1] if is_full else self._open_session()
            self._sessions.move_to_end(shape)
            return _run_session(self._sessions[shape], self.output_schema, batch, shape[0])
        except Exception as error:
            if is_out_of_memory(error):
                # The caller retries with a smaller batch, which can use the memory of the closed sessions' weights.
                self._max_sessions = max(1, len(self._sessions) // 2)
                while len(self._sessions) > self._max_sessions:
                    self._sessions.popitem(last=False)
            raise

    def submit(self, batch: Batch) -> Callable[[], list[Outputs]]:
        return self._executor.submit(self._run_batch, batch).result

    def warm_up_shape(self, padded_size: tuple[int, int], batch_size: int) -> None:
        self.submit(Batch.create_dummy(padded_size, batch_size))()

    def run_deferred_task(self) -> bool:
        return False


def open_runtime(path: Path, manifest: Manifest, target: ExecutionTarget, threads: int) -> Runtime:
    """Open an ONNX file. This is the backend's `Loader`."""
    if target.gpu is not None:
        return OnnxCudaRuntime(
            lambda: open_session(path, target.gpu, create_session_options(1)), manifest.output_schema
        )
    prevent_saturation = any(
        can_saturate_int8(artifact) for artifact in manifest.artifacts if artifact.supports(target)
    )
    return OnnxCpuRuntime(path, manifest.output_schema, threads, prevent_saturation)
