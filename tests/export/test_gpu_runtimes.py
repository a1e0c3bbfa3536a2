"""The state that the GPU runtimes keep for each input shape."""

import logging

import numpy as np
import pytest
import torch

from deformserve.export.bundle import Bundle, read_manifest
from deformserve.export.reference_cases import create_batch
from deformserve.export.runtime import cuda
from deformserve.export.runtime import onnx as onnx_runtime
from deformserve.export.runtime.load import load_runtime
from deformserve.export.runtime.onnx import create_session_options, open_session
from deformserve.export.runtime.target import ExecutionTarget
from tests.support.images import make_image
from tests.support.onnx_placement import CUDA_OPERATOR_TYPES, list_cuda_kernels
from tests.support.parity import assert_parity, run_eager, run_images
from tests.support.targets import needs_gpu, needs_onnx_cuda
from tests.support.tiny import SPEC


@pytest.mark.gpu
@needs_gpu
def test_cuda_runtime_replays_correctly_after_an_eviction_and_reuse_of_freed_memory(
    bundle, tiny_detector, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG, cuda.__name__)
    runtime = load_runtime(Bundle.from_directory(bundle), ExecutionTarget("pt2", "fp16", 0), threads=1)
    monkeypatch.setattr(cuda, "_MAX_STATIC_BYTES", 200_000)
    images = [np.asarray(make_image(row_count, (128, 32 * row_count))) for row_count in (4, 3, 2, 1)]
    for image in images:
        runtime.warm_up_shape(create_batch([image], SPEC.input).padded_size, 1)
    assert "Evicted the CUDA graph of batch 1, height 128" in caplog.text
    assert "Evicted the CUDA graph of batch 1, height 64" not in caplog.text
    # A graph that still referred to freed memory would now fault, or overwrite these tensors.
    torch.cuda.empty_cache()
    canaries = [torch.full((32 << 20,), 7, dtype=torch.uint8, device="cuda") for _ in range(8)]
    for image in reversed(images):
        assert_parity(*run_eager(tiny_detector, [image]), *run_images(runtime, [image]), "fp16", runtime.output_schema)
    assert all(canary.eq(7).all() for canary in canaries)


@pytest.mark.gpu
@needs_onnx_cuda
def test_cuda_operator_types_all_have_kernels():
    kernels = list_cuda_kernels()
    assert (CUDA_OPERATOR_TYPES - kernels, "MaxRoiPool" in kernels) == (set(), False)


class RecordingSession:
    """A real CPU session that records the input shapes for which a CUDA session would plan its convolutions."""

    def __init__(self, path):
        self._session, self.planned_shapes = open_session(path, None, create_session_options(1)), []
        self.error = None

    def run(self, names, inputs):
        if self.error:
            raise self.error
        if self.planned_shapes[-1:] != [inputs["pixels"].shape[:2]]:
            self.planned_shapes.append(inputs["pixels"].shape[:2])
        return self._session.run(names, inputs)


def test_onnx_cuda_runtime_keeps_a_session_for_each_recent_shape_and_closes_some_when_out_of_memory(
    bundle, monkeypatch
):
    monkeypatch.setattr(onnx_runtime, "_MAX_CUDA_SESSIONS", 2)
    sessions = []

    def open_recording_session():
        sessions.append(RecordingSession(bundle / "model.onnx"))
        return sessions[-1]

    runtime = onnx_runtime.OnnxCudaRuntime(open_recording_session, read_manifest(bundle).output_schema)
    for height, batch_size in [(32, 1), (64, 3), (32, 1), (64, 4), (32, 1), (96, 1), (32, 1)]:
        runtime.warm_up_shape((64, height), batch_size)
    assert [session.planned_shapes for session in sessions] == [[(1, 32)], [(4, 64), (1, 96)]]

    sessions[0].error = MemoryError()
    with pytest.raises(MemoryError):
        runtime.warm_up_shape((64, 32), 1)
    sessions[0].error = None
    runtime.warm_up_shape((64, 96), 1)
    assert [session.planned_shapes for session in sessions] == [[(1, 32), (1, 96)], [(4, 64), (1, 96)]]
