"""The default detector's RoI head, in which deformable RoI pooling and SPP refine and rescore each proposal."""

import torch
from torch import Tensor, nn

from deformserve.models.boxes import convert_to_corners
from deformserve.models.layers.convs import ConvRelu
from deformserve.models.ops import place_bins, pool_bins, spatial_pyramid_pool
from deformserve.models.spec import RefinementHeadSpec


class RefinementRoIHead(nn.Module):
    def __init__(self, spec: RefinementHeadSpec, query_width: int, stride: int) -> None:
        super().__init__()
        self.bins, self.context, self.gamma, self.levels = spec.bins, spec.context, spec.gamma, list(spec.levels)
        self.scale = 1 / stride
        width, cell_count = spec.width, sum(level**2 for level in spec.levels)
        self.query_proj = nn.Linear(query_width + 3, 2 * width)
        self.gate = nn.Linear(2 * width, width)
        self.roi_proj = nn.Linear(width * cell_count, 2 * width)
        self.offset = nn.Linear(2 * width, spec.bins**2 * 2)
        self.conv1, self.conv2 = ConvRelu(width, width, 3), ConvRelu(width, width // 2, 3)
        self.hidden = nn.Linear(width // 2 * (spec.bins**2 + cell_count) + 2 * width, 3 * width)
        self.out = nn.Linear(3 * width, 5)

    def predict_deltas_and_iou(
        self, feature_map: Tensor, proposals: Tensor, confidence: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Predict a correction and a quality for each proposal.

        Args:
            feature_map: [N, width, H, W].
            proposals: [N, R, 4] as cx, cy, w, h in input pixels.
            confidence: [N, R].
            queries: [N, R, query width].

        Returns:
            Deltas [N, R, 4] of x1, y1, x2, y2 in pixels; the logit [N, R] of the corrected box's IoU; and the regular
            and the shifted bins, each [N, R, bins, bins, 4].
        """
        batch_size, roi_count, _ = proposals.shape
        centers, sizes = proposals[:, :, :2], proposals[:, :, 2:]
        box_features = torch.cat([(sizes / 64).clamp(min=0.01).log(), confidence[:, :, None]], 2).type_as(queries)
        query_features = self.query_proj(torch.cat([queries, box_features], 2).flatten(0, 1)).relu()

        context_boxes = convert_to_corners(centers, self.context * sizes)
        regular = place_bins(context_boxes, None, self.bins, self.gamma)
        initial_roi_features = spatial_pyramid_pool(pool_bins(feature_map, regular, self.scale, 2), self.levels)
        offsets = self.offset((self.roi_proj(initial_roi_features) + query_features).relu())
        offsets = offsets.view(batch_size, roi_count, self.bins, self.bins, 2)
        shifted = place_bins(context_boxes, offsets, self.bins, self.gamma)

        gate = 2 * self.gate(query_features).sigmoid()
        x = self.conv2(self.conv1(pool_bins(feature_map, shifted, self.scale, 2) * gate[:, :, None, None]))
        roi_features = torch.cat([x.flatten(1), spatial_pyramid_pool(x, self.levels), query_features], 1)
        predictions = self.out(self.hidden(roi_features).relu()).float().view(batch_size, roi_count, 5)

        # The bound saturates with the box size, because large proposals are already accurate.
        max_deltas = 0.4 * sizes / (1 + sizes / 96)
        return predictions[:, :, :4].tanh() * max_deltas.repeat(1, 1, 2), predictions[:, :, 4], regular, shifted

    def forward(
        self, feature_map: Tensor, proposals: Tensor, confidence: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return boxes [N, R, 4] as x1, y1, x2, y2, scores [N, R], and the regular and the shifted bins."""
        deltas, iou_logits, regular, shifted = self.predict_deltas_and_iou(feature_map, proposals, confidence, queries)
        centers, sizes = proposals[:, :, :2], proposals[:, :, 2:]
        # The head is overconfident on unseen images, most of all for large boxes, so both corrections are damped.
        boxes = convert_to_corners(centers, sizes) + deltas / (1 + sizes / 128).repeat(1, 1, 2)
        return boxes, confidence * iou_logits.sigmoid() ** 0.25, regular, shifted

    def list_quantized_layers(self) -> list[nn.Module]:
        return [self.conv1, self.conv2]
