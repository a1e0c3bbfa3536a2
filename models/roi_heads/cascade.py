"""Classifies and regresses proposals in one stage or a cascade (Cai and Vasconcelos 2018), then applies NMS."""

import math

import torch
from torch import Tensor, nn

from deformserve.models.boxes import clip, sample_raw_predictions, take
from deformserve.models.layers.convs import list_plain_convs
from deformserve.models.layers.nms_postprocessor import NmsPostprocessor
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.ops.windows import map_cells_to_pixels, map_windows
from deformserve.models.roi_heads.box_heads import FcBoxHead, PositionSensitiveBoxHead
from deformserve.models.roi_heads.poolers import PooledBins
from deformserve.models.roi_heads.semantic import SemanticBranch
from deformserve.models.spec import CascadeHeadSpec, RoiPoolerSpec

# Normalized boxes. The parity check compares the predictions for these, because NMS may select other proposals.
_FIXED_ROIS = [(0, 0, 1, 1), (0.25, 0.5, 0.75, 1), (0.5, 0.125, 0.75, 0.375), (0.125, 0.25, 0.1875, 0.375)]


class CascadeRoIHead(nn.Module):
    fixed_rois: Tensor

    def __init__(self, spec: CascadeHeadSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__()
        self.class_count, pooler = class_count, spec.pooler
        self.stages = nn.ModuleList(
            PositionSensitiveBoxHead(stage, pooler, features, class_count)
            if isinstance(pooler, RoiPoolerSpec) and pooler.position_sensitive
            else FcBoxHead(stage, pooler, features, class_count, spec.semantic)
            for stage in spec.stages
        )
        self.semantic_branch = None if spec.semantic is None else SemanticBranch(spec.semantic, features)
        self.window_stride = 0 if isinstance(pooler, RoiPoolerSpec) else features.strides[0]
        self.nms = NmsPostprocessor(spec.nms)
        self.register_buffer("fixed_rois", torch.tensor(_FIXED_ROIS), persistent=False)

    def snap_to_feature_grid(self, feature_maps: list[Tensor], proposals: Tensor) -> Tensor:
        """For SPP, snap `proposals` [N, R, 4] to the whole cells that it pools, to which the deltas then apply."""
        if self.window_stride == 0:
            return proposals
        return map_cells_to_pixels(map_windows(proposals, self.window_stride, feature_maps[0]), self.window_stride)

    def forward(
        self, feature_maps: list[Tensor], proposals: Tensor, valid_mask: Tensor, image_bounds: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Detect objects among `proposals` [N, R, 4], of which `valid_mask` [N, R] marks the valid ones.

        Returns:
            By name, the detection outputs with the last stage's bins and levels; and raw predictions [N, W].
        """
        if self.semantic_branch is not None:
            feature_maps = feature_maps + [self.semantic_branch(feature_maps)]  # noqa: RUF005 - TorchScript has no `*`.
        proposal_count = proposals.shape[1]
        rois = torch.cat([proposals, (self.fixed_rois * image_bounds).floor()], 1)
        rois = self.snap_to_feature_grid(feature_maps, rois)
        stage_logits, stage_boxes, samples = [], [], []
        stage_bins: list[PooledBins] = []
        for stage in self.stages:
            logits, deltas, pooled_bins = stage(feature_maps, rois)
            boxes = clip(stage.box_coder(rois[:, :, None], deltas), image_bounds[:, :, None])  # type: ignore[operator]
            boxes = boxes.expand(-1, -1, self.class_count, -1)
            top_classes = logits[:, :, :-1].argmax(2)
            rois = boxes.gather(2, top_classes[:, :, None, None].expand(-1, -1, 1, 4))[:, :, 0]
            samples.append(sample_raw_predictions(torch.cat([logits, deltas.flatten(2)], 2), 1, proposal_count))
            stage_logits.append(logits)
            stage_boxes.append(boxes)
            stage_bins.append(pooled_bins)

        scores = torch.stack(stage_logits).mean(0)[:, :proposal_count].softmax(2)[:, :, :-1]
        scores = scores.masked_fill(~valid_mask[:, :, None], -math.inf)
        labels = torch.arange(self.class_count, device=scores.device).expand_as(scores).flatten(1)
        scores = scores.flatten(1)
        candidates = stage_boxes[-1][:, :proposal_count].flatten(1, 2)
        outputs, indices = self.nms.select_detections(candidates, scores, labels, scores)
        regular, shifted, levels = stage_bins[-1]
        roi_indices, group_count = indices // self.class_count, shifted.shape[2]
        group_indices = roi_indices * group_count + outputs["labels"].clamp(max=group_count - 1)
        outputs["bins.regular"] = take(regular, roi_indices)
        outputs["bins.shifted"] = take(shifted.flatten(1, 2), group_indices)
        outputs["levels"] = take(levels, roi_indices)
        return outputs, torch.cat(samples, 1)

    def list_stages(self) -> list[FcBoxHead | PositionSensitiveBoxHead]:
        return [stage for stage in self.stages if isinstance(stage, FcBoxHead | PositionSensitiveBoxHead)]

    def list_quantized_layers(self) -> list[nn.Module]:
        return [layer for stage in self.list_stages() for layer in stage.list_quantized_layers()] + list_plain_convs(
            self
        )
