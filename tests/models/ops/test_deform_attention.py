"""Multi-scale deformable attention on each backend, against its oracle."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models import ops
from deformserve.models.ops import deform_attention
from tests.support import oracles
from tests.support.operators import (
    KERNEL_DEVICE,
    TORCH_BACKENDS,
    assert_close,
    export_to_onnx,
    generate_pairs,
    parametrize_backends,
)

pytestmark = pytest.mark.gpu


def make_arguments(sizes=((7, 9), (4, 5), (1, 3)), heads=2, head_channels=8, queries=5, points=3, dtype=torch.float32):
    """Return values, points and weights with a batch size of 3. About half of the points are outside a level."""
    values = [torch.randn(3, heads * head_channels, *size).to(dtype) for size in sizes]
    shape = 3, queries, heads, len(sizes), points
    return values, 1.4 * torch.rand(*shape, 2) - 0.2, torch.rand(shape)


def run_attention(backend, values, points, weights):
    if backend == "cpu":
        return ops.ms_deform_attn(values, points, weights)
    operator = ops.ms_deform_attn if KERNEL_DEVICE == "cuda" else deform_attention._run_triton
    *values, points, weights = (tensor.to(KERNEL_DEVICE) for tensor in (*values, points, weights))
    return operator(values, points, weights).cpu()


@parametrize_backends(TORCH_BACKENDS)
@pytest.mark.parametrize("options", [{}, {"sizes": [(5, 4)], "heads": 3, "head_channels": 6, "queries": 17}], ids=str)
def test_ms_deform_attn_matches_oracle(backend, dtype, options):
    arguments = make_arguments(dtype=dtype, **options)
    actual = run_attention(backend, *arguments)
    assert actual.dtype == dtype
    assert_close(actual, oracles.ms_deform_attn(*arguments))


@given(st.lists(generate_pairs(1, 6), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 4), st.integers(1, 40))
def test_ms_deform_attn_matches_oracle_for_any_shape_and_chunk_size(sizes, heads, points, chunk_samples):
    arguments = make_arguments(sizes, heads, head_channels=2, queries=4, points=points)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deform_attention, "_CHUNK_SAMPLES", chunk_samples)
        assert_close(ops.ms_deform_attn(*arguments), oracles.ms_deform_attn(*arguments))


def test_ms_deform_attn_in_onnx_matches_oracle_at_other_shapes():
    values, points, weights = make_arguments(((8, 6), (3, 2), (2, 4)), queries=4)
    run_session = export_to_onnx(
        lambda *tensors: ops.ms_deform_attn(list(tensors[:-2]), *tensors[-2:]),
        [tensor[:2].clone() for tensor in (*values, points, weights)],
        [[0, 2, 3]] * 3 + [[0, 1]] * 2,
    )
    values, points, weights = make_arguments()
    assert_close(run_session(*values, points, weights), oracles.ms_deform_attn(values, points, weights))


def test_ms_deform_attn_gradients_match_finite_differences():
    values, points, weights = make_arguments(((3, 4), (2, 2)), head_channels=1, queries=2, points=1)
    inputs = [tensor.double().requires_grad_() for tensor in (*values, points, weights)]
    assert torch.autograd.gradcheck(lambda *tensors: ops.ms_deform_attn(list(tensors[:-2]), *tensors[-2:]), inputs)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_ms_deform_attn_confines_a_nan_point_to_its_head_and_reads_zero_far_outside(backend):
    values, points, weights = make_arguments()
    points[0, 0, 0, 1, 2, 0], points[1, 1] = torch.nan, 1e20
    output = run_attention(backend, values, points, weights)
    assert output.isnan().nonzero().tolist() == [[0, 0, channel] for channel in range(8)]
    assert not output[1, 1].any()


def test_ms_deform_attn_rejects_inconsistent_arguments():
    values, points, weights = make_arguments()
    for arguments, expected_message in (
        ((values[:2], points, weights), "with 2 levels"),
        ((values, points.half(), weights), "expected torch.float32"),
        (([*values[:2], values[2][:1]], points, weights), r"values\[2\]"),
        (([value[:, :15] for value in values], points, weights), "divisible by head_count"),
    ):
        with pytest.raises(ValueError, match=expected_message):
            ops.ms_deform_attn(*arguments)
