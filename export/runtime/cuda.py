"""Runs a torch callable on a GPU: pinned uploads overlap with compute, and each shape is one CUDA graph."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from deformserve.export.runtime.batch import Batch, Outputs, is_out_of_memory, round_up_batch_size
from deformserve.export.runtime.forward import ForwardFunction, run_model, widen_bfloat16
from deformserve.models.outputs import OutputSchema
from deformserve.models.preprocessing.padding import write_padded_batch

logger = logging.getLogger(__name__)

# Limit on the static inputs and outputs of all CUDA graphs. Their intermediate tensors share one memory pool.
_MAX_STATIC_BYTES = 2 << 30
# Captures are deferred to idle time. A busy worker has none, so it captures a shape after this many eager runs.
_MAX_EAGER_RUNS = 3

_Shape = tuple[int, int, int]
"""Batch size, height, width."""


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_outputs: list[Tensor]
    static_bytes: int


@contextmanager
def _isolate_cublas_workspace() -> Iterator[None]:
    """Make a capture allocate its cuBLAS workspace from the graph memory pool, like any other temporary tensor.

    Where torch caches one workspace for each stream, every graph would otherwise record its address. torch 2.14 frees
    that workspace when any graph of the stream is destroyed (pytorch issue 193402), so an eviction would leave the
    remaining graphs writing to freed memory. torch 2.16 caches none by default, and these calls then do nothing.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class CudaRuntime:
    """Runs a new input shape eagerly, and later replays its CUDA graph from an LRU cache."""

    # One batch runs while the next is uploaded. A third in flight would only reduce the batch size.
    max_inflight_batches = 2

    def __init__(self, model: ForwardFunction, output_schema: OutputSchema, gpu: int) -> None:
        self._model, self._device = model, torch.device("cuda", gpu)
        self.output_schema, self._output_names = output_schema, output_schema.names
        self._compute_stream, self._upload_stream = torch.cuda.Stream(gpu), torch.cuda.Stream(gpu)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._graphs: OrderedDict[_Shape, _CapturedGraph] = OrderedDict()
        self._eager_run_counts: Counter[_Shape] = Counter()
        # The weights were cast on the default stream.
        torch.cuda.synchronize(gpu)

    def submit(self, batch: Batch) -> Callable[[], list[Outputs]]:
        with self._clear_graphs_on_oom():
            return self._enqueue_batch(batch)

    def _enqueue_batch(self, batch: Batch) -> Callable[[], list[Outputs]]:
        image_count, (width, height) = len(batch.images), batch.padded_size
        shape = round_up_batch_size(image_count), height, width
        if self._eager_run_counts[shape] >= _MAX_EAGER_RUNS:
            self._capture_graph(shape)
        with torch.cuda.stream(self._upload_stream):
            pixels = torch.empty(image_count, height, width, 3, dtype=torch.uint8, pin_memory=True)
            sizes = torch.empty(image_count, 2, dtype=torch.int64, pin_memory=True)
            write_padded_batch(batch.images, pixels.numpy(), sizes.numpy())
            uploads = [tensor.to(self._device, non_blocking=True) for tensor in (pixels, sizes)]
        self._compute_stream.wait_stream(self._upload_stream)

        with torch.cuda.stream(self._compute_stream):
            outputs = dict(zip(self._output_names, self._run_forward(shape, uploads), strict=True))
            # The copies are in stream order, so they finish before another graph reuses the outputs' memory.
            host_outputs = {
                name: widen_bfloat16(outputs[name][:image_count]).to("cpu", non_blocking=True)
                for name in batch.list_requested_outputs(self.output_schema)
            }
            # A blocking event sleeps instead of spinning, which frees the core for image decoding.
            done_event = torch.cuda.Event(blocking=True)
            done_event.record()

        def wait_for_outputs() -> list[Outputs]:
            # A thread with no current device would create a CUDA context on GPU 0.
            torch.cuda.set_device(self._device)
            done_event.synchronize()
            arrays = {name: tensor.numpy() for name, tensor in host_outputs.items()}
            return batch.split_outputs(arrays, self.output_schema)

        return wait_for_outputs

    def warm_up_shape(self, padded_size: tuple[int, int], batch_size: int) -> None:
        shape = round_up_batch_size(batch_size), padded_size[1], padded_size[0]
        if shape not in self._graphs:
            self.submit(Batch.create_dummy(padded_size, batch_size))()
            with self._clear_graphs_on_oom():
                self._capture_graph(shape)

    def run_deferred_task(self) -> bool:
        pending_shapes = self._eager_run_counts.most_common(1)
        with self._clear_graphs_on_oom():
            for shape, _ in pending_shapes:
                self._capture_graph(shape)
        return bool(pending_shapes)

    @contextmanager
    def _clear_graphs_on_oom(self) -> Iterator[None]:
        """On an allocation failure, destroy all graphs, because their pool is freed only with the last one."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._compute_stream.synchronize()
                self._graphs.clear()
                self._eager_run_counts.clear()
                self._memory_pool = torch.cuda.graph_pool_handle()
                torch.cuda.empty_cache()
            raise

    def _allocate_inputs(self, shape: _Shape) -> list[Tensor]:
        """Allocate pixels and sizes. Rows beyond a batch's image count are computed, and their outputs ignored."""
        return [
            torch.empty(*shape, 3, dtype=torch.uint8, device=self._device),
            torch.ones(shape[0], 2, dtype=torch.int64, device=self._device),
        ]

    def _run_forward(self, shape: _Shape, uploads: list[Tensor]) -> list[Tensor]:
        captured = self._graphs.get(shape)
        inputs = self._allocate_inputs(shape) if captured is None else captured.static_inputs
        for device_input, upload in zip(inputs, uploads, strict=True):
            device_input[: len(upload)].copy_(upload)
            upload.record_stream(self._compute_stream)
        if captured is None:
            outputs = run_model(self._model, *inputs)
            self._eager_run_counts[shape] += 1
            return outputs
        self._graphs.move_to_end(shape)
        captured.graph.replay()
        return captured.static_outputs

    def _capture_graph(self, shape: _Shape) -> None:
        """Capture `shape`, which must have run eagerly: a capture cannot select or compile kernels."""
        del self._eager_run_counts[shape]
        with torch.cuda.stream(self._compute_stream):
            graph, inputs = torch.cuda.CUDAGraph(), self._allocate_inputs(shape)
            # `torch.cuda.graph` would first drain the device and empty the allocator's cache.
            with _isolate_cublas_workspace():
                graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
                try:
                    outputs = run_model(self._model, *inputs)
                finally:
                    graph.capture_end()
        static_bytes = sum(tensor.untyped_storage().nbytes() for tensor in inputs + outputs)
        self._graphs[shape] = _CapturedGraph(graph, inputs, outputs, static_bytes)
        while len(self._graphs) > 1 and self._count_static_bytes() > _MAX_STATIC_BYTES:
            self._compute_stream.synchronize()
            logger.debug(
                "Evicted the CUDA graph of batch %d, height %d, width %d", *self._graphs.popitem(last=False)[0]
            )

    def _count_static_bytes(self) -> int:
        return sum(captured.static_bytes for captured in self._graphs.values())
