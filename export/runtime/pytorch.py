"""Runs a torch module: a loaded pt2 or TorchScript file, or an eager detector."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import deformserve.models.ops  # noqa: F401  Exported modules call the plugins.
from deformserve.export.bundle import Manifest
from deformserve.export.runtime.batch import Batch, Outputs, Runtime
from deformserve.export.runtime.cuda import CudaRuntime
from deformserve.export.runtime.forward import ForwardFunction, run_model, widen_bfloat16
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError
from deformserve.models.outputs import OutputSchema
from deformserve.models.precision import set_precision

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_module(
    load_file: Callable[[Path, str], nn.Module], path: Path, manifest: Manifest, target: ExecutionTarget, threads: int
) -> nn.Module:
    """Configure torch for `target`, call `load_file(path, device)` and cast the module to its precision."""
    if target.gpu is not None:
        if not torch.cuda.is_available():
            reason = (
                "it was built without CUDA" if torch.version.cuda is None else "no compatible CUDA driver was found"
            )
            raise UnavailableError(f"torch {torch.__version__} cannot use the GPU: {reason}")
        torch.cuda.set_device(target.gpu)
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # cuDNN's attention compiles a kernel for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    module = load_file(path, target.device)
    # A user's own module may depend on the memory layout of its weights.
    if manifest.spec.family != "custom":
        set_precision(module, DTYPES[target.precision])
    return module


def create_runtime(model: ForwardFunction, manifest: Manifest, target: ExecutionTarget) -> Runtime:
    """Return the runtime for the device of `target`. `model` must already be on that device."""
    schema = manifest.output_schema
    return TorchRuntime(model, schema) if target.gpu is None else CudaRuntime(model, schema, target.gpu)


class TorchRuntime:
    """Runs each batch on the CPU, in the submitting thread."""

    max_inflight_batches = 2

    def __init__(self, model: ForwardFunction, output_schema: OutputSchema) -> None:
        self._model, self.output_schema, self._output_names = model, output_schema, output_schema.names

    def submit(self, batch: Batch) -> Callable[[], list[Outputs]]:
        inputs = map(torch.from_numpy, batch.build_inputs().values())
        tensors = dict(zip(self._output_names, run_model(self._model, *inputs), strict=True))
        arrays = {
            name: widen_bfloat16(tensors[name]).numpy() for name in batch.list_requested_outputs(self.output_schema)
        }
        outputs = batch.split_outputs(arrays, self.output_schema)
        return lambda: outputs

    def warm_up_shape(self, padded_size: tuple[int, int], batch_size: int) -> None:
        self.submit(Batch.create_dummy(padded_size, batch_size))

    def run_deferred_task(self) -> bool:
        return False
