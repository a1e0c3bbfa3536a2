"""Deformable convolution, v1 (Dai et al. 2017) and v2 (Zhu et al. 2019)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deformserve.models.ops.bilinear import BilinearTable, get_coordinate_dtype
from deformserve.models.ops.plugin import register_operator

# Samples are multiplied in chunks, while they are still in the CPU cache.
_MIN_CHUNK_BYTES = 4 << 20
# The allocator calls mmap for each much larger block, and every page of it then faults.
_MAX_CHUNK_BYTES = 12 << 20


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Convolve bilinear samples taken at the regular grid plus `offset`. Values outside `input` are zero.

    The signature is torchvision's. `stride`, `padding` and `dilation` also accept one integer.

    Args:
        input: [N, C, H, W]; channels last is the fastest layout.
        offset: [N, offset groups * taps * 2, H', W'], in cells: (dy, dx) for each tap, in row-major order.
        weight: [C', C / groups, kernel height, kernel width].
        bias: [C'].
        mask: [N, offset groups * taps, H', W'], the modulation of v2.

    Returns:
        [N, C', H', W'], channels last.
    """
    output: Tensor = torch.ops.deformserve.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    return output


def _allocate_output(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    mask: Tensor | None,
) -> Tensor:
    """Validate the arguments, which the kernels do not check, and return an uninitialized output."""
    batch_size, channel_count, height, width = input.shape
    output_channels, group_channels, kernel_height, kernel_width = weight.shape
    if min(*stride, *dilation) < 1 or min(padding) < 0:
        raise ValueError(
            f"stride {stride} and dilation {dilation} must be positive, and padding {padding} must not be negative"
        )
    output_height = (height + 2 * padding[0] - dilation[0] * (kernel_height - 1) - 1) // stride[0] + 1
    output_width = (width + 2 * padding[1] - dilation[1] * (kernel_width - 1) - 1) // stride[1] + 1
    tap_count = kernel_height * kernel_width
    offset_groups = max(1, offset.shape[1] // (2 * tap_count))
    if (
        channel_count % group_channels
        or output_channels % (channel_count // group_channels)
        or channel_count % offset_groups
    ):
        raise ValueError(
            f"input.shape[1] ({channel_count}) must be divisible by weight.shape[1] ({group_channels}) and by the"
            f" number of offset groups ({offset_groups}), and weight.shape[0] ({output_channels}) by"
            " input.shape[1] / weight.shape[1]"
        )
    if weight.dtype != input.dtype:
        raise ValueError(f"weight has dtype {weight.dtype}, expected the dtype of input, {input.dtype}")
    for name, tensor, expected_shape in (
        ("offset", offset, (batch_size, 2 * offset_groups * tap_count, output_height, output_width)),
        ("mask", mask, (batch_size, offset_groups * tap_count, output_height, output_width)),
        ("bias", bias, (output_channels,)),
    ):
        if tensor is not None and tensor.shape != expected_shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {expected_shape}")
    return torch.empty(
        (batch_size, output_channels, output_height, output_width),
        dtype=input.dtype,
        device=input.device,
        memory_format=torch.channels_last,
    )


def _multiply_samples(samples: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `weight` and `bias` to `samples` [positions, taps, C], and return [positions, C']."""
    groups = samples.shape[2] // weight.shape[1]
    filters = weight.permute(0, 2, 3, 1).flatten(1, 2)
    if groups == 1:
        if samples.is_cuda:
            return F.linear(samples.flatten(1), filters.flatten(1), bias)
        samples, filters = samples.flatten(1)[:, None], filters.flatten(1)[:, None]
    # A convolution supports groups and runs in oneDNN, which unlike MKL is fast on every vendor's CPUs.
    # Dilation has no effect on a kernel of height 1, but without it torch selects MKL when it has one thread.
    dilation = 1 if samples.is_cuda else (2, 1)
    product = F.conv2d(
        samples[None].permute(0, 3, 1, 2), filters[:, None].permute(0, 3, 1, 2), bias, dilation=dilation, groups=groups
    )
    return product[0, :, :, 0].T


def _run_reference(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    mask: Tensor | None,
) -> Tensor:
    output = _allocate_output(input, offset, weight, bias, stride, padding, dilation, mask)
    batch_size, output_channels, output_height, output_width = output.shape
    channel_count, kernel_height, kernel_width = input.shape[1], weight.shape[2], weight.shape[3]
    tap_count = kernel_height * kernel_width
    offset_groups = offset.shape[1] // (2 * tap_count)
    planes_shape = (batch_size, offset_groups, kernel_height, kernel_width, output_height, output_width)
    points_shape = (batch_size, output_height * output_width * tap_count, offset_groups)
    coordinate_dtype = get_coordinate_dtype(input)

    def flatten_planes(planes: Tensor) -> Tensor:
        return planes.reshape(planes_shape).permute(0, 4, 5, 2, 3, 1).reshape(points_shape).to(coordinate_dtype)

    def locate_taps(axis: int, output_size: int, kernel_size: int) -> Tensor:
        starts = torch.arange(output_size, device=input.device) * stride[axis] - padding[axis]
        return (starts[:, None] + torch.arange(kernel_size, device=input.device) * dilation[axis]).to(coordinate_dtype)

    grid_shape = (output_height, output_width, kernel_height, kernel_width)
    regular_y = locate_taps(0, output_height, kernel_height)[:, None, :, None].expand(grid_shape).reshape(-1, 1)
    regular_x = locate_taps(1, output_width, kernel_width)[None, :, None, :].expand(grid_shape).reshape(-1, 1)
    y, x = flatten_planes(offset[:, 0::2]) + regular_y, flatten_planes(offset[:, 1::2]) + regular_x
    table = BilinearTable(input, offset_groups)
    neighbors = table.locate_samples(y, x, None if mask is None else flatten_planes(mask))
    indices, interpolation_weights = (tensor.view(-1, tap_count * offset_groups * 4) for tensor in neighbors)

    weight = weight.contiguous(memory_format=torch.channels_last)
    flat_output = output.permute(0, 2, 3, 1).view(-1, output_channels)
    # Each multiplication repacks `weight`, so a chunk must be several times as large.
    chunk_bytes = min(max(_MIN_CHUNK_BYTES, 4 * weight.nbytes), _MAX_CHUNK_BYTES)
    chunk_size = max(1, chunk_bytes // (tap_count * channel_count * input.element_size()))
    for start in range(0, len(flat_output), chunk_size):
        chunk = slice(start, start + chunk_size)
        samples = table.read_samples(indices[chunk], interpolation_weights[chunk])
        flat_output[chunk] = _multiply_samples(samples.view(-1, tap_count, channel_count), weight, bias)
    return output


def _run_triton(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    mask: Tensor | None,
) -> Tensor:
    # Triton is installed only where torch has CUDA.
    from deformserve.models.ops import deform_conv_triton

    output = _allocate_output(input, offset, weight, bias, stride, padding, dilation, mask)
    tile = deform_conv_triton.select_fused_tile(input, offset, weight)
    if tile is not None:
        deform_conv_triton.run_fused_conv(input, offset, mask, weight, bias, stride, padding, dilation, output, tile)
        return output
    samples = deform_conv_triton.gather_samples(input, offset, mask, weight, stride, padding, dilation)
    batch_size, output_channels, output_height, output_width = output.shape
    product = _multiply_samples(samples, weight, bias)
    return product.reshape(batch_size, output_height, output_width, output_channels).permute(0, 3, 1, 2)


register_operator(
    "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias,"
    " int[2] stride, int[2] padding, int[2] dilation, Tensor? mask) -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_triton,
    allocate_output=_allocate_output,
)
