"""Multi-scale deformable attention in standard ONNX operators, in fp32."""

from functools import reduce
from typing import Any

from deformserve.export.exporters.onnx.builder import FLOAT, get_size, make_constant, reshape


def ms_deform_attn(op: Any, *inputs: Any) -> Any:
    """Compute `ops.ms_deform_attn`. `inputs` are each level's values, then the points and the weights."""
    *values, points, weights = inputs
    batch_size, query_count, head_count, _, point_count = (get_size(op, weights, axis) for axis in range(5))
    map_count = op.Mul(batch_size, head_count)
    # Levels come first, and queries are the innermost axis, over which runtimes vectorize.
    grids = op.Transpose(op.Sub(op.Mul(points, 2.0), 1.0), perm=[3, 0, 2, 4, 1, 5])
    weights = op.Transpose(op.Cast(weights, to=FLOAT), perm=[3, 0, 2, 4, 1])

    def sum_level(level: int, value: Any) -> Any:
        """Return [N * heads, C / heads, Q]."""
        head_maps = reshape(op, op.Cast(value, to=FLOAT), map_count, -1, op.Shape(value, start=2))
        grid = reshape(op, op.Gather(grids, make_constant(op, level)), map_count, point_count, query_count, 2)
        level_weights = reshape(
            op, op.Gather(weights, make_constant(op, level)), map_count, 1, point_count, query_count
        )
        return op.ReduceSum(op.Mul(op.GridSample(head_maps, grid), level_weights), make_constant(op, [2]), keepdims=0)

    total = reduce(op.Add, (sum_level(level, value) for level, value in enumerate(values)))
    return op.CastLike(op.Transpose(reshape(op, total, batch_size, -1, query_count), perm=[0, 2, 1]), values[0])
