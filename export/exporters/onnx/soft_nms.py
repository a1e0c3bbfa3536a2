"""Soft NMS in standard ONNX operators: a Loop that selects one box of each image in an iteration."""

from typing import Any

import numpy as np
import onnx_ir as ir

from deformserve.export.exporters.onnx.builder import FLOAT, INT64, get_size, make_constant, make_range
from deformserve.models.ops.soft_suppression import MIN_UNION_AREA


def soft_nms(
    op: Any,
    boxes: Any,
    scores: Any,
    groups: Any,
    *,
    iou_threshold: float,
    max_detections: int,
    method: str,
    sigma: float,
) -> Any:
    """Compute `ops.soft_nms` for `boxes` [N, M, 4], with `scores` and `groups` [N, M]."""
    left, top, right, bottom = (op.Gather(boxes, make_constant(op, index), axis=2) for index in range(4))
    areas = op.Mul(op.Sub(right, left), op.Sub(bottom, top))
    box_indices = make_range(op, get_size(op, scores, 1))
    unselected = op.Expand(make_constant(op, -1, np.float32), op.Shape(scores))
    candidates = op.Where(op.GreaterOrEqual(scores, 0.0), scores, unselected)
    loop_inputs = make_constant(op, max_detections), make_constant(op, True, np.bool_), candidates, unselected

    def select_box(body_op: Any, _iteration: Any, condition: Any, remaining: Any, selected: Any) -> list[Any]:
        def make_float(value: float) -> Any:
            return make_constant(body_op, value, np.float32)

        indices = body_op.ArgMax(remaining, axis=1)

        def gather_top(values: Any) -> Any:
            return body_op.GatherElements(values, indices, axis=1)

        def compute_overlap(low: Any, high: Any) -> Any:
            return body_op.Relu(body_op.Sub(body_op.Min(high, gather_top(high)), body_op.Max(low, gather_top(low))))

        intersection = body_op.Mul(compute_overlap(left, right), compute_overlap(top, bottom))
        union = body_op.Sub(body_op.Add(areas, gather_top(areas)), intersection)
        iou = body_op.Div(intersection, body_op.Max(union, make_float(MIN_UNION_AREA)))
        if method == "gaussian":
            factors = body_op.Exp(body_op.Div(body_op.Mul(iou, iou), make_float(-sigma)))
        else:
            decay = body_op.Sub(make_float(1), iou) if method == "linear" else make_float(0)
            factors = body_op.Where(body_op.Less(iou, make_float(iou_threshold)), make_float(1), decay)
        is_affected = body_op.And(
            body_op.Equal(groups, gather_top(groups)), body_op.GreaterOrEqual(remaining, make_float(0))
        )
        decayed = body_op.Where(is_affected, body_op.Mul(remaining, factors), remaining)
        is_top = body_op.Equal(box_indices, indices)
        return [
            body_op.Identity(condition),
            body_op.Where(is_top, make_float(-1), decayed),
            body_op.Where(is_top, body_op.Max(remaining, selected), selected),
        ]

    def declare_state(prefix: str) -> list[ir.Value]:
        matrices = [ir.val(f"{prefix}_{name}", FLOAT, [None, None]) for name in ("remaining", "selected")]
        return [ir.val(f"{prefix}_condition", ir.DataType.BOOL, []), *matrices]

    body = op.builder.subgraph(
        select_box, [ir.val("iteration", INT64, []), *declare_state("old")], declare_state("new")
    )
    # The builder numbers a subgraph's values from 0 again, and ONNX forbids a name that shadows an outer one.
    for node in body:
        node.outputs[0].name = f"loop_{node.outputs[0].name}"
    return op.Loop(*loop_inputs, body=body, _outputs=2)[1]
