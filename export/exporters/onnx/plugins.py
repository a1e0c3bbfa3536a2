"""The exporter's translation table for the plugins: the standard `DeformConv`, and model-local functions."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnxscript import opset20 as op

from deformserve.export.exporters.onnx import (
    deform_attention,
    functions,
    position_sensitive,
    roi_pool,
    roi_pool_scan,
    soft_nms,
)
from deformserve.export.runtime.onnx_overloads import CPU_OVERLOAD

OPSET = 20
DOMAIN = "deformserve"
_TENSOR_TYPES = ["tensor(float)", "tensor(float16)", "tensor(int64)"]


def _build_function(name: str, overload: str, body: Callable[..., Any], inputs: Sequence[Any]) -> ir.Function:
    parameters = [ir.val(f"input{index}", value.dtype) for index, value in enumerate(inputs)]
    function = onnxscript.build_function(body, parameters, domain=DOMAIN, name=name, opset_imports={"": OPSET})
    function.overload = overload
    return function


class LocalFunctions:
    """The model-local functions that a graph calls. They are attached after export, which would inline them."""

    def __init__(self) -> None:
        self._functions: dict[str, list[ir.Function]] = {}
        self._variant_counts: Counter[str] = Counter()

    def emit_call(
        self,
        name: str,
        body: Callable[..., Any],
        inputs: Sequence[Any],
        *,
        cpu_body: Callable[..., Any] | None = None,
        dtype_index: int = 0,
        **constants: Any,
    ) -> Any:
        """Emit a node that calls function `name`, and return its output.

        Args:
            body: builds the function from an operator builder, `inputs` and `constants`.
            cpu_body: builds an equivalent overload of the function, which `select_cpu_overloads` selects.
            dtype_index: the index of the input whose dtype the output has.
            constants: compiled into the function. Other constants or dtypes define a variant, with a numbered name.
        """
        key = repr((name, [value.dtype for value in inputs], constants))
        if key not in self._functions:
            self._variant_counts[name] += 1
            variant_number = self._variant_counts[name]
            variant_name = name if variant_number == 1 else f"{name}_{variant_number}"
            self._functions[key] = [
                _build_function(variant_name, overload, partial(overload_body, **constants), inputs)
                for overload, overload_body in (("", body), (CPU_OVERLOAD, cpu_body))
                if overload_body is not None
            ]
        function = self._functions[key][0]
        input_names = [str(value.name) for value in function.inputs]
        schema = onnx.defs.OpSchema(
            function.name,
            DOMAIN,
            1,
            inputs=[onnx.defs.OpSchema.FormalParameter(input_name, input_name) for input_name in input_names],
            outputs=[onnx.defs.OpSchema.FormalParameter("output", input_names[dtype_index])],
            type_constraints=[(input_name, _TENSOR_TYPES, "") for input_name in input_names],
        )
        return onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), function.name, schema)(*inputs)

    def build_protos(self) -> list[onnx.FunctionProto]:
        """Serialize the functions that have been called."""
        return [ir.to_proto(function) for overloads in self._functions.values() for function in overloads]


def _translate_deform_conv2d(
    input: Any,
    offset: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    mask: Any,
) -> Any:
    _, group_channels, kernel_height, kernel_width = weight.shape
    # DeformConv computes coordinates in its input's dtype, and fp16 has too little precision for them.
    tensors: list[Any] = [
        value if value is None else op.Cast(value, to=onnx.TensorProto.FLOAT)
        for value in (input, weight, offset, bias, mask)
    ]
    output = op.DeformConv(
        *tensors,
        kernel_shape=[kernel_height, kernel_width],
        strides=stride,
        pads=[*padding, *padding],
        dilations=dilation,
        group=input.shape[1] // group_channels,
        offset_group=offset.shape[1] // (2 * kernel_height * kernel_width),
    )
    return op.Cast(output, to=input.dtype)


def build_translation_table(local_functions: LocalFunctions) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Return the `custom_translation_table` of `torch.onnx.export`. Its entries add to `local_functions`.

    Each entry has the parameters of its operator's schema.
    """
    emit_call = local_functions.emit_call

    def translate_pool_levels(
        maps: Sequence[Any], bins: Any, levels: Any, scales: Sequence[float], samples: int, authors: bool, groups: int
    ) -> Any:
        inputs = [*maps, bins, *([levels] if len(maps) > 1 else [])]
        sampling: dict[str, Any] = {"sampling_ratio": samples, "is_dcn_v1": authors}
        if groups and samples and len(maps) == 1:
            return emit_call(
                "DeformPsRoiPool",
                position_sensitive.pool_group_bins,
                inputs,
                scale=scales[0],
                group_count=groups,
                channel_count=maps[0].shape[1] // (bins.shape[2] * bins.shape[3] * groups),
                **sampling,
            )
        if groups:
            return emit_call(
                "DeformPsRoiPool", roi_pool.pool_multilevel_bins, inputs, scales=scales, group_count=groups, **sampling
            )
        return emit_call(
            "MultilevelRoiPool" if len(maps) > 1 else "DeformRoiPool",
            roi_pool.pool_multilevel_bins,
            inputs,
            cpu_body=roi_pool_scan.pool_multilevel_bins,
            scales=scales,
            **sampling,
        )

    def translate_run_level_mlps(input: Any, levels: Any, parameters: Sequence[Any], level_count: int) -> Any:
        return emit_call("LevelMlps", functions.run_level_mlps, [input, levels, *parameters], level_count=level_count)

    def translate_spatial_pyramid_pool(input: Any, levels: Sequence[int]) -> Any:
        name = "_".join(["SpatialPyramidPool", *map(str, levels)])
        return emit_call(name, functions.spatial_pyramid_pool, [input], levels=list(levels))

    def translate_pool_windows(input: Any, windows: Any, levels: Sequence[int]) -> Any:
        name = "_".join(["WindowPyramidPool", *map(str, levels)])
        return emit_call(name, functions.pool_windows, [input, windows], levels=list(levels))

    def translate_nms(boxes: Any, scores: Any, groups: Any, overlap: float, keep: int) -> Any:
        inputs = [boxes, scores, groups]
        return emit_call("PaddedNms", functions.nms, inputs, dtype_index=2, iou_threshold=overlap, max_detections=keep)

    def translate_soft_nms(
        boxes: Any, scores: Any, groups: Any, iou_threshold: float, max_detections: int, method: str, sigma: float
    ) -> Any:
        options: dict[str, Any] = {"iou_threshold": iou_threshold, "max_detections": max_detections}
        return emit_call("SoftNms", soft_nms.soft_nms, [boxes, scores, groups], method=method, sigma=sigma, **options)

    def translate_ms_deform_attn(values: Sequence[Any], points: Any, weights: Any) -> Any:
        return emit_call("MsDeformAttn", deform_attention.ms_deform_attn, [*values, points, weights])

    plugins = torch.ops.deformserve
    return {
        plugins.deform_conv2d.default: _translate_deform_conv2d,
        plugins.pool_levels.default: translate_pool_levels,
        plugins.run_level_mlps.default: translate_run_level_mlps,
        plugins.spatial_pyramid_pool.default: translate_spatial_pyramid_pool,
        plugins.pool_windows.default: translate_pool_windows,
        plugins.nms.default: translate_nms,
        plugins.soft_nms.default: translate_soft_nms,
        plugins.ms_deform_attn.default: translate_ms_deform_attn,
    }
