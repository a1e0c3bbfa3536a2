"""Deformable convolution's CPU path and Triton kernels against its oracle. With no GPU, Triton interprets them."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from deformserve.models import ops
from deformserve.models.ops import deform_conv, deform_conv_triton
from tests.support import oracles
from tests.support.operators import (
    CONV_CASES,
    KERNEL_DEVICE,
    TORCH_BACKENDS,
    assert_close,
    generate_pairs,
    make_conv_arguments,
    parametrize_backends,
    run_operator,
)

pytestmark = pytest.mark.gpu


def run_deform_conv(backend, arguments):
    return run_operator(backend, deform_conv, ops.deform_conv2d, *arguments)


@parametrize_backends(TORCH_BACKENDS)
@pytest.mark.parametrize("case", CONV_CASES)
def test_deform_conv2d_matches_oracle(backend, dtype, case):
    arguments = make_conv_arguments(**CONV_CASES[case], dtype=dtype)
    is_pre_ampere = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
    if case.startswith("fused") and dtype == torch.float16 and not is_pre_ampere:
        assert deform_conv_triton.select_fused_tile(*arguments[:3]) is not None
    assert_close(run_deform_conv(backend, arguments), oracles.deform_conv2d(*arguments))


@given(
    size=generate_pairs(7, 23),
    kernel=generate_pairs(1, 3),
    stride=generate_pairs(1, 3),
    padding=generate_pairs(0, 3),
    dilation=generate_pairs(1, 3),
    groups=generate_pairs(1, 3),
    modulated=st.booleans(),
)
def test_deform_conv2d_matches_torchvision(size, kernel, stride, padding, dilation, groups, modulated):
    arguments = make_conv_arguments(12, 6, size, kernel, stride, padding, dilation, *groups, modulated, offset_std=4.0)
    assert_close(ops.deform_conv2d(*arguments), torchvision.ops.deform_conv2d(*arguments))


def test_deform_conv2d_accepts_keywords_and_integer_padding_across_several_chunks():
    input, offset, weight, bias, *_, mask = make_conv_arguments(channels=64, size=(53, 67))
    keywords = {"input": input, "offset": offset, "weight": weight, "bias": bias, "padding": 1, "mask": mask}
    assert_close(ops.deform_conv2d(**keywords), torchvision.ops.deform_conv2d(**keywords))


@parametrize_backends(TORCH_BACKENDS)
def test_deform_conv2d_reads_offset_and_mask_as_slices_of_one_channels_last_tensor(backend, dtype):
    arguments = make_conv_arguments(channels=16, output_channels=16, dtype=dtype)
    offset_and_mask = torch.cat([arguments[1], arguments[7]], 1).to(KERNEL_DEVICE if backend == "triton" else "cpu")
    arguments[1], arguments[7] = offset_and_mask.contiguous(memory_format=torch.channels_last).split([18, 9], 1)
    assert_close(run_deform_conv(backend, arguments), oracles.deform_conv2d(*arguments))


@parametrize_backends(TORCH_BACKENDS)
def test_deform_conv2d_with_zero_offsets_matches_conv2d(backend, dtype):
    arguments = make_conv_arguments(
        stride=(2, 1), dilation=(1, 2), groups=2, modulated=False, offset_std=0.0, dtype=dtype
    )
    input, _, weight, bias, *geometry, _ = arguments
    expected = F.conv2d(input.double(), weight.double(), bias.double(), *geometry, groups=2)
    assert_close(run_deform_conv(backend, arguments), expected)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_deform_conv2d_confines_a_nan_or_huge_offset_to_its_output_position(backend):
    arguments = make_conv_arguments()
    arguments[1][0, 0, 2, 3], arguments[1][1, 1, 0, 0] = torch.nan, 1e30
    nan_mask = run_deform_conv(backend, arguments).isnan().any(1)
    assert nan_mask.nonzero().tolist() == [[0, 2, 3]]


@pytest.mark.parametrize(("index", "name"), [(1, "offset"), (3, "bias"), (7, "mask")])
def test_deform_conv2d_names_the_argument_with_a_wrong_shape(index, name):
    arguments = make_conv_arguments()
    arguments[index] = arguments[index][..., :-1]
    with pytest.raises(ValueError, match=f"{name} has shape"):
        ops.deform_conv2d(*arguments)


def test_deform_conv2d_gradients_match_finite_differences():
    arguments = [
        value.double().requires_grad_() if isinstance(value, torch.Tensor) else value
        for value in make_conv_arguments(4, 2, (3, 4), groups=2, offset_groups=2)
    ]
    assert torch.autograd.gradcheck(ops.deform_conv2d, arguments, fast_mode=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", ["fused", "groups"])
def test_deform_conv2d_replays_in_a_cuda_graph_on_new_input(case):
    capture_arguments, replay_arguments = (
        make_conv_arguments(**CONV_CASES[case], dtype=torch.float16) for _ in range(2)
    )
    static_arguments = [value.cuda() if isinstance(value, torch.Tensor) else value for value in capture_arguments]
    ops.deform_conv2d(*static_arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = ops.deform_conv2d(*static_arguments)
    for static_argument, replay_argument in zip(static_arguments, replay_arguments, strict=True):
        if isinstance(static_argument, torch.Tensor):
            static_argument.copy_(replay_argument)
    graph.replay()
    assert_close(output.cpu(), oracles.deform_conv2d(*replay_arguments))
