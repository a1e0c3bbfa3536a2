"""The operators, compared with torchvision, ONNX Runtime and plain convolution: `python -m benchmarks.operators`."""

import statistics

import onnx
import torch
import torchvision
import typer
from torch.nn import functional as F

from benchmarks.report import describe_hardware, measure_latency, print_table
from deformserve.export.runtime.onnx import create_session_options, open_session
from deformserve.export.runtime.target import UnavailableError
from deformserve.models import ops
from deformserve.models.transformers.deformable_encoder import compute_cell_centers, compute_level_sizes

# channels, height, width
CONVOLUTION_SHAPES = [(64, 60, 80), (128, 100, 168), (256, 50, 84), (512, 25, 42)]
# RoIs per image, channels, height, width, bins per side
ROI_POOL_SHAPES = [(100, 64, 60, 80, 8), (300, 256, 38, 50, 7), (1000, 256, 50, 84, 7), (100, 128, 100, 168, 14)]
# feature maps per image, channels, height, width, levels
PYRAMID_POOL_SHAPES = [
    (100, 64, 8, 8, [4, 2, 1]),
    (300, 256, 12, 12, [6, 3, 2, 1]),
    (1, 2048, 19, 23, [4, 2, 1]),
    (8, 256, 37, 53, [6, 3, 2, 1]),
]
# queries (0 is one for each cell, as in an encoder), heads, channels, height and width of the finest of four levels
ATTENTION_SHAPES = [(0, 8, 256, 100, 134), (0, 8, 256, 60, 80), (900, 8, 256, 100, 134), (300, 8, 256, 80, 80)]


def to_channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def create_onnx_convolution_call(inputs, device):
    """Return a DeformConv call whose `inputs` and output stay on `device`, or None if ONNX Runtime cannot use it."""
    dtype = onnx.TensorProto.FLOAT16 if device == "cuda" else onnx.TensorProto.FLOAT
    input_infos = [onnx.helper.make_tensor_value_info(name, dtype, tensor.shape) for name, tensor in inputs.items()]
    output_info = onnx.helper.make_tensor_value_info("y", dtype, None)
    node = onnx.helper.make_node("DeformConv", list(inputs), ["y"], pads=[1] * 4)
    graph = onnx.helper.make_graph([node], "baseline", input_infos, [output_info])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=10)
    options = create_session_options(torch.get_num_threads())
    try:
        session = open_session(model.SerializeToString(), 0 if device == "cuda" else None, options)
    except UnavailableError:
        return None
    binding, output = session.io_binding(), torch.empty_like(inputs["x"])
    for name, tensor in inputs.items():
        binding.bind_input(name, device, 0, dtype, tensor.shape, tensor.data_ptr())
    binding.bind_output("y", device, 0, dtype, output.shape, output.data_ptr())

    # The binding stores only addresses, so the call keeps a reference to the tensors.
    def run_session(_inputs=inputs):
        session.run_with_iobinding(binding)
        return output

    return run_session


def build_convolution_calls(randn, batch_size, channels, height, width):
    x = randn(batch_size, channels, height, width)
    weight, bias = randn(channels, channels, 3, 3) / 30, randn(channels)
    offset, mask = 2 * randn(batch_size, 18, height, width), randn(batch_size, 9, height, width).sigmoid()
    nhwc_x, nhwc_weight, nhwc_offset, nhwc_mask = map(to_channels_last, (x, weight, offset, mask))
    onnx_inputs = {"x": x, "weight": weight, "offset": offset, "bias": bias, "mask": mask}
    return {
        "deformserve": lambda: ops.deform_conv2d(nhwc_x, nhwc_offset, nhwc_weight, bias, padding=1, mask=nhwc_mask),
        "torchvision": lambda: torchvision.ops.deform_conv2d(x, offset, weight, bias, padding=1, mask=mask),
        "ONNX Runtime": create_onnx_convolution_call(onnx_inputs, x.device.type),
        "plain convolution": lambda: F.conv2d(nhwc_x, nhwc_weight, bias, padding=1),
    }


def build_roi_pool_calls(randn, batch_size, roi_count, channels, height, width, bins_per_side):
    features = randn(batch_size, channels, height, width)
    boxes = randn(batch_size, roi_count, 4).float().sigmoid() * 4 * min(height, width)
    boxes[..., 2:] += boxes[..., :2]
    bins = ops.place_bins(boxes, randn(batch_size, roi_count, bins_per_side, bins_per_side, 2), bins_per_side)
    batch_indices = torch.arange(batch_size, device=bins.device).view(-1, 1, 1, 1, 1).expand_as(bins[..., :1])
    rois = torch.cat([batch_indices, bins], 4).view(-1, 5).to(features.dtype)
    nhwc_features = to_channels_last(features)

    def run_roi_align_per_bin():
        pooled = torchvision.ops.roi_align(features, rois, 1, 1 / 8, 2, aligned=True)
        return pooled.view(-1, bins_per_side, bins_per_side, channels).permute(0, 3, 1, 2)

    return {"deformserve": lambda: ops.pool_bins(nhwc_features, bins, 1 / 8, 2), "torchvision": run_roi_align_per_bin}


def build_pyramid_pool_calls(randn, batch_size, map_count, channels, height, width, levels):
    x = to_channels_last(randn(batch_size * map_count, channels, height, width))
    return {
        "deformserve": lambda: ops.spatial_pyramid_pool(x, levels),
        "adaptive pooling": lambda: torch.cat([F.adaptive_max_pool2d(x, level).flatten(1) for level in levels], 1),
    }


def build_attention_calls(randn, batch_size, query_count, head_count, channels, height, width):
    sizes = [(-(-height >> level), -(-width >> level)) for level in range(4)]
    values = [to_channels_last(randn(batch_size, channels, *size)) for size in sizes]
    centers = torch.cat([compute_cell_centers(value) for value in values])
    centers = centers[torch.randperm(len(centers))[:query_count]] if query_count else centers
    shape = batch_size, len(centers), head_count, 4, 4
    points = centers[:, None, None, None] + 3 * randn(*shape, 2).float() / compute_level_sizes(values)[:, None]
    weights = randn(*shape).float().flatten(3).softmax(3).view(shape)

    def run_grid_sample():
        grids = (2 * points - 1).transpose(1, 2).flatten(0, 1).to(values[0].dtype)
        level_weights, total = weights.transpose(1, 2).flatten(0, 1).to(values[0].dtype)[:, None], 0
        for level, value in enumerate(values):
            head_maps = value.reshape(batch_size * head_count, -1, *value.shape[2:])
            samples = F.grid_sample(head_maps, grids[:, :, level], align_corners=False)
            total = total + (samples * level_weights[:, :, :, level]).sum(3)
        return total.view(batch_size, channels, -1).transpose(1, 2).contiguous()

    return {"deformserve": lambda: ops.ms_deform_attn(values, points, weights), "grid_sample": run_grid_sample}


def compare_implementations(title, build_calls, shapes, device):
    """Print each implementation's latency at each of `shapes`, after checking that the first two agree.

    Args:
        build_calls: maps a random tensor factory, a batch size and a shape's fields to calls by name.
    """
    is_gpu = device == "cuda"
    dtype, time_unit, time_scale = (torch.float16, "µs", 1e6) if is_gpu else (torch.float32, "ms", 1e3)
    # torchvision computes sampling coordinates in fp16 on a GPU.
    tolerance = 0.1 if is_gpu else 1e-4
    results = {}
    for shape in shapes:
        for batch_size in (1, 16 if is_gpu else 2):
            shape_name = " x ".join(map(str, (batch_size, *shape)))
            calls = build_calls(lambda *size: torch.randn(size, dtype=dtype, device=device), batch_size, *shape)
            calls = {name: call for name, call in calls.items() if call is not None}
            actual, expected = (call().float() for call in list(calls.values())[:2])
            error = (actual - expected).norm() / expected.norm()
            assert error < tolerance, f"{title} at {shape_name}: relative error is {error}; tolerance is {tolerance}"
            results[shape_name] = measure_latency(calls, device, call_count=50 if is_gpu else 1)
    names = list(calls)
    speedups = [[latencies[name] / latencies["deformserve"] for latencies in results.values()] for name in names]
    rows = [[shape, *(time_scale * latencies[name] for name in names)] for shape, latencies in results.items()]
    rows.append(["deformserve's speedup, geometric mean", *map(statistics.geometric_mean, speedups)])
    rows.append(["deformserve's speedup, minimum", *map(min, speedups)])
    print_table(f"{title}, {str(dtype).removeprefix('torch.')}, {time_unit} per call", ["shape", *names], rows)


@torch.inference_mode()
def main(device: str = "cuda" if torch.cuda.is_available() else "cpu"):
    torch.manual_seed(0)
    print(describe_hardware(device))
    compare_implementations("Deformable 3 x 3 convolution", build_convolution_calls, CONVOLUTION_SHAPES, device)
    compare_implementations("Deformable RoI pooling", build_roi_pool_calls, ROI_POOL_SHAPES, device)
    compare_implementations("Spatial pyramid pooling", build_pyramid_pool_calls, PYRAMID_POOL_SHAPES, device)
    compare_implementations("Multi-scale deformable attention", build_attention_calls, ATTENTION_SHAPES, device)


if __name__ == "__main__":
    typer.run(main)
